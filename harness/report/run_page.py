"""The HTML report of one run or several."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from twinrig.analysis import summary
from twinrig.analysis.levels import LevelTable, level_tables
from twinrig.analysis.run import Run
from twinrig.ledger.summary import in_words
from twinrig.record.events import AxisArmed, DeviceIdentified
from twinrig.record.reader import IDENTITIES_FILE, read_json
from twinrig.record.verdict import Verdict
from twinrig.report.endurance_plots import EndurancePlots
from twinrig.report.level_charts import SweepFinding, margin_charts
from twinrig.report.measurement_charts import figures_of
from twinrig.report.playback import playback_of
from twinrig.report.plots import Plots
from twinrig.report.rendering import render, write_html
from twinrig.report.robot_plots import RobotPlots, is_robot
from twinrig.util.errors import FileError

# For each key: its label, and the unit of a bare number.
_GRANT_LABELS = {
    "zones": ("Zones", ""),
    "maximum_speed_mps": ("Speed limit", "m/s"),
    "permitted_payload_kg": ("Payload", "kg"),
    "maximum_traffic": ("Traffic limit", ""),
    "hours": ("Hours", ""),
    "time_zone": ("Time zone", ""),
    "valid_from": ("Valid from", ""),
    "valid_for": ("Valid for", "s"),
    "expires": ("Expires", ""),
    "fallback": ("Fallback", ""),
    "withdraw_on": ("Events that withdraw or reduce it", ""),
    "reduce_on": ("Events that only reduce it", ""),
    "reduced_speed_mps": ("Reduced speed limit", "m/s"),
    "rigs": ("Rigs that count as the asset", ""),
    "devices": ("Serial numbers", ""),
    "policy": ("Policy, for rehearsals", ""),
}

_PAGE_POINTS = 360_000  # at 22 bytes each, beside 5 MB of plotly.js and the tables
_ROBOT_FRACTION = 0.6  # of those points for a robot's plots, which leaves room for its playback
MAX_PLOTTED_RUNS = 50  # runs on one page; with more, their lines would be too coarse to read
_MEANINGS = {
    Verdict.PASS: "The test took place as written, and every check passed.",
    Verdict.FAIL: "A check or a limit failed.",
    Verdict.INVALID: "The test did not take place as written, so it proves nothing.",
    Verdict.BLOCKED: "The test could not start.",
    Verdict.ABORTED: "The test was stopped before its end.",
}


def grant_facts(grant: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, (label, unit) in _GRANT_LABELS.items():
        if (value := grant.get(key)) not in (None, [], {}):
            yield label, _with_unit(value, unit) if unit else in_words(value)
    for key, label in (("envelope", "Envelope"), ("commands", "Commands")):
        for name, ends in (grant.get(key) or {}).items():
            yield f"{label}: {name}", _with_unit(ends, "(SI)")


def _with_unit(value: Any, unit: str) -> str:
    """Format a value or a range, and add the unit unless it is text that has one."""
    ends = value if isinstance(value, list) else [value]
    text = " to ".join(map(in_words, ends))
    try:
        float(ends[-1])
    except ValueError:
        return text
    return f"{text} {unit}"


def write_report(runs: Sequence[Run], path: Path, sweep: SweepFinding | None = None) -> Path:
    """Write the report, and return its path. Raises FileError if the page cannot be written."""
    if not runs:
        raise FileError(f"{path}: a report needs at least one run. Name a run folder.")
    worst = max((run.verdict for run in runs), key=lambda verdict: verdict.exit_code)
    title = summary.headline(runs[0].evaluation) if len(runs) == 1 else f"{worst.upper()}  {len(runs)} runs"
    plotted = sorted(range(len(runs)), key=lambda number: -runs[number].verdict.exit_code)[:MAX_PLOTTED_RUNS]
    views = [_view(run, _PAGE_POINTS // len(plotted) * (number in plotted)) for number, run in enumerate(runs)]
    results = [run.evaluation for run in runs]
    numbers = {result.path: number for number, result in enumerate(results, 1)}
    levels = [
        render("levels.html", table=table, numbers=numbers, sweep=sweep, margin_charts=margin_charts)
        for table in ([LevelTable(results)] if sweep else level_tables(results))
    ]
    body = render(
        "run.html", views=views, worst=worst, summary=summary, first_rows=first_rows, levels=levels, sweep=sweep
    )
    return write_html(path, f"{sweep.outcome.upper()}  {sweep.text}" if sweep else title, body)


def first_rows(rows: Sequence[object], is_good: str, most: int) -> list[object]:
    """Keep at most that many rows, in order. Those whose field `is_good` is true are dropped first."""
    kept = sorted(range(len(rows)), key=lambda number: bool(getattr(rows[number], is_good)))[:most]
    return [rows[number] for number in sorted(kept)]


def _view(run: Run, points: int) -> dict[str, Any]:
    """Return a run's values for the template. With no points it gets no plots."""
    identities = read_json(run.path / IDENTITIES_FILE) or {}
    is_plotted = points and run.signals.rows
    has_joints = is_plotted and is_robot(run.record.plan)
    return {
        "result": run.evaluation,
        "plan": run.record.plan,
        "meaning": _MEANINGS[run.verdict],
        "source_words": _describe_source(run),
        "plots": Plots(run, points) if is_plotted and not run.record.plan.reduction else None,
        "endurance": EndurancePlots(run, points) if is_plotted and run.evaluation.reduction else None,
        "robot": RobotPlots(run, int(_ROBOT_FRACTION * points)) if has_joints else None,
        "playback": playback_of(run, points) if has_joints else None,
        "figures": list(figures_of(run.record, run.evaluation.measurements)) if is_plotted else [],
        "devices": run.record.events_of(DeviceIdentified),
        "watchdog_verified": {event.axis: event.watchdog_verified for event in run.record.events_of(AxisArmed)},
        "grant": list(grant_facts(run.evaluation.authority.grant if run.evaluation.authority else {})),
        "identities": list(flattened({k: v for k, v in identities.items() if k not in ("format", "devices")})),
    }


def _describe_source(run: Run) -> str:
    """Say what the run is evidence about. An unidentified axis counts as simulated."""
    identified = {event.axis for event in run.record.events_of(DeviceIdentified)}
    unidentified = [name for name, axis in run.record.plan.axes.items() if not axis.is_twin and name not in identified]
    real = [name for name, source in run.evaluation.sources.items() if source == "hardware"]
    if run.record.plan.is_missing:
        return "The folder no longer says what this ran on, so it is no evidence about hardware."
    if unidentified:
        return f"No device was identified for {', '.join(unidentified)}, so this is no evidence about hardware."
    if run.source == "hardware":
        return "Measured on real hardware."
    if real:
        return f"Only {', '.join(real)} ran on real hardware, so the run as a whole is no evidence about hardware."
    if run.source == "emulated":
        return "No hardware was involved. The real driver talked to an emulated drive and motor."
    return "No hardware was involved. The drives and the load were simulated."


def flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flattened(value, "" if key == "packages" else f"{prefix}{key} ")
        elif value is not None:
            yield prefix + key.replace("_", " "), _format_value(value)


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:g}" if isinstance(value, float) else str(value)
