"""Compiles all the code that a run needs, before any port is opened."""

from twinrig.graph.build import RunGraph
from twinrig.graph.pipeline import GraphIndex
from twinrig.loop import evaluator
from twinrig.loop.jit.cache import Progress, object_code
from twinrig.loop.jit.loader import CompileError
from twinrig.loop.program import Program
from twinrig.runner.executors import supervisor
from twinrig.runner.executors.emulator_process import wire_emulation
from twinrig.runner.executors.ports import emulated_links, plant_mailbox
from twinrig.runner.executors.standby import wire_rig
from twinrig.schema.rig import Rig
from twinrig.util.errors import FileError


def compile_components(graph: RunGraph, progress: Progress | None = None) -> None:
    """Compile the blocks that a user may have written, so that an error names its line in the scenario."""
    for part in graph.binding.components:
        try:
            object_code({part.key: part.spec.block.entry}, progress)
        except CompileError as error:
            raise graph.scenario.document.error((*part.path, "kind"), f"does not compile: {error.__cause__}") from error
    try:
        object_code({"plant": graph.rig.plant.model.spec.block.entry} if graph.rig.plant else {}, progress)
    except CompileError as error:
        raise graph.rig.document.error(("plant", "kind"), f"does not compile: {error.__cause__}") from error


def compile_run(graph: RunGraph, progress: Progress | None = None) -> None:
    """Compile the whole run. Raises FileError."""
    compile_components(graph, progress)
    _compile(graph.rig, graph.program, graph.parts, progress)


def compile_rig(rig: Rig, progress: Progress | None = None) -> None:
    _compile(rig, *wire_rig(rig, rig.members), progress)


def _compile(rig: Rig, program: Program, parts: GraphIndex, progress: Progress | None) -> None:
    entries = program.entries() | evaluator.ENTRIES
    if rig.realtime:
        emulators, _ = wire_emulation(rig, emulated_links(rig, parts), program.period_ns, plant_mailbox(parts))
        entries |= supervisor.ENTRIES | {f"{name} (emulator)": entry for name, entry in emulators.entries().items()}
    try:
        object_code(entries, progress)
    except CompileError as error:
        raise FileError(f"{rig.document.path}: {error}") from error
