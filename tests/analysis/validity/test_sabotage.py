"""Every shipped scenario that passes is broken in each way that applies, on every driver. None may still pass."""

import pytest

from support import sabotage
from support.lab import EMULATED_RIGS, ODRIVE, OWN_RIGS
from twinrig import FileError
from twinrig.config.document import Document
from twinrig.config.registry import shipped
from twinrig.runner.options import Options, prepare_cases

# The SocketCAN rigs repeat two of the drivers.
DRIVER_RIGS = [rig for rig in EMULATED_RIGS if not rig.endswith("socketcan")]
IMPEDANCE_RIGS = ("emulated-damiao", "emulated-robstride")
# These do not pass even when nothing is broken: a moteus overshoots, and the DBC drive cannot be sent so small a limit.
DOES_NOT_PASS = {
    ("actuator-faults", "emulated-dbc"),
    *((n, "emulated-moteus") for n in ("actuator-faults", "commissioning")),
    *(("firmware-current-limit", rig) for rig in IMPEDANCE_RIGS),  # these report no current
    # A RobStride's polls may feed its watchdog, so they are dropped with the commands, and its feedback pauses.
    ("watchdog", "emulated-robstride"),
}
LONG_FEEDBACK_TIMEOUT = {("firmware-watchdog", "emulated-robstride")}
EARLY = 0.25  # of the healthy run's length


def turning(override, value, share):
    def turn(start, healthy):
        live = start()
        live.session.advance(until_s=share * healthy["time"][-1])
        live.override(override, value)
        return live.wait()

    return turn


def finishing_early(start, healthy):
    live = start().until(EARLY * healthy["time"][-1])
    live.finish()
    return live.wait()


def changing(changes):
    return lambda start, _healthy: start(changes).wait()


def verdict_of(sabotaged, start, healthy):
    try:
        return sabotaged(start, healthy).verdict.value
    except FileError as error:
        # And not, say, a sabotage that is misspelt. A torque limit can be too low for a damped stop.
        causes = ("when the run is over", "too coarse for the limit", "but the axis allows at most")
        assert any(cause in str(error) for cause in causes)
        return "refused"


DRIVE_SABOTAGES = {
    "drive faults": turning("injected_fault", 1, EARLY),
    "drive loses power": turning("powered", 0, EARLY),
    "drive hears no commands": turning("deaf", 1, EARLY),
    "feedback freezes": turning("freezes_feedback", 1, EARLY),
    "feedback is frozen": turning("freezes_feedback", 1, 0),
    "feedback is delayed": turning("feedback_delay_s", 0.4, EARLY),
    "drive zeroes its setpoint": turning("ignores_setpoint", 1, 0),
}


def sabotages_for(healthy, rig):
    """Yield the name and the function of each sabotage that applies to that run's scenario."""
    plan = healthy.record.plan
    if any(axis.mode for axis in plan.axes.values()):
        yield from DRIVE_SABOTAGES.items()
        yield "rig clamps the torque away", changing({f"axes.{plan.axis_names[0]}.limits.torque": "0.0005 N*m"})
    # A scenario that schedules nothing, and has no world, defines no moment by which a run is too short.
    if plan.stimuli or "world.done" in plan.signals:
        yield "test finishes early", finishing_early
        yield "duration is cut", changing({"duration": f"{EARLY * healthy['time'][-1]:.3f} s"})
    if points := Document.read(healthy.path / "scenario.yaml").tree["policy"].get("points"):
        yield (
            "stimulus is zeroed",
            changing({"policy.points": [[time, f"0 {value.split()[1]}"] for time, value in points]}),
        )
    for index, fault in enumerate(plan.faults):
        yield f"{fault.name} starts after the run", changing({f"faults[{index}].start": "999 s"})
    if any(fault.limits_torque for fault in plan.faults) and rig not in IMPEDANCE_RIGS:  # their encoder applies it
        yield "drive ignores its torque limit", turning("ignores_limit", 1, 0)
    if any(fault.read_through for fault in plan.faults):
        yield "policy reads no feedback", changing({"policy.feedback_gain": "0"})


def cases():
    for name in shipped("scenario"):
        for rig in OWN_RIGS.get(name, DRIVER_RIGS):
            is_quick = rig == ODRIVE and name in ("lossy-link", "watchdog", "crossing")
            if (name, rig) not in DOES_NOT_PASS:
                yield pytest.param(name, rig, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "rig"), list(cases()))
def test_no_sabotaged_run_passes(lab, monkeypatch, tmp_path_factory, record_property, name, rig):
    sabotage.add_overrides(monkeypatch)
    timeout = {"axes.wheel.limits.readback_age": "0.7 s"} if (name, rig) in LONG_FEEDBACK_TIMEOUT else {}
    rig_file = lab.rig(rig, {"name": ODRIVE} | timeout)  # the name that the shipped manifest grants authority to

    def start(changes=None):
        # A stop that a dead drive cannot confirm locks the rig out, which would block the runs after it.
        monkeypatch.setenv("TWINRIG_STATE", str(tmp_path_factory.mktemp("state")))
        lab.runs = tmp_path_factory.mktemp("runs")  # likewise for a withdrawal in the ledger
        return lab.start(name, rig_file, changes=case | (changes or {}))

    case = prepare_cases(name, Options(rig_file, "lockstep"))[0].scenario.case
    healthy = start().wait()
    assert healthy.reasons == []
    verdicts = {label: verdict_of(sabotaged, start, healthy) for label, sabotaged in sabotages_for(healthy, rig)}
    record_property("verdicts", verdicts)
    assert not {label: verdict for label, verdict in verdicts.items() if verdict in ("pass", "blocked")}
