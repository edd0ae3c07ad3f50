"""The driver of a simulated axis. Its frames carry plain floats, so link faults act on it as on any other."""

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import Annotated, Any

from pydantic import PrivateAttr

from twinrig.config.fields import Unit
from twinrig.loop.axis import (
    DRIVE_LIMITS,
    ENCODER_INPUTS,
    FEEDBACK,
    FIRMWARE_INPUTS,
    FIRMWARE_OUTPUTS,
    SENT,
    SETPOINT,
    Activity,
    ErrorKind,
    Mode,
    State,
)
from twinrig.loop.block import block
from twinrig.loop.io.frames import DATA_OFFSET, Frame, FrameClass, Message, Queue, frame_at, push_frame
from twinrig.loop.jit.primitives import Struct, address_of, floats_at
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.loop.procedure import Procedure, Send
from twinrig.sdk.driver import DeviceIdentity, Driver, DriverBlocks, SetpointField, Traffic

_LIMIT_FLAGS = tuple(f"sends_{name}" for name in DRIVE_LIMITS)


class Kind(IntEnum):
    SETPOINT = 1
    LIMITS = 2
    ENABLE = 3
    DISABLE = 4
    CLEAR = 5
    FEEDBACK = 6


def _floats(frame: Frame) -> Any:
    return floats_at(address_of(frame) + DATA_OFFSET)


@block(reads=ENCODER_INPUTS, parameters=["axis", *_LIMIT_FLAGS], state=["started"], memories=[Queue])
def encode(asked: Struct, _: Record, own: Struct, state: Struct, clock: Clock, frames: Queue) -> None:
    if not state.started and asked.activity == Activity.COMMAND:
        push_frame(frames, clock.now_ns, Kind.ENABLE, 0, FrameClass.SETUP, own.axis)
    state.started = 1.0
    torque_limit = asked.torque_limit if own.sends_torque_limit else math.inf
    velocity_limit = asked.velocity_limit if own.sends_velocity_limit else math.inf
    if torque_limit != asked.sent_torque_limit or velocity_limit != asked.sent_velocity_limit:
        values = _floats(push_frame(frames, clock.now_ns, Kind.LIMITS, 16, FrameClass.SETUP, own.axis))
        values[0], values[1] = torque_limit, velocity_limit
    if asked.activity == Activity.DISABLE:
        push_frame(frames, clock.now_ns, Kind.DISABLE, 0, FrameClass.STOP, own.axis)
    elif asked.activity == Activity.COMMAND or asked.activity == Activity.HOLD:
        role = FrameClass.SETPOINT if asked.activity == Activity.COMMAND else FrameClass.STOP
        values = _floats(push_frame(frames, clock.now_ns, Kind.SETPOINT, 48, role, own.axis))
        values[0], values[1], values[2] = asked.mode, asked.position, asked.velocity
        values[3], values[4], values[5] = asked.torque, asked.kp, asked.kd
    elif asked.activity >= Activity.KEEPALIVE:
        braking = asked.activity == Activity.BRAKE
        frame = push_frame(
            frames, clock.now_ns, Kind.SETPOINT, 48, FrameClass.STOP if braking else FrameClass.SETUP, own.axis
        )
        _floats(frame)[0] = Mode.VELOCITY if braking else Mode.TORQUE


def _obey(frame: Frame, drive: Struct) -> None:
    values = _floats(frame)
    if frame.id == Kind.SETPOINT:
        drive.mode, drive.position, drive.velocity = values[0], values[1], values[2]
        drive.torque, drive.kp, drive.kd = values[3], values[4], values[5]
    elif frame.id == Kind.LIMITS:
        drive.torque_limit, drive.velocity_limit = values[0], values[1]
    elif frame.id == Kind.ENABLE or frame.id == Kind.DISABLE:
        drive.enabled = frame.id == Kind.ENABLE


@block(writes=SENT, parameters=["axis"], memories=[Queue])
def decode_commands(_i: Record, sent: Struct, own: Struct, _s: Record, clock: Clock, frames: Queue) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.axis == own.axis:
            _obey(frame, sent)
            if frame.id == Kind.SETPOINT or frame.id == Kind.ENABLE:
                sent.fed_time = clock.now_s


