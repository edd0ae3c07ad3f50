"""Wires the links of axes whose controller is outside twinrig.

A gateway has two links, and forwards between them. A served axis is a gateway whose drive is an emulator in the same
tick, behind a link with no port. An observed axis has one link, and no step that could write to it.
"""

from collections.abc import Sequence

from twinrig.graph.axis import gearing
from twinrig.graph.axis.wiring import BEFORE_STOP, AxisWiring
from twinrig.graph.emulation.wiring import emulator_row, wire_devices
from twinrig.graph.external import blocks, command_decoder
from twinrig.graph.external.modes import OPEN
from twinrig.graph.link import wiring
from twinrig.graph.link.wiring import HostLink
from twinrig.loop.axis import DRIVE_LIMITS, MOTOR, SENT, SETPOINT, Mode
from twinrig.loop.instance import Memory
from twinrig.loop.io import transport
from twinrig.loop.io.frames import NOBODY, Direction
from twinrig.loop.layout import Phase
from twinrig.loop.program import TRIP_WIRING, Program, prefixed
from twinrig.models.policies.external import External
from twinrig.schema.rig import Rig

_IDS_TO_LEARN = 64


class ExternalLink:
    """The link to some drives. Each role adds its own steps where the tick asks for them."""

    def __init__(
        self, program: Program, rig: Rig, external: External | None, drives: HostLink, axes: Sequence[AxisWiring]
    ) -> None:
        self._program, self._rig, self._external, self.drives, self.axes = program, rig, external, drives, axes
        program.default(OPEN, 0.0)

    def play_drives(self) -> None:
        """First in the tick, on the commands of the tick before."""

    def tell_truth(self, axis: AxisWiring) -> None:
        """Overrules what was decoded of its feedback."""

    def expose_feedback(self, frames: Memory) -> None:
        self._program.add(f"{self.drives.name}:claim_feedback", blocks.claim_feedback, memories=[frames])

    def hear_commands(self) -> None:
        """Before the tick's last review, so that a command beyond a limit is cut in the tick that brought it."""
        raise NotImplementedError

    def complete_sent(self, axis: AxisWiring) -> None:
        """So that the twin has all that it needs."""
        self._program.signal(f"{axis.name}.sent.mode", "")
        self._assume(axis, f"{axis.name}.sent.", hears_state=self.drives.is_only_heard)

    def _hear(self, axis: AxisWiring, frames: Memory) -> None:
        program, reads, public = self._program, _heard_rows(axis), f"{axis.name}.command."
        axis.hear(frames, axis.row("heard."))
        for field, unit in {**SETPOINT, "mode": "", "enabled": "", "age": "s", "count": ""}.items():
            program.signal(public + field, unit)
        program.add(axis.row("heard"), gearing.convert_sent, reads, public, {"ratio": self._rig.axes[axis.name].ratio})
        self._assume(axis, public, hears_state=False)
        program.add(axis.row("count"), blocks.count_commands, reads, public)

    def _assume(self, axis: AxisWiring, prefix: str, *, hears_state: bool) -> None:
        mode = Mode[self._external.mode.upper()] if self._external and self._external.mode else Mode.NONE
        limits = self._rig.axes[axis.name].limits
        assumed = {"torque_limit": limits.torque, "velocity_limit": limits.velocity}
        assumed |= {"mode": mode, "hears_state": hears_state}
        writes = prefixed(prefix, ("mode", "enabled", *DRIVE_LIMITS))
        self._program.add(f"{prefix}:assume", blocks.assume_settings, f"{axis.name}.", writes, assumed)

    def _claim(self, frames: Memory) -> None:
        """An id belongs to an axis if twinrig would use it to drive that axis, or once it has been decoded for it."""
        owners = {
            flow.message.id: axis.number
            for axis in self.axes
            for flow in self._rig.axes[axis.name].traffic(1.0, 1.0)
            if flow.message.id and not flow.from_drive  # some drivers state only a size
        }
        memories = [frames, self._program.values([*owners.items(), *[(0, NOBODY)] * _IDS_TO_LEARN])]
        rules = {"claims_all": not self.drives.is_only_heard}
        self._program.add(f"{self.drives.name}:claim_commands", command_decoder.claim_commands, "", "", rules, memories)


def _heard_rows(axis: AxisWiring) -> dict[str, str]:
    return prefixed(axis.row("heard."), (*SENT, *command_decoder.EXTREMES)) | {
        "origin": axis.row("origin"),
        "open": OPEN,
    }


class ObservedLink(ExternalLink):
    def hear_commands(self) -> None:
        program, drives = self._program, self.drives
        program.add(f"{drives.name}:disown", command_decoder.disown_frames, memories=[drives.arrived])
        for axis in self.axes:
            self._hear(axis, drives.arrived)
        self._claim(drives.arrived)
        reads, logged = {"policy_time": "policy.time"}, [drives.arrived, program.frame_log]
        program.add(f"{drives.name}:log_heard", command_decoder.log_heard, reads, "", {"link": drives.number}, logged)


