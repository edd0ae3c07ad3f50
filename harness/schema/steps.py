"""The schema of a scenario's `steps`, and their expansion into the list that the tick follows."""

import difflib
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from twinrig.config.document import Document, suggest
from twinrig.config.expressions import names_in
from twinrig.config.fields import AnyQuantity, Config, Duration, Identifier, Integer, Label
from twinrig.config.motion import unit_like
from twinrig.config.units import Quantity, display_units_of, parse_quantity
from twinrig.loop.axis import SETPOINT, Mode
from twinrig.record.plan import PlannedProcedure, PlannedStep, StepSpans
from twinrig.schema.waveform import Wave, Waveform
from twinrig.util.errors import ConfigError, KeyPath

MAX_STEPS = 10_000  # with each `for_each` written out; a `repeat` counts once
MAX_POINTS = 1_000_000  # in the waveforms of all those steps
MAX_DEPTH = 6  # of `repeat` inside `repeat`
# The signals `step.NAME` of every procedure, and their units.
STEP_SIGNALS = {"number": "", "count": "", "time": "s", "cycle": "", "looped": "", "done": "", "timed_out": ""}
# These count the steps, and the faults' windows in them, that did not take place as written.
STEP_SIGNALS |= dict.fromkeys(("cut_short", "met_at_once", "disabled", "clamped", "faults_cut_short"), "")
_STEP_KEYS = ("duration", "until", "within", "command")


class Step(Config):
    """One step of a procedure, or a group of steps that is repeated."""

    name: Label | None = Field(default=None, description="The name by which `during` and reports refer to it.")
    duration: Duration | None = Field(default=None, description="How long the step lasts.")
    until: str | None = Field(default=None, description="In place of `duration`: the condition that ends the step.")
    within: Duration | None = Field(
        default=None, description="With `until`: the time allowed, after which the run ends and fails."
    )
    command: dict[str, Any] = Field(
        default={}, description="A constant or a waveform for each `AXIS.FIELD`. An axis that is left out holds."
    )
    repeat: Annotated[Integer, Field(ge=1, le=10**12)] | None = Field(
        default=None, description="How many times the group's `steps` are run."
    )
    for_each: dict[Identifier, Annotated[list[AnyQuantity], Field(min_length=1)]] | None = Field(
        default=None,
        min_length=1,
        description="Lists of values by name. The group's `steps` are run for each combination.",
    )
    steps: list["Step"] | None = Field(
        default=None, min_length=1, description="With `repeat` or `for_each`: the steps of the group."
    )

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.steps or self.repeat or self.for_each:
            if not self.steps:
                raise ConfigError("is missing. List the steps to repeat under it.", "steps")
            if (self.repeat is None) == (self.for_each is None):
                raise ConfigError("has `steps`, so it needs exactly one of `repeat` and `for_each`.")
            for key in self.model_fields_set.intersection(_STEP_KEYS):
                raise ConfigError("belongs to a single step. Move it into one of the group's `steps`.", key)
        elif not self.name:
            raise ConfigError("is missing. Add it.", "name")
        elif (self.duration is None) == (self.until is None):
            raise ConfigError("needs exactly one of `duration`, a time, and `until`, a condition.")
        elif self.until is not None and self.within is None:
            raise ConfigError("is missing, and `until` needs it. Add the time allowed, such as 5 s.", "within")
        elif self.within and self.duration:
            raise ConfigError("can be used only with `until`. Delete it.", "within")
        return self


@dataclass(frozen=True)
class Setpoint:
    """What one step commands in one field of an axis."""

    wave: Wave
    unit: str  # rotary or linear, as it was written
    path: KeyPath  # in the scenario
    is_step: bool = False  # it is meant to jump, even where the mode changes


@dataclass(frozen=True)
class Loop:
    first: int  # the number of the step that it goes back to
    times: int
    depth: int  # 1 for an outermost `repeat`


