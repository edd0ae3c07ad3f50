"""The wiring of links whose axes an external controller commands.

A gateway has two links, and forwards between them. A served axis is a gateway whose drive is an emulator in the same
tick, behind a link with no port. An observed axis has one link, and no step that could write to it.
"""

from collections.abc import Sequence

from twinrig.graph.axis import gearing
from twinrig.graph.axis.rows import AxisRows, RowGroup
from twinrig.graph.axis.wiring import BEFORE_STOP, AxisWiring
from twinrig.graph.emulation.wiring import wire_emulated_drive
from twinrig.graph.external import blocks, command_decoder
from twinrig.graph.external.modes import OPEN
from twinrig.graph.link import wiring
from twinrig.graph.link.bus import BusWiring
from twinrig.graph.link.wiring import POLICY_TIME_WIRING, HostLink
from twinrig.graph.plant.wiring import PlantWiring
from twinrig.loop.axis import MOTOR, SETPOINT, Mode
from twinrig.loop.instance import Memory
from twinrig.loop.io import transport
from twinrig.loop.io.frames import NO_INDEX, Direction
from twinrig.loop.jit.structs import names_of
from twinrig.loop.layout import Phase
from twinrig.loop.program import TRIP_WIRING, Program
from twinrig.models.policies.external import External
from twinrig.schema.rig import Rig

_IDS_TO_LEARN = 64
_GATE = {"open": OPEN}


class ExternalLink:
    """A link to externally commanded drives. Each role is a subclass that fills in these points of the tick."""

    def __init__(
        self, program: Program, rig: Rig, external: External | None, drives: HostLink, axes: Sequence[AxisWiring]
    ) -> None:
        self._program, self._rig, self._external, self.drives, self.axes = program, rig, external, drives, axes
        program.default(OPEN, 0.0)

    def emulate_drives(self, plant: PlantWiring) -> None:
        """Run any emulated drives. This comes first in the tick, and uses the previous tick's commands."""

    def override_feedback(self, axis: AxisWiring) -> None:
        """Overwrite the axis's decoded feedback, if there is a better source."""

    def claim_feedback(self, frames: Memory) -> None:
        self._program.add(self.drives.label("claim_feedback"), blocks.claim_feedback, memories=[frames])

    def receive_commands(self) -> None:
        """Receive and decode the controller's frames.

        This comes before the tick's last review, so that a command beyond a limit is cut off in the tick it arrives.
        """
        raise NotImplementedError

    def complete_sent(self, axis: AxisWiring) -> None:
        """Fill in the `sent` values that the twin needs and the frames did not carry."""
        self._program.signal(axis.rows.sent.row("mode"), "")
        self._assume_settings(axis, axis.rows.sent, uses_drive_state=self.drives.is_observed)

    def _decode_commands(self, axis: AxisWiring, frames: Memory) -> None:
        program, rows, reads = self._program, axis.rows, _command_inputs(axis.rows)
        axis.decode_external_commands(frames)
        for field, unit in {**SETPOINT, "mode": "", "enabled": "", "age": "s", "count": ""}.items():
            program.signal(rows.command.row(field), self._rig.axes[axis.name].unit(unit))
        gear = {"ratio": self._rig.axes[axis.name].ratio}
        program.add(rows.label("heard"), gearing.convert_sent, reads, rows.command.prefix, gear)
        self._assume_settings(axis, rows.command, uses_drive_state=False)
        program.add(rows.label("count"), blocks.count_commands, reads, rows.command.prefix)

    def _assume_settings(self, axis: AxisWiring, command: RowGroup, *, uses_drive_state: bool) -> None:
        mode = Mode[self._external.mode.upper()] if self._external and self._external.mode else Mode.NONE
        limits, reads = self._rig.axes[axis.name].limits, {"state": axis.rows.feedback.state}
        assumed = {"torque_limit": limits.torque, "velocity_limit": limits.velocity}
        assumed |= {"mode": mode, "uses_drive_state": uses_drive_state}
        self._program.add(command.label(":assume"), blocks.assume_settings, reads, command.prefix, assumed)

    def _claim_commands(self, frames: Memory) -> None:
        """Assign frames to axes. An id belongs to an axis if twinrig would use it, or once it is decoded for it."""
        owners = {
            flow.message.id: axis.number
            for axis in self.axes
            for flow in self._rig.axes[axis.name].traffic(1.0, 1.0)
            if flow.message.id and not flow.from_drive  # some drivers state only a size
        }
        memories = [frames, self._program.values([*owners.items(), *[(0, NO_INDEX)] * _IDS_TO_LEARN])]
        rules = {"claims_all": not self.drives.is_observed}
        self._program.add(self.drives.label("claim_commands"), command_decoder.claim_commands, "", "", rules, memories)


