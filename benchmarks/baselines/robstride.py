"""A RobStride through `robstride-dynamics`, on python-can's slcan: one command, and the feedback that is waiting."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout

import can
from robstride_dynamics import Motor, RobstrideBus

from benchmarks.job import Job

NODE, MODEL, KD = 127, "rs-05", 0.06  # as in rigs/emulated-robstride.rig.yaml


class _Mailbox:
    """The package's bus. It is asked only for a frame that has already arrived, so the package never waits."""

    def __init__(self, bus: can.BusABC) -> None:
        self.send = bus.send
        self.frame: can.Message | None = None

    def recv(self, timeout: float) -> can.Message | None:
        return self.frame


def python_tick(channel: str, job: Job) -> Callable[[], None]:
    bus = can.Bus(channel, interface="slcan", bitrate=1_000_000, timeout=0, sleep_after_open=0)
    with redirect_stdout(io.StringIO()):  # it prints a warning, and the figures go to stdout
        client = RobstrideBus(channel, {"wheel": Motor(NODE, MODEL)})
    client.channel_handler = bus  # `connect` would open SocketCAN
    client.enable("wheel")
    client.channel_handler = mailbox = _Mailbox(bus)

    def tick() -> None:
        while (message := bus.recv(0)) is not None:
            job.log(message.data, message.arbitration_id)
            mailbox.frame = message
            position, velocity, job.torque, job.temperature = client.read_operation_frame("wheel")
            job.update_feedback(position, velocity)
        client.write_operation_frame("wheel", position=0.0, kp=0.0, kd=KD, velocity=job.decide())
        job.finish()

    return tick
