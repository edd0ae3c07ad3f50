"""Faults of the clock, the policy, the actuator and the sensor, and the time windows of all faults."""

import numpy as np
import pytest

from support.lab import profile
from twinrig import FileError

FORMS = pytest.mark.parametrize("form", ["sim", "lockstep"])
RAMP = profile("velocity", ("0 s", "0 rad/s"), ("1 s", "20 rad/s"))
THERE_AND_BACK = profile("velocity", ("0 s", "0 rad/s"), ("0.5 s", "20 rad/s"), ("1 s", "0 rad/s"))
UNITS = {"position": "rad", "velocity": "rad/s", "torque": "N*m"}
MIDDLE = {"start": "0.2 s", "duration": "0.4 s"}
BIAS = {"kind": "bias", "offset": "1 rad/s"}


def run_with(lab, *faults, policy=RAMP, form="sim", **keys):
    # A fault is valid only if something reads its signal, and a check covers its window.
    checks = [{"name": name, "eventually": f"abs(wheel.seen.{name}) < 99 {unit}"} for name, unit in UNITS.items()]
    keys.setdefault("checks", [*checks, {"name": "sane", "always": "wheel.age >= 0 s"}])
    run = lab.run(lab.scenario(faults=list(faults), policy=policy, **keys), form=form)
    assert run.verdict == "pass", run.reasons
    return run


def clock_offset_s(run):
    return run["policy.time"] - run["time"]


def error(run, signal="velocity"):
    return run[f"wheel.seen.{signal}"] - run[f"wheel.{signal}"]


def faulted_ticks(run):
    return list(np.flatnonzero(error(run)))


def test_every_repeats_the_window(lab):
    run = run_with(lab, BIAS | {"start": "0.1 s", "duration": "20 ms", "every": "0.3 s"})
    assert faulted_ticks(run) == [*range(50, 60), *range(200, 210), *range(350, 360)]


def test_when_opens_the_window_one_tick_after_its_condition_is_true(lab):
    run = run_with(lab, BIAS | {"when": "wheel.velocity > 10 rad/s"}, policy=THERE_AND_BACK)
    assert faulted_ticks(run) == list(np.flatnonzero(run["wheel.velocity"] > 10) + 1)


@pytest.mark.parametrize("repeat", [False, True])
def test_when_with_a_duration_fires_once_unless_it_repeats(lab, repeat):
    window = {"when": "abs(wheel.command.velocity - 10 rad/s) < 0.5 rad/s", "duration": "10 ms", "repeat": repeat}
    run = run_with(lab, BIAS | window, policy=THERE_AND_BACK)
    assert faulted_ticks(run) == [*range(120, 125), *(range(370, 375) if repeat else ())]


def test_a_condition_that_is_never_true_makes_the_run_invalid(lab):
    run = lab.run(lab.scenario(faults=[BIAS | {"when": "wheel.velocity < -5 rad/s"}]), form="sim")
    assert (run.verdict, run.reason_codes) == ("invalid", ["fault_not_injected"])


@FORMS
def test_a_clock_offset_ends_with_its_window_and_a_clock_step_remains(lab, form):
    step = {"kind": "clock_step", "step": "-10 ms", "start": "0.7 s", "duration": "2 ms", "every": "0.2 s"}
    ramp = profile(
        "velocity", ("0 s", "0 rad/s"), ("0.978 s", "19.56 rad/s")
    )  # ends at the last time that the policy's clock reaches
    run = run_with(lab, {"kind": "clock_offset", "offset": "50 ms"} | MIDDLE, step, policy=ramp, form=form)
    expected = np.repeat([0, 0.05, 0, -0.01, -0.02], [100, 200, 50, 100, 50])
    assert clock_offset_s(run) == pytest.approx(expected, abs=1e-9)
    assert run["wheel.sent.velocity"] == pytest.approx(20 * (run["time"] + expected), abs=1e-4)


def test_drift_gives_an_offset_that_grows_with_the_square_of_time(lab):
    run = run_with(lab, {"kind": "clock_drift", "drift": "50 %/s"} | MIDDLE)
    assert clock_offset_s(run) == pytest.approx(0.25 * np.clip(run["time"] - 0.2, 0, 0.4) ** 2, abs=0.0021)


def test_clock_jitter_is_uniform_within_its_bounds(lab):
    errors_s = clock_offset_s(run_with(lab, {"kind": "clock_jitter", "jitter": "0.5 ms"}))
    assert 0.00049 < np.abs(errors_s).max() <= 0.0005
    assert (errors_s.mean(), errors_s.std()) == pytest.approx((0, 0.0005 / 3**0.5), abs=4e-5)


