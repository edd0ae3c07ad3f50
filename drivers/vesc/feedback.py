"""Decodes what a VESC reports: replies to polls on a UART; status frames and tunnelled replies on CAN."""

import math

from twinrig.drivers.vesc.codec import PARAMETERS
from twinrig.drivers.vesc.packets import (
    PAYLOAD,
    crc_of,
    get_big,
    get_big_float,
    get_big_signed,
    packet_of,
    payload_length,
)
from twinrig.drivers.vesc.protocol import (
    HEALTH_MASK,
    KILL_SWITCH,
    MIN_CURRENT_A,
    PIECE_BYTES,
    RAD_S_PER_RPM,
    SETTING_COUNT,
    TACHOMETER_STEPS,
    TIMED_OUT,
    UPTIME_MASK,
    VALUE_BYTES,
    Command,
    Packet,
    Tunnel,
    Value,
)
from twinrig.loop.axis import FEEDBACK, NEVER, ErrorKind, State
from twinrig.loop.block import block, values_of
from twinrig.loop.io.frames import Frame, FrameClass, Queue, frame_at, to_signed
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.layout import Clock, Values

_MOTION_MASK = 1 << Value.ERPM | 1 << Value.TACHOMETER
_HEALTH_HEADER = int(Command.GET_VALUES_SELECTIVE) << 32 | HEALTH_MASK
_UPTIME_WRAPS_MS = 429_490_000  # the firmware counts 32 bits of 100 us
_POLLS_MISSED_S = 0.05
_NO_CRC = -1.0
SMOOTHING_S, _LONGEST_INTERVAL_S, _MOST_LAGS = 0.005, 1.0, 50.0
_JITTER_S = 0.002
_KEPT_SHARE = 0.9  # of the sums over earlier arrivals, at each new one
_SPEED_STATE = {"speed_s": NEVER} | dict.fromkeys(("lagged", "slope", "batch", "sum_s", "samples", "arrivals"), 0.0)


def _count_steps(drive: Struct, own: Struct, state: Struct, tachometer: int) -> None:
    state.steps += to_signed(tachometer - int(state.steps), 32)  # carries on where the counter wraps
    drive.position = state.steps * math.tau / (TACHOMETER_STEPS * own.pole_pairs)


def _sample_interval_s(state: Struct, clock: Clock) -> float:
    """The time between this speed sample and the last, as the drive took them. USB hands them over in batches.

    It is never less than the mean period, since too short an interval would overstate the acceleration.
    """
    elapsed_s = clock.now_s - state.speed_s
    if 0.0 < elapsed_s < _LONGEST_INTERVAL_S:
        longest_s = 2.0 * state.sum_s / state.arrivals + _JITTER_S if state.arrivals else elapsed_s
        state.sum_s = _KEPT_SHARE * state.sum_s + min(elapsed_s, longest_s)  # so that one pause counts for little
        state.samples, state.arrivals = _KEPT_SHARE * state.samples + state.batch, _KEPT_SHARE * state.arrivals + 1.0
    state.batch, state.speed_s = 1.0 if elapsed_s else state.batch + 1.0, clock.now_s
    if not state.arrivals:
        return math.inf
    period_s = state.sum_s / state.samples
    return float(period_s + max(elapsed_s - state.sum_s / state.arrivals, 0.0))


def _note_speed(drive: Struct, own: Struct, state: Struct, clock: Clock, erpm: int) -> None:
    """The drive reports its speed through a first-order lag. Inverting that leaves only the lag of the smoothing."""
    lagged, interval_s = erpm * RAD_S_PER_RPM / own.pole_pairs, _sample_interval_s(state, clock)
    change, state.lagged, drive.velocity = lagged - state.lagged, lagged, lagged
    if interval_s >= _LONGEST_INTERVAL_S or not own.speed_lag:
        state.slope = 0.0
        return
    lead_s = interval_s / math.expm1(min(interval_s / own.speed_lag, _MOST_LAGS))  # exact for samples this far apart
    state.slope = (SMOOTHING_S * state.slope + change) / (SMOOTHING_S + interval_s)
    drive.velocity += max(lead_s - SMOOTHING_S, 0.0) * state.slope