def _command_inputs(rows: AxisRows) -> dict[str, str]:
    return rows.external.wiring(names_of(command_decoder.ExternalCommand)) | {"origin": rows.origin} | _GATE


class ObservedLink(ExternalLink):
    """A bus that twinrig only listens to."""

    def receive_commands(self) -> None:
        program, drives = self._program, self.drives
        program.add(drives.label("disown"), command_decoder.clear_unclaimed_axes, memories=[drives.arrived])
        for axis in self.axes:
            self._decode_commands(axis, drives.arrived)
        self._claim_commands(drives.arrived)
        log, memories = command_decoder.log_observed_frames, [drives.arrived, program.frame_log]
        program.add(drives.label("log_heard"), log, POLICY_TIME_WIRING, "", {"link": drives.number}, memories)


class ForwardedLink(ExternalLink):
    """A link to drives, paired with a second link to the controller."""

    def __init__(
        self,
        program: Program,
        rig: Rig,
        external: External | None,
        drives: HostLink,
        axes: Sequence[AxisWiring],
        controller_link: str,
        controller_link_number: int,
    ) -> None:
        super().__init__(program, rig, external, drives, axes)
        self.controller = wiring.make_controller_link(program, rig, controller_link, controller_link_number)
        assert self.controller.port
        self._port, self._framing = self.controller.port, wiring.controller_framing(rig, self.controller)
        self._is_on_can = rig.links[controller_link].carries == "can"

    def forward_feedback(self, frames: Memory) -> None:
        """Send the controller the feedback that has passed the faults."""
        program, link = self._program, self.controller
        program.add(link.label("clear"), transport.clear_queues, memories=[link.leaving, link.leaving])
        self._forward("out", frames, link.leaving, Phase.STOPPED)
        wiring.wire_outbox(program, link, link.leaving)
        program.add(link.label("transmit"), self._framing.transmit, memories=[self._port, link.leaving])
        program.add(link.label("excuse"), blocks.ignore_unsent_outside_run, memories=[self._port])
        wiring.wire_log(program, link, link.leaving, Direction.FEEDBACK)

    def receive_commands(self) -> None:
        program, link = self._program, self.controller
        self._receive()
        # Until the controller's frames take effect, twinrig's own are decoded instead: the drive has received those.
        pair = [link.arrived, program.queue(link.capacity)]
        program.add(link.label("own"), transport.copy_frames, memories=[self.drives.leaving, pair[1]])
        program.add(link.label("swap"), command_decoder.swap_until_open, _GATE, memories=pair)
        for axis in self.axes:
            self._decode_commands(axis, link.arrived)
        program.add(link.label("swap_back"), command_decoder.swap_until_open, _GATE, memories=pair)
        self._claim_commands(link.arrived)
        wiring.wire_log(program, link, link.arrived, Direction.COMMAND)

    def forward_commands(self) -> None:
        self._forward("in", self.controller.arrived, self.drives.fresh, Phase.RUNNING)

    def suppress_own_frames(self, axis: AxisWiring) -> None:
        rows, reads = axis.rows, _GATE | {"count": axis.rows.command.count}
        rules = {"feeds": self._sends_keep_alives(axis)}
        self._program.add(rows.label("give_way"), blocks.suppress_own_frames, reads, {"activity": rows.activity}, rules)

    def _sends_keep_alives(self, axis: AxisWiring) -> bool:
        """Not on a serial line, where the controller would take the replies for its own."""
        return self._is_on_can

    def _receive(self) -> None:
        link = self.controller
        self._program.add(link.label("receive"), self._framing.receive, memories=[self._port, link.arrived])
        if self._rig.links[link.name].channel:  # a port that twinrig created is not lost while nothing has it open
            wiring.wire_port_monitor(self._program, link)

    def _forward(self, direction: str, source: Memory, target: Memory, last_phase: Phase) -> None:
        label = self.drives.label(f"forward_{direction}")
        # Every frame on a serial line is for its one drive. A bus has other nodes too.
        is_addressed = direction == "in" and not self._is_on_can and bool(self.axes)
        writes = {"time": self.axes[0].rows.addressed_time if is_addressed else f"{label}.time"}
        self._program.add(label, blocks.forward_frames, _GATE, writes, {"last_phase": last_phase}, [source, target])


