"""Resolves a scenario's `record` against the signals of its graph."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from twinrig.config.expressions import names_in
from twinrig.loop.axis import MEASURED
from twinrig.loop.layout import TIMING_COLUMNS
from twinrig.record.plan import PlannedReduction

if TYPE_CHECKING:
    from twinrig.graph.build import RunGraph


def reduction_of(graph: "RunGraph") -> PlannedReduction | None:
    """Raises FileError if `record` names a signal that the run lacks, or would hold too many rows."""
    scenario = graph.scenario
    if not (record := scenario.keys.record):
        return None
    with scenario.document.locating("record"):
        signals = record.chosen_among(
            TIMING_COLUMNS | graph.program.signals, set(_usual_signals(graph)), graph.rig.keys.groups
        )
        return record.planned(signals, scenario.keys.rate, scenario.procedure)


def _usual_signals(graph: "RunGraph") -> Iterator[str]:
    scenario, parts = graph.scenario, graph.parts
    yield from (f"{axis}.{field}" for axis in parts.axes for field in MEASURED)
    yield from (
        f"{axis}.command.{mode.name.lower().replace('impedance', 'position')}" for axis, mode in parts.modes.items()
    )
    yield from scenario.procedure.commanded_signals if scenario.procedure else ()
    for name in graph.program.signals:
        if name.partition(".")[0] in parts.sensors and not name.endswith(".age"):
            yield name
    yield from (name for name in graph.program.signals if name.startswith("plant.qpos["))  # for the playback
    for item in (item for items in scenario.keys.judged.values() for item in items):
        yield from (name for text in item.expressions for name in names_in(text))
