"""The VESC feedback decoders: poll replies on UART, and status frames and tunnelled replies on CAN."""

import math

from twinrig.drivers.vesc.codec import AxisParameters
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
    FRAGMENT_BYTES,
    HEALTH_MASK,
    KILL_SWITCH,
    MIN_CURRENT_A,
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
from twinrig.sdk import (
    NEVER,
    Clock,
    Feedback,
    Frame,
    FrameClass,
    Queue,
    Record,
    State,
    Values,
    block,
    frame_at,
    store_current,
    store_error,
    to_signed,
    values_of,
)

_MOTION_MASK = 1 << Value.ERPM | 1 << Value.TACHOMETER
_HEALTH_HEADER = int(Command.GET_VALUES_SELECTIVE) << 32 | HEALTH_MASK
_UPTIME_WRAPS_MS = 429_490_000  # the firmware counts 32 bits of 100 us
_POLLS_MISSED_S = 0.05
_NO_CRC = -1.0
SMOOTHING_S, _LONGEST_INTERVAL_S, _MAX_TIME_CONSTANTS = 0.005, 1.0, 50.0
_JITTER_S = 0.002
_FORGETTING_FACTOR = 0.9  # applied to the running sums at each arrival


class _Inputs(Record):
    sent_enabled: float


class _Parameters(AxisParameters):
    speed_lag: float


class _CanParameters(_Parameters):
    max_steps_age_s: float
    may_lack_polls: float


class _SpeedFilter(Record):
    speed_s: float = NEVER  # when the last sample arrived
    lagged: float  # that sample, in rad/s
    slope: float
    batch: float  # samples in the last arrival
    sum_s: float  # this and the next two are running sums
    samples: float
    arrivals: float


class _State(_SpeedFilter):
    steps: float  # the unwrapped tachometer
    health: float  # the fault code, plus 256 times the status byte


class _UartState(_State):
    currents: float  # current readings received
    uptime_ms: float


class _CanState(_State):
    steps_s: float = NEVER
    piece_health: float  # from a fragment whose CRC has not arrived yet
    piece_crc: float = _NO_CRC


def _count_steps(drive: Feedback, params: _Parameters, state: _State, tachometer: int) -> None:
    state.steps += to_signed(tachometer - int(state.steps), 32)  # continues across a counter wrap
    drive.position = state.steps * math.tau / (TACHOMETER_STEPS * params.pole_pairs)


def _sample_interval_s(state: _SpeedFilter, clock: Clock) -> float:
    """Estimate the interval at which the drive took its last two speed samples, which USB delivers in batches.

    The result is never below the mean period, since too short an interval would overstate the acceleration.
    """
    elapsed_s = clock.now_s - state.speed_s
    if 0.0 < elapsed_s < _LONGEST_INTERVAL_S:
        longest_s = 2.0 * state.sum_s / state.arrivals + _JITTER_S if state.arrivals else elapsed_s
        state.sum_s = _FORGETTING_FACTOR * state.sum_s + min(elapsed_s, longest_s)  # limits the effect of one pause
        state.samples = _FORGETTING_FACTOR * state.samples + state.batch
        state.arrivals = _FORGETTING_FACTOR * state.arrivals + 1.0
    state.batch, state.speed_s = 1.0 if elapsed_s else state.batch + 1.0, clock.now_s
    if not state.arrivals:
        return math.inf
    period_s = state.sum_s / state.samples
    return float(period_s + max(elapsed_s - state.sum_s / state.arrivals, 0.0))


def _decode_speed(drive: Feedback, params: _Parameters, state: _SpeedFilter, clock: Clock, erpm: int) -> None:
    """Decode a speed sample and invert the drive's first-order lag, which leaves only the lag of the smoothing."""
    lagged, interval_s = erpm * RAD_S_PER_RPM / params.pole_pairs, _sample_interval_s(state, clock)
    change, state.lagged, drive.velocity = lagged - state.lagged, lagged, lagged
    if interval_s >= _LONGEST_INTERVAL_S or not params.speed_lag:
        state.slope = 0.0
        return
    # This is exact for samples that are `interval_s` apart.
    lead_s = interval_s / math.expm1(min(interval_s / params.speed_lag, _MAX_TIME_CONSTANTS))
    state.slope = (SMOOTHING_S * state.slope + change) / (SMOOTHING_S + interval_s)
    drive.velocity += max(lead_s - SMOOTHING_S, 0.0) * state.slope


def _store_health(drive: Feedback, state: _State, clock: Clock, health: int) -> None:
    """Store the fault and status bytes. They clear by themselves, so the first error in a tick takes precedence."""
    earlier = int(state.health) if drive.status_time == clock.now_s else 0
    state.health, drive.status_time = earlier or health, clock.now_s


def _derive_state(drive: Feedback, health: int, is_enabled: float) -> None:
    """Derive the drive's state, which a VESC does not report. It is idle only if released and no current flows."""
    error = health & (0xFF | KILL_SWITCH | (TIMED_OUT if is_enabled else 0))  # a released drive normally times out
    store_error(drive, error, TIMED_OUT)
    is_powered = abs(drive.current) >= MIN_CURRENT_A
    if error or health & TIMED_OUT:
        drive.state = State.BUSY if is_powered else State.IDLE
    else:
        drive.state = State.ENABLED if is_powered or is_enabled else State.IDLE


