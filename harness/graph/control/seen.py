"""The `seen` copies of a plant's, a world's or a sensor's signals, which sensor faults alter for the policy."""

from collections.abc import Iterable

from twinrig.graph.faults.wiring import FaultWiring
from twinrig.loop.axis import original_signal, seen_signal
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
    """Add the copies that the scenario names or a fault alters, and then those faults.

    A plant's signal that a sensor supplies is copied from that sensor, after the faults on the sensor's own signal.
    """
    wanted = [original_signal(name) for name in sorted(named) if ".seen." in name]
    for signal in sorted(dict.fromkeys([*wanted, *faults.altered_signals]), key=lambda name: name in rig.suppliers):
        owner, supplier = signal.partition(".")[0], rig.suppliers.get(signal)
        # A served sensor's copies are decoded from its frames, and its faults have acted before those were sent.
        if (
            signal not in program.signals
            or owner not in ("plant", "world", *rig.sensors)
            or owner in rig.served_sensors
        ):
            continue
        sources = [seen_signal(supplier.signal), supplier.signal] if supplier else []
        source = next((name for name in sources if name in program.signals), signal)
        seen = program.signal(seen_signal(signal), program.signals[signal])
        program.add(f"{seen}:copy", copy_value, {"value": source}, {"value": seen}, phases=Phase.RUNNING)
        if not (supplier and supplier.sensor in rig.served_sensors):
            faults.inject_on_signal(signal, seen)
