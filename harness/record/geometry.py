"""The model of `geometry.json`: a robot's kinematic tree and shapes, so that playback needs no simulator.

Lengths are in metres. A quaternion is (w, x, y, z). Each position and orientation is in the frame of its parent body.
"""

import json
from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from twinrig.util.errors import FileError
from twinrig.util.stored import Stored

GEOMETRY_FILE = "geometry.json"
FORMAT = 1
QPOS_SIZES = {"free": 7, "ball": 4, "slide": 1, "hinge": 1}
Vector = tuple[float, float, float]
Quaternion = tuple[float, float, float, float]


class TreeJoint(Stored):
    name: str
    kind: Literal["free", "ball", "slide", "hinge"]
    address: int  # of its first value in qpos
    anchor: Vector
    axis: Vector
    reference: float  # of a hinge or slide: its value in the pose in which the tree is given


class Body(Stored):
    name: str
    parent: int  # an earlier body. The first body is the world, and its own parent
    position: Vector
    orientation: Quaternion
    joints: list[TreeJoint]  # in the order in which they act


class Hull(Stored):
    vertices: list[Vector]
    faces: list[list[int]]  # anticlockwise, seen from outside


class Shape(Stored):
    body: int
    kind: Literal["plane", "sphere", "capsule", "ellipsoid", "cylinder", "box", "hull"]
    size: Vector  # half lengths, or the radius and then half the length along z
    position: Vector
    orientation: Quaternion
    colour: Vector
    hull: int | None = None


class Geometry(Stored):
    format: int
    bodies: list[Body]
    shapes: list[Shape]
    hulls: list[Hull]
    start_qpos: list[float]
    base: int  # the root body of the driven joints, or the world if they have several
    omitted: list[str]  # kinds of shape that the model has, and this file cannot hold

    @model_validator(mode="after")
    def _check_indices(self) -> Self:
        indices = [(self.base, len(self.bodies)), *((shape.body, len(self.bodies)) for shape in self.shapes)]
        indices += [(shape.hull or 0, len(self.hulls)) for shape in self.shapes if shape.kind == "hull"]
        indices += [(corner, len(hull.vertices)) for hull in self.hulls for face in hull.faces for corner in face]
        for number, body in enumerate(self.bodies):
            indices.append((body.parent, max(number, 1)))
            indices += [(joint.address, len(self.start_qpos) - QPOS_SIZES[joint.kind] + 1) for joint in body.joints]
        if not all(0 <= index < count for index, count in indices):
            raise ValueError("an index is out of range")
        return self


def read_geometry(folder: Path) -> Geometry:
    """Raises FileError if the run has no such file, or it is damaged or from a later release."""
    path = Path(GEOMETRY_FILE)
    try:
        content = json.loads((folder / path).read_bytes())
        found = content["format"]
    except (OSError, ValueError, KeyError, TypeError):
        raise FileError(f"{path}: is missing from the run folder, or is cut off.") from None
    if found != FORMAT:
        raise FileError(f"{path}: is in format {found}, and this twinrig reads {FORMAT}. Upgrade twinrig.")
    return Geometry.parse(content, path)
