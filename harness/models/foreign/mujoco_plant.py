"""The `mujoco` plant: a robot's MuJoCo model, which the tick steps by calling MuJoCo's library directly."""

import os
from collections.abc import Callable, Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, WrapValidator

from twinrig.config.document import suggest
from twinrig.config.fields import ExistingFile, Unit
from twinrig.config.yaml_tree import add_companions
from twinrig.loop.arrays import elements
from twinrig.loop.block import Block, block, values_of
from twinrig.loop.jit.primitives import address_of, call_c, floats_at, record_at
from twinrig.loop.jit.structs import Array, Int32, Record, Struct
from twinrig.loop.layout import Clock, PlantFailure, Values
from twinrig.models.foreign.mujoco_model import MujocoModel, files_of, import_mujoco, read_model
from twinrig.models.foreign.mujoco_native import MujocoNative, Slot
from twinrig.sdk.component import BlockSpec
from twinrig.sdk.plant import FAILURE, HELD, JOINT_PARAMETERS, JOINT_UNITS, Plant, PlantModel
from twinrig.util.errors import ConfigError

_JOINT_ARRAYS = dict(zip(JOINT_PARAMETERS, ("dof_armature", "dof_damping", "dof_frictionloss"), strict=True))
# What each of MuJoCo's warnings means, in the order of mjtWarning.
_FAILURES = tuple(
    map(int, (PlantFailure.SINGULAR_INERTIA, *[PlantFailure.OUT_OF_MEMORY] * 2, *[PlantFailure.UNSTABLE] * 3))
)
_WARNING_BYTES = 8


class _WarningCount(Struct):
    number: Int32


class _Inputs(Record):
    twinrig_held: float


class _Outputs(Record):
    twinrig_failure: float


class _State(Record):
    has_started: float


def _warning(slots: Array[float], index: int) -> _WarningCount:
    return record_at(int(slots[Slot.WARNINGS]) + _WARNING_BYTES * index, _WarningCount)


def _call(slots: Array[float], function: int) -> None:
    call_c(int(slots[function]), int(slots[Slot.MODEL]), int(slots[Slot.DATA]))


@cache
def _mujoco_block(joint_count: int, qpos_count: int, writes: tuple[str, ...], parameters: tuple[str, ...]) -> Block:
    """The outputs are the joints' positions and velocities, the whole of qpos, the sensors, and the failure."""
    first_qpos, first_sensor, parameter_count = 2 * joint_count, 2 * joint_count + qpos_count, len(parameters)
    sensor_count = len(writes) - first_sensor - 1

    @block(reads=[*elements("torque", joint_count), HELD], writes=writes, parameters=parameters)
    def step_mujoco(
        inputs: _Inputs, outputs: _Outputs, given: Record, state: _State, _c: Clock, native: Values
    ) -> None:
        if outputs.twinrig_failure:
            return
        slots, values = values_of(native), floats_at(address_of(outputs))
        qpos, qvel = floats_at(int(slots[Slot.QPOS])), floats_at(int(slots[Slot.QVEL]))
        if not state.has_started:
            for index in range(parameter_count):
                target = slots[Slot.INDICES + 2 * joint_count + sensor_count + index]
                floats_at(int(target))[0] = floats_at(address_of(given))[index]
            _call(slots, Slot.SET_CONSTANTS)
            _call(slots, Slot.RESET)
            for index in range(qpos_count):
                qpos[index] = values[first_qpos + index]
            for index in range(len(_FAILURES)):  # MuJoCo prints a warning, and writes a file, only at a count of 0
                _warning(slots, index).number = 1
            state.has_started = 1.0
        for joint in range(joint_count):
            dof = int(slots[Slot.INDICES + joint_count + joint])
            qpos[int(slots[Slot.INDICES + joint])], qvel[dof] = values[joint], values[joint_count + joint]
            floats_at(int(slots[Slot.APPLIED_FORCE]))[dof] = floats_at(address_of(inputs))[joint]
        _call(slots, Slot.FORWARD if inputs.twinrig_held else Slot.STEP)
        for index in range(len(_FAILURES)):
            if _warning(slots, index).number != 1:
                outputs.twinrig_failure = _FAILURES[index]
                return
        for joint in range(joint_count):
            values[joint] = qpos[int(slots[Slot.INDICES + joint])]
            values[joint_count + joint] = qvel[int(slots[Slot.INDICES + joint_count + joint])]
        for index in range(qpos_count):
            values[first_qpos + index] = qpos[index]
        for index in range(sensor_count):
            place = int(slots[Slot.INDICES + 2 * joint_count + index])
            values[first_sensor + index] = floats_at(int(slots[Slot.SENSORS]))[place]

    return step_mujoco


def _read_model_path(given: Any, read_path: Callable[[Any], Path]) -> Path:
    files = files_of(read_path(given))
    add_companions(given, files, Path(os.path.commonpath([file.parent for file in files])))
    return files[0]


def _check_known(name: str, known: Collection[str], what: str, *where: str) -> None:
    if name not in known:
        raise ConfigError(f"names {name}, which is not {what} of the model. {suggest(name, known)}", *where)


