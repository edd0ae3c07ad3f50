"""A Feetech through `ftservo-python-sdk`: a sync write of the goal speed, and a sync read of all feedback.

The SDK spins until a reply is complete. So a tick parses the last tick's reply, and only if all of it has arrived.
"""

import math
import struct
from collections.abc import Callable

import scservo_sdk as sdk

from benchmarks.job import Job

NODE, TORQUE_ENABLE, GOAL_SPEED, SIGN_BIT, REPLY_FRAMING_BYTES = 1, 40, 46, 15, 6
RAD = math.tau / 4096  # of one count
FEEDBACK = struct.Struct("<B15xHH2xBBxB5x")


def python_tick(channel: str, job: Job) -> Callable[[], None]:
    port = sdk.PortHandler(channel)
    port.openPort()
    client = sdk.sms_sts(port)
    goals, feedback = sdk.GroupSyncWrite(client, GOAL_SPEED, 2), sdk.GroupSyncRead(client, TORQUE_ENABLE, FEEDBACK.size)
    goals.addParam(NODE, bytes(2))
    feedback.addParam(NODE)
    feedback.txPacket()

    def tick() -> None:
        has_reply = port.getBytesAvailable() >= REPLY_FRAMING_BYTES + FEEDBACK.size
        if has_reply and feedback.rxPacket() == sdk.COMM_SUCCESS:
            job.log(data := bytes(feedback.data_dict[NODE][1:]))
            job.state, position, speed, volts, job.temperature, job.error = FEEDBACK.unpack(data)
            job.update_feedback((position - 2048) * RAD, client.scs_tohost(speed, SIGN_BIT) * RAD)
            job.bus_voltage = volts / 10
        goal = client.scs_toscs(round(job.decide() / RAD), SIGN_BIT).to_bytes(2, "little")
        if has_reply:  # otherwise the bus is still the servo's
            goals.changeParam(NODE, goal)
            goals.txPacket()
            job.log(goal)
            feedback.txPacket()
        job.finish()

    return tick
