"""The metadata that mjlab attaches to a model that it exports: lists with commas, and inner lists with semicolons."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from twinrig.config.vectors import Vectors
from twinrig.models.onnx.terms import LAST_ACTION, Term
from twinrig.models.onnx.training import TrainedTerm, Training, joint_term
from twinrig.util.errors import ConfigError

ORIGIN = "the model's metadata"
# mjlab records the name that a task gave to each term, and not its function. These are the names in its own tasks.
JOINT_TERMS = {"joint_pos": "position", "joint_vel": "velocity"}
ACTION_TERM = "actions"
_MAX_HISTORY = 10_000


def is_from_mjlab(entries: Mapping[str, str]) -> bool:
    return "joint_names" in entries and "observation_names" in entries


@dataclass(frozen=True)
class Metadata:
    """`joints` and `default_pose` include passive joints. `scale`, `kp` and `kd` have only the driven ones."""

    joints: Sequence[str]
    default_pose: Sequence[float]
    scale: Sequence[float]
    kp: Sequence[float]
    kd: Sequence[float]
    terms: Sequence[TrainedTerm]
    history: int  # of the whole observation
    has_term_settings: bool  # older releases do not record each term's scale, clip and history

    @classmethod
    def read(cls, entries: Mapping[str, str]) -> "Metadata":
        """Raises ConfigError."""
        joints, kp = _names(entries, "joint_names"), _numbers(entries, "joint_stiffness")
        if len(kp) > len(joints):
            raise _error("joint_stiffness", f"has {len(kp)} values for {len(joints)} joints")
        scale = _numbers(entries, "action_scale", 1, len(kp))
        pose, kd = _numbers(entries, "default_joint_pos", len(joints)), _numbers(entries, "joint_damping", len(kp))
        terms, history = _terms(entries)
        has_settings = "observation_terms_scale" in entries
        return cls(joints, pose, scale * (len(kp) // len(scale)), kp, kd, terms, history, has_settings)

    def places_of(self, axes: Sequence[str], vectors: Vectors) -> list[int | None]:
        """Return each axis's place among `joints`, by the name of its joint or else by its own."""
        places = {name: place for place, name in enumerate(self.joints)}
        return [places.get(vectors.joints.get(axis, axis), places.get(axis)) for axis in axes]

    def check_order(self, axes: Sequence[str], vectors: Vectors, *key: str | int) -> None:
        """Raise ConfigError if the axes whose names are in `joints` have another order there."""
        if found := self.describe_disorder(axes, vectors):
            raise ConfigError(f"{found} Put the joints in this order: {', '.join(self.joints)}.", *key)

    def describe_disorder(self, axes: Sequence[str], vectors: Vectors) -> str:
        """Name the first axis that is out of order, if there is one."""
        known = [(n, place) for n, place in enumerate(self.places_of(axes, vectors)) if place is not None]
        is_complete = len(axes) == len(self.joints)
        for (index, place), in_order in zip(known, sorted(place for _, place in known), strict=True):
            if place != (expected := index if is_complete else in_order):
                return f"has {axes[index]} at index {index}, where {ORIGIN} has {self.joints[expected]}."
        return ""

    def training(self, group: Sequence[str] | None, vectors: Vectors) -> Training:
        """Return the layout for these axes, or else for those with the joints' names. Raises ConfigError."""
        axes = list(group or self._axes_by_name(vectors))
        if len(axes) != len(self.kp):
            raise ConfigError(
                f"has {len(axes)} axes, but {ORIGIN} has {len(self.kp)} driven joints.", "layout", "group"
            )
        self.check_order(axes, vectors, "layout", "group")
        if (pose := self.pose_of(axes, vectors)) is None:
            fix = f"Name each axis, or its `joint`, as one of {', '.join(self.joints)}."
            raise ConfigError(f"does not show which joints of {ORIGIN} are passive. {fix}", "layout", "group")
        sources = {ACTION_TERM: Term(signal=LAST_ACTION)}
        if len(axes) == len(self.joints):  # or else these terms include passive joints, which no axis measures
            sources |= {"joint_pos": joint_term(axes, "position", pose), "joint_vel": joint_term(axes, "velocity")}
        terms = [replace(term, source=sources.get(term.name)) for term in self.terms]
        return Training(ORIGIN, terms, axes, pose, self.scale, self.kp, self.kd, history=self.history)

    def pose_of(self, axes: Sequence[str], vectors: Vectors) -> list[float] | None:
        """Return the default position of each axis, or None if their joints cannot be told."""
        if len(axes) == len(self.joints):
            return list(self.default_pose)
        places = self.places_of(axes, vectors)
        return None if None in places else [self.default_pose[place or 0] for place in places]

    def _axes_by_name(self, vectors: Vectors) -> list[str]:
        candidates = list(vectors.joints)
        by_place = dict(zip(self.places_of(candidates, vectors), candidates, strict=True))
        axes = [by_place[place] for place in range(len(self.joints)) if place in by_place]
        if len(axes) != len(self.kp):
            absent = ", ".join(name for place, name in enumerate(self.joints) if place not in by_place)
            found = f"is missing, and the plant has axes for {len(axes)} of the joints in {ORIGIN}, not {len(self.kp)}"
            fix = "Name a group of the driven axes, in the metadata's order."
            raise ConfigError(f"{found}{absent and f' (none for {absent})'}. {fix}", "layout", "group")
        return axes


