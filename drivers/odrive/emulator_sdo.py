"""The firmware 0.6 emulator with SDO access, for a rig that names an endpoint table.

Most endpoints only store the value that is written.
"""

import math

from twinrig.drivers.odrive.codec import command_of, push
from twinrig.drivers.odrive.emulator import FirmwareParameters, FirmwareState, power_on, run_firmware
from twinrig.drivers.odrive.endpoints import Endpoints
from twinrig.drivers.odrive.parameters import paths_of
from twinrig.drivers.odrive.properties import Property, apply_write, live_value
from twinrig.drivers.odrive.protocol import PASSTHROUGH, SDO_READ, SDO_WRITE, Command
from twinrig.sdk import (
    Clock,
    FirmwareInputs,
    FirmwareOutputs,
    Frame,
    FrameClass,
    Queue,
    Values,
    block,
    float32_to_bits,
    frame_at,
    get_float32,
    get_unsigned,
    put_integer,
    values_of,
)

_ID, _EFFECT, _BITS, _COLUMNS = range(4)
_CONFIRMS_WRITES_FROM = 11  # the x of 0.6.x
# An endpoint's effect is a `Property`, or one of these.
_STORED, _FORBIDDEN = -1, -2
_MODELLED = (
    Property.BUS_VOLTAGE,
    *(row for row in Property if Property.VELOCITY_LIMIT <= row <= Property.REGENERATION_LIMIT),
)
_INTEGERS = (int(Property.CONTROL_MODE), int(Property.ENABLE_WATCHDOG), int(Property.BRAKE_RESISTOR))


class _State(FirmwareState):
    watchdog_s: float
    has_watchdog: float


def table_of(endpoints: Endpoints) -> list[tuple[int, int, int]]:
    """Return a row for each endpoint: its id, its effect and its stored bits."""
    paths = paths_of("0.6", 0)._asdict()
    effects: dict[str, int] = {paths[row.name.lower()]: row for row in _MODELLED}
    effects |= dict.fromkeys(("save_configuration", "erase_configuration", "axis0.config.can.node_id"), _FORBIDDEN)
    return [(endpoint.id, effects.get(name, _STORED), 0) for name, endpoint in endpoints.by_name.items()]


@block
def firmware(
    motor: FirmwareInputs,
    drive: FirmwareOutputs,
    params: FirmwareParameters,
    state: _State,
    clock: Clock,
    commands: Queue,
    replies: Queue,
    memory: Values,
) -> None:
    table = values_of(memory)
    if motor.booting:
        power_on(motor, drive, params, state, clock)
        state.has_watchdog = math.isfinite(params.watchdog_s)
        state.watchdog_s = params.watchdog_s if state.has_watchdog else 0.0
        for row in range(0, memory.count, _COLUMNS):
            table[row + _BITS] = PASSTHROUGH * (table[row + _EFFECT] == Property.INPUT_MODE)
        return
    run_firmware(
        motor, drive, params, state, clock, commands, replies, state.watchdog_s if state.has_watchdog else math.inf
    )
    for index in range(commands.count):
        frame = frame_at(commands, index)
        if command_of(frame, params.node) != Command.RX_SDO or frame.length < 4:
            continue
        operation, number = get_unsigned(frame, 0, 1), get_unsigned(frame, 1, 2)
        for row in range(0, memory.count, _COLUMNS):
            if table[row + _ID] != number:
                continue
            effect = int(table[row + _EFFECT])
            if operation == SDO_WRITE:
                put_integer(frame, frame.length, 8 - frame.length, 0)
                table[row + _BITS] = get_unsigned(frame, 4, 4)
                _apply(frame, effect, drive, params, state)
            if operation == SDO_READ or (int(params.version_high) >> 16 & 0xFF) >= _CONFIRMS_WRITES_FROM:
                reply = push(replies, clock, params, Command.TX_SDO, 8, FrameClass.FEEDBACK)
                put_integer(reply, 1, 2, number)
                if operation == SDO_READ:
                    put_integer(reply, 4, 4, int(table[row + _BITS]))
                    _report(reply, effect, motor, drive, params, state)


def _apply(frame: Frame, effect: int, drive: FirmwareOutputs, params: FirmwareParameters, state: _State) -> None:
    value = float(get_unsigned(frame, 4, 1)) if effect in _INTEGERS else get_float32(frame, 4)
    apply_write(effect, value, params.torque_constant, drive)
    if effect == _FORBIDDEN:
        drive.forbidden_frames += 1
    elif effect == Property.WATCHDOG_TIMEOUT:
        state.watchdog_s = value
    elif effect == Property.ENABLE_WATCHDOG:
        state.has_watchdog = value != 0
    elif effect == Property.BRAKE_RESISTOR:
        state.brake_resistor = value != 0
    elif effect == Property.REGENERATION_LIMIT:
        state.regeneration_limit = -value


def _report(
    reply: Frame, effect: int, motor: FirmwareInputs, drive: FirmwareOutputs, params: FirmwareParameters, state: _State
) -> None:
    """Replace the stored bits in a reply, if the emulator models the endpoint's value."""
    if effect in (_STORED, _FORBIDDEN) or effect == Property.INPUT_MODE:
        return
    value = live_value(effect, motor, drive, params.torque_constant, 0.0)
    if effect == Property.TORQUE_CONSTANT:
        value = params.torque_constant
    elif effect == Property.MOTOR_DIRECTION:
        value = params.motor_direction
    elif effect == Property.WATCHDOG_TIMEOUT:
        value = state.watchdog_s
    elif effect == Property.ENABLE_WATCHDOG:
        value = state.has_watchdog
    elif effect == Property.BRAKE_RESISTOR:
        value = state.brake_resistor
    elif effect == Property.REGENERATION_LIMIT:
        value = -state.regeneration_limit
    put_integer(reply, 4, 4, int(value) if effect in _INTEGERS else float32_to_bits(value))
