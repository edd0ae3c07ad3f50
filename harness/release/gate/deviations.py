"""Finds how each run deviates from its scenario as written, and from the equipment and world that were mapped."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from pydantic import JsonValue

from twinrig.config.expressions import parse_condition
from twinrig.config.units import show
from twinrig.loop.axis import LIMIT_ROUNDING
from twinrig.loop.evaluator import evaluate_table
from twinrig.record.analyses.map import MapDocument
from twinrig.record.events import FinishedEarly
from twinrig.record.identities import RunIdentities
from twinrig.record.reader import RunFolder
from twinrig.release.gate.answer import short_hash
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.run_evidence import RunEvidence
from twinrig.util.errors import ConfigError

_MIN_SHADOW_SHARE = 0.5  # of the mapped scenario's duration
_MIN_SHADOW_SPEED_SHARE = 0.2  # of the pilots' highest speed
_RANGE_EXTENSION_SHARE = 0.1  # of a variable's sampled range, at each end
_ROUNDING = 1e-9  # relative, for a variable with one fixed value
_NOT_READBACK = ("twin.", "ahead.", "command.", "sent.")
_DECIDED_ONCE = ("eventually", "finally")  # kinds of check
_SIMULATED_DRIVER = "direct"  # it can replace any drive, so its settings say nothing about the equipment


class _AxisSettings(NamedTuple):
    origin: str
    axis: str
    values: Mapping[str, JsonValue]


def find_deviations(evidence: EvidenceSet) -> None:
    """Set the `deviations` of each run that has a record."""
    mapped = evidence.newest_map.document if evidence.newest_map else None
    references, pilots, shadows = list(_reference_settings(evidence, mapped)), evidence.pilots, evidence.shadows
    newest = {one.test_function: run for run in evidence.runs if (one := run.summary.definition) and one.test_sha256}
    for run in evidence.runs:
        if not run.record:
            continue
        run.deviations = [*_from_definition(run.record), *_from_equipment(run.identities, references)]
        run.deviations += _from_newest_test_code(run, newest)
        if not mapped:
            continue
        run.deviations += _from_mapped_world(run.identities, mapped)
        run.deviations += _world_without_readback(run.identities)
        if run in pilots or run.identities.world_settings:
            run.deviations += _beyond_mapped_limits(run.record, mapped)
        if run in pilots or run in shadows:
            run.deviations += _outside_envelope(run.identities, mapped)
            run.deviations += _inside_exclusions(run.identities, mapped)
        if run in shadows:
            run.deviations += _too_short(run.record, mapped)
            run.deviations += _too_slow(run, pilots)


def world_inputs(identities: RunIdentities) -> dict[str, list[str]]:
    """Return the signals that the world reads of each axis that the policy commands, without the axis's name."""
    if not identities.world_settings:
        return {}
    inputs = identities.world_settings.connect.values()
    return {
        axis: [signal.removeprefix(f"{axis}.") for signal in inputs if signal.startswith(f"{axis}.")]
        for axis in identities.policy_axes
    }


def _from_definition(record: RunFolder) -> Iterator[str]:
    if "definition" not in record.plan.model_fields_set:
        yield "it was recorded by an earlier version of twinrig, which did not store overrides"
    elif not record.plan.definition:
        yield "it is a replay or a study's episode, not a run of a scenario file"
    elif overrides := record.plan.definition.overrides:
        yield f"it was overridden on the command line: {'; '.join(overrides)}"
    yield from _early_finish(record)


def _from_newest_test_code(run: RunEvidence, newest: Mapping[str | None, RunEvidence]) -> Iterator[str]:
    """Report a run of a Python test that was edited later. `newest` has the last run of each test function."""
    if (own := run.summary.definition) and own.test_sha256:
        last = newest[own.test_function]
        if last.summary.definition and last.summary.definition.test_sha256 != own.test_sha256:
            yield f"its test, {own.test_function}, was edited before {last.name}. Run all its cases again"


def _early_finish(record: RunFolder) -> Iterator[str]:
    """Report a test that ended its run early, although a check without a window applies to the whole duration."""
    plan, ended_s = record.plan, record.running.last().get("time", 0.0)
    is_early = record.events_of(FinishedEarly) and ended_s < plan.duration_s - 2 * plan.period_s
    unbounded = [check.name for check in plan.checks if not check.between_s and check.kind not in _DECIDED_ONCE]
    if is_early and unbounded and not record.running.last().get("world.done"):
        yield (
            f"its test ended it at {show(ended_s, 's')} of {show(plan.duration_s, 's')}, but the check "
            f"{unbounded[0]} applies to the whole duration. Wait for the run to end, or give the check a `between`"
        )


def _reference_settings(evidence: EvidenceSet, mapped: MapDocument | None) -> Iterator[_AxisSettings]:
    """Yield each axis's settings in the map, and in the runs that calibrated and validated its twin."""
    if mapped and mapped.axes:
        yield from (_AxisSettings("the map", axis, values) for axis, values in mapped.axes.items())
    for axis in evidence.posteriors:
        for analysis in (one for one in evidence.analyses_of(axis) if one.kind in ("posterior", "validation")):
            for run in filter(analysis.uses, evidence.inventory.runs):
                if values := run.identities.axes.get(axis):
                    yield _AxisSettings(f"the data of {analysis.path}", axis, values)


