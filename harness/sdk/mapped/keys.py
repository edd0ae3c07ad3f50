"""The keys that map a drive's messages to its setpoints, feedback, sequences, polls and parameters."""

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from twinrig.config.fields import Config, Duration, Identifier, Integer, Time, Unit
from twinrig.config.motion import OutputUnit
from twinrig.loop.axis import Mode
from twinrig.sdk.driver import EmulatorConfig
from twinrig.sdk.messages.keys import FixedConfig, Names, Number, ProtectionConfig, Value, Values, from_name
from twinrig.util.errors import ConfigError

_MAX_FLAGS = 19  # with the error signal and the watchdog flag, the 52 bits that a float holds
MAX_STEPS, MAX_VERSION_PARTS = 8, 3


class SwitchConfig(Config):
    signal: str = Field(description="The signal, as `Message.Signal`.")
    on: Values = Field(
        default=["1"], description="The values that mean on, as raw integers or names from the value table."
    )
    off: Values = Field(default=["0"], description="The values that mean off.")


class ModeConfig(Config):
    signal: str = Field(description="The signal that selects the control mode, as `Message.Signal`.")
    off: Values = Field(
        default=[], description="The values that disable the drive, as raw integers or names from the value table."
    )
    torque: Values = Field(default=[], description="The values that select torque mode.")
    velocity: Values = Field(default=[], description="The values that select velocity mode.")
    position: Values = Field(default=[], description="The values that select position mode.")
    impedance: Values = Field(default=[], description="The values that select impedance mode.")


class StateConfig(Config):
    signal: str = Field(description="The signal that reports the drive's state, as `Message.Signal`.")
    enabled: Values = Field(
        default=["1"], description="The values that mean enabled, as raw integers or names from the value table."
    )
    idle: Values = Field(
        default=["0"], description="The values that mean idle; a value in neither list counts as powered and busy."
    )
    mask: Integer = Field(default=0, ge=0, description="The bits of a status word that are compared; by default, all.")


class ErrorConfig(Config):
    signal: str = Field(description="The signal that reports the error code, as `Message.Signal`.")
    none: Values = Field(
        default=["0"], description="The values that mean no error, as raw integers or names from the value table."
    )
    watchdog: Values = Field(
        default=[], description="The values that mean a watchdog time-out; a value in neither list is a drive fault."
    )


def _or_name(keys: type[Config]) -> BeforeValidator:
    return BeforeValidator(from_name, json_schema_input_type=keys | str)


class CommandConfig(Config):
    position: Number | None = Field(default=None, description="The signal for the position setpoint.")
    velocity: Number | None = Field(default=None, description="The signal for the velocity setpoint.")
    torque: Number | None = Field(default=None, description="The signal for the torque setpoint.")
    current: Number | None = Field(default=None, description="The signal for a current setpoint, in place of `torque`.")
    kp: Number | None = Field(default=None, description="The signal for the stiffness in impedance mode.")
    kd: Number | None = Field(default=None, description="The signal for the damping in impedance mode.")
    torque_limit: Number | None = Field(default=None, description="The signal that carries the rig's torque limit.")
    current_limit: Number | None = Field(
        default=None,
        description="The signal that carries the rig's torque limit as a current, in place of `torque_limit`.",
    )
    negative_torque_limit: Number | None = Field(
        default=None, description="The signal for the lower torque limit, which is sent as minus the rig's limit."
    )
    negative_current_limit: Number | None = Field(
        default=None, description="The same as a current, in place of `negative_torque_limit`."
    )
    velocity_limit: Number | None = Field(default=None, description="The signal that carries the rig's velocity limit.")
    mode: Annotated[ModeConfig, _or_name(ModeConfig)] | None = Field(
        default=None,
        description="The signal that selects the control mode; without it, the message or multiplexed page does.",
    )
    enable: Annotated[SwitchConfig, _or_name(SwitchConfig)] | None = Field(
        default=None, description="The signal that enables the drive."
    )
    clear: Annotated[SwitchConfig, _or_name(SwitchConfig)] | None = Field(
        default=None, description="The signal that clears errors, or the name of a whole message that does."
    )

    @property
    def listed_modes(self) -> dict[Mode, list[str]]:
        """The values of the mode signal, for each mode that has any."""
        listed = {mode: getattr(self.mode, mode.name.lower(), []) for mode in Mode}
        return {mode: values for mode, values in listed.items() if values}


class FeedbackConfig(Config):
    velocity: Number = Field(description="The signal for the measured velocity.")
    position: Number | None = Field(
        default=None, description="The signal for the measured position; without it, velocity is integrated."
    )
    torque: Number | None = Field(default=None, description="The signal for the measured torque.")
    current: Number | None = Field(default=None, description="The signal for the measured motor current.")
    temperature: Number | None = Field(default=None, description="The signal for the temperature.")
    bus_voltage: Number | None = Field(default=None, description="The signal for the DC bus voltage.")
    state: Annotated[StateConfig, _or_name(StateConfig)] | None = Field(
        default=None,
        description="The signal that shows whether the drive is enabled, without which the watchdog cannot be tested.",
    )
    error: Annotated[ErrorConfig, _or_name(ErrorConfig)] | None = Field(
        default=None, description="The signal for the error code."
    )
    error_flags: Annotated[list[str], Field(max_length=_MAX_FLAGS)] = Field(
        default=[], description="The error signals of a drive that has one flag for each error."
    )
    watchdog_flag: str | None = Field(default=None, description="The flag signal that reports a watchdog time-out.")


class MaskedValue(Config):
    value: Value = Field(description="A raw integer, or a name from the value table.")
    mask: Integer = Field(default=0, ge=0, description="The bits that are compared; by default, all.")


