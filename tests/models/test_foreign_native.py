"""C policies and FMUs, built here with gcc."""

import gc
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import twinrig
from support.lab import LOOSE_TIMING, ODRIVE
from support.waiting import wait_for
from twinrig.models.foreign import include_folder
from twinrig.record.reader import IDENTITIES_FILE, read_json

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
SOURCES = Path(__file__).parent / "foreign"
PERIOD_S = 0.002
UNITS = """<UnitDefinitions>
<Unit name="rad/s"><BaseUnit s="-1"/></Unit><Unit name="m"><BaseUnit m="1"/></Unit><Unit name="mm"/>
<Unit name="rpm"><BaseUnit s="-1" rad="1" factor="0.10471975511965977"/></Unit><Unit name="K"><BaseUnit K="1"/></Unit>
</UnitDefinitions>"""
INPUT, OUTPUT, PARAMETER = 'causality="input"', 'causality="output"', 'causality="parameter" variability="fixed"'
# Name, reference, role, the type under FMI 2 and under FMI 3, and the type's attributes.
VARIABLES = [
    ("spin", 0, INPUT, "Real", "Float64", 'unit="rad/s" start="0"'),
    ("radius", 1, PARAMETER, "Real", "Float64", 'unit="m" start="0.1"'),
    ("body.x", 2, OUTPUT + ' initial="exact"', "Real", "Float64", 'unit="m" start="0"'),
    ("fail_at", 3, PARAMETER, "Real", "Float64", 'start="1e9"'),
    ("spin_rpm", 4, OUTPUT, "Real", "Float32", 'unit="rpm"'),
    ("temperature", 5, 'initial="exact"', "Real", "Float64", 'unit="K" start="300"'),
    ("countdown", 6, OUTPUT + ' variability="discrete"', "Integer", "Int16", ""),
    ("reversed", 7, PARAMETER, "Boolean", "Boolean", 'start="false"'),
]


def build(source, target, *flags):
    words = ["gcc", "-shared", "-fPIC", "-O1", "-Wall", "-Werror", *flags, "-o", target, source]
    subprocess.run(words, check=True)
    return target


def build_policy(source, target, *flags):
    return build(source, target, "-std=c99", "-pedantic", "-fvisibility=hidden", "-I", include_folder(), *flags)


