"""The `profile` policy, which commands an axis along a waveform; and a waveform as another policy's input.

The `manual` policy: a command that a test sets as it goes.
"""

from typing import ClassVar, Literal

from twinrig.config.fields import Number
from twinrig.loop.axis import SETPOINT
from twinrig.loop.block import block
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Values
from twinrig.models.policies.waveform import OSCILLATION, Waveform, sample
from twinrig.sdk.component import BlockSpec, Component

CommandKind = Literal["torque", "velocity", "position"]


@block(
    reads=["seen"],
    writes=["command", "target"],
    parameters=["feedback_gain", *OSCILLATION],
    memories=[Values],
    own_clock=True,
)
def follow_profile(inputs: Struct, outputs: Struct, own: Struct, _: Record, clock: Clock, points: Struct) -> None:
    outputs.target = sample(points, own, clock.time_s)
    outputs.command = outputs.target
    if own.feedback_gain:
        outputs.command += own.feedback_gain * (outputs.target - inputs.seen)


@block(writes=["value"], parameters=OSCILLATION, memories=[Values], own_clock=True)
def play_waveform(_i: Record, outputs: Struct, wave: Struct, _s: Record, clock: Clock, points: Struct) -> None:
    outputs.value = sample(points, wave, clock.time_s)


class Input(Waveform):
    def design(self) -> BlockSpec:
        wave = self.wave(self.own_unit)
        return BlockSpec(play_waveform, wave.parameters, {}, {"value": self.own_unit}, {}, [wave.points])


class Profile(Waveform):
    """Commands an axis along points, a step, a ramp, a sine, a chirp, a PRBS or a CSV file."""

    axis: str
    command: CommandKind
    feedback_gain: Number = 0.0

    as_input: ClassVar[type[Input]] = Input

    def design(self) -> BlockSpec:
        unit = SETPOINT[self.command]
        wave = self.wave(unit)
        wiring = {"seen": f"{self.axis}.seen.{self.command}", "command": f"{self.axis}.command.{self.command}"}
        numbers = wave.parameters | {"feedback_gain": self.feedback_gain}
        writes = {"command": unit, "target": unit}
        ignored = () if self.feedback_gain else ("seen",)
        return BlockSpec(
            follow_profile, numbers, {"seen": unit}, writes, wiring | self.connect, [wave.points], ignores=ignored
        )


@block(reads=["position"], writes=["command"], parameters=["value", "is_set", "holds_position"], own_clock=True)
def repeat_command(inputs: Struct, outputs: Struct, test: Struct, _s: Record, clock: Clock) -> None:
    if test.is_set:
        outputs.command = test.value
    elif test.holds_position and clock.first:
        outputs.command = inputs.position


class Manual(Component):
    """Sends what a Python test gives to `live.command(...)`; until then, it asks for no motion."""

    axis: str
    command: CommandKind

    def design(self) -> BlockSpec:
        wiring = {"position": f"{self.axis}.position", "command": f"{self.axis}.command.{self.command}"}
        numbers = {"value": 0.0, "is_set": 0.0, "holds_position": float(self.command == "position")}
        return BlockSpec(repeat_command, numbers, {"position": "rad"}, {"command": SETPOINT[self.command]}, wiring)
