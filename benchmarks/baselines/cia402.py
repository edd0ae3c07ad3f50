"""The CiA 402 tick in plain Python over python-can, with the PDOs of the `emulated-cia402` rig."""

import math
import struct
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

import can

from benchmarks.job import Job

NODE, MASTER_NODE = 1, 127
RAD_PER_COUNT, NM_PER_COUNT = math.tau / 16384, 0.5e-3
CYCLIC_VELOCITY = 9
HEARTBEAT_S = 0.01
# A PDO's settings index, its CAN id minus the node id, and its entries. Velocity mode needs only the one RPDO.
PDOS = (
    (0x1400, 0x200, (0x60600008, 0x60FF0020, 0x60B20010)),
    (0x1800, 0x180, (0x60410010, 0x60640020, 0x60770010)),
    (0x1801, 0x280, (0x606C0020, 0x60610008, 0x60780010)),
    (0x1802, 0x380, ()),
    (0x1803, 0x480, ()),
)
PDO_OFF = 1 << 31
COMMAND, STATUS, SPEED = struct.Struct("<bih"), struct.Struct("<Hih"), struct.Struct("<ibh")


def _send(bus: can.BusABC, can_id: int, data: bytes = b"") -> None:
    bus.send(can.Message(arbitration_id=can_id, data=data, is_extended_id=False))


def _write(bus: can.BusABC, index: int, subindex: int, size: int, value: int) -> None:
    request = struct.pack("<BHBI", 0x23 | (4 - size) << 2, index, subindex, value)
    for _ in range(10):  # the emulator may still be booting
        _send(bus, 0x600 + NODE, request)
        deadline_s = time.monotonic() + 0.5
        while time.monotonic() < deadline_s:
            reply = bus.recv(0.01)
            if reply and reply.arbitration_id == 0x580 + NODE and reply.data[1:4] == request[1:4]:
                if reply.data[0] != 0x60:
                    raise RuntimeError(f"the drive rejected {index:#x}:{subindex}: {reply.data.hex()}")
                return
    raise TimeoutError(f"the drive did not reply to a write to {index:#x}:{subindex}")


def _set_up(bus: can.BusABC) -> None:
    for index, can_id, entries in PDOS:
        _write(bus, index, 1, 4, PDO_OFF | can_id + NODE)
        if entries:
            _write(bus, index, 2, 1, 1)
            _write(bus, index + 0x200, 0, 1, 0)
            for number, entry in enumerate(entries, 1):
                _write(bus, index + 0x200, number, 4, entry)
            _write(bus, index + 0x200, 0, 1, len(entries))
            _write(bus, index, 1, 4, can_id + NODE)
    _send(bus, 0x000, bytes([0x01, NODE]))


def _close(bus: can.BusABC) -> None:
    with suppress(can.CanError):  # the emulator's pty may have closed first
        bus.shutdown()


def python_tick(channel: str, job: Job) -> Callable[[], None]:
    """Return the tick. The drive stays disabled, since it replies to SYNC in any state."""
    bus = can.Bus(interface="slcan", channel=channel, bitrate=1_000_000, timeout=0, sleep_after_open=0)
    _set_up(bus)
    heartbeat_due_s = 0.0

    def send(can_id: int, data: bytes = b"") -> None:
        _send(bus, can_id, data)
        job.log(data, can_id)

    def tick() -> None:
        nonlocal heartbeat_due_s
        while (message := bus.recv(0)) is not None:
            job.log(message.data, message.arbitration_id)
            if message.arbitration_id == 0x180 + NODE and message.dlc >= STATUS.size:
                word, position, torque = STATUS.unpack_from(message.data)
                job.state, job.position, job.torque = word & 0x6F, position * RAD_PER_COUNT, torque * NM_PER_COUNT
            elif message.arbitration_id == 0x280 + NODE and message.dlc >= SPEED.size:
                job.update_feedback(job.position, SPEED.unpack_from(message.data)[0] * RAD_PER_COUNT)
            elif message.arbitration_id == 0x80 + NODE:
                job.error = int.from_bytes(message.data[:2], "little")
        send(0x200 + NODE, COMMAND.pack(CYCLIC_VELOCITY, round(job.decide() / RAD_PER_COUNT), 0))
        if (now_s := time.monotonic()) >= heartbeat_due_s:
            heartbeat_due_s = now_s + HEARTBEAT_S
            send(0x700 + MASTER_NODE, b"\x05")
        send(0x080)
        job.finish()

    weakref.finalize(tick, _close, bus)
    return tick
