"""Validity of the commands: what was requested reached the wire, or the difference is recorded as a clamp."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from twinrig.config.units import show
from twinrig.loop.axis import Mode
from twinrig.record.reader import RunFolder
from twinrig.record.result import RunResult

_MIN_SENT_FRACTION = 0.01  # of the largest request that was clamped


def controllers_silent(record: RunFolder, _result: RunResult) -> Iterator[str]:
    for name in record.plan.axes_with_role("served", "gateway"):
        counts = record.running[f"{name}.command.count"]
        if len(counts) and counts[-1] == counts[0]:
            yield f"its controller never commanded {name} during the run"


def commands_clamped_away(record: RunFolder, result: RunResult) -> Iterator[str]:
    signals = record.running
    for name in result.clamps:
        for field, rows in _rows_by_setpoint(record, name):
            requested = signals[f"{name}.command.{field}"][rows & (signals[f"{name}.clamped"] != 0)]
            largest = float(max(requested.min(initial=0.0), requested.max(initial=0.0), key=abs))
            if np.abs(signals[f"{name}.sent.{field}"][rows]).max() < _MIN_SENT_FRACTION * abs(largest):
                request = f"a {field} of up to {show(largest, signals.units[f'{name}.command.{field}'])}"
                yield f"{request} was requested of {name}, but its limits or its protocol let none of it through"


def _rows_by_setpoint(record: RunFolder, name: str) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """Yield each field that the axis's mode follows, and the rows in which it does."""
    if f"{name}.command.mode" not in record.running:
        yield record.plan.axes[name].setpoint_field, np.ones(record.running.rows, bool)
        return
    modes = np.minimum(record.running[f"{name}.command.mode"], Mode.POSITION)
    yield from ((Mode(int(mode)).name.lower(), modes == mode) for mode in np.unique(modes))


def loads_not_applied(record: RunFolder, _result: RunResult) -> Iterator[str]:
    signals, plan = record.running, record.plan
    for joint, motor in plan.plant.real_joints.items() if plan.plant else ():
        if (load := f"{joint}.plant.load") not in signals:
            continue
        name, needed = (joint if motor == "virtual" else motor), np.abs(signals[load])
        if name == joint:  # in the robot, its drive would have to make the load's torque too
            needed = np.fmax(needed, np.abs(signals[f"{joint}.torque"] - signals[load]))
        if (limit := plan.axes[name].torque_limit) and (needed > limit).any():
            fix = "Fit a load motor" if name == joint else "Raise that limit, or fit a stronger load motor"
            most = show(limit, signals.units[load])
            yield f"the load of {joint} needed more than the {most} that {name} may make. {fix}"


def frames_unsent(record: RunFolder, result: RunResult) -> Iterator[str]:
    for name, link in result.links.items():
        if link.unsent > record.plan.timing.max_missed * (link.sent + link.unsent):
            cause = "its transmit queue was full, or its bus was busy"
            yield f"{name}: {link.unsent} frames were not sent, because {cause}. Lower the scenario's rate"


def frames_blocked(_record: RunFolder, result: RunResult) -> Iterator[str]:
    for name, counts in result.blocked_frames.items():
        kinds = ", ".join(f"{count} of the kind {kind}" for kind, count in counts.items())
        yield (
            f"the gateway blocked frames that its controller sent to {name}: {kinds}. "
            "`twinrig export --frames` shows each, marked `blocked`. "
            "Change the controller, or list those kinds under the axis's `gateway_allows`"
        )
