"""`sim` and the emulators keep what the rig says about a drive, and invent nothing."""

import numpy as np
import pytest

from support.lab import EMULATED_RIGS, ROOT, on_wheel, profile
from twinrig import FileError

STEP = profile("velocity", ("0.1 s", "0 rad/s"), ("0.1 s", "10 rad/s"))
TURN = profile("position", ("0.1 s", "0 rad"), ("0.1 s", "0.2 rad"))
# The twin and the emulated motor are one machine here, so that only the form differs.
SAME_MOTOR = on_wheel(emulator={})


def rms(values):
    return float(np.sqrt(np.mean(values**2)))


@pytest.mark.parametrize("rig", EMULATED_RIGS)
def test_sim_stays_close_to_lockstep(lab, rig):
    scenario = lab.scenario(policy=STEP, duration="0.6 s")
    sim, lockstep = (lab.run(scenario, lab.rig(rig, SAME_MOTOR), form) for form in ("sim", "lockstep"))
    assert (sim.verdict, lockstep.verdict) == ("pass", "pass")
    assert rms(sim["wheel.velocity"] - lockstep["wheel.velocity"]) < 0.6  # of a step of 10 rad/s
    assert np.mean(sim["wheel.age"] == 0) == pytest.approx(np.mean(lockstep["wheel.age"] == 0), abs=0.05)


def test_sim_uses_the_drives_own_gains(lab):
    rise = {"name": "rise", "rise_time": "wheel.position", "target": "0.2 rad", "between": ["0.1 s", "1 s"]}
    scenario, rises_s = lab.scenario(policy=TURN, measurements=[rise]), {}
    for kp in (0.3, 1.2):
        changes = SAME_MOTOR | on_wheel(kp=f"{kp} N*m/rad", kd="0.03 N*m*s/rad")
        runs = [
            lab.run(scenario, lab.rig("emulated-moteus", changes | on_wheel(twin__coulomb_friction="0 N*m")), form)
            for form in ("sim", "lockstep")
        ]
        rises_s[kp] = [run.result["measurements"][0]["value"] for run in runs]
        assert rises_s[kp][0] == pytest.approx(rises_s[kp][1], rel=0.15)
    assert rises_s[0.3][0] > 2 * rises_s[1.2][0]


def test_sim_keeps_the_feedback_rate(lab):
    run = lab.run(None, "emulated-vesc", "sim", on_wheel(feedback_rate="50 Hz"))
    assert np.mean(run["wheel.age"] == 0) == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("form", ["sim", "lockstep"])
def test_a_mode_that_the_drive_lacks_is_refused(lab, form):
    with pytest.raises(FileError, match="position mode, which its vesc lacks"):
        lab.run(lab.scenario(policy=TURN), "emulated-vesc", form)


def dbc_rig(lab, old="", new="", **changes):
    rig = lab.rig("emulated-dbc", on_wheel(**changes))
    text = (ROOT / "rigs" / "example-drive.dbc").read_text()
    assert old in text
    lab.write("example-drive.dbc", text.replace(old, new))
    return rig


@pytest.mark.parametrize("form", ["sim", "lockstep"])
def test_a_command_beyond_a_dbcs_range_is_recorded_as_a_clamp(lab, form):
    line = next(
        line for line in (ROOT / "rigs" / "example-drive.dbc").read_text().splitlines() if "SG_ Torque " in line
    )
    rig = dbc_rig(lab, line, line[: line.index("[")] + "[-0.02|0.02]" + line[line.index("]") + 1 :])
    run = lab.run(lab.scenario(policy=profile("torque", ("0 s", "0.05 N*m")), duration="0.2 s"), rig, form)
    assert run["wheel.sent.torque"][-1] == pytest.approx(0.02, abs=1e-3)
    assert run["wheel.clamped"].all() and run.result["clamps"]["wheel"]["ticks"] == 100


@pytest.mark.parametrize("form", ["sim", "lockstep"])
def test_a_torque_limit_that_is_never_sent_is_not_enforced(lab, form):
    rig = dbc_rig(lab, command__current_limit=None, limits__torque="0.1 N*m")
    run = lab.run(lab.scenario(policy=profile("velocity", ("0.1 s", "0 rad/s"), ("0.1 s", "30 rad/s"))), rig, form)
    assert np.isinf(run["wheel.sent.torque_limit"]).all()
    assert run.record.recorded["wheel.torque"].max() > 0.15


def test_a_sensor_signal_that_nothing_models_is_missing_and_not_zero(lab):
    sensor = {"kind": "lines", "link": "usb0", "axis": "wheel", "period": "20 ms"}
    changes = {"links.usb0": {"interface": "serial", "baudrate": 921600}}
    changes["sensors"] = {"housing": sensor | {"columns": [{"name": "pressure", "unit": "kPa"}]}}
    sealed = {"name": "sealed", "highest": "housing.pressure", "max": "3 kPa"}
    run = lab.run(lab.scenario(measurements=[sealed]), changes=changes)
    assert run.reason_codes == ["data_missing"] and np.isnan(run["housing.pressure"]).all()


@pytest.mark.slow
def test_the_frame_log_names_the_right_link_beyond_the_127th(lab):
    axis = {"driver": "direct", "watchdog": "100 ms", "limits": {"velocity": "60 rad/s", "torque": "0.4 N*m"}}
    rig = lab.rig("sim", {"axes": {f"a{n}": axis | {"twin": {"inertia": "4e-4 kg*m^2"}} for n in range(130)}})
    inputs = {
        "writes": {f"t{n}": "N*m" for n in range(130)},
        "connect": {f"t{n}": f"a{n}.command.torque" for n in range(130)},
    }
    lab.write("rest.py", "def policy(inputs, time_s):\n    return [0.0] * 130\n")
    policy = {"kind": "python", "function": "./rest.py:policy", "rate": "100 Hz", **inputs}
    run = lab.run(lab.scenario(policy=policy, checks=None, rate="100 Hz", duration="0.05 s"), rig, None)
    assert len(set(run.frames["link"].to_pylist())) == 130
