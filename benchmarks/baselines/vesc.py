"""The VESC driver's tick on a UART, in plain Python with pyserial and struct."""

import math
import struct
from binascii import crc_hqx
from collections.abc import Callable

import serial

from benchmarks.job import TORQUE_CONSTANT, Job

_SET_RPM, _GET_VALUES_SELECTIVE = 8, 50
_MASK = 0x20A1A3  # both temperatures, Iq, erpm, voltage, tachometer, fault and status
_VALUES = struct.Struct(">BIhhiihiBB")
_SPEED = struct.Struct(">Bi")
_POLE_PAIRS = 7
_RAD_S_PER_ERPM = math.tau / 60 / _POLE_PAIRS


def _wrap(payload: bytes) -> bytes:
    return b"\x02%c%b%b\x03" % (len(payload), payload, crc_hqx(payload, 0).to_bytes(2, "big"))


def python_tick(channel: str, job: Job) -> Callable[[], None]:
    port = serial.Serial(channel, 460800, timeout=0)
    poll = _wrap(struct.pack(">BI", _GET_VALUES_SELECTIVE, _MASK))
    waiting = bytearray()

    def decode(payload: bytearray) -> None:
        _, _, fet, motor, iq, erpm, volts, steps, fault, status = _VALUES.unpack_from(payload)
        job.update_feedback(steps * math.tau / (6 * _POLE_PAIRS), erpm * _RAD_S_PER_ERPM)
        job.torque, job.temperature, job.bus_voltage = iq / 100 * TORQUE_CONSTANT, max(fet, motor) / 10, volts / 10
        job.error, job.state = fault, status

    def tick() -> None:
        waiting.extend(port.read(4096))
        start = 0
        while start + 2 <= len(waiting):
            end = start + waiting[start + 1] + 5
            if waiting[start] == 2 and end > len(waiting):
                break
            # Over a payload and its own CRC, the CRC is 0.
            if waiting[start] != 2 or waiting[end - 1] != 3 or crc_hqx(waiting[start + 2 : end - 1], 0):
                start += 1
                continue
            payload = waiting[start + 2 : end - 3]
            job.log(payload)
            if waiting[start + 1] >= _VALUES.size and waiting[start + 2] == _GET_VALUES_SELECTIVE:
                decode(payload)
            start = end
        del waiting[:start]
        command = _wrap(_SPEED.pack(_SET_RPM, round(job.decide() / _RAD_S_PER_ERPM)))
        port.write(poll + command)
        job.log(poll)
        job.log(command)
        job.finish()

    return tick
