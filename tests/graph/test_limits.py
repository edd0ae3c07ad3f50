"""The rig's limits on commands and on feedback."""

import numpy as np
import pytest

from support.lab import EXAMPLES, cruise, profile
from twinrig.config.document import Document
from twinrig.graph.axis.wiring import braking_deceleration
from twinrig.schema.rig import load_rig


def last_setpoint_s(run):
    return max(frame["time"] for frame in run.frames.to_pylist() if frame["role"] == "setpoint")


def first_stop_s(run):
    return min(frame["time"] for frame in run.frames.to_pylist() if frame["role"] == "stop" and frame["time"] >= 0)


@pytest.mark.parametrize(("commanded", "clamped"), [(0.399, False), (0.4, False), (0.401, True), (-9.0, True)])
def test_a_command_is_clamped_only_beyond_the_limit_and_that_is_recorded(lab, commanded, clamped):
    run = lab.run(lab.scenario(policy=profile("torque", ("0 s", f"{commanded} N*m")), duration="20 ms"))
    assert run["wheel.command.torque"] == pytest.approx(commanded)
    assert run["wheel.sent.torque"] == pytest.approx(np.clip(commanded, -0.4, 0.4))
    assert run.result["clamps"] == ({"wheel": {"ticks": 10, "first_at_s": 0.0}} if clamped else {})
    assert any("clamped" in note for note in run.result["notes"]) == clamped


def test_no_fault_raises_a_limit(lab):
    run = lab.run(lab.scenario(faults=[{"kind": "saturation", "torque": "5 N*m"}]))
    assert run["wheel.sent.torque_limit"].max() == pytest.approx(0.4)
    assert run.verdict == "invalid"


def test_overspeed_stops_in_the_tick_that_shows_it(lab):
    live = lab.start().until(0.5)
    live.override("asked.load_torque", 0.6)
    live.session.advance()
    live.override("asked.load_torque", 0)
    run = live.wait()
    assert list(run["wheel.velocity"] > 60).index(True) == run.signals.rows - 1
    assert last_setpoint_s(run) < first_stop_s(run) == run["time"][-1]


def test_limits_use_the_real_feedback_while_the_policy_gets_stale_frames(lab):
    stale = {"kind": "stale_frames", "direction": "feedback", "age": "1 s"}
    live = lab.start(lab.scenario(faults=[stale])).until(0.5)
    live.override("asked.load_torque", 0.6)
    live.session.advance()
    assert abs(live.read("wheel.seen.velocity")) < 1
    live.override("asked.load_torque", 0)
    assert "velocity is" in live.wait().reasons[0]


