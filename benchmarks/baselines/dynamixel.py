"""A Dynamixel through `dynamixel-sdk`: a sync write of the goal velocity, and a sync read of the motion or the status.

The SDK spins until a reply is complete. So a tick parses the last tick's reply, and only if all of it has arrived.
"""

import math
import struct
from collections.abc import Callable

import dynamixel_sdk as sdk

from benchmarks.job import Job

NODE, STATUS_PERIOD_S = 1, 0.05
TORQUE_ENABLE, GOAL_VELOCITY, PRESENT_CURRENT, REPLY_FRAMING_BYTES = 64, 104, 126, 11
RAD, RAD_S, NM = math.tau / 4096, 0.229 * math.tau / 60, 0.00269 * 1.78  # of one count
MOTION, STATUS, GOAL = struct.Struct("<hii"), struct.Struct("<B5xB55xhii8xHB"), struct.Struct("<i")


def python_tick(channel: str, job: Job) -> Callable[[], None]:
    port, protocol = sdk.PortHandler(channel), sdk.PacketHandler(2.0)
    port.setBaudRate(1_000_000)
    if protocol.write1ByteTxRx(port, NODE, TORQUE_ENABLE, 1) != (sdk.COMM_SUCCESS, 0):
        raise TimeoutError("the servo did not switch its torque on")
    goals = sdk.GroupSyncWrite(port, protocol, GOAL_VELOCITY, GOAL.size)
    motion = sdk.GroupSyncRead(port, protocol, PRESENT_CURRENT, MOTION.size)
    status = sdk.GroupSyncRead(port, protocol, TORQUE_ENABLE, STATUS.size)
    goals.addParam(NODE, bytes(GOAL.size))
    motion.addParam(NODE)
    status.addParam(NODE)
    asked, status_ticks = status, round(STATUS_PERIOD_S / job.period_s)
    asked.txPacket()

    def decode(data: bytes) -> None:
        job.log(data)
        if asked is status:
            job.state, job.error, current, velocity, position, volts, job.temperature = STATUS.unpack(data)
            job.bus_voltage = volts / 10
        else:
            current, velocity, position = MOTION.unpack(data)
        job.update_feedback((position - 2048) * RAD, velocity * RAD_S)
        job.torque = current * NM

    def tick() -> None:
        nonlocal asked
        has_reply = port.getBytesAvailable() >= REPLY_FRAMING_BYTES + asked.data_length
        if has_reply and asked.rxPacket() == sdk.COMM_SUCCESS:
            decode(bytes(asked.data_dict[NODE]))
        goal = GOAL.pack(round(job.decide() / RAD_S))
        if has_reply:  # otherwise the bus is still the servo's
            goals.changeParam(NODE, goal)
            goals.txPacket()
            job.log(goal)
            asked = motion if job.ticks % status_ticks else status
            asked.txPacket()
        job.finish()

    return tick
