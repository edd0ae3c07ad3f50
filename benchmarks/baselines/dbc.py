"""The `dbc` driver's job on the rig `emulated-dbc`, done in Python with python-can and cantools."""

import math
import time
from collections.abc import Callable
from itertools import islice
from typing import Any

import can
import cantools

from benchmarks.job import TORQUE_CONSTANT, Job
from twinrig.config.registry import find_file

_CONTROL_PERIOD_S = 0.01
_MAX_FRAMES_PER_TICK = 256  # as in the compiled tick; a slow host would otherwise never finish draining
_RAD_S_PER_RPM = math.tau / 60


def _crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = (value << 1 ^ (0x1D if value & 0x80 else 0)) & 0xFF
    return value


_CRC_TABLE = bytes(map(_crc_of_byte, range(256)))


def _crc(data: bytes | bytearray) -> int:
    total = 0xFF
    for byte in data:
        total = _CRC_TABLE[total ^ byte]
    return total ^ 0xFF


def python_tick(channel: str, job: Job) -> Callable[[], None]:
    """Return the tick. Its commands leave the drive disabled, which does not change the host's work."""
    database: Any = cantools.database.load_file(find_file("rig", "emulated-dbc").with_name("example-drive.dbc"))
    bus = can.Bus(interface="slcan", channel=channel, bitrate=1_000_000, timeout=0, sleep_after_open=0)
    reports = {message.frame_id: message for message in database.messages if "Drive" in message.senders}
    setpoints, control = map(database.get_message_by_name, ("Setpoints", "Control"))
    counts: dict[int, int] = {}
    control_s = 0.0

    def send(message: Any, values: dict[str, float]) -> None:
        count = counts[message.frame_id] = (counts.get(message.frame_id, -1) + 1) % 16
        data = bytearray(message.encode(values | {"Counter": count, "Crc": 0}, strict=False))
        data[-1] = _crc(data[:-1])
        bus.send(can.Message(arbitration_id=message.frame_id, data=data, is_extended_id=False))
        job.log(data, message.frame_id)

    def tick() -> None:
        nonlocal control_s
        for frame in islice(iter(lambda: bus.recv(0), None), _MAX_FRAMES_PER_TICK):
            job.log(frame.data, frame.arbitration_id)
            message = reports.get(frame.arbitration_id)
            if message is None or frame.dlc != message.length or _crc(frame.data[:-1]) != frame.data[-1]:
                continue
            values = message.decode(frame.data, decode_choices=False)
            if values["Counter"] == counts.get(message.frame_id):
                continue
            counts[message.frame_id] = values["Counter"]
            if "Position" in values:
                job.update_feedback(math.radians(values["Position"]), values["Velocity"] * _RAD_S_PER_RPM)
            elif "Current" in values:
                job.torque, job.state, job.error = values["Current"] * TORQUE_CONSTANT, values["State"], values["Error"]
            elif "BusVoltage" in values:
                job.bus_voltage = values["BusVoltage"]
            else:
                job.temperature = values["MotorTemperature"]
        send(setpoints, {"Position": 0.0, "Velocity": job.decide() / _RAD_S_PER_RPM, "Torque": 0.0})
        if (now_s := time.monotonic()) >= control_s:
            control_s = now_s + _CONTROL_PERIOD_S
            send(control, {"Enable": 0, "ClearError": 0, "Mode": 2, "CurrentLimit": 10, "VelocityLimit": 573})
        job.finish()

    return tick
