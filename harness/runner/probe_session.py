"""A rig's links, ticked by the calling thread with no scenario and no axis engaged."""

from collections.abc import Iterable, Mapping
from typing import Any

from twinrig.loop.jit.cache import is_compiled
from twinrig.loop.layout import Phase
from twinrig.loop.procedure import Procedure
from twinrig.runner.executors.ports import attach
from twinrig.runner.executors.standby import wire_rig
from twinrig.runner.messages import describe_trip
from twinrig.runner.procedure_scheduler import Pump, Task
from twinrig.schema.rig import Rig
from twinrig.sdk.link import OpenPort


class Inspection:
    def __init__(self, rig: Rig, axes: Iterable[str], *, may_compile: bool = True) -> None:
        program, self.parts = wire_rig(rig, axes)
        interpreted = not may_compile and not is_compiled(program.entries())
        self.machine = program.build(ring_frames=4096, interpreted=interpreted, realtime=rig.realtime)
        self.pump = Pump(self.machine, self.parts)

    def attach(self, ports: dict[str, OpenPort]) -> None:
        attach(self.machine, self.parts, ports)

    def carry_out(self, procedures: Mapping[str, Procedure[Any]]) -> dict[str, Task]:
        """One for each axis, side by side."""
        tasks = {axis: self.pump.add(procedure, axis) for axis, procedure in procedures.items()}
        while self.pump.is_busy and self.machine.phase == Phase.SETUP:
            self.machine.run(1)
            self.pump.poll()
            self.machine.frames.take()
        self.pump.cancel_all(describe_trip(self.machine, self.parts) or "")
        return tasks
