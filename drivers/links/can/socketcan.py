"""The SocketCAN link, and the framing of Linux's `can_frame` and `canfd_frame`, one per datagram."""

import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from twinrig.drivers.links.can.layout import (
    BUS_OFF,
    BUS_OFF_CLASS,
    CLASSIC_BYTES,
    ERROR_BIT,
    ERROR_FRAMES,
    EXTENDED_BIT,
    FD_BYTES,
    GARBLED,
    HEADER_BYTES,
    NOTICE_WORD,
    OVERFLOW_WORD,
    REMOTE_BIT,
    SWITCH_BIT,
    UNSENT,
    WAIT_BYTE,
    WAIT_STEP_NS,
)
from twinrig.sdk import (
    NO_INDEX,
    Blocked,
    EmulatorPort,
    Finding,
    Flag,
    Frame,
    FrameClass,
    FramingPair,
    Integer,
    Link,
    LinkTiming,
    OpenPort,
    Port,
    Queue,
    Source,
    add_wait,
    ask_for_stamps,
    datagram_framing,
    emit,
    incoming_byte,
    push_frame,
)

_RECEIVE_BUFFER_BYTES = 2**22  # the kernel grants as much of it as net.core.rmem_max allows
_INTERFACES = Path("/sys/class/net")
_IS_UP = 0x1
_DEFAULT_DATA_BITRATE = 5_000_000
_DEFAULT_QUEUE_FRAMES = 10
_CAN_HARDWARE_TYPE = 280


def _notice_count(port: Port, start: int, counter: int) -> int:
    place = start + HEADER_BYTES + 2 * counter
    return incoming_byte(port, place) | incoming_byte(port, place + 1) << 8


def _apply_notice(port: Port, start: int) -> None:
    unsent = _notice_count(port, start, UNSENT)
    port.unsent += unsent
    port.sent = max(port.sent - unsent, 0)  # they were counted as sent when they reached the bridge
    port.garbled += _notice_count(port, start, GARBLED)
    port.error_frames += _notice_count(port, start, ERROR_FRAMES)
    port.bus_off += _notice_count(port, start, BUS_OFF)


def unpack_record(port: Port, start: int, frames: Queue, now_ns: int) -> int:
    size: int = port.incoming_count - start
    if size not in (CLASSIC_BYTES, FD_BYTES) or incoming_byte(port, start + 4) > size - HEADER_BYTES:
        port.garbled += 1
        return size
    word = 0
    for index in range(4):
        word |= incoming_byte(port, start + index) << (8 * index)
    if word == NOTICE_WORD:
        _apply_notice(port, start)
        return size
    if word == OVERFLOW_WORD:
        port.overflow += _notice_count(port, start, 0) * port.is_running
        return size
    if word & ERROR_BIT:
        port.error_frames += 1
        port.bus_off += word & BUS_OFF_CLASS != 0
        return size
    frame_id = word & (ERROR_BIT - 1)
    if (frame_id >> 11 and not word & EXTENDED_BIT) or (size == FD_BYTES and word & REMOTE_BIT):
        port.garbled += 1
        return size
    length = 0 if word & REMOTE_BIT else incoming_byte(port, start + 4)
    frame = push_frame(frames, now_ns, frame_id, length, FrameClass.OTHER, NO_INDEX)
    frame.flags = Flag.EXTENDED * (word & EXTENDED_BIT != 0) + Flag.REMOTE * (word & REMOTE_BIT != 0)
    add_wait(frame, incoming_byte(port, start + WAIT_BYTE) * WAIT_STEP_NS)
    if size == FD_BYTES:
        frame.flags += Flag.FD + Flag.BIT_RATE_SWITCH * (incoming_byte(port, start + 5) & SWITCH_BIT)
    for index in range(length):
        frame.data[index] = port.incoming[start + HEADER_BYTES + index]
    return size


def pack_record(frame: Frame, port: Port) -> None:
    word = frame.id + EXTENDED_BIT * (frame.flags & Flag.EXTENDED != 0) + REMOTE_BIT * (frame.flags & Flag.REMOTE != 0)
    for index in range(4):
        emit(port, (word >> (8 * index)) & 0xFF)
    emit(port, frame.length)
    emit(port, SWITCH_BIT if frame.flags & Flag.BIT_RATE_SWITCH else 0)
    emit(port, 0)
    emit(port, 0)
    for index in range((FD_BYTES if frame.flags & Flag.FD else CLASSIC_BYTES) - HEADER_BYTES):
        emit(port, frame.data[index] if index < frame.length else 0)


RECORDS = datagram_framing(unpack_record, pack_record)