class ForwardedLink(ExternalLink):
    """One with a second link, which faces the controller."""

    def __init__(
        self,
        program: Program,
        rig: Rig,
        external: External | None,
        drives: HostLink,
        axes: Sequence[AxisWiring],
        number: int,
    ) -> None:
        """`number` is that of the second link."""
        super().__init__(program, rig, external, drives, axes)
        first = rig.axes[axes[0].name]
        self.facing = wiring.make_facing_link(program, rig, str(first.controller_link), number)
        self._is_on_can = rig.links[str(first.link)].carries == "can"

    def pass_feedback(self, shown: Memory) -> None:
        """What the faults have left of it."""
        program, facing, leaving = self._program, self.facing, self.facing.port_and(self.facing.leaving)
        program.add(f"{facing.name}:clear", transport.clear_queues, memories=[facing.leaving, facing.leaving])
        self._forward("out", shown, facing.leaving, Phase.STOPPED)
        wiring.wire_outbox(program, facing, facing.leaving)
        program.add(f"{facing.name}:transmit", wiring.facing_end(self._rig, facing).transmit, memories=leaving)
        program.add(f"{facing.name}:excuse", blocks.excuse_absence, memories=leaving[:1])
        wiring.wire_log(program, facing, facing.leaving, Direction.FEEDBACK)

    def hear_commands(self) -> None:
        program, facing = self._program, self.facing
        self._receive()
        # Until the controller's frames count, twinrig's own are heard instead: they are what the drive has had.
        pair = [facing.arrived, program.queue(facing.capacity)]
        program.add(f"{facing.name}:own", transport.copy_frames, memories=[self.drives.leaving, pair[1]])
        program.add(f"{facing.name}:swap", command_decoder.swap_until_open, {"open": OPEN}, memories=pair)
        for axis in self.axes:
            self._hear(axis, facing.arrived)
        program.add(f"{facing.name}:swap_back", command_decoder.swap_until_open, {"open": OPEN}, memories=pair)
        self._claim(facing.arrived)
        wiring.wire_log(program, facing, facing.arrived, Direction.COMMAND)

    def pass_commands(self) -> None:
        self._forward("in", self.facing.arrived, self.drives.fresh, Phase.RUNNING)

    def give_way(self, axis: AxisWiring) -> None:
        """On a serial line the answers to a gateway's own polls would be taken for the controller's."""
        reads = {"open": OPEN, "count": f"{axis.name}.command.count"}
        self._program.add(axis.row("give_way"), blocks.give_way, reads, axis.row(""), {"feeds": self._is_on_can})

    def _receive(self) -> None:
        facing, receive = self.facing, wiring.facing_end(self._rig, self.facing).receive
        self._program.add(f"{facing.name}:receive", receive, memories=facing.port_and(facing.arrived))
        if self._rig.links[facing.name].channel:  # a port that twinrig made only waits for its user
            wiring.wire_watch(self._program, facing)

    def _forward(self, way: str, source: Memory, target: Memory, last_phase: Phase) -> None:
        label = f"{self.drives.name}:forward_{way}"
        # All that is on a serial line is for its drive. A bus has others on it.
        is_addressed = way == "in" and not self._is_on_can
        writes = {"time": self.axes[0].row("addressed_time") if is_addressed else f"{label}.time"}
        rules = {"last_phase": last_phase}
        self._program.add(label, blocks.forward_frames, {"open": OPEN}, writes, rules, [source, target])


class GatewayLink(ForwardedLink):
    def _receive(self) -> None:
        super()._receive()
        for axis in self.axes:
            axis.screen(self.facing.arrived, OPEN)

    def _hear(self, axis: AxisWiring, frames: Memory) -> None:
        super()._hear(axis, frames)
        keys, reads = self._rig.axes[axis.name], _heard_rows(axis)
        bounds = {"axis": axis.number, "ratio": keys.ratio, "velocity": keys.limits.velocity}
        bounds |= {"torque": keys.limits.torque, **keys.gain_limits}
        bounds["guards_limit"] = "raised_limit" not in keys.gateway_allows
        bounds["position_low"], bounds["position_high"] = keys.limits.position
        self._program.add(
            axis.row("guard"), command_decoder.guard_command, reads, TRIP_WIRING, bounds, phases=BEFORE_STOP
        )


class ServedLink(ForwardedLink):
    def play_drives(self) -> None:
        program, rig, drives = self._program, self._rig, self.drives
        program.add(f"{drives.name}:clear", transport.clear_queues, memories=[drives.arrived, drives.arrived])
        for name in (axis.name for axis in self.axes):
            load = self._external.load.get(name) if self._external else None
            wire_devices(program, rig, name, drives.leaving, drives.arrived, load and program.default(load, 0.0))

    def tell_truth(self, axis: AxisWiring) -> None:
        own, raw = emulator_row(axis.name, ""), axis.row("drive.")
        reads = prefixed(f"{own}motor.", MOTOR) | {"injected_fault": f"{own}injected_fault"}
        reads["bus_voltage"] = f"{own}supply.voltage"
        for field in ("origin", "enabled", "watchdog_trips"):
            reads[field] = self._program.default(f"{own}firmware.{field}", 0.0)
        self._program.add(axis.row("truth"), blocks.tell_truth, reads, raw, {"ratio": self._rig.axes[axis.name].ratio})

    def _receive(self) -> None:
        super()._receive()
        if self._is_on_can:  # only here, since a real drive must get no old frame
            kept = [self.facing.arrived, self._program.queue(self.facing.capacity)]
            self._program.add(
                f"{self.facing.name}:keep", command_decoder.keep_until_open, {"open": OPEN}, memories=kept
            )
