"""The `packet` driver's job on the rig `emulated-packet`, in plain Python with pyserial and struct."""

import struct
from collections.abc import Callable

import serial

from benchmarks.job import TORQUE_LIMIT, VELOCITY_LIMIT, Job

_SYNC, _FRAMING_BYTES = b"\xaa\x55", 6
_COMMAND_ID, _ENABLE_ID, _CLEAR_ID, _GET_STATUS_ID, _STATUS_ID, _VELOCITY_MODE = 0x01, 0x02, 0x04, 0x10, 0x90, 2
_COMMAND, _STATUS = struct.Struct("<BihhHH"), struct.Struct("<ihhHbB")


def _crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ (0xA001 if value & 1 else 0)
    return value


_CRC_TABLE = tuple(map(_crc_of_byte, range(256)))


def _crc(data: bytes | bytearray) -> int:
    total = 0xFFFF
    for byte in data:
        total = total >> 8 ^ _CRC_TABLE[(total ^ byte) & 0xFF]
    return total


def _wrap(message_id: int, data: bytes = b"") -> bytes:
    body = bytes([len(data), message_id]) + data
    return _SYNC + body + _crc(body).to_bytes(2, "little")


def python_tick(channel: str, job: Job) -> Callable[[], None]:
    port, poll, waiting = serial.Serial(channel, 921600, timeout=0), _wrap(_GET_STATUS_ID), bytearray()
    limits = round(TORQUE_LIMIT * 1e4), round(VELOCITY_LIMIT * 100)

    def tick() -> None:
        waiting.extend(port.read(4096))
        start = 0
        while start + _FRAMING_BYTES <= len(waiting):
            end, is_start = start + waiting[start + 2] + _FRAMING_BYTES, waiting.startswith(_SYNC, start)
            if is_start and end > len(waiting):
                break
            if not is_start or _crc(waiting[start + 2 : end]):  # over a body and its own CRC, the CRC is 0
                start += 1
                continue
            job.log(waiting[start:end])
            if waiting[start + 3] == _STATUS_ID and waiting[start + 2] >= _STATUS.size:
                position, velocity, torque, volts, job.temperature, flags = _STATUS.unpack_from(waiting, start + 4)
                job.update_feedback(position / 1e4, velocity / 100)
                job.torque, job.bus_voltage, job.state, job.error = torque / 1e4, volts / 100, flags & 1, flags >> 1
            start = end
        del waiting[:start]
        command = _wrap(_COMMAND_ID, _COMMAND.pack(_VELOCITY_MODE, 0, round(job.decide() * 100), 0, *limits))
        port.write(command + poll + (b"" if job.ticks else _wrap(_CLEAR_ID) + _wrap(_ENABLE_ID)))
        job.log(command)
        job.log(poll)
        job.finish()

    return tick
