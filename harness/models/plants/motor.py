"""The motor behind every emulated controller. It has what the twin lacks, so that residuals are real.

A second motor on another axis's shaft, as in a dynamometer.

The DC supply behind an emulated drive. It takes back only a limited current, so its voltage rises under braking.
"""

import math
from typing import Annotated

from pydantic import Field

from twinrig.config.fields import Angle, Duration, Fraction, Integer, Temperature, Time, Torque, Unit
from twinrig.loop.axis import MOTOR
from twinrig.loop.block import block
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.layout import Clock
from twinrig.loop.random import uniform
from twinrig.models.plants.mechanics import END_STOPS, LOAD_MOTION, TWIST, dry_friction, move
from twinrig.models.plants.rigid import LOOP_GAINS, MECHANICS, Rigid
from twinrig.models.servo import DRIVE_INPUTS, MOTION, servo_torque

MAX_STEP_S = 50e-6
_ESTIMATOR_BANDWIDTH_RAD_S = 1000.0
_MAGNET_FADE_PER_DEGC = 0.0012  # of neodymium
_UNIFORM_WIDTH = math.sqrt(12.0)  # of a uniform distribution with an rms of 1
_TORQUE_NOISE_SHARE = 0.002  # of the rig's torque limit
_RICHNESS = (
    "current_lag",
    "cogging",
    "cogging_periods",
    "encoder_counts",
    "encoder_noise",
    "encoder_slip",
    "ambient_temperature",
    "heating",
    "cooling_time",
)

SUPPLY = ("supply_resistance", "supply_capacitance", "supply_sink_current")


@block(
    reads=(*DRIVE_INPUTS, "braked"),
    writes=(*MOTOR, "true_position", "true_velocity", *LOAD_MOTION),
    parameters=MECHANICS + END_STOPS + LOOP_GAINS + _RICHNESS + ("stream",),
    state=["integral", *TWIST],
)
def motor(drive: Struct, shaft: Struct, model: Struct, state: Struct, clock: Clock) -> None:
    """`position` and `velocity` are the drive's estimates, and its loops close on them."""
    steps = math.ceil(clock.dt_s / MAX_STEP_S - 1e-9)
    dt_s = clock.dt_s / steps
    lag = 1.0 - math.exp(-dt_s / model.current_lag) if model.current_lag > 0.0 else 1.0
    count_rad = math.tau / model.encoder_counts
    for step in range(steps):
        shaft.torque += lag * (servo_torque(drive, model, state, shaft.position, shaft.velocity, dt_s) - shaft.torque)
        if abs(shaft.torque) < 1e-15:  # or it would decay into subnormal numbers, which are slow
            shaft.torque = 0.0
        if not drive.braked:
            _turn(drive, shaft, model, state, dt_s)
        noise_counts = model.encoder_noise * _UNIFORM_WIDTH * (uniform(model.stream, 0, clock.now_ns, step) - 0.5)
        _estimate(shaft, (1.0 - model.encoder_slip) * shaft.true_position + noise_counts * count_rad, count_rad, dt_s)
    shaft.load_position = shaft.true_position - state.twist
    shaft.load_velocity = shaft.true_velocity - state.twist_rate
    cooling = (shaft.temperature - model.ambient_temperature) / model.cooling_time
    shaft.temperature += (model.heating * shaft.torque**2 - cooling) * clock.dt_s


def _turn(drive: Struct, shaft: Struct, model: Struct, state: Struct, dt_s: float) -> None:
    fade = 1.0 - _MAGNET_FADE_PER_DEGC * (shaft.temperature - model.ambient_temperature)
    cogging = model.cogging * math.sin(model.cogging_periods * shaft.true_position)
    torque = model.gain * fade * shaft.torque + model.offset + drive.load_torque - cogging
    dry = dry_friction(model, shaft.true_velocity)
    shaft.true_position, shaft.true_velocity = move(
        model, state, shaft.true_position, shaft.true_velocity, torque, dry, 0.0, dt_s
    )