@dataclass
class ExpandedStep:
    """A step as the tick runs it: once for each point of the grids that it is in."""

    name: str
    path: KeyPath  # in the scenario
    length_s: float  # its `duration`, or its `within`
    until: str | None
    commands: dict[str, dict[str, Setpoint]]  # by axis and field
    variables: Mapping[str, Quantity]
    depth: int  # the number of `repeat`s around it
    loops: list[Loop] = field(default_factory=list)  # those that end with it, the innermost first

    @property
    def last_start_s(self) -> float:
        """The time at which the last of its waveforms begins."""
        waves = [setpoint.wave for fields in self.commands.values() for setpoint in fields.values()]
        return max((wave.begins_s for wave in waves), default=0.0)

    def mode_of(self, axis: str) -> Mode:
        """Return the mode of the outermost commanded field, or NONE if the step leaves the axis out."""
        return max(map(mode_of_field, self.commands.get(axis, ())), default=Mode.NONE)


def mode_of_field(name: str) -> Mode:
    return Mode.IMPEDANCE if name in ("kp", "kd") else Mode[name.upper()]


@dataclass
class Procedure:
    """A scenario's `steps`, validated and expanded."""

    steps: list[ExpandedStep] = field(default_factory=list)
    spans: dict[str, StepSpans] = field(default_factory=dict)  # of each named step and group
    units: dict[str, str] = field(default_factory=dict)  # of the `for_each` variables
    shortest_s: float = 0.0
    longest_s: float = 0.0  # with each `until` taking all of its time

    @property
    def axes(self) -> list[str]:
        return list(self.steps[0].commands)

    @property
    def commanded_signals(self) -> list[str]:
        fields = ((axis, name) for step in self.steps for axis, fields in step.commands.items() for name in fields)
        return [f"{axis}.command.{name}" for axis, name in dict.fromkeys(fields)]

    @property
    def conditions(self) -> dict[KeyPath, str]:
        """Each `until`, by the place of its step in the scenario."""
        return {step.path: step.until for step in self.steps if step.until}

    def modes_of(self, axis: str) -> list[Mode]:
        return sorted({step.mode_of(axis) for step in self.steps} - {Mode.NONE})

    def can_follow_itself(self, name: str) -> bool:
        """Whether one pass through a step or a group can come straight after another."""
        spans = self.spans[name].numbers
        firsts = {first for first, _ in spans}
        return any(firsts & {last + 1, *(loop.first for loop in self.steps[last].loops)} for _, last in spans)

    def check_commands_read(self, name: str, expressions: Iterable[str]) -> None:
        """Raise ConfigError if an expression reads a setpoint that is 0 throughout that step or group."""
        numbers = [number for first, last in self.spans[name].numbers for number in range(first, last + 1)]
        for signal in sorted({signal for text in expressions for signal in names_in(text)}):
            axis, _, field = signal.replace(".sent.", ".command.").partition(".command.")
            if axis in self.axes and field in SETPOINT and field not in self._fields_in_force(axis, numbers):
                raise ConfigError(f"is {name}, which does not set {signal}. Check {axis}.{field}.", "during")

    def _fields_in_force(self, axis: str, numbers: Iterable[int]) -> set[str]:
        """Return the fields that those steps command, or that they hold from a step that can come before."""
        before = {number: [number - 1] for number in range(len(self.steps))}
        for last, step in enumerate(self.steps):
            for loop in step.loops:
                before[loop.first].append(last)
        pending, seen, fields = list(numbers), set[int](), set[str]()
        while pending:
            if (number := pending.pop()) not in seen:
                seen.add(number)
                fields.update(own := self.steps[number].commands.get(axis, ()))
                pending += [] if own else before[number]
        return fields

    def check_first_step(self, document: Document) -> None:
        """Raise FileError unless the first step commands every axis that a later one does."""
        first = self.steps[0]
        for step in self.steps:
            for axis in step.commands.keys() - first.commands.keys():
                fix = f"Say how it starts, as in {axis}.torque: 0 N*m."
                problem = f"lacks {axis}, which the step {step.name} commands."
                raise document.error((*first.path, "command"), f"{problem} {fix}")

    def check_window(self, name: str, until_s: float = 0.0, key: str = "between") -> None:
        """Raise ConfigError unless a step or group has that name, and can last for `until_s`."""
        if name not in self.spans:
            raise ConfigError(f"is {name}, which is not a step. {suggest(name, self.spans)}", "during")
        if until_s > (length_s := self.spans[name].longest_s) + 1e-9:
            problem = f"reaches {until_s:g} s, but {name} lasts for at most {length_s:g} s."
            raise ConfigError(f"{problem} With `during`, times count from the start of the step.", key)

    def planned(self) -> PlannedProcedure:
        steps = [
            PlannedStep(
                name=step.name,
                until=step.until,
                length_s=step.length_s,
                is_repeated=step.depth > 0,
                variables={name: quantity.value for name, quantity in step.variables.items()},
            )
            for step in self.steps
        ]
        display_units = display_units_of(quantity for step in self.steps for quantity in step.variables.values())
        return PlannedProcedure(steps=steps, spans=self.spans, units=self.units, display_units=display_units)