def _from_value(given: object) -> object:
    return {"value": given} if isinstance(given, str) else given


class StepConfig(Config):
    """One step of a sequence. It keeps the values that earlier steps have set."""

    set: dict[str, Value] = Field(
        default={}, description="Command signals, with raw integers or names from their value tables."
    )
    send: str | None = Field(default=None, description="A message that is sent for this step, and not cyclically.")
    until: dict[
        str, Annotated[MaskedValue, BeforeValidator(_from_value, json_schema_input_type=MaskedValue | str | int)]
    ] = Field(default={}, description="The values that feedback signals must have before the next step begins.")
    within: Duration | None = Field(
        default=None, description="How long `until` may take: by default 1 s when enabling, and otherwise 0.1 s."
    )
    wait: Time | None = Field(
        default=None, description="The least time that the step lasts: by default 30 ms, or none with `until`."
    )

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if not (self.set or self.send or self.until):
            raise ConfigError("does nothing. Give it `set`, `send` or `until`.")
        if self.within and not self.until:
            raise ConfigError("applies only with `until`. For a pause, write `wait`.", "within")
        return self


Steps = Annotated[list[StepConfig], Field(max_length=MAX_STEPS)]


class PollConfig(Config):
    request: str | None = Field(
        default=None, description="The message that asks for feedback; without it, a CAN remote frame does."
    )
    reply: Names = Field(min_length=1, description="The message, or the messages, with which the drive answers.")
    every: Duration | None = Field(
        default=None, description="The time between polls; by default, that of `feedback_rate`."
    )


class ParameterMessage(Config):
    index: str = Field(description="The signal that selects the parameter, as `Message.Signal`.")
    value: str | None = Field(default=None, description="The signal for the parameter's value, in a write and a reply.")
    set: dict[str, Value] = Field(
        default={}, description="Other signals of the message, such as the operation, with their values."
    )


class ParameterAccess(Config):
    read: ParameterMessage = Field(description="The request that reads a parameter.")
    write: ParameterMessage | None = Field(
        default=None, description="The request that writes one, and does not save it."
    )
    reply: ParameterMessage = Field(description="The answer to a read.")


class ParameterConfig(Config):
    index: Integer = Field(ge=0, description="The parameter's number in the protocol.")
    type: Literal["uint8", "uint16", "uint32", "int8", "int16", "int32", "float32"] | None = Field(
        default=None, description="How the value's bits are read; by default, as the reply's signal is."
    )
    writable: bool = Field(default=False, description="Whether it may be set for a run, as by `configure:`.")
    watchdog_unit: Duration | None = Field(
        default=None, description="If it is the watchdog's time-out, the time of one count. 0 switches that off."
    )
    emulated: Value = Field(default="0", description="The value that the emulated drive starts with.")


def _from_index(given: object) -> object:
    return {"index": given} if isinstance(given, str) else given


class IdentityConfig(Config):
    request: str | None = Field(
        default=None, description="The message that asks for the signals below, if they are not cyclic."
    )
    serial_number: str | None = Field(default=None, description="A signal, as `Message.Signal`, or a parameter's name.")
    firmware: Names = Field(
        default=[],
        max_length=MAX_VERSION_PARTS,
        description="The signals or parameters that are the parts of the version.",
    )


class MappedEmulatorConfig(EmulatorConfig):
    torque_limit: Annotated[float, OutputUnit("N*m", above=0)] = Field(
        default=math.inf,
        description="The drive's stored torque limit at the output shaft, used if no signal carries one.",
    )


class DriveMapping(ProtectionConfig, FixedConfig):
    """What a drive's signals mean."""

    command: CommandConfig = Field(description="The signals that twinrig sends to the drive.")
    feedback: FeedbackConfig = Field(description="The signals that the drive reports.")
    extra: dict[Identifier, Number] = Field(
        default={}, description="Further signals to record and check, by the name that each gets under the axis."
    )
    torque_constant: Annotated[float, Unit("N*m/A", above=0)] | None = Field(
        default=None, description="The torque per ampere, which is needed if a current signal stands for a torque."
    )
    status_period: Duration = Field(
        default=0.1, description="The period at which the drive reports its state and its error."
    )
    watchdog_self_clears: bool = Field(
        default=False, description="Whether the next command restarts the drive after a watchdog time-out."
    )
    enable_sequence: Steps = Field(
        default=[], description="The steps that enable a drive which needs more than one signal."
    )
    disable_sequence: Steps = Field(
        default=[], description="The steps that disable it. The last one's values are sent while it is idle."
    )
    clear_sequence: Steps = Field(
        default=[], description="The steps that clear its errors, in place of `command.clear`."
    )
    polling: list[PollConfig] = Field(
        default=[], description="The requests for feedback that the drive does not send by itself."
    )
    polling_feeds_watchdog: bool = Field(
        default=True, description="Whether a poll resets the drive's watchdog, as a command does."
    )
    parameter_access: ParameterAccess | None = Field(
        default=None, description="The messages that read and write parameters."
    )
    parameters: dict[
        Identifier,
        Annotated[ParameterConfig, BeforeValidator(_from_index, json_schema_input_type=ParameterConfig | int | str)],
    ] = Field(
        default={},
        max_length=256,
        description="The drive's parameters by name, for `configure`, `snapshot` and `identity`.",
    )
    identity: IdentityConfig = Field(
        default=IdentityConfig(), description="Where the serial number and the firmware version are read."
    )

    @property
    def has_switch(self) -> bool:
        """Whether the drive can be disabled, and not only be sent a zero torque."""
        return bool(self.command.enable or (self.command.mode and self.command.mode.off) or self.enable_sequence)
