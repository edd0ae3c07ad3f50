"""An ODrive through python-can's slcan: the frames of twinrig's driver, and the same job, in plain Python."""

import math
import struct
import time
from collections.abc import Callable

import can

from benchmarks.job import TORQUE_CONSTANT, TORQUE_LIMIT, VELOCITY_LIMIT, Job

NODE, SLOW_POLL_S = 3, 0.01  # as in rigs/emulated-odrive.rig.yaml

HEARTBEAT, GET_ERROR, SET_STATE, GET_ESTIMATES, SET_MODE, SET_VELOCITY = 0x01, 0x03, 0x07, 0x09, 0x0B, 0x0D
SET_LIMITS, GET_IQ, GET_TEMPERATURE, GET_BUS, CLEAR_ERRORS = 0x0F, 0x14, 0x15, 0x17, 0x18
CLOSED_LOOP, VELOCITY_MODE, PASSTHROUGH = 8, 2, 1
FLOATS, INTEGERS, STATUS = struct.Struct("<ff"), struct.Struct("<II"), struct.Struct("<IB")


def _message(command: int, data: bytes = b"") -> can.Message:
    return can.Message(arbitration_id=NODE << 5 | command, data=data, is_extended_id=False, is_remote_frame=not data)


class Loop:
    def __init__(self, channel: str, job: Job) -> None:
        self.bus = can.Bus(channel, interface="slcan", bitrate=1_000_000, timeout=0, sleep_after_open=0)
        self.polls = [_message(GET_ESTIMATES), _message(GET_IQ)]
        self.slow_polls = [_message(GET_ERROR), _message(GET_TEMPERATURE), _message(GET_BUS)]
        self.job, self.slow_poll_ticks = job, round(SLOW_POLL_S / job.period_s)
        self.axis_error = self.active_errors = 0

    def arm(self) -> None:
        self.send(_message(SET_VELOCITY, FLOATS.pack(0, 0)))
        self.send(_message(CLEAR_ERRORS, b"\0"))
        self.send(_message(SET_MODE, INTEGERS.pack(VELOCITY_MODE, PASSTHROUGH)))
        self.send(_message(SET_LIMITS, FLOATS.pack(VELOCITY_LIMIT / math.tau, TORQUE_LIMIT / TORQUE_CONSTANT)))
        self.send(_message(SET_STATE, INTEGERS.pack(CLOSED_LOOP, 0)))
        deadline_s = time.monotonic() + 2
        while self.job.state != CLOSED_LOOP:
            if time.monotonic() > deadline_s:
                raise TimeoutError(f"the ODrive did not enter closed loop: error {self.axis_error:#x}")
            self.send(self.polls[0])
            time.sleep(0.005)
            self.decode()

    def send(self, message: can.Message) -> None:
        self.bus.send(message, timeout=0)
        self.job.log(message.data, message.arbitration_id)

    def decode(self) -> None:
        job = self.job
        while (message := self.bus.recv(timeout=0)) is not None:
            node, command, data = message.arbitration_id >> 5, message.arbitration_id & 31, message.data
            job.log(data, message.arbitration_id)
            if node != NODE or len(data) < (7 if command == HEARTBEAT else 8):
                continue
            if command == GET_ESTIMATES:
                turns, turns_per_s = FLOATS.unpack(data)
                job.update_feedback(turns * math.tau, turns_per_s * math.tau)
            elif command == GET_IQ:
                job.torque = FLOATS.unpack(data)[1] * TORQUE_CONSTANT
            elif command == HEARTBEAT:
                self.axis_error, job.state = STATUS.unpack_from(data)
            elif command == GET_ERROR:
                self.active_errors = INTEGERS.unpack(data)[0]
            elif command == GET_TEMPERATURE:
                job.temperature = max(FLOATS.unpack(data))
            elif command == GET_BUS:
                job.bus_voltage = FLOATS.unpack(data)[0]

    def tick(self) -> None:
        self.decode()
        job = self.job
        job.error = self.axis_error | self.active_errors
        self.send(_message(SET_VELOCITY, FLOATS.pack(job.decide() / math.tau, 0)))
        for poll in self.polls:
            self.send(poll)
        if job.ticks % self.slow_poll_ticks == 0:
            self.send(self.slow_polls[job.ticks // self.slow_poll_ticks % len(self.slow_polls)])
        job.finish()


def python_tick(channel: str, job: Job) -> Callable[[], None]:
    loop = Loop(channel, job)
    loop.arm()
    return loop.tick
