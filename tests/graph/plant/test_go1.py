"""A quadruped's model and walking policy that others made. In plain MuJoCo it walks 4.40 m."""

import pytest

from support.lab import LOOSE_TIMING
from support.robots import go1_example

pytestmark = pytest.mark.slow


def walk(lab, form="sim", changes=None, rig=None):
    return lab.run(go1_example("go1-walk.scenario.yaml"), rig or go1_example("go1.rig.yaml"), form, changes)


def assert_it_walks(run):
    assert run.verdict == "pass", run.reasons
    assert run.result["final"]["plant.position[0]"] == pytest.approx(4.40, rel=0.02)
    assert run.result["policy"]["runtime"] == "tick"


@pytest.mark.parametrize("form", ["sim", "lockstep"])
def test_it_walks_as_far_as_in_plain_mujoco(lab, form):
    assert_it_walks(walk(lab, form))


@pytest.mark.realtime
def test_it_walks_in_real_time(lab):
    run = walk(lab, "emulated", LOOSE_TIMING | {"axes.legs.stop.rest_within": "4 s"})
    assert [check["passed"] for check in run.result["checks"]] == [True] * 3, run.reasons
    assert run.result["final"]["plant.position[0]"] == pytest.approx(4.40, rel=0.1)


@pytest.mark.parametrize(
    "edits",
    [
        {"driver: damiao": "driver: robstride", '"8009"': "RS06"},
        {"driver: damiao": "driver: moteus", 'model: "8009"': "kp: 35 N*m/rad\n    kd: 1 N*m*s/rad"}
        | {"driver: moteus": "driver: moteus\n    emulator: {torque_constant: 0.3 N*m/A}"}
        | {"interface: slcan, bitrate: 1000000": "interface: fdcanusb"},
    ],
    ids=["robstride", "moteus"],
)
def test_it_walks_on_other_drives(lab, edits):
    path = go1_example("go1.rig.yaml")
    text = path.read_text().replace("../data", str(path.parents[1] / "data"))
    for old, new in edits.items():
        text = text.replace(old, new)
    assert_it_walks(walk(lab, "lockstep", rig=lab.write("other.rig.yaml", text)))


@pytest.mark.parametrize(
    ("changes", "check"),
    [
        ({"faults[0].delay": "60 ms"}, "upright"),
        ({"faults[0]": {"kind": "saturation", "axis": "legs", "torque": "5 N*m"}}, "walks"),
        (
            {
                "policy.observation[3]": "legs.seen.velocity",
                "policy.observation[4]": {"signal": "legs.seen.position", "offset": "home"},
            },
            "upright",
        ),
    ],
    ids=["delay", "saturation", "swapped"],
)
def test_it_fails_as_it_does_in_plain_mujoco(lab, changes, check):
    run = walk(lab, changes=changes)
    assert run.verdict != "pass"
    assert check in [one["name"] for one in run.result["checks"] if one["broken"]]


@pytest.mark.parametrize(("delay", "verdict"), [("15 ms", "pass"), ("40 ms", "fail")])
def test_its_delay_limit_is_that_of_plain_mujoco(lab, delay, verdict):
    assert walk(lab, changes={"faults[0].delay": delay, "axes.legs.limits.velocity": "90 rad/s"}).verdict == verdict