def load_procedure(document: Document, steps: Sequence[Step], rate_hz: float) -> Procedure:
    """Expand a scenario's steps. Raises FileError."""
    expansion = _Expansion(document, rate_hz)
    procedure = expansion.procedure
    procedure.shortest_s, procedure.longest_s = expansion.add_all(steps, ("steps",), {}, 0)
    if not (first := procedure.steps[0]).commands and not any(step.commands for step in procedure.steps):
        raise document.error((*first.path, "command"), "is missing. Add one, as in {wheel.velocity: 10 rad/s}.")
    return procedure


class _Expansion:
    """Appends steps to a procedure. The `add` methods return the shortest and the longest time that they take."""

    def __init__(self, document: Document, rate_hz: float) -> None:
        self._document, self._rate_hz, self.procedure = document, rate_hz, Procedure()
        self._paths: dict[str, KeyPath] = {}  # by name
        self._used_variables: set[str] = set()
        self._points = 0

    def add_all(
        self, steps: Sequence[Step], path: KeyPath, variables: Mapping[str, Quantity], depth: int
    ) -> tuple[float, float]:
        lengths_s = []
        for index, step in enumerate(steps):
            with self._document.locating(*path, index):
                if step.name and self._paths.setdefault(step.name, (*path, index)) != (*path, index):
                    raise ConfigError(f"is {step.name}, like that of an earlier step. Rename one.", "name")
                add = self._add_grid if step.for_each else self._add_loop if step.repeat else self._add_step
                lengths_s.append(add(step, (*path, index), variables, depth))
        return _totals(lengths_s)

    def _add_pass(
        self, group: Step, path: KeyPath, variables: Mapping[str, Quantity], depth: int
    ) -> tuple[float, float]:
        first = len(self.procedure.steps)
        lengths_s = self.add_all(group.steps or (), (*path, "steps"), variables, depth)
        self._add_span(group, first, depth, lengths_s[1])
        return lengths_s

    def _add_span(self, step: Step, first: int, depth: int, longest_s: float) -> None:
        if step.name:
            spans = self.procedure.spans.setdefault(step.name, StepSpans(numbers=[], depth=depth, longest_s=longest_s))
            spans.numbers.append((first, len(self.procedure.steps) - 1))

    def _add_loop(
        self, group: Step, path: KeyPath, variables: Mapping[str, Quantity], depth: int
    ) -> tuple[float, float]:
        if depth >= MAX_DEPTH:
            raise ConfigError(f"is inside {MAX_DEPTH} others, which is the most. Remove one.", "repeat")
        first, times = len(self.procedure.steps), group.repeat or 1
        shortest_s, longest_s = self._add_pass(group, path, variables, depth + 1)
        self.procedure.steps[-1].loops.append(Loop(first, times, depth + 1))
        return times * shortest_s, times * longest_s

    def _add_grid(
        self, group: Step, path: KeyPath, variables: Mapping[str, Quantity], depth: int
    ) -> tuple[float, float]:
        grid = group.for_each or {}
        for name, values in grid.items():
            if name in STEP_SIGNALS or name in variables:
                raise ConfigError(f"would hide the signal step.{name}. Rename it.", "for_each", name)
            unit = self.procedure.units.setdefault(name, str(values[0].dimension))
            for index, value in enumerate(values):
                value.to(unit, "for_each", name, index)
        self._used_variables -= grid.keys()
        points = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
        lengths_s = [self._add_pass(group, path, {**variables, **point}, depth) for point in points]
        for name in grid.keys() - self._used_variables:
            fix = f"Write {name} in place of a value under `command`."
            raise ConfigError(f"is not used, so each of its values would run the same test. {fix}", "for_each", name)
        return _totals(lengths_s)

    def _add_step(
        self, step: Step, path: KeyPath, variables: Mapping[str, Quantity], depth: int
    ) -> tuple[float, float]:
        if len(self.procedure.steps) >= MAX_STEPS:
            raise ConfigError(f"makes more than {MAX_STEPS} steps, with each `for_each` written out. Split the test.")
        length_s, period_s = step.duration or step.within or 0.0, 1 / self._rate_hz
        if length_s < period_s - 1e-9:
            key = "duration" if step.duration else "within"
            raise ConfigError("is shorter than one tick. Lengthen it, or raise the rate.", key)
        commands: dict[str, dict[str, Setpoint]] = {}
        for signal, given in step.command.items():
            axis, _, name = signal.replace(".command.", ".").partition(".")
            if name not in SETPOINT or name in commands.get(axis, ()):
                fix = f"Write AXIS.FIELD once, with one of {', '.join(SETPOINT)}."
                raise ConfigError(f"is not a field of an axis's command, or repeats one. {fix}", "command", signal)
            with self._document.locating(*path, "command", signal):
                given = self._substituted(given, variables)
                commands.setdefault(axis, {})[name] = self._setpoint(step, (*path, "command", signal), name, given)
        self._used_variables.update(re.findall(r"\bstep\.(\w+)", step.until or ""))
        self.procedure.steps.append(
            ExpandedStep(str(step.name), path, length_s, step.until, commands, variables, depth)
        )
        # The step after an `until` starts in the tick after the one that met it.
        longest_s = length_s + 2 * period_s * bool(step.until)
        self._add_span(step, len(self.procedure.steps) - 1, MAX_DEPTH, length_s)
        return period_s if step.until else length_s, longest_s

    def _setpoint(self, step: Step, path: KeyPath, name: str, given: object) -> Setpoint:
        if not isinstance(given, dict):
            unit = unit_like(SETPOINT[name], quantity := parse_quantity(given))
            return Setpoint(Wave([(0.0, quantity.to(unit))]), unit, path)
        waveform, length_s = self._document.validate(Waveform, path, given), step.duration or step.within or 0.0
        unit = unit_like(SETPOINT[name], parse_quantity(f"1 {waveform.own_unit}"))
        wave = waveform.wave(unit)
        waveform.check_timing(self._rate_hz, length_s, "step")
        # An `until` may end a ramp on purpose, as in a search for the breakaway torque.
        if step.duration and (ends_s := waveform.schedule_ends_s) > length_s + 1e-9:
            raise ConfigError(f"lasts until {ends_s:g} s, and its step only {length_s:g} s. Lengthen the step.")
        self._points += len(wave.points)
        if self._points > MAX_POINTS:
            raise ConfigError(f"takes the steps beyond {MAX_POINTS} points in all. Use `repeat`, or split the test.")
        return Setpoint(wave, unit, path, is_step=waveform.step is not None)

    def _substituted(self, node: object, variables: Mapping[str, Quantity]) -> object:
        """Replace each value that is the name of a variable, with or without a minus sign."""
        if isinstance(node, dict):
            return {key: self._substituted(value, variables) for key, value in node.items()}
        if isinstance(node, list):
            return [self._substituted(item, variables) for item in node]
        parts = re.fullmatch(r"(-?)\s*(?:step\.)?(\w+)", node) if isinstance(node, str) else None
        if parts and parts[2] not in variables and difflib.get_close_matches(parts[2], variables, 1, 0.8):
            raise ConfigError(f"has {parts[2]}, which is not a variable. {suggest(parts[2], variables)}")
        if not parts or parts[2] not in variables:
            return node
        self._used_variables.add(parts[2])
        value = variables[parts[2]]
        return Quantity(-value.value, value.dimension, f"-{value.text}".removeprefix("--")) if parts[1] else value


def _totals(lengths_s: Sequence[tuple[float, float]]) -> tuple[float, float]:
    return math.fsum(shortest for shortest, _ in lengths_s), math.fsum(longest for _, longest in lengths_s)
