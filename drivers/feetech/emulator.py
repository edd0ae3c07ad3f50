"""An emulated STS3215. It has no watchdog, and a goal switches its torque on."""

import math

from twinrig.drivers.feetech.framing import REPLY_FRAMING_BYTES
from twinrig.drivers.feetech.protocol import (
    AMPERES_PER_COUNT,
    FACTORY_AREA,
    FULL_DUTY,
    LOAD_SIGN_BIT,
    SET_CENTRE,
    SIGN_BIT,
    TABLE_BYTES,
    Instruction,
    Item,
)
from twinrig.drivers.servo_bus.codec import CENTRE_COUNT, COUNTS_PER_TURN, RAD_PER_COUNT, from_sign_and_magnitude
from twinrig.drivers.servo_bus.emulator import (
    FirmwareParameters,
    ServoState,
    copy_items,
    covers,
    fill_reply,
    filter_speed,
    follow_position,
    follow_speed,
    get_item,
    position_count,
    push_reply,
    put_item,
    store,
)
from twinrig.drivers.servo_bus.frames import (
    BROADCAST,
    REPLY_DATA,
    Kind,
    address_in,
    byte_of,
    is_intact,
    kind_of,
    read_count,
)
from twinrig.sdk import (
    Clock,
    ErrorKind,
    FirmwareInputs,
    FirmwareOutputs,
    Frame,
    Queue,
    Values,
    block,
    clamp,
    frame_at,
    is_booting,
    latch_errors,
)

_SENSOR_ERROR, _OVERLOAD = 0x02, 0x20
_DUTY_PER_RAD_AND_GAIN, _MAX_DUTY, _TOP_SPEED_COUNTS = 0.166, 0.97, 3400  # measured on the 7.4 V servo by BAM
_SPEED_STEP_COUNTS = 50
_STALL_CURRENT_A = 2.5


def _signed(table: Values, address: int, sign_bit: int) -> int:
    return from_sign_and_magnitude(get_item(table, address, 2), sign_bit)


def _put_signed(table: Values, address: int, sign_bit: int, value: int) -> None:
    put_item(table, address, 2, abs(value) | (value < 0) << sign_bit)


def _write(write: Frame, drive: FirmwareOutputs, table: Values, at_power_on: Values) -> None:
    start, end = address_in(write), address_in(write) + write.length - 1
    if end > TABLE_BYTES:
        return
    store(write, table)
    unlocks = covers(write, Item.LOCK) and not get_item(table, Item.LOCK, 1)
    sets_centre = get_item(table, Item.TORQUE_ENABLE, 1) == SET_CENTRE
    drive.forbidden_frames += start < Item.TORQUE_ENABLE or end > FACTORY_AREA or unlocks or sets_centre
    if start < Item.TORQUE_ENABLE and end <= Item.TORQUE_ENABLE and not get_item(table, Item.LOCK, 1):
        store(write, at_power_on)
    if sets_centre:
        put_item(table, Item.TORQUE_ENABLE, 1, 0)
    elif (covers(write, Item.GOAL_POSITION) or covers(write, Item.GOAL_SPEED)) and not covers(
        write, Item.TORQUE_ENABLE
    ):
        put_item(table, Item.TORQUE_ENABLE, 1, 1)


def _serve(
    request: Frame,
    drive: FirmwareOutputs,
    servo: FirmwareParameters,
    clock: Clock,
    replies: Queue,
    table: Values,
    at_power_on: Values,
) -> None:
    kind, instruction = kind_of(request), address_in(request)
    is_answered = kind == Kind.READ and address_in(request) + read_count(request) <= TABLE_BYTES
    if kind == Kind.WRITE or kind == Kind.ANSWERED_WRITE:
        _write(request, drive, table, at_power_on)
        is_answered = kind == Kind.ANSWERED_WRITE and get_item(table, Item.ANSWERS_WRITES, 1) != 0
    elif kind == Kind.INSTRUCTION:
        drive.forbidden_frames += instruction in (Instruction.RECOVERY, Instruction.RESET, Instruction.CALIBRATE)
        is_answered = instruction == Instruction.PING
    if is_answered and byte_of(request, 0) != BROADCAST:
        overhead = REPLY_FRAMING_BYTES - REPLY_DATA + 2e-6 * get_item(table, Item.RETURN_DELAY, 1) * servo.bytes_per_s
        node, error = get_item(table, Item.ID, 1), get_item(table, Item.STATUS, 1)
        fill_reply(push_reply(replies, clock, servo, request, node, error, read_count(request), overhead), table)