@FORMS
def test_a_stalled_policys_last_command_is_repeated(lab, form):
    run = run_with(lab, {"kind": "policy_stall"} | MIDDLE, form=form)
    assert run["wheel.command.age"].max() == pytest.approx(0.4)
    assert set(run["wheel.sent.velocity"][100:300]) == {run["wheel.sent.velocity"][99]}
    assert clock_offset_s(run)[300:] == pytest.approx(0, abs=1e-9)


def test_a_slowed_policy_runs_in_the_requested_fraction_of_ticks(lab):
    run = run_with(lab, {"kind": "policy_rate", "share": "10 %"} | MIDDLE)
    assert list(np.flatnonzero(run["wheel.command.age"][100:300] == 0)) == list(range(9, 200, 10))
    assert run.result["faults"][0]["dose"]["delivered"] == pytest.approx(50)


@FORMS
def test_a_restarted_policy_pauses_and_then_starts_from_time_zero(lab, form):
    ramp = profile("velocity", ("0 s", "0 rad/s"), ("0.5 s", "10 rad/s"))
    run = run_with(lab, {"kind": "policy_restart", "start": "0.5 s", "downtime": "0.1 s"}, policy=ramp, form=form)
    assert run["wheel.command.age"].max() == pytest.approx(0.1)
    assert list(run["wheel.sent.velocity"][300:]) == pytest.approx(list(run["wheel.sent.velocity"][:200]))


@FORMS
def test_a_restarted_drive_reboots_and_is_not_driven_again(lab, form):
    restart = {"kind": "drive_restart", "when": "wheel.velocity > 5 rad/s", "duration": "10 ms"}
    run = run_with(lab, restart, form=form, expect=[{"event": "reboot", "after": "0.25 s"}])
    assert (run.result["faults"][0]["eligible"], run.result["faults"][0]["applied"]) == (1, 1)
    assert run["wheel.events.reboot"][-1] == 1 and run["wheel.velocity"].max() < 7


@FORMS
def test_a_rate_limit_bounds_the_slope_and_reports_the_time_at_the_limit(lab, form):
    policy = profile("velocity", ("0 s", "20 rad/s"), ("1 s", "20 rad/s"))
    run = run_with(lab, {"kind": "rate_limit", "rate": "50 rad/s^2"}, policy=policy, form=form)
    assert run["wheel.sent.velocity"] == pytest.approx(np.minimum(50 * (run["time"] + 0.002), 20), abs=1e-4)
    assert run.result["faults"][0]["bound_s"] == pytest.approx(0.4, abs=0.003)


@FORMS
def test_a_dead_zone_zeroes_small_commands_of_either_sign(lab, form):
    policy = profile("torque", ("0 s", "-0.03 N*m"), ("1 s", "0.03 N*m"))
    run = run_with(lab, {"kind": "dead_zone", "width": "0.01 N*m"}, policy=policy, form=form)
    expected = np.interp(run["time"], [0, 1 / 3, 2 / 3, 1], [-0.02, 0, 0, 0.02])
    assert run["wheel.sent.torque"] == pytest.approx(expected, abs=1e-7)


@FORMS
def test_backlash_loses_its_width_at_a_reversal(lab, form):
    policy = profile("position", ("0 s", "0 rad"), ("0.5 s", "1 rad"), ("1 s", "0 rad"))
    run = run_with(lab, {"kind": "backlash", "width": "0.2 rad"}, policy=policy, form=form)
    expected = np.interp(run["time"], [0.05, 0.5, 0.6, 1], [0, 0.9, 0.9, 0.1])
    assert run["wheel.sent.position"] == pytest.approx(expected, abs=1e-4)


@FORMS
def test_gain_scales_the_command_but_not_beyond_the_rigs_limit(lab, form):
    run = run_with(lab, {"kind": "gain", "factor": "80 %"}, form=form)
    assert run["wheel.sent.velocity"] == pytest.approx(0.8 * run["wheel.command.velocity"], abs=1e-4)
    policy = profile("torque", ("0 s", "0.1 N*m"), ("20 ms", "0.1 N*m"))
    run = run_with(lab, {"kind": "gain", "factor": 10}, policy=policy, form=form, duration="20 ms")
    assert run["wheel.sent.torque"] == pytest.approx(0.4)


