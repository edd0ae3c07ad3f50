"""A track, for a terminal."""

from collections.abc import Mapping
from typing import Any

from twinrig.files.columns import aligned
from twinrig.files.units import show

_NOTABLE_EXTRAPOLATION = 0.25


def describe_alarm(alarm: Mapping[str, Any]) -> str:
    return (
        f"{alarm['kind']} at {alarm['data_time_s']:.2f} s of {alarm['data']}: no parameter values explain "
        f"{alarm['signal']}, whose error is {alarm['statistic']:.2f} times that allowed"
    )


def describe_track(track: Mapping[str, Any]) -> str:
    state = "ALARM" if track["alarms"] else "DRIFT" if track["drifted"] else "QUIET"
    lines = [f"{state} track of {track['name']}, form {track['form']} ({track['source']})"]
    lines += [f"  alarm     {describe_alarm(alarm)}" for alarm in track["alarms"]]
    lines += [f"  data      {data['name']}: {data['duration_s']:.4g} s, {data['source']}" for data in track["data"]]
    rows = [
        [name, show(about["median"], about["unit"]), _interval(about), _interval(about["posterior"]), _drift(about)]
        for name, about in track["parameters"].items()
    ]
    lines += ["", *aligned([["parameter", "at the end", "95% interval", "posterior's", ""], *rows]), ""]
    lines.append(
        f"  error     at worst {track['statistic']:.2f} of that allowed, for {100 * track['false_alarms']:g}% false "
        "alarms a run"
    )
    if track["extrapolation"] >= _NOTABLE_EXTRAPOLATION:
        lines.append(
            f"  note      {track['extrapolation']:.0%} of it lies beyond the fitted data, where more error is allowed."
        )
    if track["alarms"]:
        lines.append("  note      The twin's form no longer fits, so do not trust these values.")
    elif track["drifted"]:
        lines.append("  note      The twin's form still fits. Calibrate again.")
    return "\n".join(lines)


def _interval(about: Mapping[str, Any]) -> str:
    return f"{about['low']:.4g} to {about['high']:.4g}"


def _drift(about: Mapping[str, Any]) -> str:
    if about["left_at_s"] is not None:
        return f"drifted, since {about['left_at_s']:.2f} s"
    return f"outside for {about['outside_s']:.3g} s, and back" if about["outside_s"] else ""
