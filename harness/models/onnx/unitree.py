"""Unitree's deploy.yaml, as unitree_rl_lab exports it, and as its and unitree_rl_mjlab's deploy code applies it."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, WrapValidator

from twinrig.config.document import MAX_FILE_BYTES, Document
from twinrig.config.fields import Config, Integer, Number, Unit
from twinrig.models.onnx.terms import LAST_ACTION, Term
from twinrig.models.onnx.training import UNBOUNDED, Range, TrainedTerm, Training, joint_term
from twinrig.util.errors import ConfigError, FileError, KeyPath
from twinrig.util.text import read_text

_ACTION = "JointPositionAction"
_BY_HAND = "Write `observation` and `action` in the scenario instead."
_ALL_JOINTS = re.compile(r"!!python/object/apply:builtins\.slice\s*\[\s*null,\s*null,\s*null\s*\]")
_INFINITE = {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf}


def _check_range(bounds: list[float]) -> Range:
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise ConfigError("must be [LOW, HIGH].")
    return bounds[0], bounds[1]


_Bound = Annotated[Number, WrapValidator(lambda given, read: _INFINITE.get(str(given).lower()) or read(given))]
_Range = Annotated[list[_Bound], AfterValidator(_check_range)]
_Indices = list[Annotated[Integer, Field(ge=0)]]
_Seconds = Annotated[float, Unit("", above=0)]


class _Keys(Config):
    """Other keys are the trainer's own. `scale` and `clip` are required, so that a misspelt one is not lost."""

    model_config = ConfigDict(extra="ignore")


class _Joints(_Keys):
    joint_ids: _Indices | None = None


class _Parameters(_Keys):
    period: _Seconds | None = None
    asset_cfg: _Joints | None = None


class _Term(_Keys):
    params: _Parameters | None = None
    scale: Annotated[list[Number], Field(min_length=1)] | None
    clip: _Range | None
    history_length: Integer = Field(default=1, ge=1, le=10_000)


class _Action(_Joints):
    scale: list[Number] | None
    offset: list[Number] | None
    clip: list[_Range] | None


class _Options(_Keys):
    """The keys among the terms that are not terms."""

    scale_first: bool = False
    use_gym_history: bool = False


class _Ranges(_Keys):
    lin_vel_x: _Range
    lin_vel_y: _Range
    ang_vel_z: _Range


class _Command(_Keys):
    ranges: _Ranges


class _Commands(_Keys):
    base_velocity: _Command | None = None


class _File(_Keys):
    """`joint_ids_map` has the SDK's motor for each of the network's joints."""

    joint_ids_map: _Indices = Field(min_length=1)
    step_dt: _Seconds
    stiffness: list[Number]  # this and `damping` are by motor, and all other lists are in the network's order
    damping: list[Number]
    default_joint_pos: list[Number]
    commands: _Commands | None = None
    actions: dict[str, Any]
    observations: dict[str, Any] = Field(min_length=1)