def _read_values(frame: Frame, end: int, drive: Feedback, params: _Parameters, state: _UartState, clock: Clock) -> None:
    """Decode a GET_VALUES_SELECTIVE reply. Fields that it omits keep their values and timestamps."""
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
            store_current(drive, value / 100.0, params.torque_constant, clock)
            state.currents += 1
        elif bit == Value.ERPM:
            _decode_speed(drive, params, state, clock, value)
        elif bit == Value.INPUT_VOLTAGE:
            drive.bus_voltage = value / 10.0
        elif bit == Value.TACHOMETER:
            _count_steps(drive, params, state, value)
        elif bit == Value.FAULT or bit == Value.STATUS:
            health |= (value & 0xFF) << (8 if bit == Value.STATUS else 0)
    if found & _MOTION_MASK == _MOTION_MASK:
        drive.motion_time = clock.now_s
    if found & HEALTH_MASK == HEALTH_MASK:
        _store_health(drive, state, clock, health)


@block
def decode_uart(
    host: _Inputs,
    drive: Feedback,
    params: _Parameters,
    state: _UartState,
    clock: Clock,
    frames: Queue,
    settings: Values,
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        length, command = payload_length(frame), get_big(frame, PAYLOAD, 1)
        if command == Command.GET_VALUES_SELECTIVE and length >= 5:
            frame.axis, frame.role = int(params.axis), FrameClass.FEEDBACK
            _read_values(frame, PAYLOAD + length, drive, params, state, clock)
        elif command == Command.GET_VALUES_SETUP_SELECTIVE and length >= 9:
            if get_big(frame, PAYLOAD + 1, 4) == UPTIME_MASK:
                frame.axis, frame.role = int(params.axis), FrameClass.FEEDBACK
                uptime_ms = get_big(frame, PAYLOAD + 5, 4)
                drive.reboots += uptime_ms < state.uptime_ms < _UPTIME_WRAPS_MS
                state.uptime_ms = uptime_ms
        elif command == Command.GET_MCCONF_TEMP and length > 4 * SETTING_COUNT:
            frame.axis, frame.role = int(params.axis), FrameClass.SETUP
            for number in range(SETTING_COUNT):  # for `encode`, which must repeat them
                values_of(settings)[number] = get_big_float(frame, PAYLOAD + 1 + 4 * number)
    # The reported current is the mean since the previous read, so the first reading is not current.
    if drive.status_time == clock.now_s and state.currents > 1:
        _derive_state(drive, int(state.health), host.sent_enabled)


def _read_status(
    frame: Frame, packet: int, drive: Feedback, params: _CanParameters, state: _CanState, clock: Clock
) -> None:
    if packet == Packet.STATUS:
        erpm, duty = get_big_signed(frame, 0, 4), get_big_signed(frame, 6, 2)
        _decode_speed(drive, params, state, clock, erpm)
        # This current is positive when motoring, whichever way. The duty has the sign that makes it a torque.
        is_reversed = duty < 0 or (duty == 0 and erpm < 0)
        current_a = get_big_signed(frame, 4, 2) / (-10.0 if is_reversed else 10.0)
        store_current(drive, current_a, params.torque_constant, clock)
        if clock.now_s - state.steps_s <= params.max_steps_age_s:
            drive.motion_time = clock.now_s
    elif packet == Packet.STATUS_4:
        drive.temperature = max(get_big_signed(frame, 0, 2), get_big_signed(frame, 2, 2)) / 10.0
    else:
        _count_steps(drive, params, state, get_big_signed(frame, 0, 4))
        drive.bus_voltage, state.steps_s = get_big_signed(frame, 4, 2) / 10.0, clock.now_s


def _read_tunnel(frame: Frame, drive: Feedback, params: _CanParameters, state: _CanState, clock: Clock) -> bool:
    """Decode the reply to the health poll: one fragment, then a trailer with the CRC. Return True for either frame."""
    packet = packet_of(frame, params.host_id)
    if packet == Packet.FILL_RX_BUFFER:
        state.piece_crc = _NO_CRC
        if frame.length == 8 and get_big(frame, 0, 6) == _HEALTH_HEADER:
            state.piece_health = get_big(frame, 6, 1) | get_big(frame, 7, 1) << 8
            state.piece_crc = crc_of(frame.data, 1, FRAGMENT_BYTES)
            return True
    elif packet == Packet.PROCESS_RX_BUFFER and frame.length >= 6 and frame.data[0] == params.node:
        crc, state.piece_crc = state.piece_crc, _NO_CRC
        if frame.data[1] == Tunnel.REPLY and get_big(frame, 2, 2) == FRAGMENT_BYTES and get_big(frame, 4, 2) == crc:
            _store_health(drive, state, clock, int(state.piece_health))
            return True
    return False


@block
def decode_can(
    host: _Inputs, drive: Feedback, params: _CanParameters, state: _CanState, clock: Clock, frames: Queue
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        packet = packet_of(frame, params.node)
        if (packet == Packet.STATUS or packet == Packet.STATUS_4 or packet == Packet.STATUS_5) and frame.length >= 8:
            _read_status(frame, packet, drive, params, state, clock)
        elif packet == Packet.NOTIFY_BOOT:
            drive.reboots += 1
        elif not _read_tunnel(frame, drive, params, state, clock):
            continue
        frame.axis, frame.role = int(params.axis), FrameClass.FEEDBACK
    if drive.status_time == clock.now_s and not math.isnan(drive.current):
        _derive_state(drive, int(state.health), host.sent_enabled)
    elif (
        params.may_lack_polls and drive.motion_time == clock.now_s and clock.now_s - drive.status_time > _POLLS_MISSED_S
    ):
        _derive_state(drive, 0, host.sent_enabled)  # an external controller may never poll for faults