@pytest.mark.parametrize("form", ["sim", "lockstep"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_position_limit_allows_for_braking(lab, form, sign):
    scenario = lab.scenario(policy=cruise(f"{40 * sign} rad/s"))
    live = lab.start(scenario, form=form, changes={"axes.wheel.limits.position": ["-12 rad", "12 rad"]})
    run = live.wait()
    assert run.verdict == "aborted"
    assert "plus braking distance" in run.reasons[0]
    assert 10 < sign * live.emulator("motor.position") < 12


def test_a_position_command_is_clamped_to_the_limits(lab):
    scenario = lab.scenario(policy=profile("position", ("0 s", "100 rad")), duration="10 ms")
    run = lab.run(scenario, changes={"axes.wheel.limits.position": ["-12 rad", "12 rad"]})
    assert run["wheel.sent.position"] == pytest.approx(12)


def test_overheating_aborts(lab):
    changes = {"axes.wheel.limits.temperature": "40 degC", "axes.wheel.emulator.heating": "5000 K/s"}
    run = lab.run(changes=changes)
    assert run.verdict == "aborted"
    assert "temperature" in run.reasons[0]
    assert run["wheel.temperature"][-1] > 40 >= run["wheel.temperature"][-2]


@pytest.mark.parametrize(("volts", "verdict"), [(19.9, "aborted"), (20.1, "pass"), (27.9, "pass"), (28.1, "aborted")])
def test_the_bus_voltage_must_stay_in_range(lab, volts, verdict):
    live = lab.start(changes={"axes.wheel.limits.bus_voltage": ["20 V", "28 V"]}).until(0.2)
    live.override("bus_voltage", volts)
    assert live.wait().verdict == verdict


@pytest.mark.parametrize(
    ("limit", "expected"),
    [({"bus_voltage": ["40 V", "50 V"]}, "bus voltage is 24 V"), ({"position": ["1 rad", "2 rad"]}, "position")],
)
def test_a_limit_that_is_violated_from_the_start_blocks(lab, limit, expected):
    live = lab.start(changes={f"axes.wheel.limits.{key}": value for key, value in limit.items()})
    run = live.wait()
    assert (run.verdict, expected in run.reasons[0]) == ("blocked", True), run.reasons
    assert live.emulator("firmware.watchdog_trips") == 0  # it was never enabled


def test_torque_beyond_the_limit_aborts(lab):
    live = lab.start().until(0.5)
    live.override("motor.torque", 50)  # as a shorted phase would read
    assert "torque is" in live.wait().reasons[0]


def test_a_command_that_is_too_old_aborts(lab):
    stalled = {"kind": "clock_skew", "skew": "-100 %", "start": "0.4 s"}
    run = lab.run(lab.scenario(faults=[stalled]), changes={"axes.wheel.limits.command_age": "50 ms"})
    assert "command_age" in run.reasons[0]
    assert run["wheel.command.age"][-1] == pytest.approx(0.052, abs=0.0021)


@pytest.mark.parametrize("value", ["math.nan", "math.inf", "1.0 / (clock.time_s - clock.time_s)"])
def test_a_command_that_is_not_finite_never_reaches_the_wire(lab, value):
    lab.write(
        "bad.py",
        "import math, twinrig\n"
        "@twinrig.policy(writes={'torque': 'N*m'}, connect={'torque': 'wheel.command.torque'})\n"
        "def bad(inputs, outputs, parameters, state, clock):\n"
        f"    outputs.torque = {value} if clock.time_s > 0.1 else 0.02\n",
    )
    run = lab.run(lab.scenario(policy={"kind": "./bad.py:bad"}))
    assert "not a finite number" in run.reasons[0]
    assert np.isfinite(run["wheel.sent.torque"]).all()


@pytest.mark.parametrize(("method", "brakes"), [("brake", True), ("coast", False)])
def test_the_stop_method_selects_braking_or_coasting(lab, method, brakes):
    run = lab.run(changes={"axes.wheel.stop.method": method})
    assert (run.result["stop"]["axes"]["wheel"]["took_s"] < 0.3) == brakes
    assert run.verdict == "pass"


def test_the_stop_bypasses_a_total_blackout(lab):
    blackout = {"kind": "packet_loss", "direction": "command", "probability": "100 %", "start": "0.95 s"}
    live = lab.start(lab.scenario(faults=[blackout]))
    assert live.wait().verdict == "pass"
    assert (live.emulator("firmware.enabled"), live.emulator("firmware.watchdog_trips")) == (0, 1)


def test_the_stop_is_repeated_until_the_drive_receives_it(lab):
    waived = {"axes.wheel.watchdog_waiver": "none", "axes.wheel.emulator.watchdog": "0 s"}
    live = lab.start(changes=waived | {"axes.wheel.stop.method": "coast"}).until(0.99)
    live.override("deaf", 1)
    live.session.advance()
    live.session.instance.run(150)
    assert live.emulator("firmware.enabled")
    live.override("deaf", 0)
    assert live.wait().result["stop"]["confirmed"]
    assert not live.emulator("firmware.enabled")


def test_a_shaft_that_keeps_turning_is_not_a_confirmed_stop(lab):
    live = lab.start(changes={"axes.wheel.stop.rest_within": "1 s"}).until(0.9)
    live.override("asked.load_torque", 0.02)
    run = live.wait()
    assert run.verdict == "aborted"
    assert run.reason_codes[0] == "stop_not_confirmed" and "at rest" in run.reasons[0]


def test_a_limited_value_that_is_no_longer_reported_aborts(lab):
    live = lab.start(lab.scenario(duration="3 s"), changes={"axes.wheel.limits.bus_voltage": ["20 V", "28 V"]}).until(
        0.2
    )
    live.session.instance["wheel:encode:state.slow_poll_s"] = 1e9  # so only motion and torque are reported
    run = live.wait()
    assert (run.verdict, run.reason_codes) == ("aborted", ["axis_tripped"])
    assert "bus voltage" in run.reasons[0]
    assert run["time"][-1] == pytest.approx(1.2, abs=0.05)


def test_two_axes_that_trip_in_one_tick_both_coast(lab):
    limits = {"axes.wheel.limits.bus_voltage": ["10 V", "30 V"]}
    wheel = Document.read(lab.rig(changes=limits)).tree["axes"]["wheel"]
    rig = lab.rig(changes=limits | {"axes.other": wheel | {"node": 4}})
    lab.write("both.py", "def policy(inputs, time_s):\n    return {'wheel': 20.0, 'other': 20.0}\n")
    policy = {"kind": "python", "function": "./both.py:policy", "rate": "50 Hz"}
    policy["writes"] = dict.fromkeys(("wheel", "other"), "rad/s")
    policy["connect"] = {axis: f"{axis}.command.velocity" for axis in policy["writes"]}
    live = lab.start(lab.scenario(policy=policy, rate="100 Hz"), rig).until(0.5)
    for axis in policy["writes"]:
        live.override("bus_voltage", 40, axis)
    run = live.wait()
    assert run.reason_codes == ["axis_tripped"]
    for axis in policy["writes"]:
        assert not run.record.recorded[f"{axis}.sent.enabled"][run.signals.rows + 1 :].any()


def test_a_drive_that_faults_while_it_is_braked_aborts_the_run(lab):
    live = lab.start()
    live.session.advance()
    live.override("injected_fault", 1)
    run = live.wait()
    assert (run.verdict, run.reason_codes, run.result["stop"]["confirmed"]) == ("aborted", ["fault_during_stop"], True)


def test_on_a_bench_a_lighter_twin_does_not_loosen_the_position_guard():
    def deceleration(*values):
        return braking_deceleration(load_rig(EXAMPLES / "bench.rig.yaml", test_values=values), "wheel")

    assert deceleration("axes.wheel.twin.inertia=1e-9 kg*m^2") == deceleration()
    assert deceleration("axes.wheel.twin.inertia=1 kg*m^2") < deceleration() / 100
