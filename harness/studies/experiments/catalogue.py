"""The experiments by name, and their terminal summaries."""

from collections.abc import Callable

from twinrig.config.document import suggest
from twinrig.record.analyses.experiment import (
    EqualErrorDocument,
    ExperimentDocument,
    HypothesisDocument,
    label_of,
)
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.experiments.braking_lab import BrakingLab
from twinrig.studies.experiments.equal_error import run_equal_error
from twinrig.studies.experiments.hypothesis import run_open_hypothesis
from twinrig.studies.sampler import Progress
from twinrig.studies.summary import describe_probability
from twinrig.util.errors import FileError
from twinrig.util.tables import aligned

_EXPERIMENTS: dict[str, Callable[[BrakingLab, int], ExperimentDocument]] = {
    "equal-error": run_equal_error,
    "open-hypothesis": run_open_hypothesis,
}


def run_experiment(
    name: str, seed: int, workers: int | None = None, progress: Progress = lambda _: None
) -> ExperimentDocument:
    """Run a shipped experiment. Raises FileError for an unknown name."""
    if name not in _EXPERIMENTS:
        raise FileError(f"{name}: is not a shipped experiment. {suggest(name, _EXPERIMENTS)}")
    with WorkerPool(workers=workers, progress=lambda count: progress(f"{count} episodes")) as pool:
        return _EXPERIMENTS[name](BrakingLab(pool), seed)


def describe_experiment(result: ExperimentDocument) -> str:
    table = _twin_table(result) if isinstance(result, EqualErrorDocument) else _predictor_table(result)
    title = f"{result.name.capitalize()} ({result.source}, seed {result.seed}, {result.episode_count} episodes)"
    remarks = [f"  {line}" for line in (*result.findings, *result.notes)]
    return "\n".join([title, f"  {result.label}", "", *table, "", *remarks])


def _twin_table(result: EqualErrorDocument) -> list[str]:
    twins, needed = result.twins.values(), f"{result.needed_margin_m:.2f} m"
    rows = [
        ["twin", *map(label_of, result.twins)],
        ["mean error", *(f"{twin.error_m.mean:.2f} m" for twin in twins)],
        ["mean error at the pass/fail boundary", *(f"{twin.error_m.mean_at_boundary:.2f} m" for twin in twins)],
        ["maximum error", *(f"{twin.error_m.max:.2f} m" for twin in twins)],
        [f"chosen margin (the reference needs {needed})", *(f"{twin.in_twin.margin_m:.2f} m" for twin in twins)],
        ["crash probability in the twin", *(describe_probability(twin.in_twin.probability) for twin in twins)],
        ["  in the reference", *(describe_probability(twin.in_reference.probability) for twin in twins)],
        ["  with the mean error added", *(describe_probability(twin.padded.probability) for twin in twins)],
    ]
    return aligned(rows)


def _predictor_table(result: HypothesisDocument) -> list[str]:
    rows = [["", "failed", *map(label_of, result.predictors)]]
    for name, group in result.groups.items():
        rows.append([label_of(name), f"{group.failed} of {group.pairs}", *(area.text for area in group.areas.values())])
    return [*aligned(rows), "  Areas under the ROC curve, with 95% intervals: 0.5 is chance, and 1 is perfect."]
