"""The ODrive ASCII driver's job for one tick, in plain Python over pyserial."""

import math
import time
from collections.abc import Callable
from functools import reduce
from operator import xor

import serial

from benchmarks.job import TORQUE_CONSTANT, Job

_STATUS_PERIOD_S = 0.01  # as in the rig emulated-odrive-ascii
_READS = ("axis0.current_state", "axis0.error", "axis0.motor.error", "axis0.motor.current_control.Iq_measured")
_LAST_READS = ("axis0.motor.fet_thermistor.temperature", "vbus_voltage")  # read alternately
_TAG = b"invalid motor "
_FIRST_TAG, _TAGS = 100, 900


def _line(text: bytes) -> bytes:
    return b"%b*%d\n" % (text, reduce(xor, text))


class _Host:
    def __init__(self, channel: str, job: Job) -> None:
        self._job = job
        self._port = serial.Serial(channel, 921600, timeout=0)
        self._poll = _line(b"f 0")
        self._batches = [[_line(f"r {name}".encode()) for name in (*_READS, last)] for last in _LAST_READS]
        self._unfinished = b""
        self._values: list[float] = []
        self._sent_batches, self._last_tag, self._status_s = 0, 0, 0.0

    def tick(self) -> None:
        job = self._job
        *replies, self._unfinished = (self._unfinished + self._port.read(4096)).split(b"\r\n")
        for reply in replies:
            job.log(reply)
            text, _, checksum = reply.partition(b"*")
            try:
                if int(checksum) == reduce(xor, text, 0):
                    self._parse_reply(text)
            except ValueError:
                self._last_tag = 0
        now_s = time.monotonic()
        lines = [_line(b"v 0 %.6f %g" % (job.decide() / math.tau, 0.0)), self._poll]
        if now_s >= self._status_s:
            self._status_s = now_s + _STATUS_PERIOD_S
            tag = _FIRST_TAG + 2 * self._sent_batches % _TAGS
            lines += [_line(b"f %d" % tag), *self._batches[self._sent_batches % 2], _line(b"f %d" % (tag + 1))]
            self._sent_batches += 1
        self._port.write(b"".join(lines))
        for line in lines:
            job.log(line)
        job.finish()

    def _parse_reply(self, text: bytes) -> None:
        job = self._job
        if text.startswith(_TAG):
            tag = int(text[len(_TAG) :])
            if tag == self._last_tag + 1 and len(self._values) == len(_READS) + 1:
                state, axis_error, motor_error, current, last = self._values
                job.state, job.error = int(state), int(axis_error) | int(motor_error)
                job.torque = current * TORQUE_CONSTANT
                if tag % 4 // 2:
                    job.bus_voltage = last
                else:
                    job.temperature = last
            self._last_tag, self._values = tag, []
        elif b" " in text:
            position, velocity = text.split()
            job.update_feedback(float(position) * math.tau, float(velocity) * math.tau)
        else:
            self._values.append(float(text))


def python_tick(channel: str, job: Job) -> Callable[[], None]:
    return _Host(channel, job).tick
