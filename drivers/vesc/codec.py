"""The VESC encoder and command decoder, for UART and CAN.

A VESC has no arming step: any setpoint drives the motor, and zero current releases it. "Enabled" therefore exists only
in the host, and the frame class distinguishes a zero that stops the drive from an ordinary setpoint of zero.
"""

import math

from twinrig.drivers.vesc.packets import (
    PAYLOAD,
    NodeParameters,
    finish_packet,
    get_big,
    get_big_float,
    get_big_signed,
    packet_to,
    payload_length,
    push_can,
    push_packet,
    put_big,
    put_big_float,
    put_scaled,
)
from twinrig.drivers.vesc.protocol import (
    FEEDBACK_MASK,
    HEALTH_MASK,
    PACKET_TO_COMMAND,
    RAD_S_PER_RPM,
    SETTING_COUNT,
    SETTINGS_OFFSET,
    UPTIME_MASK,
    Command,
    Packet,
    Tunnel,
)
from twinrig.sdk import (
    Activity,
    Clock,
    Disposition,
    EncoderInputs,
    FrameClass,
    Mode,
    PollTimers,
    Queue,
    Record,
    Sent,
    State,
    Values,
    block,
    frame_at,
    is_poll_due,
    is_slow_poll_due,
    values_of,
)

SLOW_POLL_S = 0.01  # for the fault and the timeout on CAN, and for the uptime on a UART
_REPEAT_LIMIT_S = 0.25
_CURRENT_RESOLUTION_A = 0.001


class AxisParameters(NodeParameters):
    host_id: float
    pole_pairs: float
    torque_constant: float
    motor_current: float


class _EncoderParameters(AxisParameters):
    poll_every: float
    give_up_s: float  # no setpoint is sent after a longer gap


class _EncoderState(PollTimers):
    for_speed_loop: float  # whether the last current limit was scaled for the speed loop
    limit_s: float  # when that limit was sent


class _CommandDecoderParameters(AxisParameters):
    velocity_limit: float


def _push_setpoint(frames: Queue, clock: Clock, params: AxisParameters, command: int, counts: float, role: int) -> None:
    if params.node < 0:
        frame = push_packet(frames, clock, params, command, 5, role)
        put_scaled(frame, PAYLOAD + 1, 4, counts)
        finish_packet(frame)
    else:  # exactly four bytes: firmware 6 reads a longer SET_CURRENT from another offset
        put_scaled(push_can(frames, clock, params, command - PACKET_TO_COMMAND, params.node, 4, role), 0, 4, counts)


def _push_query(frames: Queue, clock: Clock, params: AxisParameters, command: int, mask: int) -> None:
    if params.node < 0:
        frame = push_packet(frames, clock, params, command, 5, FrameClass.QUERY)
        put_big(frame, PAYLOAD + 1, 4, mask)
        finish_packet(frame)
    else:
        frame = push_can(frames, clock, params, Packet.PROCESS_SHORT_BUFFER, params.node, 7, FrameClass.QUERY)
        frame.data[0], frame.data[1], frame.data[PAYLOAD] = int(params.host_id), Tunnel.REQUEST, command
        put_big(frame, PAYLOAD + 1, 4, mask)


def _push_limit(
    frames: Queue, clock: Clock, params: AxisParameters, current_a: float, for_speed_loop: bool, settings: Values
) -> None:
    """Push a current limit.

    Over UART the configured limit can only be scaled, in a message that must repeat the drive's other settings. The
    speed loop applies the motoring scale twice, so it is sent the square root. The braking scale is applied once.
    """
    known = values_of(settings)
    if params.node >= 0:
        frame = push_can(frames, clock, params, Packet.CONF_CURRENT_LIMITS, params.node, 8, FrameClass.SETUP)
        put_scaled(frame, 0, 4, -1000.0 * current_a)
        put_scaled(frame, 4, 4, 1000.0 * current_a)
    elif not math.isnan(known[0]):
        frame = push_packet(
            frames, clock, params, Command.SET_MCCONF_TEMP, SETTINGS_OFFSET + 4 * SETTING_COUNT, FrameClass.SETUP
        )
        for index in range(SETTING_COUNT):
            value = current_a / params.motor_current if index < 2 else known[index]
            value = math.sqrt(value) if index == 1 and for_speed_loop else value
            put_big_float(frame, PAYLOAD + SETTINGS_OFFSET + 4 * index, value)
        finish_packet(frame)


def _poll(
    frames: Queue, clock: Clock, params: _EncoderParameters, state: _EncoderState, activity: float, lacks_settings: bool
) -> None:
    # The watchdog test needs a prompt reply, however low the feedback rate is.
    is_urgent = activity == Activity.POLL and clock.now_s >= state.slow_poll_s + SLOW_POLL_S
    if params.node < 0 and not is_poll_due(state, 1.0 if is_urgent else params.poll_every):
        return
    if is_slow_poll_due(state, SLOW_POLL_S, clock):
        if params.node >= 0:
            _push_query(frames, clock, params, Command.GET_VALUES_SELECTIVE, HEALTH_MASK)
        elif lacks_settings:  # for example when the supervisor has just taken over
            finish_packet(push_packet(frames, clock, params, Command.GET_MCCONF_TEMP, 1, FrameClass.QUERY))
        else:
            _push_query(frames, clock, params, Command.GET_VALUES_SETUP_SELECTIVE, UPTIME_MASK)
    if params.node < 0:
        _push_query(frames, clock, params, Command.GET_VALUES_SELECTIVE, FEEDBACK_MASK)


