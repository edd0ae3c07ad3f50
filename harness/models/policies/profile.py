"""Open-loop stimulus: the `profile` and `manual` policies, and waveforms as inputs to another policy."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field

from twinrig.config.fields import Number
from twinrig.loop.block import block, values_of
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Values
from twinrig.models.policies.one_axis import AxisPolicy
from twinrig.models.policies.waveform import Oscillation, sample
from twinrig.schema.waveform import Waveform
from twinrig.sdk.component import BlockSpec, Component

CommandKind = Literal["torque", "velocity", "position"]


class ProfileInputs(Record):
    seen: float


class ProfileOutputs(Record):
    command: float
    target: float


class FeedbackGain(Record):
    feedback_gain: float


class ProfileParameters(FeedbackGain, Oscillation):
    """The waveform, and an optional proportional correction."""


@block(own_clock=True)
def follow_profile(
    inputs: ProfileInputs, outputs: ProfileOutputs, profile: ProfileParameters, _: Record, clock: Clock, points: Values
) -> None:
    outputs.target = sample(values_of(points), points.count // 2, profile, clock.time_s)
    outputs.command = outputs.target
    if profile.feedback_gain:
        outputs.command += profile.feedback_gain * (outputs.target - inputs.seen)


class WaveformOutputs(Record):
    value: float


@block(own_clock=True)
def play_waveform(
    _i: Record, outputs: WaveformOutputs, wave: Oscillation, _s: Record, clock: Clock, points: Values
) -> None:
    outputs.value = sample(values_of(points), points.count // 2, wave, clock.time_s)


class ChangeParameters(Record):
    begin_s: float
    begin: float
    end_s: float
    end: float


@block(own_clock=True)
def play_change(_i: Record, outputs: WaveformOutputs, change: ChangeParameters, _s: Record, clock: Clock) -> None:
    """Play a step or a ramp. Its ends are parameters and not a table, so that each lane of a batch has its own."""
    outputs.value = change.end if clock.time_s >= change.end_s else change.begin
    if change.begin_s < clock.time_s < change.end_s:
        outputs.value += (change.end - change.begin) * (clock.time_s - change.begin_s) / (change.end_s - change.begin_s)


class Input(Waveform, Component):
    """A waveform under a scenario's `inputs`."""

    def block_spec(self) -> BlockSpec:
        wave = self.wave(self.own_unit)
        if self.step or self.ramp:
            (begin_s, begin), (end_s, end) = wave.points
            ends = {"begin_s": begin_s, "begin": begin, "end_s": end_s, "end": end}
            return BlockSpec(play_change, ends, {}, {"value": self.own_unit}, {})
        return BlockSpec(play_waveform, wave.parameters, {}, {"value": self.own_unit}, {}, [wave.points])


class Profile(Waveform, AxisPolicy):
    """A command that follows points, a step, a ramp, a sine, a chirp, a multisine, a PRBS or a CSV file."""

    axis: str = Field(description="The axis to command.")
    command: CommandKind = Field(description="The quantity that the waveform commands.")
    feedback_gain: Number = Field(
        default=0.0, description="The multiple of the error, as the policy reads it, that is added to the command."
    )

    as_input: ClassVar[type[Input]] = Input

    def spec_in(self, units: Mapping[str, str]) -> BlockSpec:
        unit = units[self.command]
        wave = self.wave(unit)
        wiring = {"seen": f"{self.axis}.seen.{self.command}", "command": f"{self.axis}.command.{self.command}"}
        numbers = wave.parameters | {"feedback_gain": self.feedback_gain}
        writes = {"command": unit, "target": unit}
        ignored = () if self.feedback_gain else ("seen",)
        return BlockSpec(
            follow_profile, numbers, {"seen": unit}, writes, wiring | self.connect, [wave.points], ignores=ignored
        )


class ManualInputs(Record):
    position: float


class ManualOutputs(Record):
    command: float


class ManualParameters(Record):
    value: float
    is_set: float  # 1 once the test has set `value`
    holds_position: float  # 1 to hold the initial position until then


@block(own_clock=True)
def repeat_command(
    inputs: ManualInputs, outputs: ManualOutputs, manual: ManualParameters, _s: Record, clock: Clock
) -> None:
    if manual.is_set:
        outputs.command = manual.value
    elif manual.holds_position and clock.first:
        outputs.command = inputs.position


class Manual(AxisPolicy):
    """A command that a Python test sets with `live.command(...)`. Until it does, no motion is commanded."""

    axis: str = Field(description="The axis to command.")
    command: CommandKind = Field(description="The quantity that `live.command` sets.")

    def spec_in(self, units: Mapping[str, str]) -> BlockSpec:
        wiring = {"position": f"{self.axis}.position", "command": f"{self.axis}.command.{self.command}"}
        numbers = {"value": 0.0, "is_set": 0.0, "holds_position": float(self.command == "position")}
        return BlockSpec(
            repeat_command, numbers, {"position": units["position"]}, {"command": units[self.command]}, wiring
        )
