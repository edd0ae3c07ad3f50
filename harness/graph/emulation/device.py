"""The hardware around every emulated firmware: its supply, sensors, gear and holding brake."""

import math

from twinrig.graph.axis.gearing import EnabledCommand, Gear, command_to_output
from twinrig.loop.axis import MotorState
from twinrig.loop.block import block
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.loop.random import normal

# The overrides that a test can set, with their first values. `deaf` stops reception, and `muted` transmission.
OVERRIDES = {"powered": 1.0, "injected_fault": 0.0, "muted": 0.0, "deaf": 0.0, "bus_voltage": 24.0, "nan_feedback": 0.0}


class PowerOverrides(Record):
    powered: float
    deaf: float
    muted: float


class Board(Record):
    booting: float
    restart: float
    deaf: float
    muted: float


class BootParameters(Record):
    boot_time: float
    cold: float  # 1 to boot in the first tick, so that the firmware takes its power-on state


class BootState(Record):
    ready_s: float = math.nan


@block
def supply_power(overrides: PowerOverrides, board: Board, boot: BootParameters, state: BootState, clock: Clock) -> None:
    """Boot the board after a power loss or a restart. It neither receives nor sends until it has booted."""
    if math.isnan(state.ready_s):
        state.ready_s = clock.now_s if boot.cold else -1.0
    if not overrides.powered or board.restart:
        state.ready_s, board.restart = clock.now_s + boot.boot_time, 0.0
    board.booting = clock.now_s <= state.ready_s
    board.deaf, board.muted = board.booting or overrides.deaf, board.booting or overrides.muted


class SensorInputs(MotorState):
    origin: float
    bus_voltage: float
    injected_fault: float
    nan_feedback: float


class SensedValues(MotorState):
    bus_voltage: float
    injected_fault: float


@block
def sense_motor(motor: SensorInputs, sensed: SensedValues, gear: Gear, _s: Record, _c: Clock) -> None:
    """Convert the motor's state to the firmware's inputs, at the drive's shaft."""
    sensed.position = motor.position * gear.ratio - motor.origin
    sensed.velocity = math.nan if motor.nan_feedback else motor.velocity * gear.ratio
    sensed.torque, sensed.temperature = motor.torque / gear.ratio, motor.temperature
    sensed.bus_voltage, sensed.injected_fault = motor.bus_voltage, motor.injected_fault


class PowerStage(Record):
    enabled: float


class SensedTorque(Record):
    torque: float


class Noise(Record):
    rms: float
    stream: float


@block
def add_current_noise(firmware: PowerStage, sensed: SensedTorque, noise: Noise, _s: Record, clock: Clock) -> None:
    """Add noise to the sensed torque. A drive measures its current only while it is enabled."""
    if firmware.enabled:
        sensed.torque += noise.rms * normal(noise.stream, 0, clock.now_ns, 0)


class ReportedValues(MotorState):
    bus_voltage: float


class ReportedOverrides(ReportedValues):
    origin: float


@block
def override_sensors(override: ReportedOverrides, sensed: ReportedValues, gear: Gear, _s: Record, _c: Clock) -> None:
    """Replace a served drive's sensor values with a fault's, which are at the output shaft. NaN replaces nothing."""
    if not math.isnan(override.position):
        sensed.position = (override.position + override.origin) * gear.ratio
    if not math.isnan(override.velocity):
        sensed.velocity = override.velocity * gear.ratio
    if not math.isnan(override.torque):
        sensed.torque = override.torque / gear.ratio
    if not math.isnan(override.temperature):
        sensed.temperature = override.temperature
    if not math.isnan(override.bus_voltage):
        sensed.bus_voltage = override.bus_voltage


class FirmwareCommand(EnabledCommand):
    origin: float


@block
def drive_motor(firmware: FirmwareCommand, motor: EnabledCommand, gear: Gear, _s: Record, _c: Clock) -> None:
    """Convert the firmware's command to the output shaft."""
    command_to_output(firmware, motor, gear.ratio, -firmware.origin / gear.ratio)


BRAKE_FOLLOWS_DRIVE = -1.0  # a value of `braked` for an emulator that no action reaches: open while enabled


class BrakeInputs(Record):
    braked: float
    enabled: float


class BrakedShaft(Record):
    position: float
    velocity: float
    is_held: float


class BrakeState(Record):
    held: float = math.nan  # the position at which the brake closed


@block
def hold_shaft(brake: BrakeInputs, shaft: BrakedShaft, _p: Record, state: BrakeState, _c: Clock) -> None:
    """Model a holding brake that does not slip."""
    shaft.is_held = not brake.enabled if brake.braked == BRAKE_FOLLOWS_DRIVE else brake.braked != 0.0
    if not shaft.is_held or math.isnan(state.held):
        state.held = shaft.position
    if shaft.is_held:
        shaft.position, shaft.velocity = state.held, 0.0
