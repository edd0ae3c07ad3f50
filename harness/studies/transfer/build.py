"""Comparing a map with runs on a rig, and writing `transfer.json` and the scenarios to run next."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute, parquet

from twinrig.analysis.acceptance import BOUNDARY_FRACTION, CANDIDATE, EPISODES_FILE, MAP_FILE, typical_margin
from twinrig.record.analyses.map import STUDY_MODEL, MapDocument, Plane
from twinrig.record.analyses.transfer import (
    BAND_LABELS,
    ComparedRun,
    EnvelopeClasses,
    ExcludedRun,
    GapRange,
    ModelResult,
    TransferDocument,
    TransferPlane,
)
from twinrig.sdk.link import SOURCES
from twinrig.studies.envelope import Floats
from twinrig.studies.sampler import Progress
from twinrig.studies.study import Study
from twinrig.studies.transfer import next_runs
from twinrig.studies.transfer.gap_model import CLASSES, UNKNOWN, GapModel
from twinrig.studies.transfer.replay import ReplayedRun, errors_by_band, replay, signal_errors
from twinrig.studies.transfer.runs import find_runs, match_runs
from twinrig.util.documents import sha256_of
from twinrig.util.errors import FileError
from twinrig.util.rounding import round_significant

TRANSFER_FILE = "transfer.json"
_MAX_EPISODES = 4096
_MIN_WEIGHT = 0.25  # a variable that does not change the simulated margin may still change the rig's


class NoComparableRuns(Exception):
    def __init__(self, excluded: list[ExcludedRun]) -> None:
        super().__init__("every run was excluded")
        self.excluded = excluded


@dataclass(frozen=True)
class _MapEpisodes:
    """The map's Monte Carlo episodes that a rig could run."""

    values: Floats
    numbers: Floats
    margins: Floats

    @property
    def typical_margin(self) -> float:
        """The lower quartile of the positive margins, or of the violations' sizes if no episode is safe."""
        sizes = np.abs(self.margins[np.isfinite(self.margins)])
        return typical_margin(self.margins) or (float(np.quantile(sizes, 0.25)) if len(sizes) else 1.0)


def make_transfer(
    study: Study, folder: Path, runs: Sequence[Path], progress: Progress = lambda _: None
) -> TransferDocument:
    """Compare the map in `folder` with the runs. Raises FileError or NoComparableRuns, and then writes nothing."""
    mapped = _read_map(study, folder)
    episodes = _read_episodes(study, folder)
    matched, excluded = match_runs(study, find_runs(runs))
    if not matched:
        raise NoComparableRuns(excluded)
    replayed = []
    for number, run in enumerate(matched, 1):
        progress(f"simulating run {number} of {len(matched)}")
        replayed.append(replay(study, run))
    spans, edges = _spans(study, mapped), (BOUNDARY_FRACTION * episodes.typical_margin, episodes.typical_margin)
    model = _fit_gap_model(study, mapped, replayed, spans, edges[0])
    progress("choosing targets")
    targets = next_runs.around_failures(study, replayed, model, spans)
    targets += next_runs.most_uncertain(study, model, episodes.values, episodes.numbers, episodes.margins)
    compared = [run.summarise(study.envelope.keys) for run in replayed]
    gaps, margins = np.array([(run.gap(), run.models[STUDY_MODEL].margin) for run in replayed], np.float64).T
    classes = model.classify(episodes.values, episodes.margins)
    document = TransferDocument.create(
        name=study.keys.name,
        source=min((run.source for run in compared), key=SOURCES.index),
        missed=[run.name for run in compared if run.missed],
        policy_fingerprint=mapped.policy_fingerprint,
        map_sha256=sha256_of(folder / MAP_FILE),
        units={variable.key: variable.unit for variable in study.envelope.variables},
        runs=compared,
        excluded_runs=excluded,
        models={name: _summarise_model(name, replayed) for name in study.models},
        envelope=EnvelopeClasses(sample_count=len(classes), shares=_class_shares(classes)),
        plane=_classify_plane(study, mapped.plane, model) if mapped.plane else None,
        bands=dict(zip(BAND_LABELS, (*edges, None), strict=True)),
        gaps=errors_by_band(gaps, margins, edges),
        signals=signal_errors([run.residuals for run in replayed], edges),
        notes=_notes(study, folder, compared),
        targets=next_runs.write_targets(study, targets, folder),
        display_units=study.display_units,
    )
    document.write(folder / TRANSFER_FILE)
    return document


def _read_map(study: Study, folder: Path) -> MapDocument:
    if not (folder / MAP_FILE).is_file():
        raise FileError(f"{folder}: has no {MAP_FILE}. Make it with `twinrig map`, or give its folder to --out.")
    mapped = MapDocument.read(folder / MAP_FILE)
    if mapped.job_hash != study.job.identity:
        raise FileError(f"{study.describe_mismatch(folder)} The runs need not be repeated.")
    return mapped


