"""From a map and runs on a rig to `transfer.json`: where simulation can be believed, and what to run next."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute, parquet

from twinrig.evidence.map_rules import (
    CANDIDATE,
    CLIFF_SHARE,
    EPISODES_FILE,
    MAP_FILE,
    usual_margin,
)
from twinrig.files.digits import shortened
from twinrig.files.errors import FileError
from twinrig.files.link import SOURCES
from twinrig.files.stored import read_stored, sha256_of, stamped, write_stored
from twinrig.region import transfer_targets
from twinrig.region.envelope import Floats
from twinrig.region.episodes import OWN_MODEL
from twinrig.region.study import Study
from twinrig.region.transfer_gap import CLASSES, UNKNOWN, GapModel
from twinrig.region.transfer_replay import Replayed, models_of, replay
from twinrig.region.transfer_runs import find_runs, place_runs
from twinrig.region.transfer_signals import BANDS, by_band, describe_signals

TRANSFER_FILE = "transfer.json"
_MOST_DRAWS = 4096
_LEAST_WEIGHT = 0.25  # of a variable that moves no simulated margin, and may yet move the bench's


class NothingLearnt(Exception):
    def __init__(self, set_aside: list[dict[str, Any]]) -> None:
        super().__init__("every run was set aside")
        self.set_aside = set_aside


@dataclass(frozen=True)
class _Draws:
    """The map's plain draws from the envelope, as far as a rig could run them."""

    values: Floats
    numbers: Floats
    margins: Floats

    @property
    def usual_margin(self) -> float:
        """If no draw is safe, it is that of the violations' sizes."""
        sizes = np.abs(self.margins[np.isfinite(self.margins)])
        return usual_margin(self.margins) or (float(np.quantile(sizes, 0.25)) if len(sizes) else 1.0)


def make_transfer(
    study: Study, folder: Path, runs: Sequence[Path], progress: Callable[[str], None] = lambda _: None
) -> dict[str, Any]:
    """`folder` is the map's. Raises FileError or NothingLearnt, and then leaves it as it was."""
    mapped = _read_map(study, folder)
    draws = _read_draws(study, folder)
    placed, aside = place_runs(study, find_runs(runs))
    if not placed:
        raise NothingLearnt(aside)
    replayed = []
    for number, one in enumerate(placed, 1):
        progress(f"simulating run {number} of {len(placed)}")
        replayed.append(replay(study, one))
    spans, edges = _spans(study, mapped), (CLIFF_SHARE * draws.usual_margin, draws.usual_margin)
    model = _gap_model(study, mapped, replayed, spans, edges[0])
    progress("choosing targets")
    targets = transfer_targets.around_failures(study, replayed, model, spans)
    targets += transfer_targets.most_doubtful(study, model, draws.values, draws.numbers, draws.margins)
    described = [run.described(study.envelope.keys) for run in replayed]
    gaps, margins = np.array([(run.gap(), run.models[OWN_MODEL].margin) for run in replayed], np.float64).T
    content = {
        "name": study.keys.name,
        "source": min((run["source"] for run in described), key=SOURCES.index),
        "missed": [run["name"] for run in described if run["missed"]],
        "policy_fingerprint": mapped["policy_fingerprint"],
        "map_sha256": sha256_of(folder / MAP_FILE),
        "units": {variable.key: variable.unit for variable in study.envelope.variables},
        "runs": described,
        "set_aside": aside,
        "models": {name: _describe_model(name, replayed) for name in models_of(study)},
        "envelope": {"draws": len(draws.values), "shares": _shares(model.classes(draws.values, draws.margins))},
        "plane": _describe_plane(study, mapped["plane"], model) if mapped["plane"] else None,
        "bands": dict(zip(BANDS, (*edges, None), strict=True)),
        "gaps": by_band(gaps, margins, edges),
        "signals": describe_signals([run.errors for run in replayed], edges),
        "notes": _notes(study, folder, described),
        "candidates": transfer_targets.write_targets(study, targets, folder),
    }
    document = stamped("transfer", content)
    write_stored(folder / TRANSFER_FILE, document)
    return document


def _read_map(study: Study, folder: Path) -> dict[str, Any]:
    if not (folder / MAP_FILE).is_file():
        raise FileError(f"{folder}: has no {MAP_FILE}. Make it with `twinrig map`, or give its folder to --out.")
    mapped = read_stored(folder / MAP_FILE, "map")
    if mapped.get("subject") != study.subject.identity:
        raise FileError(f"{study.mismatch_with(folder)} The runs need not be repeated.")
    return mapped


