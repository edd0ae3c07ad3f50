"""From a map and runs on a rig to `transfer.json`: where simulation can be believed, and what to run next.

A transferability map, for a terminal.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute, parquet

from twinrig.analysis.acceptance import CANDIDATE, CLIFF_SHARE, EPISODES_FILE, MAP_FILE, usual_margin
from twinrig.config.units import show
from twinrig.release.gate.answer import counted
from twinrig.sdk.link import SOURCES
from twinrig.studies.batch.episodes import OWN_MODEL
from twinrig.studies.envelope import Floats
from twinrig.studies.study import Study
from twinrig.studies.transfer import next_runs
from twinrig.studies.transfer.gap_model import CLASSES, UNKNOWN, GapModel
from twinrig.studies.transfer.replay import BANDS, Replayed, by_band, describe_signals, models_of, replay
from twinrig.studies.transfer.runs import find_runs, place_runs
from twinrig.util.documents import read_stored, sha256_of, stamped, write_stored
from twinrig.util.errors import FileError
from twinrig.util.rounding import shortened
from twinrig.util.tables import aligned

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
    targets = next_runs.around_failures(study, replayed, model, spans)
    targets += next_runs.most_doubtful(study, model, draws.values, draws.numbers, draws.margins)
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
        "candidates": next_runs.write_targets(study, targets, folder),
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


def _signed(margin: float | None, otherwise: str = "none") -> str:
    return otherwise if margin is None else f"{margin:+.3g}"


def describe_set_aside(runs: Sequence[Mapping[str, Any]]) -> list[str]:
    return [f"  set aside   {run['name']} ({run['source'] or 'unknown'}): {run['reason']}" for run in runs]


def describe_transfer(found: Mapping[str, Any]) -> str:
    runs, missed = found["runs"], len(found["missed"])
    how = f"simulation missed {counted(missed, 'failure') if missed else 'no failure'} in {counted(len(runs), 'run')}"
    lines = [f"{'FAIL' if missed else 'PASS'} {found['name']}: {how} ({found['source']})"]
    for run in (run for run in runs if run["missed"]):
        what = ", ".join(
            f"the check {name}" if name in run["checks"] else run["trip"] or name for name in run["missed"]
        )
        lines.append(f"  missed      {run['name']} ({run['source']}): {what}")
    for where in ("envelope", "plane") if found["plane"] else ("envelope",):
        lines.append(f"  {where:<12}" + ", ".join(f"{s:.1%} {name}" for name, s in found[where]["shares"].items()))
    lines += ["", *_run_table(found), "", *_error_table(found), ""]
    targets = [[one["file"], _signed(next(iter(one["margins"].values()))), one["why"]] for one in found["candidates"]]
    lines += aligned([["to run next", "margin", ""], *targets]) if targets else []
    lines += describe_set_aside(found["set_aside"])
    return "\n".join([*lines, *(f"  note        {note}" for note in found["notes"])])


def _run_table(found: Mapping[str, Any]) -> list[str]:
    rows = [["margins (* refuted)", "source", "rig", *found["models"]]]
    for run in found["runs"]:
        models = [_signed(margin) + " *" * (name in run["refutes"]) for name, margin in run["margins"].items()]
        rows.append(
            [run["scenario"], run["source"], _signed(run["margin"], "trip" if run["trip"] else "fail"), *models]
        )
    counts = [f"{model['refuted']} of {len(found['runs'])}" for model in found["models"].values()]
    return aligned([*rows, ["refuted by", "", "", *counts]])


def _error_table(found: Mapping[str, Any]) -> list[str]:
    rows = [["error: rms / worst", *found["bands"]]]
    for name, about in ({"margin": {"unit": "", "bands": found["gaps"]}} | found["signals"]).items():
        bands = about["bands"].values()
        sizes = [
            f"{b['rms']:.2g} / " + show(float(f"{b['max']:.2g}"), about["unit"]) if b else "no data" for b in bands
        ]
        rows.append([name, *sizes])
    return aligned(rows)
