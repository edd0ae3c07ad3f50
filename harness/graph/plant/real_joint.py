"""A real joint in a simulated robot. A virtual spring and damper join it to its counterpart in the plant.

The measured motion pulls the plant's joint along, and the reaction is the plant's load. A load motor applies that to
the real shaft. Without one, it is added to the torque that the joint's own drive is asked for.
"""

import math

from twinrig.config.motion import ByMotion
from twinrig.graph.axis.monitor import RunTrip, raise_trip
from twinrig.graph.axis.rows import AxisRows, RowGroup
from twinrig.graph.plant.wiring import Actuator, PlantRows, PlantWiring
from twinrig.loop.axis import Mode
from twinrig.loop.block import block
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase, Trip
from twinrig.loop.program import TRIP_WIRING, Program
from twinrig.models.plants.joint import joint_actuator
from twinrig.models.plants.rigid import Rigid
from twinrig.models.servo import DRIVE_INPUTS
from twinrig.schema.rig import Rig

# From the sampling of feedback, until the load that results from it acts on the shaft.
_DELAY_TICKS = 2.5
# The default damping takes this share of the real joint's speed in one delay, and the spring is well damped.
_DAMPING_FRACTION, _DAMPING_RATIO = 0.4, 0.7
_TOLERANCE_RAD = 0.2


class Measured(Record):
    position: float
    velocity: float
    age: float


class Target(Record):
    position: float
    velocity: float
    plant_position: float
    plant_velocity: float
    shaft_position: float
    shaft_velocity: float


@block
def set_spring_target(real: Measured, target: Target, _p: Record, _s: Record, clock: Clock) -> None:
    """Set the spring's target to where the real joint will be. Until the run starts, the plant's joint is put there."""
    if not math.isfinite(real.position + real.velocity + real.age):
        return
    target.position, target.velocity = real.position + real.velocity * (real.age + clock.dt_s), real.velocity
    if clock.tick <= 0:
        target.plant_position = target.shaft_position = real.position
        target.plant_velocity = target.shaft_velocity = 0.0


class Spring(Record):
    torque: float
    real_position: float
    plant_position: float


class Load(RunTrip):
    load: float
    slip: float


class Tolerance(Record):
    axis: float
    tolerance: float


@block
def take_load(spring: Spring, joint: Load, limit: Tolerance, _s: Record, _c: Clock) -> None:
    joint.load, joint.slip = -spring.torque, spring.real_position - spring.plant_position
    if abs(joint.slip) > limit.tolerance:
        raise_trip(joint, Trip.COUPLING_SLIPPED, limit.axis, joint.slip)


class LoadInput(Record):
    load: float


class Torque(Record):
    torque: float


@block
def add_load(plant: LoadInput, command: Torque, _p: Record, _s: Record, _c: Clock) -> None:
    command.torque += plant.load


def loading_axes(rig: Rig) -> dict[str, str]:
    """Return the real joint whose load each axis applies: a load motor, or a joint that has none."""
    return {rig.coupled_to(joint) or joint: joint for joint in (rig.plant.real if rig.plant else ())}


def load_signal(axis: str) -> str:
    return f"{axis}.plant.load"


def _gains(rig: Rig, axis: str, period_s: float) -> tuple[float, float]:
    assert rig.plant
    keys, inertia = rig.plant.keys.coupling, getattr(rig.twins.get(axis), "inertia", 0.0)
    if not inertia and (keys.stiffness is None or keys.damping is None):
        fix = "Give the inertia on the bench, or plant.coupling's `stiffness` and `damping`."
        raise rig.document.error(("axes", axis, "twin"), f"lacks an inertia, which a real joint needs. {fix}")
    usual = _DAMPING_FRACTION * inertia / (_DELAY_TICKS * period_s)
    stiffness = _coupling_key(rig, axis, "stiffness", 0.0) or (usual / (2 * _DAMPING_RATIO)) ** 2 / inertia
    return stiffness, _coupling_key(rig, axis, "damping", usual)


def _coupling_key(rig: Rig, axis: str, key: str, default: float) -> float:
    assert rig.plant
    given: ByMotion | None = getattr(rig.plant.keys.coupling, key)
    with rig.document.locating("plant", "coupling", key):
        return given.for_axis(axis, rig.axes[axis].is_linear) if given else default


def wire_real_joints(program: Program, rig: Rig, plant: PlantWiring, used: list[str]) -> None:
    """Join each real joint to the plant. This comes before the plant is closed."""
    for axis in (name for name in (rig.plant.real if rig.plant and plant else ()) if name in used):
        _wire_real_joint(program, rig, plant, axis)


def _wire_real_joint(program: Program, rig: Rig, plant: PlantWiring, axis: str) -> None:
    assert rig.plant
    rows, spring, joint = AxisRows(axis), RowGroup(f"{axis}:spring."), PlantRows(rig)
    kp, kd = _gains(rig, axis, program.period_ns / 1e9)
    settings = {"enabled": 1.0, "mode": Mode.IMPEDANCE, "kp": kp, "kd": kd, "torque_limit": math.inf}
    command = {field: program.set(spring.row(f"command.{field}"), settings.get(field, 0.0)) for field in DRIVE_INPUTS}
    target = {f"plant_{field}": joint.joint(field, axis) for field in ("position", "velocity")}
    target |= spring.wiring_as("shaft_", ("position", "velocity"))
    program.add(spring.label("target"), set_spring_target, rows.feedback.prefix, command | target)
    model = Rigid.model_construct(
        inertia=rig.plant.own_values(axis).get("inertia") or getattr(rig.twins.get(axis), "inertia", 0.0)
    )
    plant.drive(axis, Actuator(spring.label("model"), joint_actuator, command, spring, model, Rigid.numbers))
    reads = {"torque": joint.joint("torque", axis), "real_position": rows.feedback.row("position")}
    reads["plant_position"] = joint.joint("position", axis)
    writes = TRIP_WIRING | {"load": program.signal(load_signal(axis), rig.axes[axis].unit("N*m"))}
    writes["slip"] = program.signal(f"{axis}.plant.slip", rig.axes[axis].unit("rad"))
    tolerance = _coupling_key(rig, axis, "tolerance", _TOLERANCE_RAD * (rig.axes[axis].travel_m_per_rad or 1.0))
    limit = {"axis": list(rig.axes).index(axis), "tolerance": tolerance}
    plant.then(lambda: program.add(spring.label("load"), take_load, reads, writes, limit, phases=Phase.RUNNING))


def wire_load(program: Program, rig: Rig, axis: str) -> None:
    """After the faults, add the plant's load to the command of a load motor, or of a real joint without one."""
    joint = loading_axes(rig).get(axis)
    if joint and load_signal(joint) in program.signals:
        rows = AxisRows(axis)
        program.add(
            rows.label("load"), add_load, {"load": load_signal(joint)}, rows.requested.prefix, phases=Phase.RUNNING
        )
