"""Refuses an `observation` or an `action` that contradicts the model's metadata."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from twinrig.config.vectors import Vectors
from twinrig.models.onnx.layout import Layout, Observed, Source
from twinrig.models.onnx.mjlab import ACTION_TERM, JOINT_TERMS, ORIGIN, Metadata
from twinrig.models.onnx.training import GRAVITY, TrainedTerm
from twinrig.util.errors import ConfigError, KeyPath

Aspect = Literal["offset", "scale", "clip", "history", "kp", "kd", "terms"]
_ROUNDING = 5.1e-4  # mjlab writes three decimals
_SOURCES = {ACTION_TERM: Source.LAST_ACTION, GRAVITY: Source.GRAVITY}


@dataclass(frozen=True)
class _Difference:
    aspect: Aspect
    key: KeyPath
    text: str


def check_agreement(
    metadata: Metadata, layout: Layout, sizes: Sequence[int], history: int, vectors: Vectors, meant: Collection[Aspect]
) -> list[str]:
    """Compare a layout whose terms have `sizes`, and return notes on what was not compared. Raises ConfigError."""
    comparison = _Comparison(metadata, vectors)
    for difference in [*comparison.of_action(layout), *comparison.of_observation(layout, sizes, history)]:
        if difference.aspect not in meant:
            fix = f"Correct it, or if you mean it, add `differs_from_metadata: [{difference.aspect}]`."
            raise ConfigError(f"{difference.text}. {fix}", *difference.key)
    return comparison.notes + [f"These may differ from {ORIGIN}: {', '.join(meant)}."] * bool(meant)


def _differences(
    aspect: Aspect, key: KeyPath, labels: Sequence[str], given: Sequence[float], trained: Sequence[float]
) -> Iterator[_Difference]:
    for label, one, other in zip(labels, given, trained, strict=True):
        if not math.isclose(one, other, rel_tol=1e-6, abs_tol=_ROUNDING):
            yield _Difference(aspect, (*key, aspect), f"is {one:g} for {label}, but {ORIGIN} has {other:g}")


def _joints_in(values: Sequence[Observed]) -> tuple[list[str], str]:
    """Return the axes and the field, if the values are all positions or all velocities."""
    fields = {value.label.partition(".")[2].removeprefix("seen.") * (value.source == Source.SIGNAL) for value in values}
    is_of_joints = len(fields) == 1 and fields <= set(JOINT_TERMS.values())
    return ([value.label.partition(".")[0] for value in values], fields.pop()) if is_of_joints else ([], "")


class _Comparison:
    def __init__(self, metadata: Metadata, vectors: Vectors) -> None:
        self._metadata, self._vectors = metadata, vectors
        self.notes: list[str] = []

    def of_action(self, layout: Layout) -> Iterator[_Difference]:
        metadata, signals = self._metadata, [str(port.signal) for port in layout.writes.values()]
        axes = [signal.partition(".")[0] for signal in signals[: len(layout.actions)]]
        metadata.check_order(axes, self._vectors, "action", "signal")
        places = metadata.places_of(axes, self._vectors)
        if unknown := [axis for axis, place in zip(axes, places, strict=True) if place is None]:
            self.notes.append(f"The order of {', '.join(unknown)} is not checked: {ORIGIN} has other names.")
        if len(axes) != len(metadata.kp):
            self.notes.append(f"The action is not checked: {ORIGIN} has {len(metadata.kp)} driven joints.")
            return
        if pose := metadata.pose_of(axes, self._vectors):
            yield from _differences("offset", ("action",), axes, [one.offset for one in layout.actions], pose)
        yield from _differences("scale", ("action",), axes, [one.scale for one in layout.actions], metadata.scale)
        gains = dict(zip(signals[len(axes) :], layout.gains, strict=True))
        aspects: tuple[Aspect, ...] = ("kp", "kd")
        for name in aspects:
            trained = getattr(metadata, name)
            if f"{axes[0]}.command.{name}" in gains:
                yield from _differences(name, ("action",), axes, [gains[f"{a}.command.{name}"] for a in axes], trained)
            else:
                yield _Difference(name, ("action", name), f"is missing, but {ORIGIN} has {trained[0]:g} for {axes[0]}")

    def of_observation(self, layout: Layout, sizes: Sequence[int], history: int) -> Iterator[_Difference]:
        metadata, start = self._metadata, 0
        if not (is_paired := len(sizes) == len(metadata.terms)):
            names = ", ".join(term.name for term in metadata.terms)
            self.notes.append(f"The order and the scales of the terms are not checked: {ORIGIN} has {names}.")
        if metadata.has_term_settings and history != metadata.history:
            yield _Difference("history", ("history",), f"is {history}, but {ORIGIN} has {metadata.history}")
        for number, size in enumerate(sizes):
            key = ("observation", number)
            values = [one for one in layout.observation[start : start + size] if one.source != Source.OLDER]
            start += size
            axes, field = _joints_in(values)
            metadata.check_order(axes, self._vectors, *key)
            name = metadata.terms[number].name if is_paired else ""
            if name in JOINT_TERMS or name in _SOURCES:
                # Projected gravity can also come from a sensor, and passive joints from the plant.
                is_known = bool(field) or values[0].source != Source.SIGNAL or name == ACTION_TERM
                fits = field == JOINT_TERMS.get(name) or values[0].source == _SOURCES.get(name)
                if is_known and not fits:
                    yield _Difference("terms", key, f"begins with {values[0].label}, but {ORIGIN} has {name} there")
                    continue
            is_relative = name == "joint_pos" or (not is_paired and any(t.name == "joint_pos" for t in metadata.terms))
            if field == "position" and is_relative and (pose := metadata.pose_of(axes, self._vectors)):
                yield from _differences("offset", key, axes, [value.offset for value in values], pose)
            if is_paired and metadata.has_term_settings:
                yield from _of_settings(metadata.terms[number], values, size // len(values), key)


def _of_settings(trained: TrainedTerm, values: Sequence[Observed], history: int, key: KeyPath) -> Iterator[_Difference]:
    if len(trained.scale) not in (1, len(values)):
        yield _Difference("terms", key, f"has {len(values)} values, but in {ORIGIN} it has {len(trained.scale)}")
        return
    labels, copies = [value.label for value in values], len(values) // len(trained.scale)
    yield from _differences("scale", key, labels, [value.scale for value in values], [*trained.scale] * copies)
    for value, (low, high) in zip(values, trained.bounds() * copies, strict=True):
        # The rounding of the scale is in the bounds too.
        tolerance = _ROUNDING * (1 + abs(value.scale) + max(abs(x) for x in (*trained.clip, 0) if math.isfinite(x)))
        if not all(math.isclose(a, b, abs_tol=tolerance) for a, b in ((value.low, low), (value.high, high))):
            found = f"keeps {value.label} within {value.low:g} and {value.high:g} after `scale`"
            yield _Difference("clip", (*key, "clip"), f"{found}, but {ORIGIN} gives {low:g} and {high:g}")
    if history != trained.history:
        yield _Difference("history", (*key, "history"), f"is {history}, but {ORIGIN} has {trained.history}")
