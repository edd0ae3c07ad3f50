"""The driver of a simulated axis. It exchanges frames of plain floats, so link faults work as on any other axis."""

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import Annotated

from pydantic import Field, PrivateAttr

from twinrig.sdk import (
    DATA_OFFSET,
    DRIVE_LIMITS,
    SETPOINT,
    Activity,
    Array,
    Clock,
    DeviceIdentity,
    Driver,
    DriverBlocks,
    EncoderInputs,
    ErrorKind,
    Feedback,
    FirmwareInputs,
    FirmwareOutputs,
    Frame,
    FrameClass,
    Message,
    Mode,
    Procedure,
    Queue,
    Record,
    Send,
    Sent,
    SetpointField,
    State,
    Traffic,
    Unit,
    address_of,
    block,
    floats_at,
    frame_at,
    push_frame,
)


class MessageId(IntEnum):
    SETPOINT = 1
    LIMITS = 2
    ENABLE = 3
    DISABLE = 4
    CLEAR = 5
    FEEDBACK = 6


class _Parameters(Record):
    axis: float


def _payload(frame: Frame) -> Array[float]:
    return floats_at(address_of(frame) + DATA_OFFSET)


class _EncoderParameters(_Parameters):
    # 1 for each limit that the real driver would send.
    sends_torque_limit: float
    sends_velocity_limit: float


class _EncoderState(Record):
    started: float


@block
def encode(
    inputs: EncoderInputs, _: Record, params: _EncoderParameters, state: _EncoderState, clock: Clock, frames: Queue
) -> None:
    if not state.started and inputs.activity == Activity.COMMAND:
        push_frame(frames, clock.now_ns, MessageId.ENABLE, 0, FrameClass.SETUP, params.axis)
    state.started = 1.0
    torque_limit = inputs.torque_limit if params.sends_torque_limit else math.inf
    velocity_limit = inputs.velocity_limit if params.sends_velocity_limit else math.inf
    if torque_limit != inputs.sent_torque_limit or velocity_limit != inputs.sent_velocity_limit:
        values = _payload(push_frame(frames, clock.now_ns, MessageId.LIMITS, 16, FrameClass.SETUP, params.axis))
        values[0], values[1] = torque_limit, velocity_limit
    if inputs.activity == Activity.DISABLE:
        push_frame(frames, clock.now_ns, MessageId.DISABLE, 0, FrameClass.STOP, params.axis)
    elif inputs.activity == Activity.COMMAND or inputs.activity == Activity.HOLD:
        role = FrameClass.SETPOINT if inputs.activity == Activity.COMMAND else FrameClass.STOP
        values = _payload(push_frame(frames, clock.now_ns, MessageId.SETPOINT, 48, role, params.axis))
        values[0], values[1], values[2] = inputs.mode, inputs.position, inputs.velocity
        values[3], values[4], values[5] = inputs.torque, inputs.kp, inputs.kd
    elif inputs.activity >= Activity.KEEPALIVE:
        braking = inputs.activity == Activity.BRAKE
        frame = push_frame(
            frames, clock.now_ns, MessageId.SETPOINT, 48, FrameClass.STOP if braking else FrameClass.SETUP, params.axis
        )
        _payload(frame)[0] = Mode.VELOCITY if braking else Mode.TORQUE


def _apply_command(frame: Frame, drive: Sent | FirmwareOutputs) -> None:
    values = _payload(frame)
    if frame.id == MessageId.SETPOINT:
        drive.mode, drive.position, drive.velocity = values[0], values[1], values[2]
        drive.torque, drive.kp, drive.kd = values[3], values[4], values[5]
    elif frame.id == MessageId.LIMITS:
        drive.torque_limit, drive.velocity_limit = values[0], values[1]
    elif frame.id == MessageId.ENABLE or frame.id == MessageId.DISABLE:
        drive.enabled = frame.id == MessageId.ENABLE


@block
def decode_commands(_i: Record, sent: Sent, params: _Parameters, _s: Record, clock: Clock, frames: Queue) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.axis == params.axis:
            _apply_command(frame, sent)
            if frame.id == MessageId.SETPOINT or frame.id == MessageId.ENABLE:
                sent.fed_time = clock.now_s


class _FeedbackParameters(_Parameters):
    torque_constant: float


