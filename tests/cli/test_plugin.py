"""The pytest plugin: collection of scenario files, the `bench` fixture, outcomes and JUnit."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

from support.lab import EXAMPLES
from twinrig import open_run

TESTS = """
import pytest

def test_signals_are_arrays(bench):
    assert bench.run("lossy-link")["wheel.velocity"].max() > 29

def test_live(bench):
    live = bench.start("good.scenario.yaml")
    live.wait_until(0.8)
    assert live.time_s == 0.8 and live.read("wheel.velocity") == pytest.approx(20, abs=1)
    live.wait()

def test_expected_failure(bench):
    bench.run("lossy-link", set={"faults[1].age": "1 s"}, verdict="fail")

def test_own_assert(bench):
    assert bench.run("good.scenario.yaml")["wheel.velocity"].max() < 5, "too fast"

def test_swallowed(bench):
    try:
        bench.run("broken.scenario.yaml")
    except AssertionError:
        pass

def test_not_waited_for(bench):
    bench.start("good.scenario.yaml")

def test_skipped_when_invalid(bench):
    try:
        bench.run("invalid.scenario.yaml")
    except AssertionError:
        pytest.skip("never mind")

@pytest.mark.xfail
def test_xfail_when_invalid(bench):
    bench.run("invalid.scenario.yaml")
"""


def run_pytest(lab, *words):
    return subprocess.run([sys.executable, "-m", "pytest", *words], cwd=lab.folder, capture_output=True, text=True)


@pytest.fixture
def project(lab):
    loss = [{"kind": "packet_loss", "direction": "command", "probability": "20 %"}]
    slow = [{"name": "slow", "always": "wheel.velocity <= 15 rad/s"}]
    for name, keys in {"good": {}, "broken": {"checks": slow, "faults": loss}, "invalid": {"checks": None}}.items():
        lab.scenario(name=name, requirements=["R-1"], **keys).rename(lab.folder / f"{name}.scenario.yaml")
    lab.write("test_bench.py", TESTS)
    return lab


def test_outcomes_messages_and_junit(project):
    done = run_pytest(project, "--junitxml=out.xml", "--rig", "emulated-odrive", "--as", "lockstep")
    cases = {case.get("name"): case for case in ElementTree.parse(project.folder / "out.xml").iter("testcase")}
    outcomes = {name: "".join(child.tag for child in case if child.tag != "properties") for name, case in cases.items()}
    assert outcomes == {
        **dict.fromkeys(["good", "test_signals_are_arrays", "test_live", "test_expected_failure"], ""),
        **dict.fromkeys(["broken", "test_own_assert", "test_swallowed"], "failure"),
        **dict.fromkeys(
            ["invalid", "test_not_waited_for", "test_skipped_when_invalid", "test_xfail_when_invalid"], "error"
        ),
    }, done.stdout
    assert "3 failed, 4 passed, 4 errors" in done.stdout
    for words in (
        "the check slow failed at 0.2",
        "rad/s beyond its limit",
        "faults active: packet_loss",
        "11 emulated",
    ):
        assert words in done.stdout
    properties = {item.get("name"): item.get("value") for item in cases["test_own_assert"].iter("property")}
    assert (properties["twinrig.source"], properties["twinrig.requirement"]) == ("emulated", "R-1")
    run = open_run(properties["twinrig.path"])
    assert (run.verdict, "too fast" in run.reasons[0]) == ("fail", True)


def test_a_bad_file_is_a_collection_error(lab):
    done = run_pytest(lab, lab.scenario(rate="500"))
    assert (done.returncode, "rate is 500; it needs a unit" in done.stdout) == (2, True)


def test_an_unarmed_bench_is_an_error_and_not_a_skip(lab):
    assert "1 error" in run_pytest(lab, lab.scenario(), f"--rig={EXAMPLES / 'bench.rig.yaml'}").stdout


def test_a_timeout_interrupts_virtual_time(lab):
    done = run_pytest(lab, lab.scenario(duration="100 h"), "--timeout=1", "--rig=emulated-odrive", "--as=lockstep")
    run = open_run(next(lab.runs.iterdir()))
    assert (done.returncode, run.verdict, run.result["stop"]["confirmed"]) == (1, "aborted", True)


@pytest.mark.parametrize(
    "definition",
    ["parser.addoption('--seed', type=int, default=0)", "parser.getgroup('mine').addoption('--seed', type=int)"],
)
def test_a_project_may_have_an_option_of_the_same_name(lab, definition):
    lab.write("conftest.py", f"def pytest_addoption(parser):\n    {definition}\n")
    lab.write("test_mine.py", "def test_mine(request):\n    assert request.config.getoption('--seed') == 4\n")
    lab.scenario()
    assert "2 passed" in run_pytest(lab, "--seed=4", "--twinrig-seed=9").stdout
    assert open_run(next(lab.runs.iterdir())).result["seed"] == 9


HIDING = """
import pytest

@pytest.fixture
def ran(bench):
    return bench.run("invalid.scenario.yaml")

@pytest.mark.xfail
def test_in_a_fixture(ran):
    pass

@pytest.mark.xfail
def test_misspelt(bench):
    bench.run("absent.yaml")

def test_abandoned(bench):
    bench.start("good.scenario.yaml", verdict="aborted")
"""


def test_xfail_or_an_expected_abort_cannot_hide_a_test_that_did_not_run(project):
    assert "3 errors" in run_pytest(project, project.write("test_hiding.py", HIDING)).stdout


def test_each_case_of_a_matrix_is_a_test_and_yml_is_collected_too(lab):
    lab.write("sweep.scenario.yml", "extends: pid-sweep\nname: sweep\n")
    done = run_pytest(lab, "-v", "--seed=5")
    assert "sweep[faults.packet_loss.probability=40 %] PASSED" in done.stdout
    assert "2 passed" in done.stdout


def test_a_timeout_ends_a_block_that_loops_for_ever_in_virtual_time(lab):
    lab.write(
        "spin.py",
        "import twinrig\n@twinrig.policy(state=['x'], writes={'y': ''})\ndef spin(i, o, p, s, c):\n"
        "    while s.x >= 0.0:\n        s.x += 1.0\n    o.y = s.x\n",
    )
    run_pytest(lab, lab.scenario(policy={"kind": "./spin.py:spin"}), "--timeout=2")
    assert "the block `policy` never returned" in open_run(next(lab.runs.iterdir())).reasons
