"""Forward kinematics of a stored tree, for many ticks at once. Quaternions are (w, x, y, z), in the last dimension."""

import numpy as np
from numpy.typing import NDArray

from twinrig.record.geometry import Geometry, TreeJoint

Floats = NDArray[np.float64]


def body_poses(geometry: Geometry, qpos: Floats) -> Floats:
    """Return each body's position and quaternion in the world, as ticks by bodies by 7. `qpos` has a row per tick."""
    poses = np.zeros((len(qpos), len(geometry.bodies), 7))
    poses[:, 0, 3] = 1.0
    for number, body in enumerate(geometry.bodies[1:], 1):
        origin, rotation = poses[:, body.parent, :3], poses[:, body.parent, 3:]
        position = origin + _rotated(rotation, np.array(body.position))
        orientation = _product(rotation, np.array(body.orientation))
        for joint in body.joints:
            position, orientation = _moved(joint, qpos[:, joint.address :], position, orientation)
        poses[:, number] = np.hstack([position, orientation])
    return poses


def _moved(joint: TreeJoint, values: Floats, position: Floats, orientation: Floats) -> tuple[Floats, Floats]:
    """Apply one joint to its body's pose. `values` begin with the joint's own."""
    if joint.kind == "free":
        return values[:, :3], _normalised(values[:, 3:7])
    axis, anchor, travel = np.array(joint.axis), np.array(joint.anchor), values[:, :1] - joint.reference
    if joint.kind == "slide":
        return position + travel * _rotated(orientation, axis), orientation
    is_ball = joint.kind == "ball"
    turn = _normalised(values[:, :4]) if is_ball else np.hstack([np.cos(travel / 2), np.sin(travel / 2) * axis])
    turned = _product(orientation, turn)
    return position + _rotated(orientation, anchor) - _rotated(turned, anchor), turned


def _normalised(quaternions: Floats) -> Floats:
    lengths = np.linalg.norm(quaternions, axis=-1, keepdims=True)
    return np.where(lengths > 0, quaternions / np.maximum(lengths, 1e-300), [1.0, 0.0, 0.0, 0.0])


def _product(left: Floats, right: Floats) -> Floats:
    a, u, b, v = left[..., :1], left[..., 1:], right[..., :1], right[..., 1:]
    return np.concatenate([a * b - (u * v).sum(axis=-1, keepdims=True), a * v + b * u + np.cross(u, v)], axis=-1)


def _rotated(quaternions: Floats, vector: Floats) -> Floats:
    twice = 2 * np.cross(quaternions[..., 1:], vector)
    return np.asarray(vector + quaternions[..., :1] * twice + np.cross(quaternions[..., 1:], twice))
