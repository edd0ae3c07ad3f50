"""The plant of an emulated drive: its motor, a second motor on a shared shaft, and its DC supply.

The motor models effects that the twin does not, such as cogging and encoder noise, so that residuals are realistic.
"""

import math
from typing import Annotated

from pydantic import Field

from twinrig.config.fields import Duration, Fraction, Integer, Temperature, Time, Unit
from twinrig.config.motion import OutputTorque, OutputUnit, Position
from twinrig.loop.axis import MotorState
from twinrig.loop.block import block, clamp
from twinrig.loop.jit.structs import Record, names_of
from twinrig.loop.layout import Clock
from twinrig.loop.random import uniform
from twinrig.models.plants.mechanics import LoadMotion, dry_friction, move
from twinrig.models.plants.rigid import Rigid, RigidParameters, RigidState
from twinrig.models.servo import DriveInputs, Motion, ServoGains, ServoState, servo_torque

MAX_STEP_S = 50e-6
_ESTIMATOR_BANDWIDTH_RAD_S = 1000.0
_MAGNET_FADE_PER_DEGC = 0.0012  # of neodymium
_UNIFORM_WIDTH = math.sqrt(12.0)  # of a uniform distribution with an rms of 1
_TORQUE_NOISE_FRACTION = 0.002  # of the rig's torque limit


class MotorInputs(DriveInputs):
    braked: float  # 1 while a holding brake locks the shaft


class TrueMotion(Record):
    true_position: float
    true_velocity: float


class GearOutput(Record):
    output_position: float  # beyond the backlash
    play: float  # the output's position minus the motor's


class MotorOutputs(MotorState, TrueMotion, LoadMotion, GearOutput):
    """`position` and `velocity` are the drive's estimates, which its loops use as feedback."""


class MotorEffects(Record):
    """The parameters of the effects that the twin does not model."""

    current_lag: float
    cogging: float
    cogging_periods: float
    encoder_counts: float
    encoder_noise: float
    encoder_slip: float
    ambient_temperature: float
    heating: float
    cooling_time: float
    backlash: float
    gear_efficiency: float


class MotorParameters(RigidParameters, MotorEffects):
    stream: float


@block
def motor(drive: MotorInputs, shaft: MotorOutputs, model: MotorParameters, state: RigidState, clock: Clock) -> None:
    """Step the drive's loops, the mechanics, the encoder and the winding temperature."""
    steps = math.ceil(clock.dt_s / MAX_STEP_S - 1e-9)
    dt_s = clock.dt_s / steps
    lag = 1.0 - math.exp(-dt_s / model.current_lag) if model.current_lag > 0.0 else 1.0
    count_rad = math.tau / model.encoder_counts
    for step in range(steps):
        shaft.torque += lag * (servo_torque(drive, model, state, shaft.position, shaft.velocity, dt_s) - shaft.torque)
        if abs(shaft.torque) < 1e-15:  # avoid subnormal numbers, which are slow
            shaft.torque = 0.0
        if not drive.braked:
            _move_shaft(drive, shaft, model, state, dt_s)
        noise_counts = model.encoder_noise * _UNIFORM_WIDTH * (uniform(model.stream, 0, clock.now_ns, step) - 0.5)
        _estimate_motion(
            shaft, (1.0 - model.encoder_slip) * shaft.true_position + noise_counts * count_rad, count_rad, dt_s
        )
    shaft.output_position = shaft.true_position + shaft.play
    shaft.load_position = shaft.true_position - state.twist
    shaft.load_velocity = shaft.true_velocity - state.twist_rate
    cooling = (shaft.temperature - model.ambient_temperature) / model.cooling_time
    shaft.temperature += (model.heating * shaft.torque**2 - cooling) * clock.dt_s


def _magnet_strength(warming_k: float) -> float:
    return 1.0 - _MAGNET_FADE_PER_DEGC * warming_k


