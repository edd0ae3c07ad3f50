"""The base class of links, with the keys that every link has."""

import math
import socket
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Self

from pydantic import Field

from twinrig.config.fields import Config
from twinrig.loop.io.frames import Message, can_bits
from twinrig.loop.io.stream import Framing
from twinrig.loop.procedure import DeviceError

Source = Literal["simulated", "emulated", "hardware"]
SOURCES: tuple[Source, ...] = ("simulated", "emulated", "hardware")  # weakest first
OTHER_COMMANDER = "other commander"  # a finding's subject: another host is commanding, so nothing more is sent

MAX_LOAD = 0.9  # the rest is for the stop, and for stuff bits beyond the average


@dataclass(frozen=True)
class Finding:
    """One line of `twinrig doctor`. A warning or a problem comes with its fix."""

    level: Literal["ok", "warning", "problem"]
    subject: str
    found: str
    fix: str = ""


def other_commander(found: str) -> Finding:
    """Return the finding that something other than twinrig is commanding the drive."""
    return Finding("problem", OTHER_COMMANDER, found, "Stop that program or unplug that controller.")


def refuse_problems(findings: Iterable[Finding]) -> None:
    """Raise DeviceError with all findings of the level `problem`, if there are any."""
    if problems := [f"{finding.found}. {finding.fix}" for finding in findings if finding.level == "problem"]:
        numbered = " ".join(f"({number}) {problem}" for number, problem in enumerate(problems, start=1))
        raise DeviceError(f"{len(problems)} settings must change: {numbered}" if len(problems) > 1 else problems[0])


@dataclass(frozen=True)
class OpenPort:
    """The host's end of a link, once it is open."""

    descriptor: int  # non-blocking
    source: Source
    close: Callable[[], None]


@dataclass(frozen=True)
class EmulatorPort:
    """The emulator's end of a link. The host opens `channel`, or calls `host_end` if the port has no name."""

    descriptor: int
    close: Callable[[], None]
    channel: str | None = None
    host_end: Callable[[], OpenPort] | None = None


@dataclass(frozen=True)
class LinkTiming:
    """The bit rates that give a frame's time on the wire. `bits_per_byte` is 0 on CAN."""

    bits_per_s: float
    data_speedup: float = 1.0
    bits_per_byte: float = 0.0


@dataclass(frozen=True)
class FramingPair:
    """The framings of a link's two ends."""

    host: Framing
    device: Framing
    device_state: tuple[int, int, int, int] = field(default=(0, 0, 0, 0))  # the first value of `port.framing`
    host_state: tuple[int, int, int, int] = field(default=(0, 0, 0, 0))
    is_half_duplex: bool = False  # whether both directions share one pair of wires, as on RS-485


class Link(Config):
    """An entry under a rig's `links:`."""

    interface: str = Field(description="The kind of link, or the name of any python-can interface.")
    channel: str | None = Field(
        default=None,
        description="The device, network interface or URL; without one, twinrig creates a port with an emulator.",
    )
    alias: str | None = Field(
        default=None, description="A fixed path at which an external controller finds the port that twinrig creates."
    )
    emulated: bool = Field(
        default=False,
        description="Whether the channel leads to `twinrig emulate`, which sets this key in the rig that it writes.",
    )
    transfer_time: bool = Field(
        default=True, description="Whether an emulator's frames take as long as they would on the wire."
    )

    carries: ClassVar[Literal["can", "bytes"]] = "can"
    datagrams: ClassVar[bool] = False
    serves_on_channel: ClassVar[bool] = False  # whether `serve` uses `channel`, instead of creating a port

    @property
    def carries_fd(self) -> bool:
        return False

    @property
    def port_name(self) -> str | None:
        """The name of the physical port, by which two rigs that share it are detected."""
        return self.channel

    @property
    def emulated_batch_s(self) -> float:
        """The interval at which an emulated adapter passes received frames to the host."""
        return 0.0

    @property
    def emulated_queue_length(self) -> int:
        """The number of frames that an emulated interface accepts in one tick, or 0 for no limit."""
        return 0

    @property
    def has_listen_only(self) -> bool:
        """Whether `listening` is known to keep the adapter from acknowledging frames."""
        return self.listening() is not self

    def examine_adapter(self, burst_frames: int) -> Iterator[Finding]:
        """Check that the adapter can send that many frames at once. The port is locked, and not yet open."""
        yield from ()

    def with_fd_timing(self, timing: str) -> Self:
        """Return this link, set up for a device that needs those `ip link` arguments for its bit timing."""
        return self

    def ends(self, protocol: FramingPair | None) -> FramingPair:
        """Return the framings of both ends. `protocol` is the driver's own, for a link that carries plain bytes."""
        raise NotImplementedError

    def wire(self) -> LinkTiming:
        """Return the link's timing."""
        raise NotImplementedError

    def can_wire(self, bitrate: int, data_bitrate: int | None) -> LinkTiming:
        return LinkTiming(bitrate if self.transfer_time else math.inf, (data_bitrate or bitrate) / bitrate)

    def open(self) -> OpenPort:
        """Open the host's end. Raise Blocked, with the fix, if that fails."""
        raise NotImplementedError

    def listening(self) -> Self:
        """Return this link in listen-only mode, which does not even acknowledge frames, if the adapter has one."""
        return self

    def other_users(self) -> list[str]:
        """Return the other programs that have the port open, if they could take its frames."""
        return []

    def open_sequence(self) -> bytes:
        """Return the bytes that the host sends to the adapter after opening the port."""
        return b""

    def bottleneck_s(self, message: Message) -> float:
        """Return a frame's time on a section that is slower than the bus, such as a UART to the adapter."""
        return 0.0

    def diagnose(self) -> Iterator[Finding]:
        """Yield findings about the link for `twinrig doctor`."""
        yield from ()

    def serve(self) -> EmulatorPort:
        """Create a port for an emulator in another process."""
        return self.serve_in_process()

    def serve_in_process(self) -> EmulatorPort:
        """Create a port for an emulator in this process.

        A socket pair delivers bytes at once, unlike a pty, so lockstep runs repeat exactly.
        """
        host, device = socket.socketpair(type=socket.SOCK_SEQPACKET if self.datagrams else socket.SOCK_STREAM)
        host.setblocking(False)
        device.setblocking(False)
        if self.open_sequence():
            host.send(self.open_sequence())

        def close() -> None:
            host.close()
            device.close()

        def host_end() -> OpenPort:
            copy = host.dup()
            return OpenPort(copy.fileno(), "emulated", copy.close)

        return EmulatorPort(device.fileno(), close, host_end=host_end)


def real_timing(link: Link) -> LinkTiming:
    """Return the timing of the real link, even if `transfer_time` is off for its emulator."""
    return link.model_copy(update={"transfer_time": True}).wire()


def wire_share(wire: LinkTiming, message: Message, per_s: float) -> float:
    """Return the share of the wire's time that a message takes at that rate."""
    length = len(message.data)
    bits = wire.bits_per_byte * length or can_bits(length, message.flags, wire.data_speedup)
    return per_s * bits / wire.bits_per_s