def _error(key: str, problem: str) -> ConfigError:
    return ConfigError(f"has metadata whose {key} {problem}. Export it again.", "model")


def _names(entries: Mapping[str, str], key: str) -> list[str]:
    names = [name.strip() for name in entries[key].split(",")]
    if not all(names) or len(set(names)) != len(names):
        raise _error(key, "has an empty or a repeated name")
    return names


def _lists(entries: Mapping[str, str], key: str, *counts: int) -> list[list[float]]:
    if key not in entries:
        raise _error(key, "is missing")
    try:
        lists = [[float(number) for number in item.split(";")] for item in entries[key].split(",")]
    except ValueError:
        raise _error(key, "is not a list of numbers") from None
    if counts and len(lists) not in counts:
        raise _error(key, f"has {len(lists)} values, and not {counts[-1]}")
    if any(math.isnan(x) or (math.isinf(x) and not key.endswith("clip")) for item in lists for x in item):
        raise _error(key, "has a value that is not finite")
    return lists


def _numbers(entries: Mapping[str, str], key: str, *counts: int) -> list[float]:
    lists = _lists(entries, key, *counts)
    if any(len(item) != 1 for item in lists):
        raise _error(key, "is not a list of numbers")
    return [number for (number,) in lists]


def _terms(entries: Mapping[str, str]) -> tuple[list[TrainedTerm], int]:
    """Return the terms, and the history of the whole observation."""
    names = _names(entries, "observation_names")
    defaults = {"scale": "1", "clip": "-inf;inf", "history_length": "0", "flatten_history_dim": "1"}
    entries = {f"observation_terms_{key}": ",".join([text] * len(names)) for key, text in defaults.items()} | {
        **entries
    }
    scales, clips = (_lists(entries, f"observation_terms_{key}", len(names)) for key in ("scale", "clip"))
    lengths = _numbers(entries, "observation_terms_history_length", len(names))
    are_flat = _numbers(entries, "observation_terms_flatten_history_dim", len(names))
    if any(len(clip) != 2 or clip[0] > clip[1] for clip in clips):
        raise _error("observation_terms_clip", "has an item that is not LOW;HIGH")
    if any(length % 1 or not 0 <= length <= _MAX_HISTORY for length in lengths):
        raise _error("observation_terms_history_length", f"is not whole numbers from 0 to {_MAX_HISTORY}")
    terms = [
        TrainedTerm(name, None, scale, (clip[0], clip[1]), max(int(length), 1))
        for name, scale, clip, length in zip(names, scales, clips, lengths, strict=True)
    ]
    in_rows = {0.0 if is_flat else length for length, is_flat in zip(lengths, are_flat, strict=True)}
    if in_rows == {0.0}:
        return terms, 1
    if len(in_rows) > 1:
        raise _error("observation_terms_flatten_history_dim", "keeps a row for each step in only some of the terms")
    return [replace(term, history=1) for term in terms], terms[0].history