class DeployFile:
    """A deploy.yaml. Every method raises FileError for a fault in it."""

    def __init__(self, path: Path) -> None:
        # The exporter leaves Python's tags in the file, and Unitree's own files mix commas with and without a space.
        # A decimal comma still cannot pass, since it changes the length of its list.
        text = _ALL_JOINTS.sub(lambda found: "null" + "\n" * found[0].count("\n"), read_text(path, MAX_FILE_BYTES))
        self._document = Document.parse(path, re.sub(r",(?=\S)", ", ", text.replace("!!python/tuple", "")))
        if not isinstance(self._document.tree, dict):
            raise FileError(f"{path}:1: has no keys. Name the deploy.yaml that was exported with the model.")
        self._document.blanks.clear()
        self._keys = self._document.validate(_File)
        self.rate_hz = 1 / self._keys.step_dt

    def training(self, group: Sequence[str]) -> Training:
        """Return the layout for a group of axes in the SDK's order. Raises ConfigError if the group does not fit."""
        keys, motors, action = self._keys, self._keys.joint_ids_map, self._action()
        if len(set(motors)) != len(motors):
            raise self._document.error(("joint_ids_map",), "has a motor twice. List each one once.")
        self._check_length(keys.default_joint_pos, "default_joint_pos")
        gains = self._gain_indices()
        if len(group) not in (len(motors), len(keys.stiffness)):
            found = f"has {len(group)} axes, but {self._document.path.name} has {len(motors)} joints."
            raise ConfigError(f"{found} List them in the order of the SDK's motors.", "layout", "group")
        # A robot that lacks some of the SDK's motors has a group without them.
        numbers = sorted(motors) if len(group) == len(motors) else range(len(group))
        axes = [group[numbers.index(motor)] for motor in motors]
        terms, history = self._terms(axes)
        return Training(
            self._document.path.name,
            terms,
            axes,
            offset=action.offset or [0.0],
            scale=action.scale or [1.0],
            kp=[keys.stiffness[index] for index in gains],
            kd=[keys.damping[index] for index in gains],
            clip=[(low, high) for low, high in action.clip or ()],
            history=history,
        )

    def _gain_indices(self) -> Sequence[int]:
        """Return the index in `stiffness` and `damping` of each of the network's joints."""
        motors, count = self._keys.joint_ids_map, len(self._keys.stiffness)
        if count != len(self._keys.damping):
            found = f"has {count} values, but damping has {len(self._keys.damping)}."
            raise self._document.error(("stiffness",), f"{found} List one of each for every motor.")
        if count > max(motors):
            return motors
        if count == len(motors) and motors == sorted(motors):  # absent motors are left out, and the orders agree
            return range(count)
        found = f"has {count} values, but joint_ids_map names the motor {max(motors)}."
        raise self._document.error(("stiffness",), f"{found} List one for each of the SDK's motors, in its order.")

    def _check_length(self, values: Sequence[object] | None, *key: str) -> None:
        if values is not None and len(values) != (count := len(self._keys.joint_ids_map)):
            raise self._document.error(key, f"has {len(values)} values, but joint_ids_map has {count}.")

    def _action(self) -> _Action:
        if list(self._keys.actions) != [_ACTION]:
            raise self._document.error(("actions",), f"must have {_ACTION} and nothing else. {_BY_HAND}")
        action = self._document.validate(_Action, ("actions", _ACTION))
        if action.joint_ids not in (None, list(range(len(self._keys.joint_ids_map)))):
            raise self._document.error(("actions", _ACTION, "joint_ids"), f"must be all joints, in order. {_BY_HAND}")
        for name in ("scale", "offset", "clip"):
            self._check_length(getattr(action, name), "actions", _ACTION, name)
        return action

    def _terms(self, axes: Sequence[str]) -> tuple[list[TrainedTerm], int]:
        """Return the terms in the file's order, and the history of the whole observation."""
        path: KeyPath = ("observations",)
        first_name, first = next(iter(self._keys.observations.items()))
        if isinstance(first, dict) and not first.keys() & _Term.model_fields.keys():  # a group for each input
            if len(self._keys.observations) > 1:
                raise self._document.error(path, "has several groups, but the model can have only one input.")
            path = (*path, first_name)
        options, terms, scale_first = self._document.validate(_Options, path), [], False
        for name in self._document.at(path):
            if name == "scale_first":  # it applies only to the terms below it
                scale_first = options.scale_first
            elif name != "use_gym_history":
                terms.append(self._term((*path, name), axes, scale_first))
        if not terms:
            raise self._document.error(path, "has no terms.")
        if not options.use_gym_history:
            return terms, 1
        if len({term.history for term in terms}) > 1:
            raise self._document.error((*path, "use_gym_history"), "needs the same history_length in every term.")
        return [replace(term, history=1) for term in terms], terms[0].history

    def _term(self, path: KeyPath, axes: Sequence[str], scale_first: bool) -> TrainedTerm:
        name, keys = str(path[-1]), self._document.validate(_Term, path)
        ranges: Sequence[Range] = (UNBOUNDED,)
        if name == "velocity_commands":
            if not (command := self._keys.commands and self._keys.commands.base_velocity):
                raise self._document.error(("commands",), "lacks base_velocity, whose ranges limit velocity_commands.")
            ranges = [bounds for _, bounds in command.ranges]
        source, size = self._source(path, keys.params or _Parameters(), axes)
        if keys.scale and size and len(keys.scale) != size:
            raise self._document.error((*path, "scale"), f"has {len(keys.scale)} values, but the term has {size}.")
        low, high = keys.clip or UNBOUNDED
        return TrainedTerm(name, source, keys.scale or (1.0,), (low, high), keys.history_length, scale_first, ranges)

    def _source(self, path: KeyPath, parameters: _Parameters, axes: Sequence[str]) -> tuple[Term | None, int]:
        """Return what feeds a term if the file says so, and the term's size if that is known."""
        name = path[-1]
        if name in ("joint_pos", "joint_pos_rel", "joint_vel_rel"):
            chosen = (parameters.asset_cfg and parameters.asset_cfg.joint_ids) or range(len(axes))
            if max(chosen) >= len(axes):
                raise self._document.error((*path, "params"), f"names the joint {max(chosen)}, of only {len(axes)}.")
            offset = [self._keys.default_joint_pos[n] for n in chosen] if name == "joint_pos_rel" else []
            field = "velocity" if name == "joint_vel_rel" else "position"
            return joint_term([axes[n] for n in chosen], field, offset), len(chosen)
        if name == "gait_phase":
            if not parameters.period:
                raise self._document.error((*path, "params"), "lacks period. Add the gait's period, in seconds.")
            return Term.model_construct(phase=1 / parameters.period, sine_first=True), 2
        if name == LAST_ACTION:
            return Term(signal=LAST_ACTION), len(axes)
        return None, 3 * (name in ("base_lin_vel", "base_ang_vel", "projected_gravity", "velocity_commands"))