def _note_current(drive: Struct, own: Struct, clock: Clock, current_a: float) -> None:
    drive.current, drive.torque, drive.torque_time = current_a, current_a * own.torque_constant, clock.now_s


def _note_health(drive: Struct, state: Struct, clock: Clock, health: int) -> None:
    """Trouble heals itself, so a later reply in the same tick must not hide an earlier one."""
    earlier = int(state.health) if drive.status_time == clock.now_s else 0
    state.health, drive.status_time = earlier or health, clock.now_s


def _judge(drive: Struct, health: int, is_enabled: float) -> None:
    """A VESC has no word for its state. It is idle only if the host has released it and no current flows."""
    error = health & (0xFF | KILL_SWITCH | (TIMED_OUT if is_enabled else 0))  # a released drive times out as a rule
    drive.error = error
    drive.cause = ErrorKind.NONE if error == 0 else ErrorKind.WATCHDOG if error == TIMED_OUT else ErrorKind.FAULT
    is_powered = abs(drive.current) >= MIN_CURRENT_A
    if error or health & TIMED_OUT:
        drive.state = State.BUSY if is_powered else State.IDLE
    else:
        drive.state = State.ENABLED if is_powered or is_enabled else State.IDLE


def _read_values(frame: Frame, end: int, drive: Struct, own: Struct, state: Struct, clock: Clock) -> None:
    """Fields that the mask or the length leaves out keep their values, and their age."""
    mask, offset, found, health, hottest = get_big(frame, PAYLOAD + 1, 4), PAYLOAD + 5, 0, 0, -math.inf
    for bit in range(len(VALUE_BYTES)):
        if not mask >> bit & 1:
            continue
        size = VALUE_BYTES[bit]
        if offset + size > end:
            break
        value = get_big_signed(frame, offset, size)
        offset, found = offset + size, found | 1 << bit
        if bit <= Value.MOTOR_TEMPERATURE:
            drive.temperature = hottest = max(hottest, value / 10.0)
        elif bit == Value.IQ:
            _note_current(drive, own, clock, value / 100.0)
            state.currents += 1
        elif bit == Value.ERPM:
            _note_speed(drive, own, state, clock, value)
        elif bit == Value.INPUT_VOLTAGE:
            drive.bus_voltage = value / 10.0
        elif bit == Value.TACHOMETER:
            _count_steps(drive, own, state, value)
        elif bit == Value.FAULT or bit == Value.STATUS:
            health |= (value & 0xFF) << (8 if bit == Value.STATUS else 0)
    if found & _MOTION_MASK == _MOTION_MASK:
        drive.motion_time = clock.now_s
    if found & HEALTH_MASK == HEALTH_MASK:
        _note_health(drive, state, clock, health)