def _move_shaft(
    drive: MotorInputs, shaft: MotorOutputs, model: MotorParameters, state: RigidState, dt_s: float
) -> None:
    fade = _magnet_strength(shaft.temperature - model.ambient_temperature)
    cogging = model.cogging * math.sin(model.cogging_periods * shaft.true_position)
    torque = model.gain * fade * shaft.torque + model.offset + drive.load_torque - cogging
    # A gear loses a share of the power that it carries, in whichever direction that flows.
    is_back_driven = drive.load_torque * shaft.true_velocity > 0.0
    loss = 1.0 - model.gear_efficiency if is_back_driven else 1.0 / model.gear_efficiency - 1.0
    dry, before = dry_friction(model, shaft.true_velocity) + loss * abs(drive.load_torque), shaft.true_position
    shaft.true_position, shaft.true_velocity = move(
        model, state, shaft.true_position, shaft.true_velocity, torque, dry, 0.0, dt_s
    )
    if abs(drive.load_torque) > model.coulomb_friction:  # the load presses the output against one flank
        shaft.play = math.copysign(model.backlash / 2, drive.load_torque)
    else:  # friction holds the output until the other flank reaches it
        shaft.play = clamp(shaft.play - (shaft.true_position - before), -model.backlash / 2, model.backlash / 2)


def _estimate_motion(shaft: MotorOutputs, encoder_rad: float, count_rad: float, dt_s: float) -> None:
    """Estimate position and velocity from whole encoder counts, with a critically damped tracking loop."""
    shaft.position += shaft.velocity * dt_s
    error = round(encoder_rad / count_rad) * count_rad - shaft.position
    shaft.position += 2.0 * _ESTIMATOR_BANDWIDTH_RAD_S * error * dt_s
    shaft.velocity += _ESTIMATOR_BANDWIDTH_RAD_S**2 * error * dt_s
    if abs(shaft.velocity) < 1e-9:
        shaft.velocity = 0.0


class Motor(Rigid):
    """The motor's keys under an axis's `emulator:`. Keys that the twin also has default to the twin's values."""

    position: Position = Field(default=0.0, description="The encoder's position at the start.")
    velocity: Annotated[float, OutputUnit("rad/s")] = Field(
        default=0.0, description="The shaft's velocity at the start."
    )
    current_lag: Time = Field(default=0.0005, description="The time constant of the current loop.")
    cogging: OutputTorque | None = Field(
        default=None, description="The amplitude of the cogging torque, by default 15 % of the Coulomb friction."
    )
    cogging_periods: Integer = Field(default=42, ge=0, description="The number of cogging periods in one turn.")
    encoder_counts: Integer = Field(default=16384, ge=4, description="The number of encoder counts in one turn.")
    encoder_noise: Annotated[float, Unit("", at_least=0)] = Field(
        default=0.5, description="The encoder's RMS noise, in counts."
    )
    torque_noise: Annotated[float, OutputUnit("N*m", at_least=0)] | None = Field(
        default=None,
        description="The RMS noise on the reported torque and current, by default 0.2 % of the torque limit.",
    )
    encoder_slip: Fraction = Field(default=0.0, description="The fraction of the motion that the encoder misses.")
    ambient_temperature: Temperature = Field(
        default=25.0, description="The temperature at which the motor starts, and to which it cools."
    )
    heating: Annotated[float, Unit("K/s", at_least=0)] = Field(
        default=1.0, description="How fast the motor heats at the rig's torque limit."
    )
    cooling_time: Duration = Field(default=60.0, description="The motor's thermal time constant.")
    backlash: Annotated[float, OutputUnit("rad", at_least=0)] = Field(
        default=0.0, description="The gear's total play at the output shaft, which a sensor on that shaft measures."
    )
    gear_efficiency: Annotated[float, Unit("", above=0, at_most=1)] = Field(
        default=1.0, description="The share of the power to or from a load motor that the gear passes on."
    )
    winding_resistance: Annotated[float, Unit("ohm", at_least=0)] = Field(
        default=0.0, description="The resistance of one phase, in which 1.5 R Iq^2 is lost."
    )
    supply_resistance: Annotated[float, Unit("V/A", above=0)] = Field(
        default=0.3, description="The internal resistance of the power supply."
    )
    supply_capacitance: Annotated[float, Unit("A*s/V", above=0)] = Field(
        default=0.002, description="The capacitance of the DC bus."
    )
    supply_sink_current: Annotated[float, Unit("A", at_least=0)] = Field(
        default=math.inf,
        description="The most current that the supply can absorb, which is 0 A for a laboratory supply.",
    )

    def torque_noise_rms(self, torque_limit: float) -> float:
        return _TORQUE_NOISE_FRACTION * torque_limit if self.torque_noise is None else self.torque_noise

    def motor_numbers(self, torque_limit: float) -> dict[str, float]:
        numbers = self.numbers() | {name: getattr(self, name) for name in names_of(MotorEffects)}
        if self.breakaway_friction is None:
            numbers["breakaway_friction"] = 1.3 * self.coulomb_friction
        if self.cogging is None:
            numbers["cogging"] = 0.15 * self.coulomb_friction
        return numbers | {"heating": self.heating / torque_limit**2}


