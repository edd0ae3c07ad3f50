"""The twin's parameters over nights, from the posteriors and tracks that are kept among the runs."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinrig.analysis.history import PastRun
from twinrig.campaign.trends.grouping import Bench, Figure, Point, benches_of
from twinrig.campaign.trends.series import Value, describe_series
from twinrig.record.reader import IDENTITIES_FILE, PLAN_FILE, RESULT_FILE
from twinrig.util.documents import read_stored
from twinrig.util.errors import FileError

_KINDS = {"posterior": "calibrated", "track": "tracked"}
_HEAD_BYTES = 200  # a stored document says what it is in its first lines


@dataclass(frozen=True)
class Calibration:
    last_run: str  # of its data
    created: str
    values: dict[Figure, Value]


def read_calibrations(runs: Path, history: Sequence[PastRun]) -> tuple[list[Calibration], list[str]]:
    """Oldest first; and why others were left out."""
    benches, found, left_out = benches_of(history), [], []
    for path, kind in _documents(runs):
        try:
            found.append(_calibration(path, read_stored(path, kind), benches))
        except FileError as error:
            left_out.append(str(error))
        except (KeyError, TypeError, ValueError, AttributeError):
            left_out.append(f"{path}: has been edited or damaged. Make it again.")
    return sorted(found, key=lambda one: one.created), left_out


def _documents(runs: Path) -> Iterator[tuple[Path, str]]:
    for top, folders, files in os.walk(runs):
        if RESULT_FILE in files:
            folders.clear()  # they hold copies of what the run used
        for name in sorted(set(files) - {RESULT_FILE, PLAN_FILE, IDENTITIES_FILE}):
            if name.endswith(".json") and os.access(path := Path(top, name), os.R_OK) and path.is_file():
                with path.open("rb") as file:
                    head = file.read(_HEAD_BYTES)
                yield from ((path, kind) for kind in _KINDS if f'"kind": "{kind}"'.encode() in head)


def _calibration(path: Path, document: Mapping[str, Any], benches: Mapping[str, Bench]) -> Calibration:
    names = [Path(data["name"]).name for data in sorted(document["data"], key=lambda data: data["date"])]
    if unknown := [name for name in names if name not in benches]:
        raise FileError(f"{path}: belongs to no rig here, since {unknown[0]} is not among these runs.")
    if len({benches[name] for name in names}) != 1:
        raise FileError(f"{path}: belongs to no one rig, since its data is from several rigs, forms or sources.")
    if not document.get("diagnostics", {}).get("converged", True):
        raise FileError(f"{path}: did not converge, so its values are not followed.")
    if document.get("alarms"):
        raise FileError(f"{path}: has an alarm, so its values are not to be trusted.")
    twin = document["name"] + ("" if document["form"] == "given" else f" ({document['form']})")
    values = {
        Figure(_KINDS[document["kind"]], f"{twin}.{name}", about["unit"]): Value(
            *(float(about[key]) for key in ("median", "low", "high"))
        )
        for name, about in document["parameters"].items()
    }
    return Calibration(names[-1], str(document["created"]), values)


def calibrated_series(points: Sequence[Point], calibrations: Sequence[Calibration]) -> list[dict[str, Any]]:
    """Each is put in the night of its newest data. Of several there, the one made last counts."""
    places = {past.name: place for place, point in enumerate(points) for past in point.runs}
    found: dict[Figure, dict[int, Value]] = defaultdict(dict)
    for calibration in (one for one in calibrations if one.last_run in places):
        for figure, value in calibration.values.items():
            found[figure][places[calibration.last_run]] = value
    return [describe_series(figure, points, dict(sorted(values.items()))) for figure, values in found.items()]