class CanLink(Link):
    """A link whose descriptor carries the kernel's CAN records."""

    bitrate: Annotated[Integer, Field(gt=0)] = Field(default=1_000_000, description="The CAN bit rate in bit/s.")
    data_bitrate: Annotated[Integer, Field(gt=0)] | None = Field(
        default=None, description="The CAN FD data rate in bit/s, which turns CAN FD on; by default, `bitrate`."
    )
    fd: bool = Field(default=False, description="Whether the bus uses CAN FD.")

    datagrams = True

    @property
    def carries_fd(self) -> bool:
        return self.fd or self.data_bitrate is not None

    def ends(self, protocol: FramingPair | None) -> FramingPair:
        return FramingPair(RECORDS, RECORDS)

    def wire(self) -> LinkTiming:
        return self.can_wire(self.bitrate, self.data_bitrate)


class SocketCan(CanLink):
    """A CAN interface of the Linux kernel. Set its bit rate with `ip link`; the rig's is used for the bus load."""

    txqueuelen: Annotated[Integer, Field(gt=0)] = Field(
        default=_DEFAULT_QUEUE_FRAMES,
        description="The transmit queue of an emulated interface, in frames; a real one's is read from the kernel.",
    )

    serves_on_channel = True

    _fd_timing: str = ""

    @property
    def emulated_queue_length(self) -> int:
        return 0 if self.channel else self.txqueuelen

    def with_fd_timing(self, timing: str) -> Self:
        timed = self.model_copy()
        timed._fd_timing = timing
        return timed

    def examine_adapter(self, burst_frames: int) -> Iterator[Finding]:
        if self.channel and interface_source(self.channel) != "hardware":  # a virtual interface has no queue
            return
        length = int((_INTERFACES / self.channel / "tx_queue_len").read_text()) if self.channel else self.txqueuelen
        if length < burst_frames:
            found = f"the transmit queue holds {length} frames, and one tick may write {burst_frames}"
            command = f"sudo ip link set {self.channel or 'INTERFACE'} txqueuelen {2 * burst_frames}"
            lead = (
                "Run"
                if self.channel
                else f"Write `txqueuelen: {2 * burst_frames}` under the link, and on the bench run"
            )
            yield Finding("problem", "transmit queue", found, f"{lead}: {command}")

    def open(self) -> OpenPort:
        import can

        interface = _INTERFACES / str(self.channel)
        if not interface.exists():
            raise Blocked(f"there is no network interface {self.channel}. Plug the adapter in, and see `ip link`.")
        if int((interface / "type").read_text()) != _CAN_HARDWARE_TYPE:
            raise Blocked(f"{self.channel} is not a CAN interface. Correct `channel`; `ip link` lists them.")
        if not int((interface / "flags").read_text(), 16) & _IS_UP:
            raise Blocked(f"{self.channel} is down. Run: {self._bring_up_command}")
        if self.carries_fd and int((interface / "mtu").read_text()) < FD_BYTES:
            raise Blocked(
                f"{self.channel} is not set up for CAN FD. "
                f"Run: sudo ip link set {self.channel} down; {self._bring_up_command}"
            )
        try:
            bus = can.Bus(interface="socketcan", channel=self.channel, fd=self.carries_fd, ignore_config=True)
        except (OSError, can.CanError) as error:
            raise Blocked(f"{self.channel} cannot be opened as CAN ({error}). Correct `channel`.") from error
        bus.socket.setblocking(False)  # type: ignore[attr-defined]
        bus.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)  # type: ignore[attr-defined]
        ask_for_stamps(bus.fileno())
        return OpenPort(bus.fileno(), interface_source(str(self.channel)), bus.shutdown)

    def serve(self) -> EmulatorPort:
        """Open the emulator's end: the rig's channel, which must be virtual, or a socket pair if there is none."""
        if not self.channel:
            return _with_timestamps(self.serve_in_process())
        port = self.open()
        if port.source == "hardware":
            port.close()
            raise Blocked(
                f"{self.channel} is a real bus, where an emulator would reply in place of real drives. Use a vcan."
            )
        return EmulatorPort(port.descriptor, port.close, self.channel)

    @property
    def _bring_up_command(self) -> str:
        if interface_source(str(self.channel)) != "hardware":
            settings = f"mtu {FD_BYTES} up" if self.carries_fd else "up"
        else:
            settings = f"up type can bitrate {self.bitrate}"
            if self.carries_fd:
                data_bitrate = self.data_bitrate or (_DEFAULT_DATA_BITRATE if self._fd_timing else self.bitrate)
                settings += f" dbitrate {data_bitrate} {self._fd_timing}".rstrip() + " fd on"
            settings += " restart-ms 100"  # or after a bus-off no frame would get through, not even a stop
        return f"sudo ip link set {self.channel} {settings}"


def _with_timestamps(pair: EmulatorPort) -> EmulatorPort:
    """Enable kernel timestamps on a socket pair, so that it behaves like a CAN interface."""
    assert pair.host_end
    host = pair.host_end()
    for descriptor in (pair.descriptor, host.descriptor):
        ask_for_stamps(descriptor)
    host.close()
    return pair


def interface_source(name: str) -> Source:
    return "hardware" if (_INTERFACES / name / "device").exists() else "emulated"
