"""Runs procedures on a rig's links without a scenario, for `doctor`, `stop` and health checks. No axis is engaged."""

from collections.abc import Iterable, Mapping

from twinrig.loop.jit.cache import is_compiled
from twinrig.loop.layout import Phase
from twinrig.loop.procedure import Procedure, Result
from twinrig.runner.executors.ports import attach
from twinrig.runner.executors.standby import wire_rig
from twinrig.runner.messages import describe_trip
from twinrig.runner.procedure_scheduler import ProcedureScheduler, Task
from twinrig.schema.rig import Rig
from twinrig.sdk.link import OpenPort


class ProbeSession:
    def __init__(self, rig: Rig, axes: Iterable[str], *, may_compile: bool = True) -> None:
        program, self.parts = wire_rig(rig, axes)
        interpreted = not may_compile and not is_compiled(program.entries())
        self.instance = program.build(ring_frames=4096, interpreted=interpreted, realtime=rig.realtime)
        self.scheduler = ProcedureScheduler(self.instance, self.parts)

    def attach(self, ports: dict[str, OpenPort]) -> None:
        attach(self.instance, self.parts, ports)

    def run_all(self, procedures: Mapping[str, Procedure[Result]]) -> dict[str, Task[Result]]:
        """Run one procedure for each axis concurrently, ticking in the calling thread."""
        tasks = {axis: self.scheduler.add(procedure, axis) for axis, procedure in procedures.items()}
        while self.scheduler.is_busy and self.instance.phase == Phase.SETUP:
            self.instance.run(1)
            self.scheduler.poll()
            self.instance.frames.take()
        self.scheduler.cancel_all(describe_trip(self.instance, self.parts) or "")
        return tasks
