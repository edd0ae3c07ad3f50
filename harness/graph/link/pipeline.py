"""The order of the steps that one link's frames pass through."""

from collections.abc import Mapping
from dataclasses import dataclass

from twinrig.graph.axis.wiring import AxisWiring
from twinrig.graph.external.links import ExternalLink, ForwardedLink
from twinrig.graph.faults.wiring import FaultWiring
from twinrig.graph.link import wiring
from twinrig.graph.link.restbus import RestBusWiring
from twinrig.graph.link.wiring import HostLink
from twinrig.loop.axis import Mode
from twinrig.loop.io import transport
from twinrig.loop.io.frames import Direction
from twinrig.loop.program import Program
from twinrig.schema.rig import Rig


@dataclass(frozen=True)
class LinkPipeline:
    program: Program
    rig: Rig
    link: HostLink
    axes: list[AxisWiring]
    faults: FaultWiring
    buses: RestBusWiring
    logs: bool
    outside: ExternalLink | None

    @property
    def _forwarded(self) -> ForwardedLink | None:
        return self.outside if isinstance(self.outside, ForwardedLink) else None

    def feedback(self) -> None:
        """Readback is decoded before the faults, so limits and checks see the truth while the policy is deceived."""
        program, link = self.program, self.link
        wiring.wire_reading(program, self.rig, link)
        for axis in self.axes:
            axis.decode(link.arrived, overrule=self.outside.tell_truth if self.outside else None, link=link)
        if self.faults.on_link(link, "feedback") or self._forwarded:
            self._show_through_faults()
            return
        if self.logs:
            wiring.wire_feedback_log(program, link, link.arrived)
        for axis in self.axes:
            axis.convert(axis.row("drive."), seen=True)

    def commands(self, modes: Mapping[str, Mode]) -> None:
        link = self.link
        if not link.is_only_heard:
            self._send(modes)
        for axis in self.axes:
            mode = Mode.IMPEDANCE if self.outside else modes.get(axis.name, Mode.NONE)  # another may send any field
            axis.note_sent(link.arrived if link.is_only_heard else link.leaving, mode)
            if self.outside:
                self.outside.complete_sent(axis)

    def _show_through_faults(self) -> None:
        program, link = self.program, self.link
        tampered, shown = program.queue(link.capacity), program.queue(link.capacity)
        program.add(f"{link.name}:copy", transport.copy_frames, memories=[link.arrived, tampered])
        if self.outside:
            self.outside.expose_feedback(tampered)
        self.buses.send(link, tampered, to_controller=True)
        self.faults.link(link, "feedback", tampered)
        if self.logs:
            wiring.wire_feedback_log(program, link, tampered)
        held_s = self.faults.held_s(link, "feedback")
        wiring.wire_release(program, link, Direction.FEEDBACK, tampered, shown, held_s, logs=False)
        for axis in self.axes:
            axis.decode(shown, seen=True)
        if self._forwarded:
            self._forwarded.pass_feedback(shown)

    def _send(self, modes: Mapping[str, Mode]) -> None:
        link, forwarded = self.link, self._forwarded
        if forwarded:
            forwarded.pass_commands()
        driven = [] if self.outside else [axis for axis in self.axes if axis.name in modes]
        for axis in driven if not link.port else ():
            axis.clamp_to_protocol(modes[axis.name])
        for axis in self.axes:
            axis.encode(link.name, link.fresh, forwarded.give_way if forwarded else None)
        for axis in {self.rig.axes[axis.name].driver: axis for axis in self.axes}.values():
            axis.after_all(link.fresh)
        for axis in driven if link.port else ():
            axis.compare_encoded(link.fresh, modes[axis.name])
        self.buses.send(link, link.fresh, to_controller=False)
        self.faults.link(link, "command", link.fresh)
        wiring.wire_writing(self.program, self.rig, link, self.faults.held_s(link, "command"), self.logs)
