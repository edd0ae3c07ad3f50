"""A suggestion, for a terminal."""

from collections.abc import Mapping
from typing import Any

from twinrig.files.columns import aligned
from twinrig.files.units import show

_RANKS_SHOWN = 8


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