class MujocoPlant(Plant):
    """A MuJoCo model. Its own actuators are disabled, since the rig's drives make the torque."""

    model: Annotated[ExistingFile, WrapValidator(_read_model_path)] = Field(description="The MJCF or URDF file.")
    keyframe: str | None = Field(
        default=None, description="The keyframe that the plant starts in; by default, the model's reference pose."
    )
    base: Literal["fixed"] | None = Field(
        default=None, description="`fixed` holds a floating base where the model places its body, as on a stand."
    )
    masses: dict[str, Annotated[float, Unit("kg", above=0)]] = Field(
        default={}, description="Masses that replace those of the named bodies, for example to add a payload."
    )
    friction: dict[str, Annotated[float, Unit("", at_least=0)]] = Field(
        default={}, description="Coefficients of sliding friction that replace those of the named geoms."
    )

    def model_for(self, joints: Mapping[str, str]) -> PlantModel:
        read = read_model(self.model, self.base == "fixed")
        for axis, joint in joints.items():
            if joint not in read.joints:
                fix = f"{suggest(joint, read.joints)} An axis with another name needs `joint`."
                raise ConfigError(f"drives {joint}, which is no hinge or slide of the model. {fix}", "axes", axis)
        if self.keyframe is not None:
            _check_known(self.keyframe, read.keyframes, "a keyframe", "keyframe")
        model, driven = read.model, {axis: read.joints[joint] for axis, joint in joints.items()}
        places = [int(model.joint(joint).qposadr[0]) for joint in joints.values()]
        dofs = [int(model.joint(joint).dofadr[0]) for joint in joints.values()]
        units = {
            port: {f"{port}[{index}]": pair[joint.is_linear] for index, joint in enumerate(driven.values())}
            for port, pair in JOINT_UNITS.items()
        }
        writes = units["position"] | units["velocity"] | dict.fromkeys(elements("qpos", model.nq), "")
        writes |= {f"sensor_{name}": unit for name, (_, unit) in read.sensors.items()} | {FAILURE: ""}
        targets = self._parameters(read, dofs)
        indices = (*places, *dofs, *(place for place, _ in read.sensors.values()))
        spec = BlockSpec(
            _mujoco_block(len(joints), model.nq, tuple(writes), tuple(targets)),
            {name: value for name, (_, _, value) in targets.items()},
            units["torque"],
            writes,
            {},
            native=MujocoNative(read.pickled, indices, tuple((array, index) for array, index, _ in targets.values())),
            files=files_of(self.model),
        )

        def outputs_at(qpos: list[float]) -> dict[str, float]:
            names = [*units["position"], *elements("qpos", model.nq)]
            return dict(zip(names, [*(qpos[place] for place in places), *qpos], strict=True))

        keyframes = {name: outputs_at(qpos) for name, qpos in read.keyframes.items()}
        first_values = keyframes[self.keyframe] if self.keyframe else outputs_at(model.qpos0.tolist())
        is_floating = (
            import_mujoco().mjtJoint.mjJNT_FREE
            in model.jnt_type[model.jnt_bodyid == model.body_rootid[model.dof_bodyid[dofs[0]]]]
        )
        return PlantModel(spec, driven, first_values, keyframes, model.opt.timestep, not is_floating)

    def _check_friction_acts(self, model: Any, geom: int) -> None:
        """In a contact, MuJoCo takes the friction of the geom with the higher priority, or else the greater one."""
        name, body = model.geom(geom).name, model.geom_bodyid[geom]
        if geom in model.pair_geom1 or geom in model.pair_geom2:
            raise ConfigError("has no effect on the geom's <pair>. Change the friction there.", "friction", name)
        for other in map(model.geom, range(model.ngeom)):
            can_touch = (
                model.geom_contype[geom] & other.conaffinity[0] or model.geom_conaffinity[geom] & other.contype[0]
            )
            bodies = [body, other.bodyid[0]]
            if not can_touch or len(set(model.body_rootid[bodies])) == 1 or not model.body_weldid[bodies].any():
                continue
            is_rougher = other.name not in self.friction and other.friction[0] > self.friction[name]
            if (other.priority[0], is_rougher) > (model.geom_priority[geom], False):
                problem = f"has no effect against {other.name or 'an unnamed geom'}, whose friction MuJoCo would use."
                fix = f"Set that geom's friction instead, or give {name} a higher `priority` in the model."
                raise ConfigError(f"{problem} {fix}", "friction", name)

    def _parameters(self, read: MujocoModel, dofs: list[int]) -> dict[str, tuple[str, int, float]]:
        """Return, for each of the block's parameters, the model's array that it sets, its index and its value."""
        model = read.model
        targets = {
            f"{key}[{number}]": (array, dof, float(getattr(model, array)[dof]))
            for key, array in _JOINT_ARRAYS.items()
            for number, dof in enumerate(dofs)
        }
        bodies = [model.body(number).name for number in range(model.nbody)]
        for number, (name, mass) in enumerate(self.masses.items()):
            _check_known(name, list(filter(None, bodies[1:])), "a body", "masses", name)
            targets[f"mass[{number}]"] = ("body_mass", bodies.index(name), mass)
        geoms = [model.geom(number).name for number in range(model.ngeom)]
        for number, (name, friction) in enumerate(self.friction.items()):
            _check_known(name, list(filter(None, geoms)), "a colliding geom", "friction", name)
            self._check_friction_acts(model, geoms.index(name))
            targets[f"friction[{number}]"] = ("geom_friction", 3 * geoms.index(name), friction)
        return targets
