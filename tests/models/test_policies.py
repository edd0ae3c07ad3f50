"""Profiles, inputs and PID."""

import numpy as np
import pytest

from twinrig import FileError


def command(lab, rate="500 Hz", duration="1 s", **shape):
    policy = {"kind": "profile", "axis": "wheel", "command": "velocity", **shape}
    run = lab.run(lab.scenario(policy=policy, rate=rate, duration=duration), "sim", None)
    return run["time"], run["wheel.command.velocity"]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ({"step": {"at": "0.25 s", "from": "1 rad/s", "to": "5 rad/s"}}, lambda t: np.where(t < 0.25, 1, 5)),
        ({"ramp": {"start": "0.2 s", "duration": "0.5 s", "to": "5 rad/s"}}, lambda t: np.clip(10 * (t - 0.2), 0, 5)),
        (
            {"sine": {"amplitude": "2 rad/s", "offset": "3 rad/s", "frequency": "4 Hz"}},
            lambda t: 3 + 2 * np.sin(8 * np.pi * t),
        ),
        (
            {"chirp": {"amplitude": "2 rad/s", "from": "1 Hz", "to": "9 Hz", "duration": "0.8 s"}},
            lambda t: np.where(t <= 0.8, 2 * np.sin(2 * np.pi * (t + 5 * t**2)), 0),
        ),
    ],
    ids=["step", "ramp", "sine", "chirp"],
)
def test_each_waveform_matches_its_formula(lab, shape, expected):
    time_s, sent = command(lab, **shape)
    assert sent == pytest.approx(expected(time_s), abs=1e-9)


def test_a_prbs_is_of_maximal_length_and_repeats(lab):
    _, sent = command(lab, duration="8.2 s", prbs={"amplitude": "1 rad/s", "bit": "4 ms"})
    bits = sent[1::2]
    assert list(bits[:1023]) == list(bits[1023:2046])
    assert {round(float(bits[:1023] @ np.roll(bits[:1023], lag))) for lag in (1, 2, 7, 341, 500)} == {-1}


@pytest.mark.parametrize(
    ("saved", "keys"),
    [
        (b"time [s],speed [rad/s]\n0,0\n0.5,2.5\n", {}),
        (b"0,0\n500,2.5", {"time_unit": "ms", "unit": "rad/s"}),
        (
            b"\xef\xbb\xbfMy test;;\r\n\r\nNote;Time (ms);Speed (rad/s)\r\na;0;0\r\nb;500;2,5\r\n;;\r\n",
            {"time": "time", "value": "speed"},
        ),
        ('"t [s]"\t"w [rad/s]"\n0\t0\n5e-1\t 2.5 \n'.encode("utf-16"), {}),
    ],
    ids=["clean", "no-header", "german-spreadsheet", "utf-16-tabs"],
)
def test_csv_files_are_read_as_spreadsheets_save_them(lab, saved, keys):
    (lab.folder / "w.csv").write_bytes(saved)
    time_s, sent = command(lab, csv={"file": "w.csv", **keys})
    assert sent == pytest.approx(np.minimum(5 * time_s, 2.5))


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ("t,w\n0,0\n", "needs `time_unit`"),
        ("t [s],w [Hz]\n0,0\n", "does not convert"),
        ("t [s],w [rpm]\n0,0\n1,oops\n2,2", r"w\.csv:3"),
        ("t [s],w [rpm]\n0,oops\n1,1\n", r"w\.csv:2"),
        ("t [s],w [rpm]\n1,0\n0,0\n", "earlier"),
        ("t [s];w [rpm]\n0;1,500\n", "thousands"),
        ("t [s];w [rpm]\n0;0,5\n1;1.250\n", "thousands"),
        (",t [s],w [rpm]\n0,0,5\n1,1,5\n", "name two of the columns"),
        ("t [s],w [rpm]\n,5\n1,5\n", "empty cell"),
        ("t [s],w [rpm]\n1700000000,5\n", "when the run is over"),
        ("t [s],w [rpm]\n0,0\n1,2,5\n", "more cells"),
    ],
)
def test_an_ambiguous_or_damaged_csv_is_refused(lab, saved, words):
    lab.write("w.csv", saved)
    with pytest.raises(FileError, match=words):
        command(lab, csv={"file": "w.csv"})


PID = {"kind": "pid", "axis": "wheel", "controls": "velocity", "kp": "0.01 N*m*s/rad"}


def test_p_control_leaves_the_expected_steady_state_error_and_pi_control_removes_it(lab):
    proportional = lab.run(lab.scenario(policy=PID | {"setpoint": "20 rad/s"}), "sim", None)
    assert proportional["wheel.velocity"][-1] == pytest.approx((0.01 * 20 - 0.01) / (0.01 + 2e-4), rel=1e-4)
    keys = {"setpoint": "inputs.speed", "ki": "0.1 N*m/rad", "limit": "0.05 N*m"}
    run = lab.run(
        lab.scenario(policy=PID | keys, inputs={"speed": {"step": {"at": "0.1 s", "to": "20 rad/s"}}}), "sim", None
    )
    assert run["wheel.velocity"][-1] == pytest.approx(20, abs=0.02)
    assert run["wheel.command.torque"].max() == 0.05
    assert run["wheel.velocity"].max() < 22  # without anti-windup the overshoot would be much larger


def test_the_derivative_term_acts_on_the_measurement(lab):
    keys = {"controls": "position", "setpoint": "1 rad", "kp": "0.2 N*m/rad", "kd": "0.02 N*m*s/rad"}
    run = lab.run(lab.scenario(policy=PID | keys), "sim", None)
    position = run["wheel.seen.position"]
    assert run["wheel.command.torque"] == pytest.approx(
        0.2 * (1 - position) - 0.02 * np.diff(position, prepend=0) / 0.002
    )


@pytest.mark.parametrize(
    ("keys", "words"), [({"kp": "1 N*m/rad"}, "policy.kp"), ({"setpoint": "inputs.x"}, "not a signal")]
)
def test_bad_pid_keys_are_refused(lab, keys, words):
    with pytest.raises(FileError, match=words):
        lab.prepare(lab.scenario(policy=PID | {"setpoint": "1 rad/s"} | keys))


def test_a_stimulus_or_fault_with_no_possible_effect_is_refused_or_invalid(lab):
    with pytest.raises(FileError, match="too fast"):
        command(lab, sine={"amplitude": "1 rad/s", "frequency": "250 Hz"})
    lab.write("w.csv", "t [ms],w [rpm]\n0,5\n")
    with pytest.raises(FileError, match="header of"):
        command(lab, csv={"file": "w.csv", "unit": "rad/s"})
    holding = PID | {"setpoint": "5 rad/s"}
    with pytest.raises(FileError, match="nothing commands that"):
        lab.prepare(lab.scenario(policy=holding, faults=[{"kind": "rate_limit", "rate": "1 rad/s"}]))
    faults = [
        {"kind": "stuck", "signal": signal, "name": signal, "start": "0.5 s"} for signal in ("position", "velocity")
    ]
    run = lab.run(lab.scenario(policy=holding, faults=faults))
    assert run.reason_codes == ["fault_no_effect"] and "fault position " in run.reasons[0]
