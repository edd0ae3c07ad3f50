"""What stands around every emulated firmware: its supply, its gear, and the knobs that a test can turn."""

import math

from twinrig.graph.axis.gearing import command_to_output
from twinrig.loop.axis import COMMAND, FIRMWARE_INPUTS, MOTOR
from twinrig.loop.block import block
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.loop.random import normal
from twinrig.sdk.fault import REPORTED

KNOBS = {"powered": 1.0, "injected_fault": 0.0, "muted": 0.0, "deaf": 0.0, "bus_voltage": 24.0, "nan_feedback": 0.0}


@block(
    writes=["booting", "restart", "deaf", "muted"],
    reads=["powered", "deaf", "muted"],
    parameters=["boot_time", "cold"],
    state={"ready_s": math.nan},
)
def supply_power(knobs: Struct, board: Struct, own: Struct, state: Struct, clock: Clock) -> None:
    """A `cold` firmware boots in its first tick, to take up its power-on state."""
    if math.isnan(state.ready_s):
        state.ready_s = clock.now_s if own.cold else -1.0
    if not knobs.powered or board.restart:
        state.ready_s, board.restart = clock.now_s + own.boot_time, 0.0
    board.booting = clock.now_s <= state.ready_s
    board.deaf, board.muted = board.booting or knobs.deaf, board.booting or knobs.muted


@block(
    reads=[*MOTOR, "origin", "bus_voltage", "injected_fault", "nan_feedback"],
    writes=[name for name in FIRMWARE_INPUTS if name != "booting"],
    parameters=["ratio"],
)
def sense_motor(motor: Struct, sensed: Struct, gear: Struct, _s: Record, _c: Clock) -> None:
    sensed.position = motor.position * gear.ratio - motor.origin
    sensed.velocity = math.nan if motor.nan_feedback else motor.velocity * gear.ratio
    sensed.torque, sensed.temperature = motor.torque / gear.ratio, motor.temperature
    sensed.bus_voltage, sensed.injected_fault = motor.bus_voltage, motor.injected_fault


@block(reads=["enabled"], writes=["torque"], parameters=["rms", "stream"])
def add_current_noise(firmware: Struct, sensed: Struct, noise: Struct, _s: Record, clock: Clock) -> None:
    """A drive measures its current only while it switches."""
    if firmware.enabled:
        sensed.torque += noise.rms * normal(noise.stream, 0, clock.now_ns, 0)


@block(reads=[*REPORTED, "origin"], writes=REPORTED, parameters=["ratio"])
def misreport(told: Struct, sensed: Struct, gear: Struct, _s: Record, _c: Clock) -> None:
    """What a fault has a served drive's sensors say, at the output shaft. NaN leaves the truth."""
    if not math.isnan(told.position):
        sensed.position = (told.position + told.origin) * gear.ratio
    if not math.isnan(told.velocity):
        sensed.velocity = told.velocity * gear.ratio
    if not math.isnan(told.torque):
        sensed.torque = told.torque / gear.ratio
    if not math.isnan(told.temperature):
        sensed.temperature = told.temperature
    if not math.isnan(told.bus_voltage):
        sensed.bus_voltage = told.bus_voltage


@block(reads=[*COMMAND, "enabled", "origin"], writes=[*COMMAND, "enabled"], parameters=["ratio"])
def drive_motor(firmware: Struct, motor: Struct, gear: Struct, _s: Record, _c: Clock) -> None:
    command_to_output(firmware, motor, gear.ratio, -firmware.origin / gear.ratio)


BRAKE_FOLLOWS_DRIVE = -1.0  # for `braked`: no action reaches this emulator, so its brake opens with the drive's power


@block(reads=["braked", "enabled"], writes=["position", "velocity", "is_held"], state={"held": math.nan})
def hold_shaft(knobs: Struct, shaft: Struct, _p: Record, state: Struct, _c: Clock) -> None:
    """A holding brake that does not slip."""
    shaft.is_held = not knobs.enabled if knobs.braked == BRAKE_FOLLOWS_DRIVE else knobs.braked != 0.0
    if not shaft.is_held or math.isnan(state.held):
        state.held = shaft.position
    if shaft.is_held:
        shaft.position, shaft.velocity = state.held, 0.0
