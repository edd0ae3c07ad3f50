"""Shaft mechanics for the twin and the emulator: friction, gravity, end stops and a flexible load."""

import math
from typing import Annotated

from twinrig.loop.block import clamp
from twinrig.loop.jit.structs import Record
from twinrig.models.servo import next_velocity

LOAD = ("gravity_torque", "gravity_angle", "load_inertia", "stiffness", "damping")


class Mechanics(Record):
    """The mechanical parameters, which `Rigid` documents as keys."""

    inertia: float
    viscous_friction: float
    viscous_asymmetry: float
    coulomb_friction: float
    breakaway_friction: float
    stribeck_velocity: float
    gain: float
    offset: float
    gravity_torque: float
    gravity_angle: float
    load_inertia: float
    stiffness: float
    damping: float


class EndStops(Record):
    end_stop_low: float
    end_stop_high: float


class Mechanism(Mechanics, EndStops):
    """All the parameters that `move` reads."""


class Twist(Record):
    """The shaft's motion minus the load's. It is relative so that the load follows when a twin is reset to feedback."""

    twist: float
    twist_rate: float


class LoadMotion(Record):
    load_position: Annotated[float, "rad"]
    load_velocity: Annotated[float, "rad/s"]


def move(
    model: Mechanism,
    state: Twist,
    position: float,
    velocity: float,
    torque: float,
    dry: float,
    early_fraction: float,
    dt_s: float,
) -> tuple[float, float]:
    """Return the shaft's position and velocity after one step under `torque`, against the dry friction `dry`.

    A rigid shaft moves at its old velocity for `early_fraction` of the step, and gravity is evaluated at that point.
    This makes the step symplectic for any fraction, so a pendulum neither gains nor loses energy.
    """
    if model.load_inertia > 0.0:
        return _move_two_masses(model, state, position, velocity, torque, dry, dt_s)
    torque += _gravity(model, position + early_fraction * velocity * dt_s)
    new_velocity = next_velocity(velocity, torque, dry, _viscous(model, velocity), model.inertia, dt_s)
    unlimited = position + (early_fraction * velocity + (1.0 - early_fraction) * new_velocity) * dt_s
    limited = _within_stops(model, position, unlimited)
    return limited, new_velocity if limited == unlimited else 0.0


def dry_friction(model: Mechanism, velocity: float) -> float:
    """Return the friction on the Stribeck curve, from breakaway friction at rest to Coulomb friction at speed."""
    dry = model.coulomb_friction
    if model.breakaway_friction > 0.0:
        dry += (model.breakaway_friction - dry) * math.exp(-min((velocity / model.stribeck_velocity) ** 2, 50.0))
    return dry


def _viscous(model: Mechanism, velocity: float) -> float:
    factor = 1.0 + (model.viscous_asymmetry if velocity > 0.0 else -model.viscous_asymmetry)
    return model.viscous_friction * factor


def _gravity(model: Mechanism, position: float) -> float:
    return -model.gravity_torque * math.sin(position + model.gravity_angle) if model.gravity_torque else 0.0


def _within_stops(model: Mechanism, start: float, end: float) -> float:
    """Limit a move to the end stops. A load that a reset put past a stop goes no further, and does not jump."""
    return clamp(end, min(model.end_stop_low, start), max(model.end_stop_high, start))


def _move_two_masses(
    model: Mechanism, state: Twist, position: float, velocity: float, torque: float, dry: float, dt_s: float
) -> tuple[float, float]:
    """Step a shaft and a flexible load by the implicit midpoint rule, which conserves energy at any stiffness."""
    load_position, load_velocity = position - state.twist, velocity - state.twist_rate
    # Over the step the coupling carries preload + drag * (the new twist rate).
    preload = model.stiffness * (state.twist + 0.25 * state.twist_rate * dt_s)
    drag = model.damping + 0.25 * model.stiffness * dt_s
    # The load's new velocity is coasting + following * (the shaft's), which leaves the shaft as the one unknown.
    gravity = _gravity(model, load_position + 0.5 * load_velocity * dt_s)
    dragged_inertia = model.load_inertia + drag * dt_s
    coasting = (model.load_inertia * load_velocity + (preload + gravity) * dt_s) / dragged_inertia
    following = drag * dt_s / dragged_inertia
    viscous = _viscous(model, velocity) + drag * (1.0 - following)
    new_velocity = next_velocity(velocity, torque - preload + drag * coasting, dry, viscous, model.inertia, dt_s)
    new_load_velocity = coasting + following * new_velocity
    unlimited = load_position + 0.5 * (load_velocity + new_load_velocity) * dt_s
    limited = _within_stops(model, load_position, unlimited)
    if limited != unlimited:
        new_load_velocity = 0.0
        new_velocity = next_velocity(
            velocity, torque - preload, dry, _viscous(model, velocity) + drag, model.inertia, dt_s
        )
    rotation = 0.5 * (velocity + new_velocity) * dt_s
    state.twist += rotation - (limited - load_position)
    state.twist_rate = new_velocity - new_load_velocity
    if abs(state.twist) + abs(state.twist_rate) < 1e-30:  # avoid subnormal numbers, which are slow
        state.twist = state.twist_rate = 0.0
    return position + rotation, new_velocity
