"""The plant's signals on a real robot, where the rig's sensors measure them."""

from collections.abc import Collection

from twinrig.graph.control.seen import copy_value
from twinrig.loop.program import Program
from twinrig.schema.rig import Rig


def wire_measured_signals(program: Program, rig: Rig, sensors: Collection[str]) -> None:
    """Copy these sensors' signals to the plant's that they supply. A simulated plant keeps its true values."""
    for signal, supplier in rig.suppliers.items() if rig.is_real_robot else ():
        if supplier.sensor in sensors:
            program.add(f"{signal}:measure", copy_value, {"value": supplier.signal}, {"value": signal})
