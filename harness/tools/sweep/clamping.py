"""Finds a run in which clamping kept the swept level from being sent."""

from twinrig.analysis.run import Run
from twinrig.analysis.segments.combination import extremes_view
from twinrig.analysis.validity.readings import readings_of
from twinrig.loop.axis import SETPOINT
from twinrig.tools.sweep.setup import Sweep


def axes_without_level(sweep: Sweep, run: Run) -> list[str]:
    """Return the axes that were clamped while they were commanded in the quantity that is swept.

    A controller that saturates its torque while its speed is swept did get the level. So did a test of the clamp.
    """
    if not (sweep.is_stimulus and run.evaluation.clamps):
        return []
    record, unit = extremes_view(run.record), sweep.scale.si_unit
    signals, is_factor = record.running, not unit and bool(record.plan.open_loop or record.plan.procedure)
    checked = {name for reading in readings_of(record) if reading.is_judged for name in reading.signals}

    def is_level_clamped(axis: str) -> bool:
        names = [name for field in SETPOINT if (name := f"{axis}.command.{field}") in signals]
        is_clamped = signals[f"{axis}.clamped"] != 0
        return any((is_factor or signals.units[name] == unit) and signals[name][is_clamped].any() for name in names)

    return [axis for axis in run.evaluation.clamps if f"{axis}.clamped" not in checked and is_level_clamped(axis)]