def _read_draws(study: Study, folder: Path) -> _Draws:
    keys, field, parts = study.envelope.keys, compute.field, []
    wanted = (field("stage") == "plain") & (field("policy") == CANDIDATE) & ~field("tripped") & ~field("out_of_range")
    try:
        with parquet.ParquetFile(folder / EPISODES_FILE) as file:
            for batch in file.iter_batches():
                parts.append(pa.table(batch).filter(wanted).select([*keys, "episode", "margin"]))
                if sum(map(len, parts)) >= _MOST_DRAWS:
                    break
        table = pa.concat_tables(parts).slice(0, _MOST_DRAWS)
    except (OSError, KeyError, pa.ArrowException) as error:
        raise FileError(f"{folder / EPISODES_FILE}: cannot be read. Map the study again.") from error
    *values, numbers, margins = (np.array(column.to_pylist(), np.float64) for column in table.columns)
    return _Draws(np.stack(values, axis=1), numbers, margins)


def _spans(study: Study, mapped: Mapping[str, Any]) -> Floats:
    """Of each variable in the envelope. One that is fixed there is measured by its own size."""
    about = [mapped["envelope"]["variables"][key] for key in study.envelope.keys]
    return np.array([one["high"] - one["low"] or abs(one["median"]) or 1.0 for one in about])


def _gap_model(
    study: Study, mapped: Mapping[str, Any], runs: Sequence[Replayed], spans: Floats, amplitude: float
) -> GapModel:
    """A variable counts towards distance by how far it moves the simulated margin."""
    shares = {row["key"]: row["share"] or 0.0 for row in mapped["sensitivity"]}
    effects = np.array([shares.get(key, 0.0) for key in study.envelope.keys])
    weights = np.maximum(np.sqrt(effects / effects.max()), _LEAST_WEIGHT) if effects.any() else 1.0
    places = np.array([run.placed.values for run in runs])
    gaps = np.array([run.gap() for run in runs], np.float64)
    is_measured, is_missed = np.isfinite(gaps), np.array([bool(run.missed_by()) for run in runs])
    return GapModel(
        spans / weights, places[is_measured], gaps[is_measured], places[is_missed & ~is_measured], amplitude or 1.0
    )


def _describe_model(name: str, runs: Sequence[Replayed]) -> dict[str, Any]:
    gaps = [gap for run in runs if (gap := run.gap(name)) is not None]
    supported = sum(run.supports(name) for run in runs)
    return {
        "supported": supported,
        "refuted": len(runs) - supported,
        "missed": sum(bool(run.missed_by(name)) for run in runs),
        "gap": {"low": min(gaps), "mean": np.mean(gaps), "high": max(gaps)} if gaps else None,
    }


def _shares(classes: NDArray[np.intp]) -> dict[str, float]:
    counts = np.bincount(classes, minlength=len(CLASSES))
    return dict(zip(CLASSES, (counts / max(len(classes), 1)).tolist(), strict=True))


def _describe_plane(study: Study, plane: Mapping[str, Any], model: GapModel) -> dict[str, Any]:
    """The map's own nodes and margins. The gap is that with all other variables at their medians."""
    margins = np.array(plane["policies"][CANDIDATE]["margin"], np.float64)
    values = np.tile(study.envelope.nominal, (margins.size, 1))
    for side, grid in zip("xy", np.meshgrid(plane["x"]["values"], plane["y"]["values"]), strict=True):
        values[:, study.envelope.keys.index(plane[side]["key"])] = grid.ravel()
    classes, forecast = model.classes(values, margins.ravel()), model.forecast(values)
    is_said = (classes != UNKNOWN) & forecast.is_familiar
    gap, doubt = (shortened(np.where(is_said, own, np.nan)) for own in (forecast.gap, forecast.doubt))
    grids = {"margin": margins, "class": classes, "gap": gap, "doubt": doubt}
    return {
        **{"x": plane["x"], "y": plane["y"], "classes": CLASSES, "shares": _shares(classes)},
        **{name: grid.reshape(margins.shape) for name, grid in grids.items()},
    }


def _notes(study: Study, folder: Path, runs: Sequence[Mapping[str, Any]]) -> list[str]:
    notes, sources = [], sorted({run["source"] for run in runs}, key=SOURCES.index)
    if len(sources) > 1:
        notes.append(f"The runs are {' and '.join(sources)}, so the whole counts as {sources[0]}.")
    if len(rigs := sorted({run["rig"] for run in runs})) > 1:
        notes.append(f"One gap is fitted to runs on several rigs: {', '.join(rigs)}.")
    if study.rivals and not any(run["supports"] and run["refutes"] for run in runs):
        notes.append("No run tells the models apart.")
    ruled = study.envelope.ruled(np.array([list(run["values"].values()) for run in runs]))
    if outside := int(np.sum(~ruled.is_allowed | ruled.is_beyond | ruled.is_clipped)):
        notes.append(f"{outside} of the runs lie outside the envelope's ranges, or are excluded from it.")
    with contextlib.suppress(FileError, KeyError, TypeError):
        earlier = read_stored(folder / TRANSFER_FILE, "transfer")["missed"]
        if dropped := sorted(set(earlier) - {run["name"] for run in runs}):
            notes.append(f"The last transfer had missed failures that this one lacks: {', '.join(dropped)}.")
    return notes