@block
def decode_feedback(
    _i: Record, drive: Feedback, params: _FeedbackParameters, _s: Record, clock: Clock, frames: Queue
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.axis == params.axis:
            values = _payload(frame)
            drive.position, drive.velocity, drive.torque = values[0], values[1], values[2]
            drive.state, drive.cause, drive.error, drive.reboots = values[3], values[4], values[4], values[5]
            drive.current = drive.torque / params.torque_constant
            drive.motion_time = drive.torque_time = drive.status_time = clock.now_s


class _FirmwareOutputs(FirmwareOutputs):
    cause: float  # an ErrorKind
    reboots: float


class _FirmwareParameters(_Parameters):
    watchdog_s: float


class _FirmwareState(Record):
    fed_s: float  # when the last frame that resets the watchdog was sent
    has_run: float
    was_booting: float


@block
def firmware(
    inputs: FirmwareInputs,
    drive: _FirmwareOutputs,
    params: _FirmwareParameters,
    state: _FirmwareState,
    clock: Clock,
    commands: Queue,
    _replies: Queue,
) -> None:
    """Apply the previous tick's frames. The drive starts enabled, so that batch episodes need no set-up."""
    sent_s = clock.now_s - clock.dt_s
    if not state.has_run:
        state.has_run, state.fed_s, drive.enabled = 1.0, clock.now_s, 1.0
    elif inputs.booting:
        drive.reboots += not state.was_booting
        drive.enabled, drive.cause = 0.0, ErrorKind.NONE
    state.was_booting = inputs.booting
    for index in range(commands.count):
        frame = frame_at(commands, index)
        _apply_command(frame, drive)
        if frame.id == MessageId.SETPOINT or frame.id == MessageId.ENABLE:
            state.fed_s = sent_s
        elif frame.id == MessageId.CLEAR:
            drive.cause = ErrorKind.NONE
    if inputs.injected_fault:
        drive.cause = ErrorKind.FAULT
    elif drive.enabled and not drive.cause and sent_s - state.fed_s > params.watchdog_s + 1e-9:
        drive.cause = ErrorKind.WATCHDOG
        drive.watchdog_trips += 1
    if drive.cause:
        drive.enabled = 0.0


class _ReportInputs(Record):
    position: float
    velocity: float
    torque: float
    firmware_enabled: float
    firmware_cause: float
    firmware_reboots: float


class _ReportParameters(_Parameters):
    report_period_s: float


class _ReportState(Record):
    next_s: float


@block
def report(
    drive: _ReportInputs, _o: Record, params: _ReportParameters, state: _ReportState, clock: Clock, replies: Queue
) -> None:
    """Send the feedback frame, after the motor has moved in this tick."""
    if clock.now_s < state.next_s - clock.dt_s / 2:
        return
    state.next_s = clock.now_s + params.report_period_s
    values = _payload(push_frame(replies, clock.now_ns, MessageId.FEEDBACK, 48, FrameClass.FEEDBACK, params.axis))
    values[0], values[1], values[2] = drive.position, drive.velocity, drive.torque
    values[3] = State.ENABLED if drive.firmware_enabled else State.IDLE
    values[4], values[5] = drive.firmware_cause, drive.firmware_reboots


class Direct(Driver):
    """A simulated axis, connected directly to its twin."""

    torque_constant: Annotated[float, Unit("N*m/A", above=0)] = Field(
        default=math.nan, description="The torque per ampere, without which the axis reports no current."
    )
    torque_taper: bool = Field(
        default=False, description="Whether torque mode reduces the torque near the velocity limit, as an ODrive does."
    )

    _original: Driver | None = PrivateAttr(None)  # the rig's axis that this replaces under `--as sim`

    needs_arming = False
    announces_reboot = True

    @classmethod
    def in_place_of(cls, axis: Driver) -> "Direct":
        """Return a simulated substitute for an axis, with every setting that affects its behaviour.

        A twin has no temperature or supply voltage, so those limits are removed. It also has no gearbox.
        """
        unmodelled = {"temperature": math.inf, "bus_voltage": (-math.inf, math.inf)}
        simulated = cls.model_construct(
            driver="direct",
            watchdog=axis.watchdog,
            lead=axis.lead,
            origin=axis.origin,
            feedback_rate=axis.motion_rate_hz,
            limits=axis.limits.model_copy(update=unmodelled),
            stop=axis.stop,
            truth=axis.truth,
            shaft=axis.shaft,
            joint=axis.joint,
            twin=axis.twin,
            torque_constant=(getattr(axis, "torque_constant", None) or math.nan) * axis.gear_ratio,
            torque_taper=axis.tapers_torque,
        )
        simulated._original = axis
        return simulated

    @property
    def as_written(self) -> Driver:
        return self._original or self

    @property
    def modes(self) -> frozenset[Mode]:
        return self._original.modes if self._original else frozenset(Mode) - {Mode.NONE}

    @property
    def hold_mode(self) -> Mode:
        return self._original.hold_mode if self._original else Mode.POSITION

    @property
    def trip_torque(self) -> float:
        return self._original.trip_torque if self._original else super().trip_torque

    @property
    def sent_limits(self) -> frozenset[str]:
        return self._original.sent_limits if self._original else super().sent_limits

    def setpoint_fields(self, mode: Mode) -> Mapping[str, SetpointField]:
        if not self._original:
            return {}
        ratio = self._original.ratio
        scales = dict(zip(SETPOINT, (1 / ratio, 1 / ratio, ratio, ratio**2, ratio**2), strict=True))
        return {
            name: SetpointField(*sorted((field.low * scales[name], field.high * scales[name])))
            for name, field in self._original.setpoint_fields(mode).items()
        }

    def keeps_integral(self, before: Mode, after: Mode) -> bool:
        return super().keeps_integral(before, after) and self.loop_gains(before) == self.loop_gains(after)

    def loop_gains(self, mode: Mode) -> Mapping[str, float]:
        return self._original.loop_gains(mode) if self._original else {}

    @property
    def tapers_torque(self) -> bool:
        return self.torque_taper

    @property
    def polls_feed_watchdog(self) -> bool:
        return False

    def blocks(self) -> DriverBlocks:
        return DriverBlocks(decode_feedback, encode, decode_commands, firmware, report)

    def constants(self) -> Mapping[str, float]:
        flags = {f"sends_{name}": name in self.sent_limits for name in DRIVE_LIMITS}
        return {"torque_constant": self.torque_constant, "report_period_s": 1 / self.feedback_rate, **flags}

    def traffic(self, rate_hz: float, poll_hz: float) -> list[Traffic]:
        return [
            Traffic(Message(MessageId.SETPOINT), rate_hz),
            Traffic(Message(MessageId.FEEDBACK), rate_hz, from_drive=True),
        ]

    def describe_error(self, code: int) -> str:
        return ErrorKind(code).name.lower()

    def identify(self) -> Procedure[DeviceIdentity]:
        yield from ()
        return DeviceIdentity("twin", "none", is_emulator=True, streams_feedback=True)

    def clear_errors(self) -> Procedure[None]:
        yield Send(Message(MessageId.CLEAR))

    def enable(self) -> Procedure[None]:
        yield Send(Message(MessageId.ENABLE))
