"""A Damiao through `damiao-motor`, on python-can's slcan: one impedance command, and the feedback that is waiting.

The package's controller reads in a thread of its own. Here the tick does that work, so that it is timed.
"""

from collections.abc import Callable

import can
from damiao_motor import DaMiaoMotor

from benchmarks.job import Job

NODE, FEEDBACK_ID, MODEL, KD = 1, 0x11, "H3510", 0.06  # as in rigs/emulated-damiao.rig.yaml
_FIRST_ERROR = 8  # of the status codes


def python_tick(channel: str, job: Job) -> Callable[[], None]:
    bus = can.Bus(channel, interface="slcan", bitrate=1_000_000, timeout=0, sleep_after_open=0)
    motor = DaMiaoMotor(NODE, FEEDBACK_ID, bus, motor_type=MODEL)
    motor.enable()

    def tick() -> None:
        while (message := bus.recv(0)) is not None:
            job.log(message.data, message.arbitration_id)
            motor.process_feedback_frame(bytes(message.data), message.arbitration_id)
            state = motor.get_states()
            job.update_feedback(state["pos"], state["vel"])
            job.torque, job.temperature = state["torq"], max(state["t_mos"], state["t_rotor"])
            job.state = state["status_code"]
            job.error = job.state * (job.state >= _FIRST_ERROR)
        motor.send_cmd_mit(0.0, job.decide(), 0.0, KD, 0.0)
        job.finish()

    return tick
