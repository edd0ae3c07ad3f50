"""Firmware 0.6 with its parameters, for a rig that names an endpoint table. Most only keep what is written."""

import math
from enum import IntEnum

from twinrig.drivers.odrive.codec import command_of, push
from twinrig.drivers.odrive.emulator import PARAMETERS_0_6, STATE, power_on, serve
from twinrig.drivers.odrive.endpoints import Endpoints
from twinrig.drivers.odrive.parameters import paths_of
from twinrig.drivers.odrive.protocol import PASSTHROUGH, SDO_READ, SDO_WRITE, Command
from twinrig.loop.axis import FIRMWARE_INPUTS, FIRMWARE_OUTPUTS
from twinrig.loop.block import block, values_of
from twinrig.loop.io.frames import (
    Frame,
    FrameClass,
    Queue,
    frame_at,
    get_float32,
    get_unsigned,
    put_float32,
    put_integer,
)
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.layout import Clock, Values

_ID, _MEANING, _BITS, _COLUMNS = range(4)
_CONFIRMS_WRITES_FROM = 11  # the revision of 0.6


class Meaning(IntEnum):
    STORED = 0
    FORBIDDEN = 1
    BUS_VOLTAGE = 2
    TORQUE_CONSTANT = 3
    VELOCITY_LIMIT = 4
    CURRENT_LIMIT = 5
    CONTROL_MODE = 6
    INPUT_MODE = 7
    WATCHDOG_TIMEOUT = 8
    ENABLE_WATCHDOG = 9
    MOTOR_DIRECTION = 10
    BRAKE_RESISTOR = 11
    REGENERATION_LIMIT = 12


def table_of(endpoints: Endpoints) -> list[tuple[int, int, int]]:
    paths = paths_of("0.6", 0)._asdict()
    meanings = {paths[meaning.name.lower()]: meaning for meaning in Meaning if meaning.name.lower() in paths}
    meanings |= dict.fromkeys(
        ("save_configuration", "erase_configuration", "axis0.config.can.node_id"), Meaning.FORBIDDEN
    )
    return [(endpoint.id, meanings.get(name, Meaning.STORED), 0) for name, endpoint in endpoints.by_name.items()]


@block(
    reads=FIRMWARE_INPUTS,
    writes=FIRMWARE_OUTPUTS,
    parameters=PARAMETERS_0_6,
    state=[*STATE, "watchdog_s", "has_watchdog"],
    memories=[Queue, Queue, Values],
)
def firmware(
    motor: Struct,
    drive: Struct,
    own: Struct,
    state: Struct,
    clock: Clock,
    commands: Struct,
    replies: Struct,
    memory: Struct,
) -> None:
    table = values_of(memory)
    if motor.booting:
        power_on(motor, drive, own, state, clock)
        state.has_watchdog = math.isfinite(own.watchdog_s)
        state.watchdog_s = own.watchdog_s if state.has_watchdog else 0.0
        for row in range(0, memory.count, _COLUMNS):
            table[row + _BITS] = PASSTHROUGH * (table[row + _MEANING] == Meaning.INPUT_MODE)
        return
    serve(motor, drive, own, state, clock, commands, replies, state.watchdog_s if state.has_watchdog else math.inf)
    for index in range(commands.count):
        frame = frame_at(commands, index)
        if command_of(frame, own.node) != Command.RX_SDO or frame.length < 4:
            continue
        operation, number = get_unsigned(frame, 0, 1), get_unsigned(frame, 1, 2)
        for row in range(0, memory.count, _COLUMNS):
            if table[row + _ID] != number:
                continue
            if operation == SDO_WRITE:
                put_integer(frame, frame.length, 8 - frame.length, 0)
                table[row + _BITS] = get_unsigned(frame, 4, 4)
                _apply(frame, table[row + _MEANING], drive, own, state)
            if operation == SDO_READ or (int(own.version_high) >> 16 & 0xFF) >= _CONFIRMS_WRITES_FROM:
                reply = push(replies, clock, own, Command.TX_SDO, 8, FrameClass.FEEDBACK)
                put_integer(reply, 1, 2, number)
                if operation == SDO_READ:
                    put_integer(reply, 4, 4, int(table[row + _BITS]))
                    _report(reply, table[row + _MEANING], motor, drive, own, state)


def _apply(frame: Frame, meaning: float, drive: Struct, own: Struct, state: Struct) -> None:
    if meaning == Meaning.FORBIDDEN:
        drive.forbidden_frames += 1
    elif meaning == Meaning.VELOCITY_LIMIT:
        drive.velocity_limit = get_float32(frame, 4) * math.tau
    elif meaning == Meaning.CURRENT_LIMIT:
        drive.torque_limit = get_float32(frame, 4) * own.torque_constant
    elif meaning == Meaning.CONTROL_MODE:
        drive.mode = get_unsigned(frame, 4, 1)
    elif meaning == Meaning.WATCHDOG_TIMEOUT:
        state.watchdog_s = get_float32(frame, 4)
    elif meaning == Meaning.ENABLE_WATCHDOG:
        state.has_watchdog = get_unsigned(frame, 4, 1) != 0
    elif meaning == Meaning.BRAKE_RESISTOR:
        state.brake_resistor = get_unsigned(frame, 4, 1) != 0
    elif meaning == Meaning.REGENERATION_LIMIT:
        state.regeneration_limit = -get_float32(frame, 4)


def _report(reply: Struct, meaning: float, motor: Struct, drive: Struct, own: Struct, state: Struct) -> None:
    if meaning == Meaning.BUS_VOLTAGE:
        put_float32(reply, 4, motor.bus_voltage)
    elif meaning == Meaning.TORQUE_CONSTANT:
        put_float32(reply, 4, own.torque_constant)
    elif meaning == Meaning.MOTOR_DIRECTION:
        put_float32(reply, 4, own.motor_direction)
    elif meaning == Meaning.VELOCITY_LIMIT:
        put_float32(reply, 4, drive.velocity_limit / math.tau)
    elif meaning == Meaning.CURRENT_LIMIT:
        put_float32(reply, 4, drive.torque_limit / own.torque_constant)
    elif meaning == Meaning.CONTROL_MODE:
        put_integer(reply, 4, 4, int(drive.mode))
    elif meaning == Meaning.WATCHDOG_TIMEOUT:
        put_float32(reply, 4, state.watchdog_s)
    elif meaning == Meaning.ENABLE_WATCHDOG:
        put_integer(reply, 4, 4, int(state.has_watchdog))
    elif meaning == Meaning.BRAKE_RESISTOR:
        put_integer(reply, 4, 4, int(state.brake_resistor))
    elif meaning == Meaning.REGENERATION_LIMIT:
        put_float32(reply, 4, -state.regeneration_limit)
