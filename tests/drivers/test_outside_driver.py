"""Drivers in packages of their own: one with its own blocks, and the one that `twinrig init` writes."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest

from support.lab import ROOT, profile

OUTSIDE = ROOT / "tests" / "outside"


def installed(lab, package):
    """Return an environment in which the package's plug-ins are registered, as pip would do it."""
    ((group, points),) = tomllib.loads((package / "pyproject.toml").read_text())["project"]["entry-points"].items()
    info = lab.folder / "site" / "outside-1.0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, points.items())]))
    return os.environ | {"PYTHONPATH": f"{info.parent}:{package}"}


def test_a_third_party_driver_is_found_by_its_entry_point_and_runs(lab):
    environment = installed(lab, OUTSIDE)
    axis = {"driver": "toy", "link": "can0", "watchdog": "100 ms", "twin": {"inertia": "4e-4 kg*m^2"}}
    axis |= {"limits": {"velocity": "60 rad/s", "torque": "0.4 N*m"}, "emulator": {"coulomb_friction": "0.01 N*m"}}
    options = ["--rig", lab.rig(changes={"axes.wheel": axis}), "--as", "lockstep", "--json"]
    torque_run = lab.command(
        "run", lab.scenario(policy=profile("torque", ("0 s", "0.02 N*m"))), *options, env=environment
    )
    assert torque_run.returncode == 0, torque_run.stderr
    assert 23 < json.loads(torque_run.stdout)[0]["final"]["wheel.velocity"] < 25
    velocity_run = lab.command("run", "lossy-link", *options, env=environment)
    assert (velocity_run.returncode, "which its toy lacks" in velocity_run.stderr) == (2, True)


@pytest.mark.slow
def test_the_driver_template_passes_its_conformance_suite_until_its_table_is_wrong(lab):
    assert lab.command("init", "--template", "driver", "package").returncode == 0
    package = lab.folder / "package"

    def pytest_in_package(*options):
        words = [sys.executable, "-m", "pytest", "-q", *options]
        return subprocess.run(words, cwd=package, env=installed(lab, package), capture_output=True, text=True)

    passed = pytest_in_package()
    assert passed.returncode == 0, passed.stdout
    source = package / "my_drive.py"
    source.write_text(source.read_text().replace('i16(4, "0.1 rpm")', 'i16(4, "0.125 rpm")'))
    assert pytest_in_package("-k", "vectors").stdout.count("FAILED") == 1


def test_the_manuals_fault_works_as_a_plug_in(lab):
    page = (ROOT / "docs" / "sdk.md").read_text()
    lab.write("every_nth.py", page.partition("## A fault")[2].split("```")[1].removeprefix("python"))
    lab.write("pyproject.toml", '[project.entry-points."twinrig.faults"]\nevery_nth = "every_nth:EveryNth"\n')
    scenario = lab.scenario(faults=[{"kind": "every_nth", "direction": "command", "n": 4}])
    done = lab.command("run", scenario, "--json", env=installed(lab, lab.folder))
    assert done.returncode == 0, done.stderr
    (fault,) = json.loads(done.stdout)[0]["faults"]
    assert fault["applied"] == fault["eligible"] // 4 > 100


def test_only_drivers_and_rigs_name_a_vendor():
    vendor = re.compile("odrive|moteus|vesc|cia.?402|dynamixel|feetech|damiao|robstride|cybergear", re.IGNORECASE)
    files = [path for folder in ("harness", "faults") for path in (ROOT / folder).rglob("*.*")]
    sources = [path for path in files if path.is_file() and "__pycache__" not in path.parts]
    assert len(sources) > 100
    assert [path for path in sources if vendor.search(path.read_text(encoding="utf-8"))] == []
