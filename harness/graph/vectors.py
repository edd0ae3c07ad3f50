"""Writes out the groups and vectors in a scenario's keys, so that the graph and the judge see only scalar signals."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from twinrig.config.fields import Config
from twinrig.config.motion import check_motion
from twinrig.config.vectors import Vectors
from twinrig.schema.check import Check
from twinrig.schema.measurement import CONDITION_KEYS
from twinrig.schema.scenario import Scenario
from twinrig.schema.steps import Procedure, Setpoint
from twinrig.util.errors import ConfigError

_Keys = TypeVar("_Keys", bound=Config)
_CONDITIONS = ("always", "eventually", "at_end", "whenever", "then", "when", "postcondition", *CONDITION_KEYS)
_FORBIDDEN = ("never", "contradiction")  # one member is enough to make these true


def written_out(scenario: Scenario, vectors: Vectors) -> Scenario:
    """Raises FileError."""
    keys, document, originals = scenario.keys, scenario.document, dict(scenario.written)

    def each(key: str, items: list[_Keys]) -> list[_Keys]:
        written = []
        for number, item in enumerate(items):
            with document.locating(key, number):
                values = item.value_keys if key == "measurements" else ()  # type: ignore[attr-defined]
                written.append(_with_expressions(item, vectors, values, originals))
        return written

    checks = [list(_for_each_twin(check, vectors)) for check in each("checks", keys.checks)]
    changes = {
        # A check keeps its place, so that an error finds its line.
        "checks": [first for first, *_ in checks] + [check for _, *others in checks for check in others],
        "measurements": each("measurements", keys.measurements),
        "effects": each("effects", keys.effects),
        "expect": [
            one.model_copy(update={"axis": axis or None})
            for one in keys.expect
            for axis in vectors.axes(one.axis or "")
        ],
    }
    procedure = scenario.procedure and _procedure(scenario, scenario.procedure, vectors)
    faults = each("faults", scenario.faults)
    return replace(
        scenario, keys=keys.model_copy(update=changes), faults=faults, procedure=procedure, written=originals
    )


def _with_expressions(item: _Keys, vectors: Vectors, value_keys: tuple[str, ...], originals: dict[str, str]) -> _Keys:
    changes: dict[str, str] = {}
    for key in (key for key in (*value_keys, *_CONDITIONS, *_FORBIDDEN) if isinstance(getattr(item, key, None), str)):
        try:
            text, quantifier = getattr(item, key), "any" if key in _FORBIDDEN else "all"
            written = vectors.value(text) if key in value_keys else vectors.condition(text, quantifier)
        except ConfigError as error:
            raise ConfigError(str(error), type(item).model_fields[key].alias or key) from error
        if written != text:
            changes[key], originals[written] = written, text
    return item.model_copy(update=changes) if changes else item


def _for_each_twin(check: Check, vectors: Vectors) -> Iterator[Check]:
    """Yield a check for each member of the group that follows its twin."""
    owner, _, field = (check.follows_twin or "").partition(".")
    if owner not in vectors.groups:
        yield check
    for axis in vectors.groups.get(owner, ()):
        yield check.model_copy(update={"name": f"{check.name}[{axis}]", "follows_twin": f"{axis}.{field}"})


def _procedure(scenario: Scenario, procedure: Procedure, vectors: Vectors) -> Procedure:
    steps = []
    for step in procedure.steps:
        commands: dict[str, dict[str, Setpoint]] = {}
        # An axis's own command replaces its group's.
        for name in sorted(step.commands, key=lambda name: name not in vectors.groups):
            for axis in vectors.axes(name):
                commands[axis] = {**commands.get(axis, {}), **step.commands[name]}
        for axis, fields in commands.items():
            for field, setpoint in fields.items():
                with scenario.document.locating(*setpoint.path):
                    check_motion(setpoint.unit, vectors.command_unit(axis, field), axis)
        with scenario.document.locating(*step.path, "until"):
            steps.append(replace(step, commands=commands, until=step.until and vectors.condition(step.until)))
    written = replace(procedure, steps=steps)
    written.check_first_step(scenario.document)
    return written
