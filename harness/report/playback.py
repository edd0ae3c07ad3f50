"""The data from which a run's page plays back a robot's motion: its shapes, and its bodies' poses over time."""

import base64
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from twinrig.analysis.kinematics import Floats, body_poses
from twinrig.analysis.run import Run
from twinrig.loop.arrays import elements
from twinrig.record.geometry import Geometry, read_geometry
from twinrig.util.errors import FileError

_FRAME_RATE_HZ = 100.0  # enough for slow motion, since the page interpolates between frames
_MIN_FRAMES = 60
_BEFORE_FAILURE = 0.7  # of the frames that are kept around the first failure


@dataclass(frozen=True)
class Playback:
    data: dict[str, Any] | None  # None if the motion cannot be shown
    notes: list[str] = field(default_factory=list)


def packed(values: ArrayLike) -> str:
    """Return numbers as 32-bit floats in base64."""
    with np.errstate(over="ignore"):
        return base64.b64encode(np.asarray(values, "<f4").tobytes()).decode()


def playback_of(run: Run, numbers: int) -> Playback | None:
    """Return the playback of a run with a MuJoCo model, in about that many numbers."""
    plant = run.record.plan.plant
    if not plant or plant.kind != "mujoco":
        return None
    try:
        geometry = read_geometry(run.path)
    except FileError as error:
        return Playback(None, [f"The motion cannot be played back. {error}"])
    sources = _qpos_signals(run, geometry)
    if lacking := [name for name in sources.values() if name not in run.signals]:
        wanted = "plant.qpos" if plant.is_simulated else "the joints' positions"
        fix = f"Add {wanted} to `record.signals`." if run.record.plan.reduction else ""
        return Playback(None, [f"The motion cannot be played back, since {lacking[0]} is not recorded. {fix}"])
    failures = sorted(
        (check.first_failed_at_s, check.name)
        for check in run.evaluation.checks
        if check.failed and check.first_failed_at_s is not None
    )
    times_s, most = run["time"], max(numbers // (7 * len(geometry.bodies)), _MIN_FRAMES)
    rows, is_thinned = _frame_rows(times_s, most, failures[0][0] if failures else None)
    qpos = np.tile(geometry.start_qpos, (len(rows), 1))
    for address, name in sources.items():
        qpos[:, address] = _last_known(run[name], geometry.start_qpos[address])[rows]
    data = {
        **{key: value for key, value in geometry.to_json().items() if key in ("shapes", "hulls", "base")},
        "parents": [body.parent for body in geometry.bodies],
        "times": packed(times_s[rows]),
        "poses": packed(body_poses(geometry, qpos)),
        "failures": [{"name": f"{name} failed", "at_s": at_s} for at_s, name in failures],
    }
    notes = [f"The model's {kind} are not drawn." for kind in geometry.omitted]
    if not plant.is_simulated:
        notes.append("The joints show their measured positions. All else, such as a floating base, stays as it starts.")
    if is_thinned or run.record.plan.reduction:
        closer = ", and closer around the first failure" * bool(failures and is_thinned)
        notes.append(f"Frames are {np.diff(times_s[rows]).max(initial=0):.2g} s apart{closer}; faster motion is lost.")
    return Playback(data, notes)


def _qpos_signals(run: Run, geometry: Geometry) -> dict[int, str]:
    """Return the signal that gives each value of qpos."""
    plan = run.record.plan
    assert plan.plant
    if plan.plant.is_simulated:
        return dict(enumerate(elements("plant.qpos", len(geometry.start_qpos))))
    addresses = {joint.name: joint.address for body in geometry.bodies for joint in body.joints}
    measured = {joint: axis for axis, joint in plan.plant.joints.items() if axis in plan.axes}
    return {address: f"{measured[joint]}.position" for joint, address in addresses.items() if joint in measured}


def _frame_rows(times_s: Floats, most: int, failed_at_s: float | None) -> tuple[NDArray[np.intp], bool]:
    """Choose the rows to show, and say whether they are thinned. If so, half of them are around the first failure."""
    period_s = float(times_s[-1] - times_s[0]) / max(len(times_s) - 1, 1)
    stride = max(round(1 / _FRAME_RATE_HZ / period_s), 1) if period_s else 1
    rows = np.unique(np.r_[0 : len(times_s) : stride, len(times_s) - 1])
    if len(rows) <= most:
        return rows, False
    close = rows[:0]
    if failed_at_s is not None:
        first = max(int(np.searchsorted(times_s[rows], failed_at_s) - _BEFORE_FAILURE * most / 2), 0)
        close = rows[first : first + most // 2]
    return np.unique(np.r_[rows[:: math.ceil(len(rows) / (most - len(close)))], close, rows[-1]]), True


def _last_known(values: Floats, first: float) -> Floats:
    """Replace each value that is not finite by the last one that was."""
    latest = np.maximum.accumulate(np.where(np.isfinite(values), np.arange(len(values)), -1))
    return np.where(latest < 0, first, values[latest])