@FORMS
def test_a_hot_motor_is_derated_to_its_continuous_torque(lab, form):
    derating = {"kind": "thermal_derating", "torque": "0.015 N*m", "time_constant": "0.5 s"}
    policy = profile("torque", ("0 s", "0.03 N*m"), ("1 s", "0.03 N*m"))
    run = run_with(lab, derating, policy=policy, form=form)
    assert run["time"][run["wheel.sent.torque"] < 0.029][0] == pytest.approx(-0.5 * np.log(1 - 1 / 4), abs=0.03)
    assert run["wheel.torque"][250:].mean() == pytest.approx(0.015, abs=0.002)


def test_derating_lowers_the_drives_own_limit_and_restores_it(lab):
    derating = {"kind": "thermal_derating", "torque": "0.01 N*m", "time_constant": "0.2 s", "duration": "0.6 s"}
    live = lab.start(lab.scenario(faults=[derating], policy=RAMP))
    assert live.until(0.3).emulator("firmware.torque_limit") < 0.1
    assert live.until(0.7).emulator("firmware.torque_limit") == pytest.approx(0.4)


@FORMS
def test_noise_is_white_and_independent_of_other_faults(lab, form):
    noise = {"kind": "noise", "deviation": "0.5 rad/s"}
    alone = error(run_with(lab, noise, form=form))
    assert (alone.mean(), alone.std()) == pytest.approx((0, 0.5), abs=0.07)
    assert abs(np.corrcoef(alone[1:], alone[:-1])[0, 1]) < 0.15
    other = {"kind": "noise", "name": "other", "signal": "position", "deviation": "1 deg"}
    run = run_with(lab, other, BIAS, noise, form=form)
    assert error(run) == pytest.approx(alone + 1)
    assert error(run, "position").std() == pytest.approx(np.radians(1), rel=0.15)


@FORMS
def test_quantisation_rounds_to_the_nearest_step(lab, form):
    run = run_with(lab, {"kind": "quantisation", "signal": "position", "step": "0.25 rad"}, form=form)
    assert run["wheel.seen.position"] == pytest.approx(0.25 * np.round(run["wheel.position"] / 0.25))


@pytest.mark.parametrize("reads", ["last", "zero", "nan"])
def test_a_dropout_replaces_the_requested_fraction_of_samples(lab, reads):
    dropout = {"kind": "dropout", "signal": "position", "probability": "30 %", "reads": reads, "start": "0.2 s"}
    run = run_with(lab, dropout)
    missing, seen = np.flatnonzero(error(run, "position")), run["wheel.seen.position"]
    assert len(missing) == run.result["faults"][0]["applied"] == pytest.approx(120, abs=30)
    np.testing.assert_array_equal(seen[missing], {"last": seen[missing - 1], "zero": 0, "nan": np.nan}[reads])


@FORMS
def test_a_stuck_sensor_shows_its_last_value_or_a_given_one(lab, form):
    given = {"kind": "stuck", "name": "given", "signal": "torque", "value": "0.3 N*m"}
    run = run_with(lab, {"kind": "stuck"} | MIDDLE, given, form=form)
    assert set(run["wheel.seen.velocity"][100:300]) == {run["wheel.velocity"][99]}
    assert faulted_ticks(run) == list(range(100, 300))
    assert set(run["wheel.seen.torque"]) == {0.3}


@FORMS
@pytest.mark.parametrize(("ticks", "slack"), [(20, 0), (126, 0), (127, 1), (300, 1)])
def test_stale_state_equals_earlier_feedback(lab, form, ticks, slack):
    run = run_with(lab, {"kind": "stale_state", "signal": "position", "age": f"{2 * ticks} ms"}, form=form)
    later = np.arange(ticks + 50, 500)
    sampled = [np.flatnonzero(run["wheel.position"] == seen)[0] for seen in run["wheel.seen.position"][later]]
    assert np.abs(later - sampled - ticks).max() == slack


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"kind": "noise", "signal": "position", "deviation": "1 rad/s"}, "deviation.*does not convert to rad"),
        ({"kind": "quantisation", "step": "-10 rpm"}, "step is -10 rpm.*0 or more"),
        ({"kind": "stuck", "value": 3}, "value.*needs a unit"),
        ({"kind": "dead_zone", "width": "1 V"}, "width.*selects the setpoint"),
        ({"kind": "rate_limit", "rate": "-1 N*m/s"}, "rate.*more than 0"),
        ({"kind": "drive_restart", "action": "unplug"}, "action.*unplug"),
        (BIAS | {"every": "1 s"}, "needs a `duration`"),
        (BIAS | {"repeat": True}, "only with `when`"),
    ],
)
def test_an_error_names_the_bad_key(lab, bad, words):
    with pytest.raises(FileError, match=words):
        run_with(lab, bad)
