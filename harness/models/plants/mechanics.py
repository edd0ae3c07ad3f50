"""What a shaft carries: friction, gravity, end stops and a flexible load. Twin and emulator share it."""

import math

from twinrig.loop.block import clamp
from twinrig.loop.jit.primitives import Struct
from twinrig.models.servo import next_velocity

LOAD = ("gravity_torque", "gravity_angle", "load_inertia", "stiffness", "damping")
FRICTION = ("viscous_friction", "viscous_asymmetry", "coulomb_friction", "breakaway_friction", "stribeck_velocity")
END_STOPS = ("end_stop_low", "end_stop_high")
# The shaft less the load. Being relative, this state lets the load follow when a twin restarts from readback.
TWIST = ("twist", "twist_rate")
LOAD_MOTION = {"load_position": "rad", "load_velocity": "rad/s"}


def move(
    model: Struct,
    state: Struct,
    position: float,
    velocity: float,
    torque: float,
    dry: float,
    early_share: float,
    dt_s: float,
) -> tuple[float, float]:
    """The shaft's position and velocity after one step under `torque`, against the friction `dry`.

    A rigid shaft covers `early_share` of the step at its old velocity. Gravity is taken there, which makes the step
    symplectic for any share, so that a pendulum neither gains energy nor loses it.
    """
    if model.load_inertia > 0.0:
        return _move_two_masses(model, state, position, velocity, torque, dry, dt_s)
    torque += _gravity(model, position + early_share * velocity * dt_s)
    after = next_velocity(velocity, torque, dry, _viscous(model, velocity), model.inertia, dt_s)
    free = position + (early_share * velocity + (1.0 - early_share) * after) * dt_s
    reached = _within_stops(model, position, free)
    return reached, after if reached == free else 0.0


def dry_friction(model: Struct, velocity: float) -> float:
    """Stribeck's curve, from the breakaway friction at rest to Coulomb's at speed."""
    dry: float = model.coulomb_friction
    if model.breakaway_friction > 0.0:
        dry += (model.breakaway_friction - dry) * math.exp(-min((velocity / model.stribeck_velocity) ** 2, 50.0))
    return dry


def _viscous(model: Struct, velocity: float) -> float:
    share: float = 1.0 + (model.viscous_asymmetry if velocity > 0.0 else -model.viscous_asymmetry)
    viscous: float = model.viscous_friction
    return viscous * share


def _gravity(model: Struct, position: float) -> float:
    return -model.gravity_torque * math.sin(position + model.gravity_angle) if model.gravity_torque else 0.0


def _within_stops(model: Struct, start: float, end: float) -> float:
    """A load that is already beyond a stop, as after a restart from readback, goes no further and does not jump."""
    return clamp(end, min(model.end_stop_low, start), max(model.end_stop_high, start))


def _move_two_masses(
    model: Struct, state: Struct, position: float, velocity: float, torque: float, dry: float, dt_s: float
) -> tuple[float, float]:
    """The spring follows the implicit midpoint rule, which keeps its energy and is stable at any stiffness."""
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
    after = next_velocity(velocity, torque - preload + drag * coasting, dry, viscous, model.inertia, dt_s)
    load_after = coasting + following * after
    free = load_position + 0.5 * (load_velocity + load_after) * dt_s
    reached = _within_stops(model, load_position, free)
    if reached != free:
        load_after = 0.0
        after = next_velocity(velocity, torque - preload, dry, _viscous(model, velocity) + drag, model.inertia, dt_s)
    turned = 0.5 * (velocity + after) * dt_s
    state.twist += turned - (reached - load_position)
    state.twist_rate = after - load_after
    if abs(state.twist) + abs(state.twist_rate) < 1e-30:  # or they would decay into subnormal numbers, which are slow
        state.twist = state.twist_rate = 0.0
    return position + turned, after
