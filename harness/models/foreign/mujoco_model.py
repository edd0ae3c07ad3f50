"""Reads an MJCF or URDF file into what the plant needs: a compiled model, its joints, sensors and keyframes."""

import os
import pickle
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from twinrig.loop.arrays import elements
from twinrig.sdk.plant import Joint
from twinrig.util.errors import ConfigError

# MuJoCo ends the process if its stack overflows, so it always gets ample memory. Pages that it never uses cost nothing.
_MIN_ARENA_BYTES = 2**24
_SENSOR_UNITS = {
    "N": "TOUCH FORCE",
    "N*m": "TORQUE",
    "m": "RANGEFINDER TENDONPOS FRAMEPOS SUBTREECOM GEOMDIST GEOMFROMTO",
    "m/s": "VELOCIMETER TENDONVEL FRAMELINVEL SUBTREELINVEL",
    "m/s^2": "ACCELEROMETER FRAMELINACC",
    "rad/s": "GYRO BALLANGVEL FRAMEANGVEL",
    "rad/s^2": "FRAMEANGACC",
    "N*m*s": "SUBTREEANGMOM",
    "J": "E_POTENTIAL E_KINETIC",
    "s": "CLOCK",
}
_JOINT_SENSOR_UNITS = {  # for a rotary and for a linear joint
    **dict.fromkeys(("JOINTPOS", "JOINTLIMITPOS"), ("rad", "m")),
    **dict.fromkeys(("JOINTVEL", "JOINTLIMITVEL"), ("rad/s", "m/s")),
    "JOINTLIMITFRC": ("N*m", "N"),
}
# These measure the model's own actuators, which are disabled, or need a callback. They would always read 0.
_UNMODELLED_SENSORS = ("ACTUATORPOS", "ACTUATORVEL", "ACTUATORFRC", "JOINTACTFRC", "TENDONACTFRC", "USER")


@dataclass(frozen=True)
class MujocoModel:
    model: Any  # an MjModel, which nothing may change
    pickled: bytes
    joints: dict[str, Joint]  # the hinges and slides
    sensors: dict[str, tuple[int, str]]  # each value's place in sensordata, and its unit
    keyframes: dict[str, list[float]]  # each one's qpos
    contents: tuple[int, ...]  # the hash of each of its files


def import_mujoco() -> Any:
    try:
        import mujoco
    except ImportError as error:
        raise ConfigError("is mujoco, which is not installed. Run: pip install 'twinrig[mujoco]'.", "kind") from error
    return mujoco


def files_of(path: Path) -> list[Path]:
    """Return a model's file, and all those that it includes or takes its assets from."""
    documents, folders, assets = [path], {path.parent}, list[tuple[Path, str]]()
    for document in documents:
        try:
            nodes = list(ElementTree.parse(document).iter())
        except (ElementTree.ParseError, OSError):  # MuJoCo reports what it cannot read
            continue
        for node in nodes:
            folders |= {
                path.parent / node.attrib[key] for key in ("assetdir", "meshdir", "texturedir") if key in node.attrib
            }
            for name in (value for key, value in node.attrib.items() if key.startswith("file")):
                if node.tag in ("include", "model"):
                    found = _existing([path.parent / name, document.parent / name])
                    documents += [one for one in found[:1] if one not in documents]
                else:
                    assets.append((document.parent, name))
    candidates = (
        folder / part for own, name in assets for folder in (*sorted(folders), own) for part in (name, Path(name).name)
    )
    return list(dict.fromkeys([*documents, *_existing(list(candidates))]))


def _existing(paths: list[Path]) -> list[Path]:
    return [Path(os.path.normpath(path)) for path in paths if path.is_file()]


def fix_base(spec: Any) -> None:
    """Delete an MjSpec's first free joint, and the keyframes, whose sizes would no longer fit."""
    free = [joint for joint in spec.joints if joint.type == import_mujoco().mjtJoint.mjJNT_FREE]
    for element in (*spec.keys, *free[:1]):
        spec.delete(element)


