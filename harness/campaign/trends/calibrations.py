"""Builds series of a twin's parameters, from the posteriors and tracks that are stored in the folder of runs."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from twinrig.analysis.history import PastRun
from twinrig.campaign.trends.grouping import Point, RigKey, rig_keys_of
from twinrig.campaign.trends.metrics import Metric
from twinrig.campaign.trends.model import Series
from twinrig.campaign.trends.series import Value, build_series
from twinrig.record.analyses.posterior import PosteriorDocument
from twinrig.record.analyses.track import TrackDocument
from twinrig.record.reader import IDENTITIES_FILE, PLAN_FILE, RESULT_FILE
from twinrig.util.errors import FileError

_Document = PosteriorDocument | TrackDocument
_MODELS: tuple[type[_Document], ...] = (PosteriorDocument, TrackDocument)
_HEADER_BYTES = 200  # a stored document states its kind in its first lines


@dataclass(frozen=True)
class Calibration:
    last_run: str  # the newest run in its data
    created: str
    values: dict[Metric, Value]


def read_calibrations(runs: Path, history: Sequence[PastRun]) -> tuple[list[Calibration], list[str]]:
    """Return the usable calibrations, oldest first, and a message for each of the others."""
    rig_keys, calibrations, errors = rig_keys_of(history), [], []
    for path, model in _find_documents(runs):
        try:
            calibrations.append(_calibration_of(path, model.read(path), rig_keys))
        except FileError as error:
            errors.append(str(error))
    return sorted(calibrations, key=lambda calibration: calibration.created), errors


def calibration_series(points: Sequence[Point], calibrations: Sequence[Calibration]) -> list[Series]:
    """Return a series for each parameter. A calibration goes to the point of its newest run; the latest one counts."""
    point_indices = {past.name: index for index, point in enumerate(points) for past in point.runs}
    by_metric: dict[Metric, dict[int, Value]] = defaultdict(dict)
    for calibration in (one for one in calibrations if one.last_run in point_indices):
        for metric, value in calibration.values.items():
            by_metric[metric][point_indices[calibration.last_run]] = value
    return [build_series(metric, points, dict(sorted(values.items()))) for metric, values in by_metric.items()]


def _find_documents(runs: Path) -> Iterator[tuple[Path, type[_Document]]]:
    for parent, folders, files in os.walk(runs):
        if RESULT_FILE in files:
            folders.clear()  # a run's subfolders hold copies of the files that it used
        for name in sorted(set(files) - {RESULT_FILE, PLAN_FILE, IDENTITIES_FILE}):
            if name.endswith(".json") and os.access(path := Path(parent, name), os.R_OK) and path.is_file():
                with path.open("rb") as file:
                    header = file.read(_HEADER_BYTES)
                yield from ((path, model) for model in _MODELS if f'"kind": "{model.KIND}"'.encode() in header)


def _calibration_of(path: Path, document: _Document, rig_keys: Mapping[str, RigKey]) -> Calibration:
    """Extract a document's parameters. Raises FileError if they are unreliable, or belong to no single rig."""
    names = [Path(recording.name).name for recording in sorted(document.recordings, key=lambda one: one.date)]
    if unknown := [name for name in names if name not in rig_keys]:
        raise FileError(f"{path}: cannot be assigned to a rig, since {unknown[0]} is not among these runs.")
    if len({rig_keys[name] for name in names}) != 1:
        raise FileError(f"{path}: cannot be assigned to a rig, since its data is from several rigs, forms or sources.")
    if isinstance(document, PosteriorDocument) and not document.diagnostics.converged:
        raise FileError(f"{path}: did not converge, so its values are not used.")
    if isinstance(document, TrackDocument) and document.alarms:
        raise FileError(f"{path}: has an alarm, so its values are not used.")
    kind = "tracked" if isinstance(document, TrackDocument) else "calibrated"
    twin = document.name if document.form == "given" else f"{document.name} ({document.form})"
    values = {
        Metric(kind, f"{twin}.{name}", estimate.unit): Value(estimate.median, estimate.low, estimate.high)
        for name, estimate in document.parameters.items()
    }
    return Calibration(names[-1], document.created, values)