def _report(motor: FirmwareInputs, servo: FirmwareParameters, state: ServoState, table: Values) -> None:
    speed_counts = _SPEED_STEP_COUNTS * round(state.speed / RAD_PER_COUNT / _SPEED_STEP_COUNTS)
    put_item(table, Item.PRESENT_POSITION, 2, position_count(motor) % COUNTS_PER_TURN)
    _put_signed(table, Item.PRESENT_SPEED, SIGN_BIT, speed_counts)
    _put_signed(table, Item.PRESENT_LOAD, LOAD_SIGN_BIT, round(FULL_DUTY * state.duty))
    put_item(table, Item.PRESENT_VOLTAGE, 1, min(round(10 * motor.bus_voltage), 0xFF))
    put_item(table, Item.PRESENT_TEMPERATURE, 1, round(motor.temperature))
    put_item(
        table, Item.STATUS, 1, 0 if not state.cause else _SENSOR_ERROR if math.isnan(motor.velocity) else _OVERLOAD
    )
    current_a = _STALL_CURRENT_A * abs(motor.torque) / servo.stall_torque
    put_item(table, Item.PRESENT_CURRENT, 2, round(current_a / AMPERES_PER_COUNT))


def _control(
    motor: FirmwareInputs,
    drive: FirmwareOutputs,
    servo: FirmwareParameters,
    state: ServoState,
    clock: Clock,
    table: Values,
) -> None:
    max_duty = min(get_item(table, Item.TORQUE_LIMIT, 2) / FULL_DUTY, _MAX_DUTY)
    speed_counts = _signed(table, Item.GOAL_SPEED, SIGN_BIT)
    if get_item(table, Item.OPERATING_MODE, 1):
        follow_speed(drive, servo, state, speed_counts * RAD_PER_COUNT, max_duty)
        return
    # The position loop knows only the angle within one turn.
    turns_rad = position_count(motor) // COUNTS_PER_TURN * math.tau
    low, high = get_item(table, Item.MIN_POSITION_LIMIT, 2), get_item(table, Item.MAX_POSITION_LIMIT, 2)
    goal = (clamp(_signed(table, Item.GOAL_POSITION, SIGN_BIT), low, high) - CENTRE_COUNT) * RAD_PER_COUNT
    if not drive.enabled:
        drive.origin, state.target = drive.origin + turns_rad, motor.position - turns_rad
    step_rad = min(abs(speed_counts) or _TOP_SPEED_COUNTS, _TOP_SPEED_COUNTS) * RAD_PER_COUNT * clock.dt_s
    state.target += clamp(goal - state.target, -step_rad, step_rad)
    follow_position(
        motor, drive, servo, state, _DUTY_PER_RAD_AND_GAIN * get_item(table, Item.P_COEFFICIENT, 1), max_duty
    )


@block
def firmware(
    motor: FirmwareInputs,
    drive: FirmwareOutputs,
    servo: FirmwareParameters,
    state: ServoState,
    clock: Clock,
    commands: Queue,
    replies: Queue,
    table: Values,
    at_power_on: Values,
) -> None:
    if is_booting(motor, drive, state, clock):
        copy_items(table, at_power_on, 0)
        return
    if not get_item(table, Item.TORQUE_ENABLE, 1):
        state.cause = ErrorKind.NONE
    latch_errors(motor, drive, state, clock, math.inf)
    filter_speed(motor, state, clock)
    _report(motor, servo, state, table)
    for index in range(commands.count):
        request = frame_at(commands, index)
        is_for_it = byte_of(request, 0) == get_item(table, Item.ID, 1) or byte_of(request, 0) == BROADCAST
        if request.length and is_for_it and is_intact(request):
            _serve(request, drive, servo, clock, replies, table, at_power_on)
    _control(motor, drive, servo, state, clock, table)
    drive.enabled = get_item(table, Item.TORQUE_ENABLE, 1) != 0 and not state.cause
    state.duty *= drive.enabled