def _read_episodes(study: Study, folder: Path) -> _MapEpisodes:
    keys, field, parts = study.envelope.keys, compute.field, []
    usable = (field("stage") == "plain") & (field("policy") == CANDIDATE) & ~field("tripped") & ~field("out_of_range")
    try:
        with parquet.ParquetFile(folder / EPISODES_FILE) as file:
            for batch in file.iter_batches():
                parts.append(pa.table(batch).filter(usable).select([*keys, "episode", "margin"]))
                if sum(map(len, parts)) >= _MAX_EPISODES:
                    break
        table = pa.concat_tables(parts).slice(0, _MAX_EPISODES)
    except (OSError, KeyError, pa.ArrowException) as error:
        raise FileError(f"{folder / EPISODES_FILE}: cannot be read. Map the study again.") from error
    *values, numbers, margins = (np.array(column.to_pylist(), np.float64) for column in table.columns)
    return _MapEpisodes(np.stack(values, axis=1), numbers, margins)


def _spans(study: Study, mapped: MapDocument) -> Floats:
    """Return each variable's span in the envelope. A constant variable uses its own magnitude instead."""
    variables = [mapped.envelope.variables[key] for key in study.envelope.keys]
    return np.array([variable.high - variable.low or abs(variable.median) or 1.0 for variable in variables])


def _fit_gap_model(
    study: Study, mapped: MapDocument, runs: Sequence[ReplayedRun], spans: Floats, amplitude: float
) -> GapModel:
    """Fit the gap model. A variable's weight in the distance follows its influence on the simulated margin."""
    shares = {sweep.key: sweep.share for sweep in mapped.sensitivity}
    influences = np.nan_to_num([shares.get(key, 0.0) for key in study.envelope.keys])
    weights = np.maximum(np.sqrt(influences / influences.max()), _MIN_WEIGHT) if influences.any() else 1.0
    points = np.array([run.matched.values for run in runs])
    gaps = np.array([run.gap() for run in runs], np.float64)
    has_gap, is_missed = np.isfinite(gaps), np.array([bool(run.missed_by()) for run in runs])
    return GapModel(spans / weights, points[has_gap], gaps[has_gap], points[is_missed & ~has_gap], amplitude or 1.0)


def _summarise_model(name: str, runs: Sequence[ReplayedRun]) -> ModelResult:
    gaps = [gap for run in runs if (gap := run.gap(name)) is not None]
    correct = sum(run.agrees_with(name) for run in runs)
    return ModelResult(
        correct=correct,
        wrong=len(runs) - correct,
        missed=sum(bool(run.missed_by(name)) for run in runs),
        gap=GapRange(low=min(gaps), mean=float(np.mean(gaps)), high=max(gaps)) if gaps else None,
    )


def _class_shares(classes: NDArray[np.intp]) -> dict[str, float]:
    counts = np.bincount(classes, minlength=len(CLASSES))
    return dict(zip(CLASSES, (counts / max(len(classes), 1)).tolist(), strict=True))


def _classify_plane(study: Study, plane: Plane, model: GapModel) -> TransferPlane:
    """Classify the map's nodes by their margins. The gap is predicted with all other variables at their medians."""
    margins = np.array(plane.policies[CANDIDATE].margin, np.float64)
    values = np.tile(study.envelope.nominal, (margins.size, 1))
    for axis, grid in zip((plane.x, plane.y), np.meshgrid(plane.x.values, plane.y.values), strict=True):
        values[:, study.envelope.keys.index(axis.key)] = grid.ravel()
    classes, prediction = model.classify(values, margins.ravel()), model.predict(values)
    is_known = (classes != UNKNOWN) & prediction.is_near_runs
    return TransferPlane.of(
        x=plane.x,
        y=plane.y,
        classes=CLASSES,
        shares=_class_shares(classes),
        margin=margins,
        class_index=classes.reshape(margins.shape),
        gap=round_significant(np.where(is_known, prediction.gap, np.nan)).reshape(margins.shape),
        half_width=round_significant(np.where(is_known, prediction.half_width, np.nan)).reshape(margins.shape),
    )


def _notes(study: Study, folder: Path, runs: Sequence[ComparedRun]) -> list[str]:
    notes, sources = [], sorted({run.source for run in runs}, key=SOURCES.index)
    if len(sources) > 1:
        notes.append(f"The runs are {' and '.join(sources)}, so the result counts as {sources[0]}.")
    if len(rigs := sorted({run.rig for run in runs})) > 1:
        notes.append(f"One gap model is fitted to runs from several rigs: {', '.join(rigs)}.")
    if study.alternatives and not any(run.correct_models and run.wrong_models for run in runs):
        notes.append("No run distinguishes between the models.")
    samples = study.envelope.apply_rules(np.array([list(run.values.values()) for run in runs]))
    if outside := int(np.sum(~samples.is_usable | samples.is_clipped)):
        notes.append(f"{outside} of the runs lie outside the envelope's ranges, or within its exclusions.")
    with contextlib.suppress(FileError):
        earlier = TransferDocument.read(folder / TRANSFER_FILE).missed
        if dropped := sorted(set(earlier) - {run.name for run in runs}):
            notes.append(f"The previous transfer found missed failures in runs not used here: {', '.join(dropped)}.")
    return notes