class CoupledInputs(DriveInputs):
    shaft_position: float
    shaft_velocity: float


class CoupledOutputs(Motion, TrueMotion):
    """The outputs of `coupled_motor`, whose position and velocity estimates are exact."""

    output_position: float
    reaction_torque: float  # with which the other axis drives this one


@block
def coupled_motor(
    drive: CoupledInputs, rotor: CoupledOutputs, gains: ServoGains, state: ServoState, clock: Clock
) -> None:
    """Step a motor on another axis's shaft, as in a dynamometer.

    It turns with that shaft, and its torque is the shaft's load. Its inertia and friction count as part of the shaft's.
    """
    rotor.position = rotor.true_position = rotor.output_position = drive.shaft_position
    rotor.velocity = rotor.true_velocity = drive.shaft_velocity
    rotor.torque = servo_torque(drive, gains, state, rotor.position, rotor.velocity, clock.dt_s)
    rotor.reaction_torque = -rotor.torque


class SupplyInputs(Record):
    source_voltage: float
    temperature: float
    torque: float
    velocity: float


class SupplyOutputs(Record):
    voltage: float
    current: float  # that the drive takes from the DC bus


class SupplyKeys(Record):
    supply_resistance: float
    supply_capacitance: float
    supply_sink_current: float


class SupplyParameters(SupplyKeys):
    gain: float
    ambient_temperature: float
    copper_loss: float  # in W at a torque of 1 N*m


class SupplyState(Record):
    rise: float  # the bus voltage minus the source voltage


SUPPLY = names_of(SupplyKeys)


@block
def supply(inputs: SupplyInputs, bus: SupplyOutputs, model: SupplyParameters, state: SupplyState, clock: Clock) -> None:
    """Step a voltage source with series resistance, and the drive's bus capacitor.

    The source can sink only a limited current, so the bus voltage rises under regenerative braking.
    """
    torque = model.gain * _magnet_strength(inputs.temperature - model.ambient_temperature) * inputs.torque
    power_w = torque * inputs.velocity + model.copper_loss * inputs.torque**2
    regenerated_a = -power_w / max(inputs.source_voltage + state.rise, 1.0)
    settled = regenerated_a * model.supply_resistance
    decay = math.exp(-clock.dt_s / (model.supply_resistance * model.supply_capacitance))
    charged = state.rise + (regenerated_a - model.supply_sink_current) * clock.dt_s / model.supply_capacitance
    state.rise = max(settled + (state.rise - settled) * decay, charged) if math.isfinite(regenerated_a) else 0.0
    bus.voltage = inputs.source_voltage + state.rise
    bus.current = power_w / max(bus.voltage, 1.0)
