"""What the tick sends to a VESC, on either link. `node` is negative on a UART.

A VESC has no arming: any setpoint drives it, and zero current releases it. So "enabled" is the host's own notion, and
a frame's role tells the zero that stops from the zero that is merely this tick's torque.
"""

import math

from twinrig.drivers.vesc.packets import (
    PAYLOAD,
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
    seal,
)
from twinrig.drivers.vesc.protocol import (
    COMMAND_OVER_PACKET,
    HEALTH_MASK,
    RAD_S_PER_RPM,
    READBACK_MASK,
    SETTING_COUNT,
    SETTINGS_OFFSET,
    UPTIME_MASK,
    Command,
    Packet,
    Tunnel,
)
from twinrig.loop.axis import ENCODER_INPUTS, SENT, Activity, Mode, State
from twinrig.loop.block import block, values_of
from twinrig.loop.io.frames import Disposition, FrameClass, Queue, frame_at
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Values

SLOW_POLL_S = 0.01  # for the fault and the timeout on CAN, and for the uptime on a UART
PARAMETERS = ("axis", "node", "host_id", "pole_pairs", "torque_constant", "motor_current")
_REPEAT_LIMIT_S = 0.25
_SAME_CURRENT_A = 0.001  # the wire's step


def _push_setpoint(frames: Queue, clock: Clock, own: Struct, command: int, counts: float, role: int) -> None:
    if own.node < 0:
        frame = push_packet(frames, clock, own, command, 5, role)
        put_scaled(frame, PAYLOAD + 1, 4, counts)
        seal(frame)
    else:  # exactly four bytes: firmware 6 reads a longer SET_CURRENT from another offset
        put_scaled(push_can(frames, clock, own, command - COMMAND_OVER_PACKET, own.node, 4, role), 0, 4, counts)


def _push_query(frames: Queue, clock: Clock, own: Struct, command: int, mask: int) -> None:
    if own.node < 0:
        frame = push_packet(frames, clock, own, command, 5, FrameClass.QUERY)
        put_big(frame, PAYLOAD + 1, 4, mask)
        seal(frame)
    else:
        frame = push_can(frames, clock, own, Packet.PROCESS_SHORT_BUFFER, own.node, 7, FrameClass.QUERY)
        frame.data[0], frame.data[1], frame.data[PAYLOAD] = int(own.host_id), Tunnel.ASK, command
        put_big(frame, PAYLOAD + 1, 4, mask)


def _push_limit(
    frames: Queue, clock: Clock, own: Struct, current_a: float, for_speed_loop: bool, settings: Struct
) -> None:
    """A UART can only scale the configured limit, in a message that must repeat the drive's other settings.

    The speed loop applies the motoring scale twice, so it gets the square root. The braking scale stays as it is.
    """
    known = values_of(settings)
    if own.node >= 0:
        frame = push_can(frames, clock, own, Packet.CONF_CURRENT_LIMITS, own.node, 8, FrameClass.SETUP)
        put_scaled(frame, 0, 4, -1000.0 * current_a)
        put_scaled(frame, 4, 4, 1000.0 * current_a)
    elif not math.isnan(known[0]):
        frame = push_packet(
            frames, clock, own, Command.SET_MCCONF_TEMP, SETTINGS_OFFSET + 4 * SETTING_COUNT, FrameClass.SETUP
        )
        for index in range(SETTING_COUNT):
            value = current_a / own.motor_current if index < 2 else known[index]
            value = math.sqrt(value) if index == 1 and for_speed_loop else value
            put_big_float(frame, PAYLOAD + SETTINGS_OFFSET + 4 * index, value)
        seal(frame)


def _poll(frames: Queue, clock: Clock, own: Struct, state: Struct, activity: int, lacks_settings: bool) -> None:
    state.ticks += 1
    # The proof of the watchdog needs a prompt answer, however low the feedback rate is.
    is_urgent = activity == Activity.POLL and clock.now_s >= state.slow_poll_s + SLOW_POLL_S
    if own.node < 0 and state.ticks < own.poll_every and not is_urgent:
        return
    state.ticks = 0.0
    if clock.now_s >= state.slow_poll_s:
        state.slow_poll_s = clock.now_s + SLOW_POLL_S - 1e-9
        if own.node >= 0:
            _push_query(frames, clock, own, Command.GET_VALUES_SELECTIVE, HEALTH_MASK)
        elif lacks_settings:  # as when a supervisor has just taken over
            seal(push_packet(frames, clock, own, Command.GET_MCCONF_TEMP, 1, FrameClass.QUERY))
        else:
            _push_query(frames, clock, own, Command.GET_VALUES_SETUP_SELECTIVE, UPTIME_MASK)
    if own.node < 0:
        _push_query(frames, clock, own, Command.GET_VALUES_SELECTIVE, READBACK_MASK)


