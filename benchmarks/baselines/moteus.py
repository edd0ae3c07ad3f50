"""A moteus through its vendor's package: one velocity command with its query, and the replies that are waiting.

The package's transport waits for each reply under asyncio, which a tick cannot do. So this opens the port as the
package does, and calls its encoder and parsers directly. Lines have no checksum, as with a USB adapter.
"""

import math
from collections.abc import Callable

import moteus
import serial
from moteus import Register, fdcanusb_device
from moteus.protocol import parse_message

from benchmarks.job import TORQUE_LIMIT, VELOCITY_LIMIT, Job

NODE = 1  # as in rigs/emulated-moteus.rig.yaml
BAUDRATE, REPLY_REQUESTED, FD_LENGTHS = 921_600, 0x8000, (*range(9), 12, 16, 20, 24, 32, 48, 64)


class Loop:
    def __init__(self, channel: str, job: Job) -> None:
        self.port = serial.Serial(channel, BAUDRATE, timeout=0, write_timeout=0)
        query = moteus.QueryResolution()
        query.q_current, query.voltage, query.temperature = moteus.F32, moteus.INT16, moteus.INT16
        query.motor_temperature = moteus.INT16
        query._extra = {Register.MILLISECOND_COUNTER: moteus.INT32}
        # Only its make_ methods are used. A dummy transport stops it from searching for adapters.
        self.controller = moteus.Controller(NODE, query_resolution=query, transport=self)
        self.unread, self.job = b"", job
        self.send(self.controller.make_stop(query=True).data)

    def send(self, data: bytes) -> None:
        padded = data.ljust(next(length for length in FD_LENGTHS if length >= len(data)), b"\x50")
        self.port.write(f"can send {REPLY_REQUESTED | NODE:04x} {fdcanusb_device._hexify(padded)} BF\n".encode())
        self.job.log(padded, REPLY_REQUESTED | NODE)

    def tick(self) -> None:
        job = self.job
        *lines, self.unread = (self.unread + self.port.read(8192)).split(b"\n")
        for line in lines:
            if line.startswith(b"rcv"):
                frame = fdcanusb_device.FdcanusbDevice._parse_frame(None, line)
                job.log(frame.data, frame.arbitration_id)
                values = parse_message(frame).values
                job.update_feedback(values[Register.POSITION] * math.tau, values[Register.VELOCITY] * math.tau)
                job.torque, job.bus_voltage = values[Register.TORQUE], values[Register.VOLTAGE]
                job.temperature = max(values[Register.TEMPERATURE], values[Register.MOTOR_TEMPERATURE])
                job.state, job.error = values[Register.MODE], values[Register.FAULT]
        command = self.controller.make_position(
            position=math.nan,
            velocity=job.decide() / math.tau,
            maximum_torque=TORQUE_LIMIT,
            velocity_limit=VELOCITY_LIMIT / math.tau,
            accel_limit=-1.0,
            query=True,
        )
        self.send(command.data)
        job.finish()


def python_tick(channel: str, job: Job) -> Callable[[], None]:
    return Loop(channel, job).tick