def read_model(path: Path, has_fixed_base: bool) -> MujocoModel:
    """Raises ConfigError."""
    return _read_model(path, has_fixed_base, tuple(hash(file.read_bytes()) for file in files_of(path)))


@lru_cache(maxsize=8)
def _read_model(path: Path, has_fixed_base: bool, contents: tuple[int, ...]) -> MujocoModel:
    mujoco = import_mujoco()
    try:
        spec = mujoco.MjSpec.from_file(str(path))
        spec.compiler.discardvisual = True
        spec.memory = spec.njmax = spec.nconmax = spec.nstack = -1
        written = model = spec.compile()
        if has_fixed_base or model.narena < _MIN_ARENA_BYTES:
            spec.memory = max(model.narena, _MIN_ARENA_BYTES)
            if has_fixed_base:
                fix_base(spec)
            model = spec.compile()
    except ValueError as error:
        reason = " ".join(str(error).removeprefix("Error: ").split())
        raise ConfigError(f"cannot be loaded by MuJoCo: {reason}", "model") from error
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION | mujoco.mjtDisableBit.mjDSBL_AUTORESET
    kept = np.ones(written.nq, bool)
    if model.nq < written.nq:
        first = written.jnt_qposadr[list(written.jnt_type).index(mujoco.mjtJoint.mjJNT_FREE)]
        kept[first : first + 7] = False
    keys = (written.key(number) for number in range(written.nkey))
    keyframes = {key.name: key.qpos[kept].tolist() for key in keys if key.name}
    return MujocoModel(
        model, pickle.dumps(model), _joints(model, keyframes), dict(_sensors(model)), keyframes, contents
    )


def _joints(model: Any, keyframes: dict[str, list[float]]) -> dict[str, Joint]:
    """Return the hinges and slides, each with the extremes of its inertia over the model's poses."""
    mujoco = import_mujoco()
    data, matrix, free, locked = mujoco.MjData(model), np.empty((model.nv, model.nv)), [], []
    for qpos in (model.qpos0, *keyframes.values()):
        data.qpos = qpos
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_makeM(model, data)
        mujoco.mj_fullM(model, data, matrix)
        free.append(1 / np.diag(np.linalg.pinv(matrix)) - model.dof_armature)
        locked.append(np.diag(matrix) - model.dof_armature)
    kinds = {int(mujoco.mjtJoint.mjJNT_HINGE): False, int(mujoco.mjtJoint.mjJNT_SLIDE): True}
    least, greatest = np.min(free, axis=0).clip(0.0), np.max(locked, axis=0)
    return {
        joint.name: Joint(joint.name, kinds[joint.type[0]], least[joint.dofadr[0]], greatest[joint.dofadr[0]])
        for joint in map(model.joint, range(model.njnt))
        if joint.name and joint.type[0] in kinds
    }


def _sensors(model: Any) -> Iterator[tuple[str, tuple[int, str]]]:
    mujoco, taken = import_mujoco(), {"qpos", "seen"}
    for sensor in map(model.sensor, range(model.nsensor)):
        kind = mujoco.mjtSensor(sensor.type[0]).name.removeprefix("mjSENS_")
        if not sensor.name or kind in _UNMODELLED_SENSORS:
            continue
        name, size = re.sub(r"\W", "_", sensor.name, flags=re.ASCII), int(sensor.dim[0])
        if name in taken:
            raise ConfigError(f"has the sensor {sensor.name}, but the name plant.{name} is taken. Rename it.", "model")
        taken.add(name)
        unit = next((unit for unit, kinds in _SENSOR_UNITS.items() if kind in kinds.split()), "")
        if kind in _JOINT_SENSOR_UNITS:
            unit = _JOINT_SENSOR_UNITS[kind][int(model.jnt_type[sensor.objid[0]] == mujoco.mjtJoint.mjJNT_SLIDE)]
        for index, element in enumerate(elements(name, size) if size > 1 else [name]):
            yield element, (int(sensor.adr[0]) + index, unit)
