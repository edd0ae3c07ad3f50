"""Ways to break a test without touching its checks. The emulated drive gets extra knobs for them."""

import math

from twinrig.graph.emulation import wiring
from twinrig.graph.emulation.wiring import emulator_row
from twinrig.loop.block import block
from twinrig.loop.io.frames import Queue, frame_at, push_copy

KNOBS = ("ignores_setpoint", "ignores_limit", "freezes_feedback", "feedback_delay_s")


@block(reads=["ignores_setpoint", "ignores_limit"], writes=["position", "velocity", "torque", "torque_limit"])
def ignore_commands(knobs, asked, _parameters, _state, _clock):
    if knobs.ignores_setpoint:
        asked.position, asked.velocity, asked.torque = 0.0, 0.0, 0.0
    if knobs.ignores_limit:
        asked.torque_limit = 0.4


@block(
    reads=["freezes_feedback"],
    writes=["position", "velocity", "torque"],
    state=dict.fromkeys(("position", "velocity", "torque"), math.nan),
)
def freeze_feedback(knobs, sensed, _parameters, held, _clock):
    if not knobs.freezes_feedback or math.isnan(held.position):
        held.position, held.velocity, held.torque = sensed.position, sensed.velocity, sensed.torque
    sensed.position, sensed.velocity, sensed.torque = held.position, held.velocity, held.torque


@block(reads=["feedback_delay_s"], memories=[Queue, Queue])
def delay_replies(knobs, _outputs, _parameters, _state, clock, replies, held):
    for index in range(replies.count):
        push_copy(held, frame_at(replies, index)).due_ns = clock.now_ns + int(1e9 * knobs.feedback_delay_s)
    waiting, held.count, replies.count = held.count, 0, 0
    for index in range(waiting):
        frame = frame_at(held, index)
        push_copy(replies if frame.due_ns <= clock.now_ns and replies.count < replies.capacity else held, frame)


def add_knobs(monkeypatch):
    """Until a knob is turned, the drive behaves as it does without them."""
    sense, wire_motor, wire_replies = wiring._sense, wiring._wire_motor, wiring._wire_replies

    def sense_and_freeze(program, name, axis, label, settings):
        for knob in KNOBS:
            program.default(emulator_row(name, knob), 0.0)
        sense(program, name, axis, label, settings)
        own = emulator_row(name, "")
        program.add(f"{own}{label}.freeze", freeze_feedback, own, f"{own}sensed.")

    def ignore_and_wire_motor(program, rig, name, *more):
        own = emulator_row(name, "")
        program.add(f"{own}ignore", ignore_commands, own, f"{own}asked.")
        wire_motor(program, rig, name, *more)

    def delay_and_wire_replies(program, rig, name, inbox, outbox, replies, settings):
        wire_replies(program, rig, name, inbox, outbox, replies, settings)
        own = emulator_row(name, "")
        program.add(f"{own}delay", delay_replies, own, memories=[replies, program.queue(4096)])

    monkeypatch.setattr(wiring, "_sense", sense_and_freeze)
    monkeypatch.setattr(wiring, "_wire_motor", ignore_and_wire_motor)
    monkeypatch.setattr(wiring, "_wire_replies", delay_and_wire_replies)
