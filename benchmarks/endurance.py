"""The scenario of the long benchmarks: continuous faults, and every kind of check and measurement."""

from typing import Any

_STEADY = ["2 s", "9 s"]


def endurance_scenario(duration_s: float, *, judges_frames: bool) -> dict[str, Any]:
    """Return a 1 kHz scenario that lasts 10 s or more. Its frame checks pass only in virtual time."""
    speed, step = "wheel.velocity", {"target": "30 rad/s", "between": ["0 s", "9 s"]}
    faults = [
        {"kind": "packet_loss", "direction": "command", "probability": "5 %"},
        {"kind": "delay", "direction": "command", "delay": "6 ms", "start": "1 s", "duration": "0.3 s", "every": "7 s"},
        {"kind": "stale_frames", "direction": "feedback", "age": "20 ms", "duration": "0.2 s", "every": "3 s"},
        {"kind": "duplicate", "direction": "command", "probability": "10 %", "duration": "1 s", "every": "5 s"},
        {"kind": "noise", "signal": "velocity", "deviation": "0.2 rad/s", "duration": "0.1 s", "every": "0.5 s"},
    ]
    checks: list[dict[str, Any]] = [
        {"name": "bounded", "always": f"abs({speed}) <= 40 rad/s"},
        {"name": "forward", "never": f"{speed} < -5 rad/s"},
        {"name": "arrives", "eventually": f"{speed} >= 28 rad/s", "held_for": "2 s"},
        {"name": "turns", "finally": f"{speed} >= 25 rad/s"},
        {"name": "as-modelled", "follows_twin": speed, "band": "20 rad/s"},
        {
            "name": "recovers",
            "whenever": "fault.noise.active > 0",
            "then": f"{speed} >= 25 rad/s",
            "within": "2 s",
            "held_for": "100 ms",
            "between": ["0 s", f"{duration_s - 3} s"],
        },
    ]
    # The ODrive has no counter or checksum, so these checks tolerate any number of errors. Their cost is the same.
    setpoint, any_number = {"message": "0x6D"}, {"tolerate": 10**9}
    frames = {
        "cadence": {"message": "0x61", "period": ["50 ms", "150 ms"]},
        "steady": setpoint | {"jitter": "20 ms"},
        "answered": {"message": "0x69", "remote": True, "reply": "0x69", "latency": "50 ms"},
        "counted": setpoint | any_number | {"counter": "0|4@1"},
        "sealed": setpoint | any_number | {"checksum": {"signal": "56|8@1", "kind": "crc8", "polynomial": 0x1D}},
    }
    checks += [{"name": name, "frames": keys} for name, keys in frames.items() if judges_frames]
    measurements = [
        {"name": "midway", "value": speed, "at": "5 s"},
        {"name": "run-up", "time_from": f"{speed} > 5 rad/s", "to": f"{speed} > 25 rad/s"},
        {"name": "rise", "rise_time": speed, **step},
        {"name": "settling", "settling_time": speed, "band": "5 rad/s", **step},
        {"name": "overshoot", "overshoot": speed, **step},
        {"name": "slowest", "lowest": speed, "between": _STEADY},
        {"name": "usual", "percentile": speed, "rank": "99 %"},
        *({"name": kind, kind: speed} for kind in ("mean", "rms", "highest")),
    ]
    points = [["0 s", "0 rad/s"], ["1 s", "30 rad/s"]]
    return {
        "version": 1,
        "name": "endurance",
        "rate": "1000 Hz",
        "duration": f"{duration_s} s",
        "policy": {"kind": "profile", "axis": "wheel", "command": "velocity", "feedback_gain": 0.5, "points": points},
        "faults": faults,
        "checks": checks,
        "measurements": measurements,
    }