class GatewayLink(ForwardedLink):
    """Real or separately emulated drives, which the gateway's filter and the rig's limits protect."""

    def _receive(self) -> None:
        super()._receive()
        for axis in self.axes:
            axis.filter_hazards(self.controller.arrived)

    def _decode_commands(self, axis: AxisWiring, frames: Memory) -> None:
        super()._decode_commands(axis, frames)
        config, reads, label = self._rig.axes[axis.name], _command_inputs(axis.rows), axis.rows.label("guard")
        bounds = {"axis": axis.number, "ratio": config.ratio, "velocity": config.limits.velocity}
        bounds |= {"torque": config.limits.torque, **config.gain_limits}
        bounds["guards_limit"] = "raised_limit" not in config.gateway_allows
        bounds["position_low"], bounds["position_high"] = config.limits.position
        self._program.add(label, command_decoder.guard_command, reads, TRIP_WIRING, bounds, phases=BEFORE_STOP)


class ServedLink(ForwardedLink):
    """Drives that are emulated in this tick. A link that has only served sensors has no axes."""

    def emulate_drives(self, plant: PlantWiring) -> None:
        program, rig, drives = self._program, self._rig, self.drives
        program.add(drives.label("clear"), transport.clear_queues, memories=[drives.arrived, drives.arrived])
        for name in (axis.name for axis in self.axes):
            load = self._external.load.get(name) if self._external else None
            wire_emulated_drive(
                program, rig, name, drives.leaving, drives.arrived, plant, load and program.default(load, 0.0)
            )
        names = [axis.name for axis in self.axes]
        bus = BusWiring(program, rig, names, drives.label("emulator"), None, drives.capacity)
        plant.then(lambda: bus.combine_replies(drives.arrived))

    def override_feedback(self, axis: AxisWiring) -> None:
        rows, emulator = axis.rows, axis.rows.emulator
        reads = emulator.motor.wiring(MOTOR)
        reads |= {"injected_fault": emulator.injected_fault, "bus_voltage": emulator.bus_voltage}
        for field in ("origin", "enabled", "watchdog_trips"):
            reads[field] = self._program.default(emulator.firmware.row(field), 0.0)
        gear = {"ratio": self._rig.axes[axis.name].ratio}
        self._program.add(rows.label("truth"), blocks.read_served_model, reads, rows.drive.prefix, gear)

    def _sends_keep_alives(self, axis: AxisWiring) -> bool:
        """A drive that only answers must stay silent until it is asked, or the replies would flood the controller."""
        return self._is_on_can and self._rig.axes[axis.name].needs_idle_keep_alive

    def _receive(self) -> None:
        super()._receive()
        if self._is_on_can:  # a gateway does not buffer, since a real drive must never get an old frame
            link = self.controller
            queues = [link.arrived, self._program.queue(link.capacity)]
            self._program.add(link.label("keep"), command_decoder.buffer_until_open, _GATE, memories=queues)