@block
def encode(
    request: EncoderInputs,
    _: Record,
    params: _EncoderParameters,
    state: _EncoderState,
    clock: Clock,
    frames: Queue,
    settings: Values,
) -> None:
    if request.activity == Activity.SILENT:
        return
    is_driving = request.activity >= Activity.COMMAND
    if request.activity == Activity.DISABLE:
        _push_setpoint(frames, clock, params, Command.SET_CURRENT, 0.0, FrameClass.STOP)
    # Poll before sending a setpoint, which would clear the timeout flag.
    _poll(frames, clock, params, state, request.activity, is_driving and math.isnan(values_of(settings)[0]))
    limit_a = request.torque_limit / params.torque_constant
    for_speed_loop = params.node < 0 and request.activity == Activity.COMMAND and request.mode == Mode.VELOCITY
    is_changed = (
        abs(limit_a - request.sent_torque_limit / params.torque_constant) > _CURRENT_RESOLUTION_A + 1e-6 * limit_a
    )
    is_changed |= for_speed_loop != (state.for_speed_loop != 0.0)
    # `Sent` does not include the motoring scale, so a lost packet would go unnoticed. Repeat it periodically.
    is_changed |= for_speed_loop and clock.now_s >= state.limit_s + _REPEAT_LIMIT_S
    if request.activity == Activity.BRAKE:  # a brake command carries its own current, so only ever raise the limit
        is_changed &= request.torque_limit > request.sent_torque_limit
    if is_driving and is_changed and not request.keeps_limits:
        _push_limit(frames, clock, params, limit_a, for_speed_loop, settings)
        state.for_speed_loop, state.limit_s = for_speed_loop, clock.now_s
    if request.activity == Activity.KEEPALIVE:  # not ALIVE, which would keep an old setpoint running
        _push_setpoint(frames, clock, params, Command.SET_CURRENT, 0.0, FrameClass.POLL)
    elif request.activity == Activity.ZERO_TORQUE:
        _push_setpoint(frames, clock, params, Command.SET_CURRENT, 0.0, FrameClass.SETUP)
    elif request.activity == Activity.BRAKE and request.drive_state == State.ENABLED:
        _push_setpoint(frames, clock, params, Command.SET_CURRENT_BRAKE, 1000.0 * limit_a, FrameClass.STOP)
    elif request.activity == Activity.COMMAND and clock.now_s - request.sent_fed_time <= params.give_up_s + 1e-9:
        # After a longer gap the drive has timed out or is about to, and a setpoint would restart it unnoticed.
        if request.mode == Mode.VELOCITY:
            erpm = request.velocity * params.pole_pairs / RAD_S_PER_RPM
            _push_setpoint(frames, clock, params, Command.SET_RPM, erpm, FrameClass.SETPOINT)
        else:
            milliamps = 1000.0 * request.torque / params.torque_constant
            _push_setpoint(frames, clock, params, Command.SET_CURRENT, milliamps, FrameClass.SETPOINT)


def _decode_setpoint(sent: Sent, params: AxisParameters, clock: Clock, command: int, counts: int, role: int) -> None:
    is_current = command == Command.SET_CURRENT
    sent.mode = Mode.TORQUE if is_current else Mode.VELOCITY  # braking counts as a speed setpoint of zero
    sent.torque = counts / 1000.0 * params.torque_constant if is_current else 0.0
    sent.velocity = counts * RAD_S_PER_RPM / params.pole_pairs if command == Command.SET_RPM else 0.0
    sent.enabled = not (is_current and (role == FrameClass.STOP or role == FrameClass.POLL))
    sent.fed_time = clock.now_s


@block
def decode_commands(
    _i: Record, sent: Sent, params: _CommandDecoderParameters, _s: Record, clock: Clock, frames: Queue
) -> None:
    sent.velocity_limit = params.velocity_limit  # enforced by the host; the drive is sent no speed limit
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.disposition == Disposition.UNSENT or frame.role == FrameClass.QUERY:
            continue
        if params.node >= 0:
            packet = packet_to(frame, params.node)
            if Packet.SET_CURRENT <= packet <= Packet.SET_RPM and frame.length == 4:
                _decode_setpoint(
                    sent, params, clock, packet + PACKET_TO_COMMAND, get_big_signed(frame, 0, 4), frame.role
                )
            elif packet == Packet.CONF_CURRENT_LIMITS and frame.length == 8:
                sent.torque_limit = get_big_signed(frame, 4, 4) / 1000.0 * params.torque_constant
            continue
        length, command = payload_length(frame), get_big(frame, PAYLOAD, 1)
        if Command.SET_CURRENT <= command <= Command.SET_RPM and length >= 5:
            _decode_setpoint(sent, params, clock, command, get_big_signed(frame, PAYLOAD + 1, 4), frame.role)
        elif command == Command.SET_MCCONF_TEMP and length >= SETTINGS_OFFSET + 8:
            scale = get_big_float(frame, PAYLOAD + SETTINGS_OFFSET)  # the braking scale, which is never a square root
            sent.torque_limit = scale * params.motor_current * params.torque_constant
