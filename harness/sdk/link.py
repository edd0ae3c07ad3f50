"""The keys that every link has, and what a kind of link must supply. Provisional for third parties.

How much of a wire's time frames take.
"""

import math
import socket
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Self

from twinrig.config.fields import Config
from twinrig.loop.io.frames import Message, can_bits
from twinrig.loop.io.stream import Framing
from twinrig.loop.procedure import DeviceError

Source = Literal["simulated", "emulated", "hardware"]
SOURCES: tuple[Source, ...] = ("simulated", "emulated", "hardware")  # weakest first
OTHER_COMMANDER = "other commander"  # the subject of a finding after which nothing more is sent

MAX_LOAD = 0.9  # the rest is for the stop, and for stuff bits beyond the average


@dataclass(frozen=True)
class Finding:
    """One line of `doctor`. Whatever is not fine says its fix."""

    level: Literal["ok", "warning", "problem"]
    subject: str
    found: str
    fix: str = ""


def refuse_problems(findings: Iterable[Finding]) -> None:
    """Raises Refusal with every problem among them."""
    if problems := [f"{finding.found}. {finding.fix}" for finding in findings if finding.level == "problem"]:
        raise DeviceError(" And ".join(problems))


@dataclass(frozen=True)
class OpenPort:
    descriptor: int  # non-blocking
    source: Source
    close: Callable[[], None]


@dataclass(frozen=True)
class EmulatorPort:
    """The emulator's end of a link. The host opens `channel`, or is given `host_end` if there is no name for it."""

    descriptor: int
    close: Callable[[], None]
    channel: str | None = None
    host_end: Callable[[], OpenPort] | None = None


@dataclass(frozen=True)
class LinkTiming:
    """How long frames take. `bits_per_byte` is 0 on CAN."""

    bits_per_s: float
    data_speedup: float = 1.0
    bits_per_byte: float = 0.0


@dataclass(frozen=True)
class FramingPair:
    host: Framing
    device: Framing
    device_state: tuple[int, int, int, int] = field(default=(0, 0, 0, 0))  # the first value of `port.framing`
    host_state: tuple[int, int, int, int] = field(default=(0, 0, 0, 0))


class Link(Config):
    interface: str
    channel: str | None = None  # without one, a port is made and an emulator is put behind it
    alias: str | None = None  # a path at which a controller outside finds the port that twinrig makes for it
    emulated: bool = False  # the channel leads to `twinrig emulate`, which sets this in the rig that it writes
    transfer_time: bool = True  # whether an emulator makes frames take their time on the wire

    carries: ClassVar[Literal["can", "bytes"]] = "can"
    datagrams: ClassVar[bool] = False
    serves_on_channel: ClassVar[bool] = False  # whether `serve` uses `channel`, in place of a port of its own making

    @property
    def carries_fd(self) -> bool:
        return False

    @property
    def port_name(self) -> str | None:
        """What two rigs would share if they named the same physical port."""
        return self.channel

    @property
    def emulated_batch_s(self) -> float:
        """The interval at which an emulated adapter hands what it has received to the host."""
        return 0.0

    @property
    def emulated_queue_length(self) -> int:
        """The frames that an emulated interface takes in one tick, or 0 for any number."""
        return 0

    @property
    def can_be_silent(self) -> bool:
        """Whether `listening` is known to keep its adapter from acknowledging frames."""
        return self.listening() is not self

    def examine_adapter(self, burst_frames: int) -> Iterator[Finding]:
        """Check that it can send that many frames at once. The caller holds the port's lock, and has not opened it."""
        yield from ()

    def with_fd_timing(self, timing: str) -> Self:
        """The same link, for a device that needs those `ip link` arguments for its bit timing."""
        return self

    def ends(self, protocol: FramingPair | None) -> FramingPair:
        """`protocol` is the driver's own framing, for a link that carries plain bytes."""
        raise NotImplementedError

    def wire(self) -> LinkTiming:
        raise NotImplementedError

    def can_wire(self, bitrate: int, data_bitrate: int | None) -> LinkTiming:
        return LinkTiming(bitrate if self.transfer_time else math.inf, (data_bitrate or bitrate) / bitrate)

    def open(self) -> OpenPort:
        """Raises Blocked, with the fix."""
        raise NotImplementedError

    def listening(self) -> Self:
        """The same link, for a node that must not even acknowledge a frame, where its adapter can do that."""
        return self

    def other_users(self) -> list[str]:
        """Programs that have the port open, where that would steal frames."""
        return []

    def open_sequence(self) -> bytes:
        """What the host says to an adapter once the port is open."""
        return b""

    def bottleneck_s(self, message: Message) -> float:
        """A frame's time on a slower stretch than the bus, such as a UART to the adapter."""
        return 0.0

    def diagnose(self) -> Iterator[Finding]:
        yield from ()

    def serve(self) -> EmulatorPort:
        """Make a port for an emulator in another process."""
        return self.serve_in_process()

    def serve_in_process(self) -> EmulatorPort:
        """A socket pair hands bytes over at once, which a pty does not, so lockstep runs repeat exactly."""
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


def timed_wire(link: Link) -> LinkTiming:
    """As a real one would be, even if its emulator lets frames take no time."""
    return link.model_copy(update={"transfer_time": True}).wire()


def wire_share(wire: LinkTiming, message: Message, per_s: float) -> float:
    length = len(message.data)
    bits = wire.bits_per_byte * length or can_bits(length, message.flags, wire.data_speedup)
    return per_s * bits / wire.bits_per_s