def model_description(version):
    if version == 2:
        template = '<ScalarVariable name="{0}" valueReference="{1}" {2}><{3} {5}/></ScalarVariable>'
    else:
        template = '<{4} name="{0}" valueReference="{1}" {2} {5}/>'
    token = "guid" if version == 2 else "instantiationToken"
    return f"""<fmiModelDescription fmiVersion="{version}.0" modelName="cart" {token}="cart-token">
<CoSimulation modelIdentifier="cart"/>{UNITS}
<ModelVariables>{"".join(template.format(*variable) for variable in VARIABLES)}</ModelVariables>
<ModelStructure/></fmiModelDescription>"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_policy(SOURCES / "hold.c", tmp_path_factory.mktemp("c") / "hold.so")


@pytest.fixture(scope="module")
def fmus(tmp_path_factory):
    headers = Path(pytest.importorskip("fmpy").__file__).parent / "c-code"
    folder = tmp_path_factory.mktemp("fmus")
    for version, system in ((2, "linux64"), (3, f"{platform.machine()}-linux")):
        binary = build(SOURCES / "cart.c", folder / "cart.so", f"-DFMI={version}", "-I", headers)
        with zipfile.ZipFile(folder / f"cart{version}.fmu", "w") as archive:
            archive.writestr("modelDescription.xml", model_description(version))
            archive.writestr("resources/road.txt", "flat")
            archive.write(binary, f"binaries/{system}/cart.so")
    return {version: folder / f"cart{version}.fmu" for version in (2, 3)}


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Give this process and its children a temporary folder of their own."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def hold(library, **parameters):
    return {
        "kind": "c",
        "library": str(library),
        "parameters": {"target": "200 rpm", "kp": "0.008 N*m*s/rad", "fail_at": "1 h"} | parameters,
        "reads": {"speed": "rad/s"},
        "writes": {"torque": "N*m", "steps": "", "static_steps": "", "clock": "s"},
        "connect": {"speed": "wheel.seen.velocity", "torque": "wheel.command.torque"},
    }


def cart(file, **parameters):
    return {
        "kind": "fmu",
        "file": str(file),
        "parameters": {"radius": "50 mm", "body.x": "2 m"} | parameters,
        "reads": {"spin": "rad/s"},
        "writes": {"position": "m", "spin_rpm": "rad/s", "temperature": "degC", "countdown": ""},
        "variables": {"position": "body.x"},
        "connect": {"spin": "wheel.velocity"},
    }


def simulate(lab, **keys):
    return lab.run(lab.scenario(**keys), "sim", None)


def test_a_c_policy_is_stepped_in_each_tick_and_is_fresh_in_each_run(lab, library, scratch):
    for _ in range(2):
        run = simulate(lab, policy=hold(library))
        error = 200 * np.pi / 30 - run["wheel.seen.velocity"]
        assert run.verdict == "pass"
        assert run["wheel.command.torque"] == pytest.approx(0.008 * (error + 2 * PERIOD_S * np.cumsum(error)))
        assert abs(error[-1]) < 0.5
        assert run["policy.clock"] == pytest.approx(run["time"])
        assert list(run["policy.static_steps"]) == list(run["policy.steps"] - 100) == list(range(1, len(error) + 1))
    assert not list(scratch.iterdir())


def test_a_restart_zeroes_and_initialises_a_c_policy(lab, library):
    steps = simulate(lab, policy=hold(library), faults=[{"kind": "policy_restart", "start": "0.5 s"}])["policy.steps"]
    assert np.count_nonzero(steps == 101) == 2
    assert steps[249] == 350
    assert steps[-1] <= 351


@pytest.mark.parametrize(("parameters", "until_s"), [({"fail_at": "0.2 s"}, 0.2), ({"kp": -1}, 0.0)])
def test_a_non_zero_return_aborts(lab, library, parameters, until_s):
    run = simulate(lab, policy=hold(library, **parameters))
    assert (run.verdict, "`policy`" in run.reasons[0], run.result["stop"]["confirmed"]) == ("aborted", True, True)
    assert max(run["time"], default=0.0) == pytest.approx(until_s, abs=1.5 * PERIOD_S)


def test_the_library_is_hashed(lab, library):
    rebuilt = build_policy(SOURCES / "hold.c", lab.folder / "hold.so", "-O0")
    moved = shutil.copy(library, lab.folder / "moved.so")
    runs = [simulate(lab, policy=hold(path), duration="10 ms") for path in (library, moved, rebuilt)]
    first, same, other = (read_json(run.path / IDENTITIES_FILE)["policy_hash"] for run in runs)
    assert first == same != other


@pytest.mark.parametrize(
    ("declaration", "words"),
    [
        ("", "write TWINRIG_POLICY(...) once"),
        ("const twinrig_sizes twinrig_policy = {7, 1, 4, 3, 0};", "version 7 of the header"),
        ("TWINRIG_POLICY(2, 4, 3, 0);", "`reads` lists 1, but TWINRIG_POLICY in bad.so declares 2"),
        ("TWINRIG_POLICY(1, 5, 3, 0);", "`writes` lists 4"),
        ("TWINRIG_POLICY(1, 4, 0, 0);", "`parameters` lists 3"),
        ("TWINRIG_POLICY(1, 4, 3, -1);", "bytes of state"),
        ("TWINRIG_POLICY(1, 4, 3, 0);", "does not export twinrig_init"),
    ],
)
def test_a_library_that_does_not_match_the_scenario_is_refused(lab, declaration, words):
    source = lab.write("bad.c", f'#include "twinrig_policy.h"\n{declaration}\n')
    message = lab.refusal(policy=hold(build_policy(source, lab.folder / "bad.so")))
    assert "policy.library" in message
    assert words in message


def test_a_source_file_is_not_a_library(lab):
    assert "hold.c is not a shared library" in lab.refusal(policy=hold(SOURCES / "hold.c"))


@pytest.mark.parametrize("version", [2, 3])
def test_an_fmu_starts_from_its_start_values_and_steps_in_each_tick(lab, fmus, version):
    for sign in (1, -1):
        run = simulate(lab, world=cart(fmus[version], reversed=sign < 0, temperature="40 degC"))
        spin = run["wheel.velocity"]
        assert (run.verdict, run["world.position"][0], spin[-1] > 15) == ("pass", 2.0, True)
        assert run["world.position"][1:] == pytest.approx(2 + sign * 0.05 * PERIOD_S * np.cumsum(spin[1:]))
        assert run["world.spin_rpm"] == pytest.approx(spin, abs=1e-5)
        assert run["world.temperature"] == pytest.approx(40)
        assert list(run["world.countdown"]) == list(range(0, -len(spin), -1))


@pytest.mark.parametrize("version", [2, 3])
def test_a_failed_step_aborts_and_leaves_no_files(lab, fmus, version, scratch):
    run = twinrig.run(lab.scenario(world=cart(fmus[version], fail_at="0.2 s")), runs=lab.runs)
    assert (run.verdict, "`world`" in run.reasons[0]) == ("aborted", True)
    assert run["time"][-1] == pytest.approx(0.2, abs=1.5 * PERIOD_S)
    assert run["world.temperature"] == pytest.approx(26.85)
    gc.collect()
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("version", [2, 3])
def test_an_fmu_that_fails_to_initialise_blocks_the_run_with_its_message(lab, fmus, version, scratch):
    run = twinrig.run(lab.scenario(world=cart(fmus[version], radius="-250 mm")), runs=lab.runs)
    assert run.verdict == "blocked"
    assert "could not be initialised: radius -0.25 is bad" in run.reasons[0]
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"reads": {"spin": "Hz"}}, "world.reads.spin is in 1/s, but the FMU has spin in rad/s"),
        ({"reads": {"radius": "m"}}, "not among the FMU's inputs. Known: spin."),
        ({"variables": {"position": "body.y"}}, "Did you mean body.x?"),
        ({"variables": {"positon": "body.x"}}, "Did you mean position?"),
        ({"parameters": {"radius": 0.1}}, "is in no unit, but the FMU has radius in m"),
        ({"parameters": {"countdown": 1}}, "not among the FMU's variables with a start value"),
        ({"parameters": {"reversed": 2}}, "a whole number from 0 to 1"),
        ({"file": str(SOURCES / "cart.c")}, "cannot be read as an FMU"),
    ],
)
def test_keys_that_do_not_match_the_fmu_are_refused(lab, fmus, changes, words):
    assert words in lab.refusal(world=cart(fmus[3]) | changes)


@pytest.mark.parametrize(("interface", "words"), [("CoSimulation", "it has win64"), ("ModelExchange", "co-simulation")])
def test_an_fmu_that_cannot_run_here_is_refused(lab, fmus, interface, words):
    with zipfile.ZipFile(lab.folder / "other.fmu", "w") as archive:
        archive.writestr("modelDescription.xml", model_description(2).replace("CoSimulation", interface))
        archive.writestr("binaries/win64/cart.dll", "")
    assert words in lab.refusal(world=cart("other.fmu"))


def test_the_missing_extra_is_named(lab, fmus, monkeypatch):
    monkeypatch.setitem(sys.modules, "fmpy", None)
    assert "twinrig[fmu]" in lab.refusal(world=cart(shutil.copy(fmus[2], lab.folder)))


def test_the_native_loaders_import_no_heavy_packages():
    modules = "twinrig.models.foreign.c_native, twinrig.models.foreign.fmu_native"
    script = f"import sys, {modules}; sys.exit(bool({{'numpy', 'fmpy', 'pydantic'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.realtime
def test_a_c_policy_and_an_fmu_on_an_emulated_rig(lab, library, fmus, scratch):
    run = lab.run(lab.scenario(policy=hold(library), world=cart(fmus[3])), ODRIVE, "emulated", LOOSE_TIMING)
    assert (run.verdict, run.source) == ("pass", "emulated"), run.reasons
    assert np.median(run["wheel.velocity"][-100:]) == pytest.approx(200 * np.pi / 30, abs=4)
    turned = run["wheel.position"][-1] - run["wheel.position"][0]
    assert run["world.position"][-1] - 2 == pytest.approx(0.05 * turned, rel=0.25)
    assert -run["world.countdown"] == pytest.approx(run["time"] / PERIOD_S)  # the FMU catches up on missed ticks
    wait_for(lambda: not list(scratch.glob("twinrig-fmu-*")), "the unpacked FMU is removed", 10)