def _estimate(shaft: Struct, encoder_rad: float, count_rad: float, dt_s: float) -> None:
    """A critically damped tracking loop on whole encoder counts."""
    shaft.position += shaft.velocity * dt_s
    error = round(encoder_rad / count_rad) * count_rad - shaft.position
    shaft.position += 2.0 * _ESTIMATOR_BANDWIDTH_RAD_S * error * dt_s
    shaft.velocity += _ESTIMATOR_BANDWIDTH_RAD_S**2 * error * dt_s
    if abs(shaft.velocity) < 1e-9:
        shaft.velocity = 0.0


class Motor(Rigid):
    """Under an axis's `emulator:`. The keys that a twin has too default to the twin's."""

    position: Angle = 0.0
    velocity: Annotated[float, Unit("rad/s")] = 0.0
    current_lag: Time = 0.0005
    cogging: Torque | None = None
    cogging_periods: Annotated[Integer, Field(ge=0)] = 42  # in one turn
    encoder_counts: Annotated[Integer, Field(ge=4)] = 16384
    encoder_noise: Annotated[float, Unit("", at_least=0)] = 0.5  # rms, in counts
    torque_noise: Annotated[float, Unit("N*m", at_least=0)] | None = None  # rms, on the reported torque and current
    encoder_slip: Fraction = 0.0  # the share of the motion that the encoder misses
    ambient_temperature: Temperature = 25.0
    heating: Annotated[float, Unit("K/s", at_least=0)] = 1.0  # at the rig's torque limit
    cooling_time: Duration = 60.0
    supply_resistance: Annotated[float, Unit("V/A", above=0)] = 0.3
    supply_capacitance: Annotated[float, Unit("A*s/V", above=0)] = 0.002
    supply_sink_current: Annotated[float, Unit("A", at_least=0)] = math.inf  # 0 A for a laboratory supply

    def torque_noise_rms(self, torque_limit: float) -> float:
        return _TORQUE_NOISE_SHARE * torque_limit if self.torque_noise is None else self.torque_noise

    def motor_numbers(self, torque_limit: float) -> dict[str, float]:
        numbers = self.numbers() | {name: getattr(self, name) for name in _RICHNESS}
        if self.breakaway_friction is None:
            numbers["breakaway_friction"] = 1.3 * self.coulomb_friction
        if self.cogging is None:
            numbers["cogging"] = 0.15 * self.coulomb_friction
        return numbers | {"heating": self.heating / torque_limit**2}


@block(
    reads=[*DRIVE_INPUTS, "shaft_position", "shaft_velocity"],
    writes=[*MOTION, "true_position", "true_velocity"],
    parameters=LOOP_GAINS,
    state=["integral"],
)
def coupled_motor(drive: Struct, rotor: Struct, gains: Struct, state: Struct, clock: Clock) -> None:
    """It turns with the shaft, and its torque is the shaft's load. Its inertia and friction count as the shaft's."""
    rotor.position = rotor.true_position = drive.shaft_position
    rotor.velocity = rotor.true_velocity = drive.shaft_velocity
    rotor.torque = servo_torque(drive, gains, state, rotor.position, rotor.velocity, clock.dt_s)


@block(reads=["source_voltage", "torque", "velocity"], writes=["voltage"], parameters=SUPPLY, state=["rise"])
def supply(inputs: Struct, bus: Struct, own: Struct, state: Struct, clock: Clock) -> None:
    """A source behind a resistance, and the drive's capacitor. `rise` is the bus voltage less the source's."""
    returned_a = -inputs.torque * inputs.velocity / max(inputs.source_voltage + state.rise, 1.0)
    settled = returned_a * own.supply_resistance
    decay = math.exp(-clock.dt_s / (own.supply_resistance * own.supply_capacitance))
    charged = state.rise + (returned_a - own.supply_sink_current) * clock.dt_s / own.supply_capacitance
    state.rise = max(settled + (state.rise - settled) * decay, charged) if math.isfinite(returned_a) else 0.0
    bus.voltage = inputs.source_voltage + state.rise
