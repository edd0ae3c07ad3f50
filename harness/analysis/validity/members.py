"""Splits a fault on several axes into its part on each, so that it is judged where a check can see it."""

from typing import TypeVar

from twinrig.record.plan import PlannedFault, RunPlan
from twinrig.record.result import FaultResult

AnyFault = TypeVar("AnyFault", bound=PlannedFault)


def parts_of(fault: AnyFault) -> list[AnyFault]:
    """Return the fault as it acts on each axis, or nothing if it has only one.

    A part whose axis has no counters of its own keeps those of the whole fault.
    """
    parts = []
    for axis in fault.axes if len(fault.axes) > 1 else ():
        own: dict[str, object] = {"axes": [axis], "part_on": axis}
        if fault.read_through is not None:
            own["read_through"] = [signal for signal in fault.read_through if signal.startswith(f"{axis}.")]
        if isinstance(fault, FaultResult) and axis in fault.members:
            own |= dict(fault.members[axis])
        parts.append(fault.model_copy(update=own))
    return parts


def axes_apart_from(plan: RunPlan, part: PlannedFault) -> list[str]:
    """Return the fault's other axes, unless a plant, a shaft, a world or the policy may couple them to this part's."""
    has_world = any(name.startswith("world.") for name in plan.signals)
    is_scheduled = plan.open_loop or plan.procedure
    if not part.part_on or plan.plant or plan.load == "dynamometer" or has_world or not is_scheduled:
        return []
    return [axis for fault in plan.faults if fault.name == part.name for axis in fault.axes if axis != part.part_on]