@block(writes=FEEDBACK, parameters=["axis", "torque_constant"], memories=[Queue])
def decode_feedback(_i: Record, drive: Struct, own: Struct, _s: Record, clock: Clock, frames: Queue) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.axis == own.axis:
            values = _floats(frame)
            drive.position, drive.velocity, drive.torque = values[0], values[1], values[2]
            drive.state, drive.cause, drive.error, drive.reboots = values[3], values[4], values[4], values[5]
            drive.current = drive.torque / own.torque_constant
            drive.motion_time = drive.torque_time = drive.status_time = clock.now_s


@block(
    reads=FIRMWARE_INPUTS,
    writes=[*FIRMWARE_OUTPUTS, "cause", "reboots"],
    parameters=["axis", "watchdog_s"],
    state=["fed_s", "has_run", "was_booting"],
    memories=[Queue, Queue],
)
def firmware(
    inputs: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock, commands: Struct, _replies: Struct
) -> None:
    """Runs at the start of a tick, on the frames of the tick before. It starts enabled, so a batch needs no set-up."""
    sent_s = clock.now_s - clock.dt_s
    if not state.has_run:
        state.has_run, state.fed_s, drive.enabled = 1.0, clock.now_s, 1.0
    elif inputs.booting:
        drive.reboots += not state.was_booting
        drive.enabled, drive.cause = 0.0, ErrorKind.NONE
    state.was_booting = inputs.booting
    for index in range(commands.count):
        frame = frame_at(commands, index)
        _obey(frame, drive)
        if frame.id == Kind.SETPOINT or frame.id == Kind.ENABLE:
            state.fed_s = sent_s
        elif frame.id == Kind.CLEAR:
            drive.cause = ErrorKind.NONE
    if inputs.injected_fault:
        drive.cause = ErrorKind.FAULT
    elif drive.enabled and not drive.cause and sent_s - state.fed_s > own.watchdog_s + 1e-9:
        drive.cause = ErrorKind.WATCHDOG
        drive.watchdog_trips += 1
    if drive.cause:
        drive.enabled = 0.0


@block(
    reads=["position", "velocity", "torque", "firmware_enabled", "firmware_cause", "firmware_reboots"],
    parameters=["axis", "report_period_s"],
    state=["next_s"],
    memories=[Queue],
)
def report(drive: Struct, _o: Record, own: Struct, state: Struct, clock: Clock, replies: Struct) -> None:
    if clock.now_s < state.next_s - clock.dt_s / 2:
        return
    state.next_s = clock.now_s + own.report_period_s
    values = _floats(push_frame(replies, clock.now_ns, Kind.FEEDBACK, 48, FrameClass.FEEDBACK, own.axis))
    values[0], values[1], values[2] = drive.position, drive.velocity, drive.torque
    values[3] = State.ENABLED if drive.firmware_enabled else State.IDLE
    values[4], values[5] = drive.firmware_cause, drive.firmware_reboots


class Direct(Driver):
    """A simulated axis: its twin, with no wire between."""

    torque_constant: Annotated[float, Unit("N*m/A", above=0)] = math.nan
    torque_taper: bool = False

    _original: Driver | None = PrivateAttr(None)  # the axis of the rig file, under `--as sim`

    needs_arming = False
    announces_reboot = True

    @classmethod
    def in_place_of(cls, axis: Driver) -> "Direct":
        """Keep all that shapes the axis's behaviour. A twin has no temperature or supply, and no gear of its own."""
        unmodelled = {"temperature": math.inf, "bus_voltage": (-math.inf, math.inf)}
        simulated = cls.model_construct(
            driver="direct",
            watchdog=axis.watchdog,
            origin=axis.origin,
            feedback_rate=axis.motion_rate_hz,
            limits=axis.limits.model_copy(update=unmodelled),
            stop=axis.stop,
            truth=axis.truth,
            shaft=axis.shaft,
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
        return [Traffic(Message(Kind.SETPOINT), rate_hz), Traffic(Message(Kind.FEEDBACK), rate_hz, from_drive=True)]

    def describe_error(self, code: int) -> str:
        return ErrorKind(code).name.lower()

    def identify(self) -> Procedure[DeviceIdentity]:
        yield from ()
        return DeviceIdentity("twin", "none", is_emulator=True, streams_feedback=True)

    def clear_errors(self) -> Procedure[None]:
        yield Send(Message(Kind.CLEAR))

    def enable(self) -> Procedure[None]:
        yield Send(Message(Kind.ENABLE))
