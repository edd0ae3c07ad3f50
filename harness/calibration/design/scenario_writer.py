"""The scenario file for a suggested excitation."""

import math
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

HEADING = "# Written by `twinrig suggest`, which may replace it. Delete this line to keep it."
_RATES_HZ = (500.0, 200.0, 100.0, 50.0)
_OVERSPEED_FRACTION = 0.95  # of the speed limit
_START_FRACTION = 0.05  # of the distance to the nearer position limit


def _scenario_tree(
    name: str, axis: str, command: str, rate_hz: float, duration_s: float, wave: dict[str, Any]
) -> dict[str, Any]:
    policy = {"kind": "profile", "axis": axis, "command": command, **wave}
    return {"version": 1, "name": name, "rate": f"{rate_hz:g} Hz", "duration": f"{duration_s:g} s", "policy": policy}


def fastest_rate_hz(rig: Rig, axis: str, requested_hz: float | None) -> float:
    """Return the requested tick rate, or else the fastest standard one that the rig accepts. Raises FileError."""
    command = min(rig.axes[axis].modes).name.lower()
    standstill = {"points": [["0 s", {"torque": "0 N*m", "velocity": "0 rad/s"}.get(command, "0 rad")]]}
    for rate_hz in [requested_hz] if requested_hz else _RATES_HZ:
        try:
            draft = Document(
                Path("the suggested scenario"), _scenario_tree("trial", axis, command, rate_hz, 1.0, standstill)
            )
            build_graph(scenario_from(draft), rig)
        except FileError as error:
            last_error = error
        else:
            return rate_hz
    raise last_error


def scenario_text(best: Candidate, twin_name: str, rig: Rig, axis: str, rate_hz: float, start: float) -> str:
    """Write the scenario as YAML. Its checks fail a run in which the excitation was not carried out as planned."""
    excitation, limits = best.excitation, rig.axes[axis].limits
    wave = excitation.keys(best.amplitude)
    tree = _scenario_tree(f"learn-{twin_name}", axis, excitation.command, rate_hz, excitation.duration_s, wave)
    checks: list[dict[str, Any]] = [
        {"name": "moves", "eventually": f"abs({axis}.velocity) > {show(best.min_peak_speed / 2, 'rad/s')}"},
        {
            "name": "overspeed",
            "never": f"abs({axis}.velocity) > {show(_OVERSPEED_FRACTION * limits.velocity, 'rad/s')}",
        },
        {"name": "unclamped", "never": f"{axis}.clamped > 0.5"},
    ]
    if math.isfinite(clearance := min(start - limits.position[0], limits.position[1] - start)):
        near = f"abs({axis}.position - ({show(start, 'rad')})) < {show(_START_FRACTION * clearance, 'rad')}"
        checks.append({"name": "starts-in-place", "always": near, "between": ["0 s", "0.05 s"]})
    description = {"description": f"To calibrate {twin_name} on {rig.name}: {excitation.title(best.amplitude)}."}
    tree = {"version": 1, "name": ""} | description | tree | {"checks": checks}
    return f"{HEADING}\n{yaml.safe_dump(tree, sort_keys=False, default_flow_style=None, width=120, allow_unicode=True)}"
