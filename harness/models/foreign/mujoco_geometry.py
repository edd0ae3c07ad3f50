"""Extracts the kinematic tree and the shapes of a MuJoCo model, for playback in a run's report."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.models.foreign.mujoco_model import fix_base, import_mujoco, read_model
from twinrig.record.geometry import FORMAT, Body, Geometry, Hull, Shape, TreeJoint

_HULL_DIRECTIONS = 48  # and so the most vertices of a hull
_LAST_VISIBLE_GROUP = 2  # as in MuJoCo's viewer
_PRIMITIVES = ("plane", "sphere", "capsule", "ellipsoid", "cylinder", "box")
_DEFAULT_COLOUR = (0.5, 0.5, 0.5, 1.0)
_ROD_RADIUS = 0.06  # of its length


def geometry_of(path: Path, has_fixed_base: bool, keyframe: str | None, driven_joints: Iterable[str]) -> Geometry:
    """Return the geometry of a model that `read_model` accepts, with the same layout of qpos."""
    read = read_model(path, has_fixed_base)
    model = _with_visual_geoms(path, has_fixed_base, read.contents) or read.model
    kinds = [_name_of("mjtGeom", kind) for kind in model.geom_type]
    geoms = [geom for body in range(model.nbody) for geom in _drawn_geoms(model, body)]
    meshes = sorted({int(model.geom_dataid[geom]) for geom in geoms if kinds[geom] in ("mesh", "sdf")})
    shapes = [
        Shape.of(
            body=model.geom_bodyid[geom],
            size=model.geom_size[geom],
            position=model.geom_pos[geom],
            orientation=model.geom_quat[geom],
            colour=_colour_of(model, geom)[:3].astype(float).round(3),
            **(
                {"kind": kinds[geom]}
                if kinds[geom] in _PRIMITIVES
                else {"kind": "hull", "hull": meshes.index(model.geom_dataid[geom])}
            ),
        )
        for geom in geoms
        if kinds[geom] != "hfield"
    ]
    roots = {int(model.body_rootid[model.joint(joint).bodyid[0]]) for joint in driven_joints}
    return Geometry(
        format=FORMAT,
        bodies=[_body(model, number) for number in range(model.nbody)],
        shapes=[*shapes, *_rods(model)],
        hulls=[
            simplified_hull(model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]) for mesh in meshes
        ],
        start_qpos=read.keyframes[keyframe] if keyframe else model.qpos0.tolist(),
        base=roots.pop() if len(roots) == 1 else 0,
        omitted=["height fields"] * ("hfield" in kinds) + ["flexible bodies"] * bool(model.nflex),
    )


@lru_cache(maxsize=2)
def _with_visual_geoms(path: Path, has_fixed_base: bool, _contents: tuple[int, ...]) -> Any:
    """Compile the model with its visual geoms. Return None if that fails, since the plant does not need their files."""
    mujoco = import_mujoco()
    try:
        spec = mujoco.MjSpec.from_file(str(path))
        spec.compiler.discardvisual = False
        if has_fixed_base:
            fix_base(spec)
        return spec.compile()
    except ValueError:
        return None


def _name_of(enumeration: str, value: int) -> str:
    return str(getattr(import_mujoco(), enumeration)(value).name.partition("_")[2].lower())


def _body(model: Any, number: int) -> Body:
    joints = [
        TreeJoint.of(
            name=model.joint(joint).name,
            kind=_name_of("mjtJoint", model.jnt_type[joint]),
            address=model.jnt_qposadr[joint],
            anchor=model.jnt_pos[joint],
            axis=model.jnt_axis[joint],
            reference=model.qpos0[model.jnt_qposadr[joint]],
        )
        for joint in np.flatnonzero(model.jnt_bodyid == number)
    ]
    body = model.body(number)
    return Body.of(name=body.name, parent=body.parentid[0], position=body.pos, orientation=body.quat, joints=joints)


def _colour_of(model: Any, geom: int) -> NDArray[np.float32]:
    """A geom's own colour replaces its material's."""
    own, material = model.geom_rgba[geom], model.geom_matid[geom]
    return np.asarray(model.mat_rgba[material] if material >= 0 and tuple(own) == _DEFAULT_COLOUR else own)


def _drawn_geoms(model: Any, body: int) -> list[int]:
    """Return a body's visible geoms, or else its hidden ones, since many models have only collision shapes."""
    geoms = [int(geom) for geom in np.flatnonzero(model.geom_bodyid == body)]
    visible = [geom for geom in geoms if model.geom_group[geom] <= _LAST_VISIBLE_GROUP and _colour_of(model, geom)[3]]
    return visible or geoms


def _rods(model: Any) -> Iterator[Shape]:
    """Yield a rod from each link that has no geom to each of its children, or else to its centre of mass."""
    for body in (body for body in range(1, model.nbody) if not model.body_geomnum[body]):
        for end in list(model.body_pos[model.body_parentid == body]) or [model.body_ipos[body]]:
            if length := float(np.linalg.norm(end)):
                orientation = np.empty(4)
                import_mujoco().mju_quatZ2Vec(orientation, end)
                size, colour = (_ROD_RADIUS * length, length / 2, 0.0), _DEFAULT_COLOUR[:3]
                yield Shape.of(
                    body=body, kind="capsule", size=size, position=end / 2, orientation=orientation, colour=colour
                )


def simplified_hull(vertices: NDArray[np.floating[Any]]) -> Hull:
    """Return the convex hull of those vertices that lie furthest in each of a few evenly spread directions."""
    from scipy.spatial import ConvexHull

    steps = np.arange(_HULL_DIRECTIONS - 6) + 0.5
    heights, angles = 1 - 2 * steps / len(steps), np.pi * (3 - np.sqrt(5)) * steps
    radii = np.sqrt(1 - heights**2)
    directions = np.vstack([np.eye(3), -np.eye(3), np.c_[radii * np.cos(angles), radii * np.sin(angles), heights]])
    # Scaled to a cube, a long link keeps as much detail at its sides as at its ends.
    scaled = vertices / np.maximum(np.ptp(vertices, axis=0), 1e-9)
    points = vertices[np.unique((scaled @ directions.T).argmax(axis=0))].astype(float)
    if len(points) < 4:
        return Hull.of(vertices=points.round(5), faces=[list(range(len(points))), list(range(len(points)))[::-1]])
    hull = ConvexHull(points, qhull_options="QJ")  # joggled, so that a flat mesh has a hull too
    first, second, third = points[hull.simplices].transpose(1, 0, 2)
    is_inward = (np.cross(second - first, third - first) * hull.equations[:, :3]).sum(axis=1) < 0
    return Hull.of(
        vertices=points.round(5), faces=np.where(is_inward[:, None], hull.simplices[:, ::-1], hull.simplices)
    )