@block(
    reads=ENCODER_INPUTS,
    parameters=[*PARAMETERS, "poll_every", "give_up_s"],
    state=["ticks", "slow_poll_s", "for_speed_loop", "limit_s"],
    memories=[Queue, Values],
)
def encode(asked: Struct, _: Record, own: Struct, state: Struct, clock: Clock, frames: Queue, settings: Struct) -> None:
    if asked.activity == Activity.SILENT:
        return
    is_driving = asked.activity >= Activity.COMMAND
    if asked.activity == Activity.DISABLE:
        _push_setpoint(frames, clock, own, Command.SET_CURRENT, 0.0, FrameClass.STOP)
    # Before any setpoint that could wipe out the sign of a timeout.
    _poll(frames, clock, own, state, asked.activity, is_driving and math.isnan(values_of(settings)[0]))
    limit_a = asked.torque_limit / own.torque_constant
    for_speed_loop = own.node < 0 and asked.activity == Activity.COMMAND and asked.mode == Mode.VELOCITY
    is_changed = abs(limit_a - asked.sent_torque_limit / own.torque_constant) > _SAME_CURRENT_A + 1e-6 * limit_a
    is_changed |= for_speed_loop != (state.for_speed_loop != 0.0)
    # `sent` does not show the motoring scale, so a lost packet would go unnoticed. It is repeated instead.
    is_changed |= for_speed_loop and clock.now_s >= state.limit_s + _REPEAT_LIMIT_S
    if asked.activity == Activity.BRAKE:  # a brake carries its own current, so the limit need only allow it
        is_changed &= asked.torque_limit > asked.sent_torque_limit
    if is_driving and is_changed and not asked.keeps_limits:
        _push_limit(frames, clock, own, limit_a, for_speed_loop, settings)
        state.for_speed_loop, state.limit_s = for_speed_loop, clock.now_s
    if asked.activity == Activity.KEEPALIVE:  # not ALIVE, which would keep an old setpoint running
        _push_setpoint(frames, clock, own, Command.SET_CURRENT, 0.0, FrameClass.POLL)
    elif asked.activity == Activity.ZERO_TORQUE:
        _push_setpoint(frames, clock, own, Command.SET_CURRENT, 0.0, FrameClass.SETUP)
    elif asked.activity == Activity.BRAKE and asked.drive_state == State.ENABLED:
        _push_setpoint(frames, clock, own, Command.SET_CURRENT_BRAKE, 1000.0 * limit_a, FrameClass.STOP)
    elif asked.activity == Activity.COMMAND and clock.now_s - asked.sent_fed_time <= own.give_up_s + 1e-9:
        # After a longer gap the drive has timed out, or is about to, and a setpoint would start it again unnoticed.
        if asked.mode == Mode.VELOCITY:
            erpm = asked.velocity * own.pole_pairs / RAD_S_PER_RPM
            _push_setpoint(frames, clock, own, Command.SET_RPM, erpm, FrameClass.SETPOINT)
        else:
            milliamps = 1000.0 * asked.torque / own.torque_constant
            _push_setpoint(frames, clock, own, Command.SET_CURRENT, milliamps, FrameClass.SETPOINT)


def _note_setpoint(sent: Struct, own: Struct, clock: Clock, command: int, counts: int, role: int) -> None:
    is_current = command == Command.SET_CURRENT
    sent.mode = Mode.TORQUE if is_current else Mode.VELOCITY  # a brake is a way of asking for rest
    sent.torque = counts / 1000.0 * own.torque_constant if is_current else 0.0
    sent.velocity = counts * RAD_S_PER_RPM / own.pole_pairs if command == Command.SET_RPM else 0.0
    sent.enabled = not (is_current and (role == FrameClass.STOP or role == FrameClass.POLL))
    sent.fed_time = clock.now_s


@block(writes=SENT, parameters=[*PARAMETERS, "velocity_limit"], memories=[Queue])
def decode_commands(_i: Record, sent: Struct, own: Struct, _s: Record, clock: Clock, frames: Queue) -> None:
    sent.velocity_limit = own.velocity_limit  # the host's clamp; the drive is given none
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.disposition == Disposition.UNSENT or frame.role == FrameClass.QUERY:
            continue
        if own.node >= 0:
            packet = packet_to(frame, own.node)
            if Packet.SET_CURRENT <= packet <= Packet.SET_RPM and frame.length == 4:
                _note_setpoint(sent, own, clock, packet + COMMAND_OVER_PACKET, get_big_signed(frame, 0, 4), frame.role)
            elif packet == Packet.CONF_CURRENT_LIMITS and frame.length == 8:
                sent.torque_limit = get_big_signed(frame, 4, 4) / 1000.0 * own.torque_constant
            continue
        length, command = payload_length(frame), get_big(frame, PAYLOAD, 1)
        if Command.SET_CURRENT <= command <= Command.SET_RPM and length >= 5:
            _note_setpoint(sent, own, clock, command, get_big_signed(frame, PAYLOAD + 1, 4), frame.role)
        elif command == Command.SET_MCCONF_TEMP and length >= SETTINGS_OFFSET + 8:
            scale = get_big_float(frame, PAYLOAD + SETTINGS_OFFSET)  # of braking, which is never a square root
            sent.torque_limit = scale * own.motor_current * own.torque_constant