def _from_equipment(identities: RunIdentities, references: list[_AxisSettings]) -> Iterator[str]:
    reported = set()
    for origin, axis, expected in references:
        actual = identities.axes.get(axis)
        if not actual or axis in reported or _SIMULATED_DRIVER in (actual.get("driver"), expected.get("driver")):
            continue
        changed = [key for key, value in actual.items() if value != expected.get(key, value)]
        if changed:
            reported.add(axis)
            keys = ["driver"] if "driver" in changed else changed  # another driver has other keys
            yield f"{axis} differs from {origin} in {' and '.join(keys)}"


def _from_mapped_world(identities: RunIdentities, mapped: MapDocument) -> Iterator[str]:
    if identities.world_hash and mapped.world_hash and identities.world_hash != mapped.world_hash:
        actual_hash, mapped_hash = short_hash(identities.world_hash), short_hash(mapped.world_hash)
        yield f"its world's code ({actual_hash}) is not the code that was mapped ({mapped_hash})"
    elif (actual := identities.world_settings) and (expected := mapped.world_settings):
        fixed = {key: value for key, value in actual.values.items() if key not in mapped.envelope.variables}
        changed = [key for key, value in fixed.items() if value != expected.values.get(key)]
        changed += [f"world.connect.{key}" for key, name in actual.connect.items() if name != expected.connect.get(key)]
        if changed:
            yield f"it differs from the map in {' and '.join(changed)}, which the envelope does not vary"


def _world_without_readback(identities: RunIdentities) -> Iterator[str]:
    """Report a world that reads no feedback of an axis, since its checks then cannot detect a fault of that axis."""
    for axis, fields in world_inputs(identities).items():
        if fields and all(field.startswith(_NOT_READBACK) for field in fields):
            yield f"its world reads {axis}.{fields[0]}, but no readback of {axis}"


def _beyond_mapped_limits(record: RunFolder, mapped: MapDocument) -> Iterator[str]:
    """Report commands above the limits of the map's rig, which clamped the policy and so did not test them."""
    signals = record.running
    for axis, limits in (mapped.limits or {}).items():
        for name, limit in ((f"{axis}.sent.velocity", limits.velocity), (f"{axis}.sent.torque", limits.torque)):
            if limit is None or name not in signals:
                continue
            if (peak := np.nanmax(np.abs(signals[name]), initial=0.0)) > LIMIT_ROUNDING * limit:
                unit = signals.units[name]
                yield f"it sent {axis} {show(peak, unit)}, but the map was made with a limit of {show(limit, unit)}"


def _outside_envelope(identities: RunIdentities, mapped: MapDocument) -> Iterator[str]:
    values = identities.world_settings.values if identities.world_settings else {}
    for key, variable in mapped.envelope.variables.items():
        # The 0.1% and 99.9% quantiles lie a little inside the distribution's range.
        extension = _RANGE_EXTENSION_SHARE * (variable.high - variable.low) + _ROUNDING * abs(variable.median)
        # A stated `range` only cuts the distribution off. It may be far wider than what was sampled.
        lowest, highest = variable.range
        low = max(variable.low - extension, -math.inf if lowest is None else lowest)
        high = min(variable.high + extension, math.inf if highest is None else highest)
        if key in values and not low <= float(values[key]) <= high:
            value, ends = show(float(values[key]), variable.unit), f"{low:.4g} to {show(high, variable.unit)}"
            yield f"its {key} is {value}, outside the mapped range of {ends}"


def _inside_exclusions(identities: RunIdentities, mapped: MapDocument) -> Iterator[str]:
    values = identities.world_settings.values if identities.world_settings else {}
    units = {key: variable.unit for key, variable in mapped.envelope.variables.items() if key in values}
    for text in mapped.envelope.exclusions:
        try:
            exclusion = parse_condition(text, units)
        except ConfigError:  # it names a variable that is not a value of the run's world
            continue
        if evaluate_table(exclusion.code, np.array([[float(values[key])] for key in exclusion.signals]))[1][0]:
            yield f"its world is one that the map excludes: {text}"


def _too_short(record: RunFolder, mapped: MapDocument) -> Iterator[str]:
    last, mapped_s = record.running.last(), mapped.duration_s or 0.0
    if (ended_s := last.get("time", 0.0)) < _MIN_SHADOW_SHARE * mapped_s and not last.get("world.done"):
        yield f"it lasted {show(ended_s, 's')}, but the map's scenario lasts {show(mapped_s, 's')}"


def _too_slow(shadow: RunEvidence, pilots: Sequence[RunEvidence]) -> Iterator[str]:
    """Report a shadow run in which the machine hardly moved, so that the policy had nothing to react to."""
    for axis in dict.fromkeys(axis for pilot in pilots for axis in pilot.identities.policy_axes):
        own, usual = _peak_speed(shadow, axis), max(_peak_speed(pilot, axis) for pilot in pilots)
        if own < _MIN_SHADOW_SPEED_SHARE * usual:
            yield f"{axis} reached only {show(own, 'rad/s')} in it, against {show(usual, 'rad/s')} in a pilot run"


def _peak_speed(run: RunEvidence, axis: str) -> float:
    if not run.record or f"{axis}.velocity" not in run.record.running:
        return 0.0
    return float(np.nanmax(np.abs(run.record.running[f"{axis}.velocity"]), initial=0.0))
