"""Independent sensors, and their use as an axis's reference sensor."""

import pytest

from support.lab import ROOT, cruise, frames_with_id, profile
from twinrig import FileError

SLIPPING = {"axes.wheel.emulator.encoder_slip": "25 %"}
HOLDS = [{"name": "holds", "finally": "abs(wheel.velocity - 20 rad/s) <= 1.5 rad/s"}]
LINES = {"kind": "lines", "link": "usb0", "period": "2 ms", "columns": [{"name": "position", "unit": "deg"}]}


def rig_with(lab, sensor=LINES, is_reference=True):
    changes = {"links.usb0": {"interface": "serial", "baudrate": 921600}, "sensors.encoder": sensor}
    return lab.rig(changes=changes | ({"axes.wheel.truth": "encoder"} if is_reference else {}))


def test_a_slipping_encoder_passes_on_its_own_feedback_and_fails_on_the_reference_sensor(lab):
    scenario = lab.scenario(checks=HOLDS)
    assert lab.run(scenario, changes=SLIPPING).verdict == "pass"
    assert lab.run(scenario, rig_with(lab)).verdict == "pass"
    run = lab.run(scenario, rig_with(lab), changes=SLIPPING)
    assert run.verdict == "fail"
    assert run["wheel.velocity"][-50:].mean() == pytest.approx(20 / 0.75, abs=0.5)
    assert run["wheel.drive.velocity"][-1] == run["wheel.seen.velocity"][-1] == pytest.approx(20, abs=0.5)


def test_limits_use_the_reference_sensor(lab):
    run = lab.run(lab.scenario(policy=cruise("50 rad/s")), rig_with(lab), changes=SLIPPING)
    assert (run.verdict, "velocity is 6" in run.reasons[0]) == ("aborted", True)


def test_a_stop_is_confirmed_by_the_reference_sensor(lab):
    stuck_encoder = {"axes.wheel.emulator.encoder_slip": "100 %", "axes.wheel.stop.method": "coast"}
    push = lab.scenario(policy=profile("torque", ("0 s", "0.03 N*m")), duration="0.5 s")
    took_s = [
        lab.run(push, rig, changes=stuck_encoder).result["stop"]["axes"]["wheel"]["took_s"]
        for rig in (lab.rig(), rig_with(lab))
    ]
    assert took_s[0] < 0.15 < 0.4 < took_s[1]


def test_the_drive_and_the_reference_sensor_share_the_starting_origin(lab):
    move = lab.scenario(policy=profile("position", ("0 s", "0 rad"), ("0.4 s", "5 rad")))
    run = lab.run(move, rig_with(lab), changes={"axes.wheel.emulator.position": "7 rad"})
    assert [run[f"{name}.position"][-1] for name in ("wheel", "wheel.drive", "encoder")] == pytest.approx(
        [5, 5, 12], abs=0.05
    )


def test_a_silent_reference_sensor_aborts_and_any_other_silent_sensor_invalidates(lab):
    checks = [{"name": "near", "always": "encoder.position < 100 rad"}]
    for is_reference, verdict in ((True, "aborted"), (False, "invalid")):
        live = lab.start(lab.scenario(checks=checks), rig_with(lab, is_reference=is_reference)).until(0.5)
        live.session.instance["encoder:emulator.pace:state.next_s"] = 1e9
        assert live.wait().verdict == verdict


def test_a_sensor_that_never_sends_blocks(lab):
    prepared = lab.prepare(rig=rig_with(lab))
    prepared.graph.program.set("encoder:emulator.pace:state.next_s", 1e9)
    run = prepared.start().wait()
    assert run.verdict == "blocked" and run.reasons[0].startswith("encoder:") and "sample" in run.reasons[0]


@pytest.mark.parametrize("form", ["sim", "lockstep"])
def test_a_dbc_sensor_shares_the_drives_bus_and_is_never_written_to(lab, form):
    lab.write("cell.dbc", (ROOT / "tests/graph/torque_cell.dbc").read_text())
    sensor = {"kind": "dbc", "link": "can0", "file": "cell.dbc", "signals": {"torque": "Cell.Torque"}}
    checks = [
        {"name": "agrees", "always": "abs(encoder.torque - wheel.torque) < 0.01 N*m", "between": ["0.5 s", "1 s"]}
    ]
    run = lab.run(lab.scenario(checks=checks), rig_with(lab, sensor, is_reference=False), form)
    assert run.reasons == []
    assert {frame["direction"] for frame in frames_with_id(run, 0x500)} == {"feedback"}


def test_a_reference_sensor_must_measure_the_shaft(lab):
    with pytest.raises(FileError, match="must have a signal called position"):
        lab.prepare(rig=rig_with(lab, LINES | {"columns": [{"name": "angle", "unit": "deg"}]}))


def test_an_uncoupled_reference_sensor_neither_passes_nor_confirms_a_stop_early(lab):
    prepared = lab.prepare(
        lab.scenario(policy=cruise("40 rad/s")), rig_with(lab), changes={"axes.wheel.stop.method": "coast"}
    )
    program = prepared.graph.program
    (step,) = (step for step in program._steps if step.label == "encoder:emulator.send")
    step.rows[: len(step.block.reads)] = [program.row(program.set("uncoupled", 0.0))] * len(step.block.reads)
    session = prepared.start().session
    run = session.wait()
    assert (run.verdict, run.reason_codes[0]) == ("aborted", "axis_tripped")
    assert "encoder" in run.reasons[0] and "drive reports" in run.reasons[0]
    assert abs(session.instance["wheel:emulator.motor.true_velocity"]) < 1
