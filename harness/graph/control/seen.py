"""The `seen` copies of a plant's, a world's or a sensor's signals, which sensor faults alter for the policy."""

from collections.abc import Iterable

from twinrig.graph.faults.wiring import FaultWiring, seen_signal
from twinrig.loop.block import block
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase
from twinrig.loop.program import Program
from twinrig.schema.rig import Rig


class Value(Record):
    value: float


@block
def copy_value(actual: Value, seen: Value, _p: Record, _s: Record, _c: Clock) -> None:
    seen.value = actual.value


def wire_seen_signals(program: Program, rig: Rig, named: Iterable[str], faults: FaultWiring) -> None:
    """Add the copies that the scenario names or a fault alters, and then those faults."""
    wanted = [name.replace(".seen.", ".", 1) for name in sorted(named) if ".seen." in name]
    for signal in dict.fromkeys([*wanted, *faults.altered_signals]):
        if signal in program.signals and signal.partition(".")[0] in ("plant", "world", *rig.sensors):
            seen = program.signal(seen_signal(signal), program.signals[signal])
            program.add(f"{seen}:copy", copy_value, {"value": signal}, {"value": seen}, phases=Phase.RUNNING)
            faults.inject_on_signal(signal)
