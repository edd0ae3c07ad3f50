"""A suggested manoeuvre as the text of a scenario file.

A suggestion, for a terminal.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from twinrig.calibration.design.search import Candidate
from twinrig.config.document import Document
from twinrig.config.units import show
from twinrig.graph.build import build_graph
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import scenario_from
from twinrig.util.errors import FileError
from twinrig.util.tables import aligned

HEADING = "# Written by `twinrig suggest`, which may replace it. Delete this line to keep it."
_RATES_HZ = (500.0, 200.0, 100.0, 50.0)
_CHECKED_SHARE = 0.95  # of the speed limit
_START_SHARE = 0.05  # of the room to the nearer position limit

_RANKS_SHOWN = 8


def _tree(
    name: str, axis: str, command: str, rate_hz: float, duration_s: float, wave: dict[str, Any]
) -> dict[str, Any]:
    policy = {"kind": "profile", "axis": axis, "command": command, **wave}
    return {"version": 1, "name": name, "rate": f"{rate_hz:g} Hz", "duration": f"{duration_s:g} s", "policy": policy}


def fastest_rate_hz(rig: Rig, axis: str, wanted_hz: float | None) -> float:
    """That the rig accepts. Raises FileError."""
    command = min(rig.axes[axis].modes).name.lower()
    still = {"points": [["0 s", {"torque": "0 N*m", "velocity": "0 rad/s"}.get(command, "0 rad")]]}
    for rate_hz in [wanted_hz] if wanted_hz else _RATES_HZ:
        try:
            draft = Document(Path("the suggested scenario"), _tree("trial", axis, command, rate_hz, 1.0, still))
            build_graph(scenario_from(draft), rig)
        except FileError as error:
            refusal = error
        else:
            return rate_hz
    raise refusal


def scenario_text(best: Candidate, posterior: str, rig: Rig, axis: str, rate_hz: float, start: float) -> str:
    """Its checks make a run fail that did not deliver the manoeuvre."""
    manoeuvre, limits = best.manoeuvre, rig.axes[axis].limits
    wave = manoeuvre.keys(best.amplitude)
    tree = _tree(f"learn-{posterior}", axis, manoeuvre.command, rate_hz, manoeuvre.duration_s, wave)
    checks: list[dict[str, Any]] = [
        {"name": "moves", "eventually": f"abs({axis}.velocity) > {show(best.least_speed / 2, 'rad/s')}"},
        {"name": "overspeed", "never": f"abs({axis}.velocity) > {show(_CHECKED_SHARE * limits.velocity, 'rad/s')}"},
        {"name": "unclamped", "never": f"{axis}.clamped > 0.5"},
    ]
    if math.isfinite(room := min(start - limits.position[0], limits.position[1] - start)):
        near = f"abs({axis}.position - ({show(start, 'rad')})) < {show(_START_SHARE * room, 'rad')}"
        checks.append({"name": "starts-in-place", "always": near, "between": ["0 s", "0.05 s"]})
    about = {"description": f"To calibrate {posterior} on {rig.name}: {manoeuvre.title(best.amplitude)}."}
    tree = {"version": 1, "name": ""} | about | tree | {"checks": checks}
    return f"{HEADING}\n{yaml.safe_dump(tree, sort_keys=False, default_flow_style=None, width=120, allow_unicode=True)}"


def describe_suggestion(suggestion: Mapping[str, Any]) -> str:
    ranking, where = suggestion["ranking"], f"{suggestion['axis']} of {suggestion['rig']}"
    lines = [f"Manoeuvres for {suggestion['name']} on {where}, {suggestion['duration_s']:g} s each (simulated)", ""]
    rows = [
        [row["manoeuvre"], f"{row['gain_bits']:.1f} bits", f"{row['velocity_share']:.0%}", f"{row['torque_share']:.0%}"]
        for row in ranking[:_RANKS_SHOWN]
    ]
    lines += aligned([["manoeuvre", "expected gain", "of speed limit", "of torque limit"], *rows])
    if rest := ranking[_RANKS_SHOWN:]:
        lines.append(f"  and {len(rest)} more, down to {rest[-1]['gain_bits']:.1f} bits")
    reasons: dict[str, list[str]] = {}
    for row in suggestion["ruled_out"]:
        reasons.setdefault(row["reason"], []).append(row["manoeuvre"])
    for reason, names in reasons.items():
        lines += ["", f"  ruled out {reason}:", *(f"    {name}" for name in names[:3])]
        lines += [f"    and {len(names) - 3} more"] if len(names) > 3 else []
    rows = [
        [
            name,
            show(about["sd"], about["unit"]),
            show(about["expected_sd"], about["unit"]),
            f"{about['narrowing']:.1f} times",
        ]
        for name, about in suggestion["parameters"].items()
    ]
    lines += ["", *aligned([["parameter", "deviation now", "expected after", "narrower by"], *rows]), ""]
    return "\n".join([*lines, *(f"  note      {note}" for note in suggestion["notes"])]).rstrip()
