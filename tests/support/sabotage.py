"""Extra emulator overrides that make a drive misbehave, so that a test is invalid although its checks may pass."""

import math

from twinrig.graph.axis.rows import EmulatorRows
from twinrig.graph.emulation import wiring
from twinrig.graph.external import links
from twinrig.loop.block import block
from twinrig.loop.io.frames import Queue, frame_at, push_copy
from twinrig.loop.jit.structs import Record, names_of
from twinrig.loop.layout import Clock


class Overrides(Record):
    ignores_setpoint: float
    ignores_limit: float
    freezes_feedback: float
    feedback_delay_s: float
    velocity_error: float  # as a fraction of the velocity


class Motion(Record):
    position: float
    velocity: float
    torque: float


class MotorCommand(Motion):
    torque_limit: float


class LastMotion(Record):
    position: float = math.nan
    velocity: float = math.nan
    torque: float = math.nan


@block
def ignore_commands(overrides: Overrides, command: MotorCommand, _p: Record, _s: Record, _c: Clock) -> None:
    if overrides.ignores_setpoint:
        command.position, command.velocity, command.torque = 0.0, 0.0, 0.0
    if overrides.ignores_limit:
        command.torque_limit = 0.4


@block
def freeze_feedback(overrides: Overrides, sensed: Motion, _p: Record, last: LastMotion, _c: Clock) -> None:
    if not overrides.freezes_feedback or math.isnan(last.position):
        last.position, last.velocity, last.torque = sensed.position, sensed.velocity, sensed.torque
    sensed.position, sensed.velocity, sensed.torque = last.position, last.velocity, last.torque
    sensed.velocity *= 1 + overrides.velocity_error


@block
def delay_replies(
    overrides: Overrides, _o: Record, _p: Record, _s: Record, clock: Clock, replies: Queue, delayed: Queue
) -> None:
    for index in range(replies.count):
        push_copy(delayed, frame_at(replies, index)).due_ns = clock.now_ns + int(1e9 * overrides.feedback_delay_s)
    waiting, delayed.count, replies.count = delayed.count, 0, 0
    for index in range(waiting):
        frame = frame_at(delayed, index)
        push_copy(replies if frame.due_ns <= clock.now_ns and replies.count < replies.capacity else delayed, frame)


def add_overrides(monkeypatch):
    """Give every emulated drive the `Overrides`. While they are all 0, the drive behaves normally."""
    wire_emulated_drive = wiring.wire_emulated_drive

    def wire_with_overrides(program, rig, name, commands, replies, plant, *more):
        wire_emulated_drive(program, rig, name, commands, replies, plant, *more)
        plant.then(lambda: add_steps(program, name, replies))  # a joint's steps are added with the plant's

    def add_steps(program, name, replies):
        rows = EmulatorRows(name)
        for override in names_of(Overrides):
            program.default(rows.row(override), 0.0)
        # Feedback is frozen before each step that reads it. Only some drivers have a `report` step.
        for before, added, writes in (
            ("listen", freeze_feedback, rows.sensed),
            ("motor", ignore_commands, rows.motor_command),
            ("report", freeze_feedback, rows.sensed),
        ):
            labels = [step.label for step in program.steps]
            if before != "report" or rows.label(before) in labels:
                index = labels.index(rows.label(before))
                program.add(rows.label(f"sabotage.{before}"), added, rows.prefix, writes.prefix, index=index)
        program.add(rows.label("sabotage.delay"), delay_replies, rows.prefix, memories=[replies, program.queue(4096)])

    for module in (wiring, links):
        monkeypatch.setattr(module, "wire_emulated_drive", wire_with_overrides)
