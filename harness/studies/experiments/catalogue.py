"""Runs a shipped study by its name.

The studies, for a terminal.
"""

from collections.abc import Callable, Mapping
from typing import Any

from twinrig.config.document import suggest
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.experiments.equal_error import equal_error
from twinrig.studies.experiments.hypothesis import open_hypothesis
from twinrig.studies.experiments.lab import LABEL, Lab
from twinrig.studies.map.summary import describe_probability
from twinrig.util.documents import stamped
from twinrig.util.errors import FileError
from twinrig.util.tables import aligned

EXPERIMENTS = {"equal-error": equal_error, "open-hypothesis": open_hypothesis}

Stored = Mapping[str, Any]


def run_experiment(
    name: str, seed: int, workers: int | None = None, progress: Callable[[str], None] = lambda _: None
) -> dict[str, Any]:
    """Its stored document. Raises FileError."""
    if name not in EXPERIMENTS:
        raise FileError(f"{name}: is not a shipped experiment. {suggest(name, EXPERIMENTS)}")
    with WorkerPool(workers=workers, progress=lambda count: progress(f"{count} episodes")) as runner:
        content = EXPERIMENTS[name](Lab(runner), seed)
    about = {"experiment": name, "source": "simulated", "label": LABEL, "seed": seed, "rollouts": runner.rollouts}
    return stamped("experiment", about | {"notes": []} | content)


def describe_experiment(found: Stored) -> str:
    table = _twin_table(found) if "twins" in found else _predictor_table(found)
    title = f"{found['name'].capitalize()} ({found['source']}, seed {found['seed']}, {found['rollouts']} episodes)"
    lines = [*found["findings"], *found["notes"]]
    return "\n".join([title, f"  {found['label']}", "", *table, "", *(f"  {line}" for line in lines)])


def _twin_table(found: Stored) -> list[str]:
    twins = list(found["twins"].values())
    rows = [["the twin", *found["twins"]]]
    for words, key in (("mean error", "mean"), ("mean error on the cliff", "on_the_cliff"), ("worst error", "max")):
        rows.append([words, *(f"{twin['error_m'][key]:.2f} m" for twin in twins)])
    needed = f"margin released (reality needs {found['needed_margin_m']:.2f} m)"
    rows.append([needed, *(f"{twin['real']['margin_m']:.2f} m" for twin in twins)])
    for words, key in (("in the twin", "believed"), ("in reality", "real"), ("with the mean error added", "padded")):
        rows.append([f"crashes, {words}", *(describe_probability(twin[key]["probability"]) for twin in twins)])
    return aligned(rows)


def _interval(found: Stored) -> str:
    if None in (found["estimate"], found["low"]):
        return "unknown"
    return f"{found['estimate']:.2f} ({found['low']:.2f} to {found['high']:.2f})"


def _predictor_table(found: Stored) -> list[str]:
    rows = [["", "failed", *next(iter(found["groups"].values()))["areas"]]]
    for name, group in found["groups"].items():
        rows.append([name, f"{group['failed']} of {group['pairs']}", *map(_interval, group["areas"].values())])
    return [*aligned(rows), "  Areas under the ROC curve, with 95% intervals: 0.5 is chance, and 1 is perfect."]