@block(
    reads=["sent_enabled"],
    writes=FEEDBACK,
    parameters=[*PARAMETERS, "speed_lag"],
    state=dict.fromkeys(("steps", "health", "currents", "uptime_ms"), 0.0) | _SPEED_STATE,
    memories=[Queue, Values],
)
def decode_uart(
    host: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue, settings: Struct
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        length, command = payload_length(frame), get_big(frame, PAYLOAD, 1)
        if command == Command.GET_VALUES_SELECTIVE and length >= 5:
            frame.axis, frame.role = int(own.axis), FrameClass.FEEDBACK
            _read_values(frame, PAYLOAD + length, drive, own, state, clock)
        elif command == Command.GET_VALUES_SETUP_SELECTIVE and length >= 9:
            if get_big(frame, PAYLOAD + 1, 4) == UPTIME_MASK:
                frame.axis, frame.role = int(own.axis), FrameClass.FEEDBACK
                uptime_ms = get_big(frame, PAYLOAD + 5, 4)
                drive.reboots += uptime_ms < state.uptime_ms < _UPTIME_WRAPS_MS
                state.uptime_ms = uptime_ms
        elif command == Command.GET_MCCONF_TEMP and length > 4 * SETTING_COUNT:
            frame.axis, frame.role = int(own.axis), FrameClass.SETUP
            for number in range(SETTING_COUNT):  # for `encode`, which must repeat them
                values_of(settings)[number] = get_big_float(frame, PAYLOAD + 1 + 4 * number)
    # A current is the mean since the read before, so the first one says nothing about the present.
    if drive.status_time == clock.now_s and state.currents > 1:
        _judge(drive, int(state.health), host.sent_enabled)


def _read_status(frame: Frame, packet: int, drive: Struct, own: Struct, state: Struct, clock: Clock) -> None:
    if packet == Packet.STATUS:
        erpm, duty = get_big_signed(frame, 0, 4), get_big_signed(frame, 6, 2)
        _note_speed(drive, own, state, clock, erpm)
        # This current is positive when motoring, whichever way. The duty has the sign that makes it a torque.
        is_reversed = duty < 0 or (duty == 0 and erpm < 0)
        _note_current(drive, own, clock, get_big_signed(frame, 4, 2) / (-10.0 if is_reversed else 10.0))
        if clock.now_s - state.steps_s <= own.max_steps_age_s:
            drive.motion_time = clock.now_s
    elif packet == Packet.STATUS_4:
        drive.temperature = max(get_big_signed(frame, 0, 2), get_big_signed(frame, 2, 2)) / 10.0
    else:
        _count_steps(drive, own, state, get_big_signed(frame, 0, 4))
        drive.bus_voltage, state.steps_s = get_big_signed(frame, 4, 2) / 10.0, clock.now_s


def _read_tunnel(frame: Frame, drive: Struct, own: Struct, state: Struct, clock: Clock) -> bool:
    """The reply to the health poll is one piece, and then a trailer with its CRC. True if the frame is either."""
    packet = packet_of(frame, own.host_id)
    if packet == Packet.FILL_RX_BUFFER:
        state.piece_crc = _NO_CRC
        if frame.length == 8 and get_big(frame, 0, 6) == _HEALTH_HEADER:
            state.piece_health = get_big(frame, 6, 1) | get_big(frame, 7, 1) << 8
            state.piece_crc = crc_of(frame.data, 1, PIECE_BYTES)
            return True
    elif packet == Packet.PROCESS_RX_BUFFER and frame.length >= 6 and frame.data[0] == own.node:
        crc, state.piece_crc = state.piece_crc, _NO_CRC
        if frame.data[1] == Tunnel.REPLY and get_big(frame, 2, 2) == PIECE_BYTES and get_big(frame, 4, 2) == crc:
            _note_health(drive, state, clock, int(state.piece_health))
            return True
    return False


@block(
    reads=["sent_enabled"],
    writes=FEEDBACK,
    parameters=[*PARAMETERS, "speed_lag", "max_steps_age_s", "may_lack_polls"],
    state={"steps": 0.0, "steps_s": NEVER, "health": 0.0, "piece_health": 0.0, "piece_crc": _NO_CRC} | _SPEED_STATE,
    memories=[Queue],
)
def decode_can(host: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        packet = packet_of(frame, own.node)
        if (packet == Packet.STATUS or packet == Packet.STATUS_4 or packet == Packet.STATUS_5) and frame.length >= 8:
            _read_status(frame, packet, drive, own, state, clock)
        elif packet == Packet.NOTIFY_BOOT:
            drive.reboots += 1
        elif not _read_tunnel(frame, drive, own, state, clock):
            continue
        frame.axis, frame.role = int(own.axis), FrameClass.FEEDBACK
    if drive.status_time == clock.now_s and not math.isnan(drive.current):
        _judge(drive, int(state.health), host.sent_enabled)
    elif own.may_lack_polls and drive.motion_time == clock.now_s and clock.now_s - drive.status_time > _POLLS_MISSED_S:
        _judge(drive, 0, host.sent_enabled)  # another controller need not ask for its faults
