"""Describes a run's result in text: for the terminal, for pytest and JUnit, and for reports."""

import math
from collections.abc import Iterator

from twinrig.config.units import DisplayUnit, show
from twinrig.record.events import FaultInfluence
from twinrig.record.plan import PlannedCheck, PlannedMeasurement
from twinrig.record.result import (
    AuthorityWithdrawal,
    CheckResult,
    EffectAttempt,
    ExpectationResult,
    FaultResult,
    MeasurementResult,
    PolicyTiming,
    ProcedureResult,
    Residual,
    RunResult,
    ShadowResult,
    Timing,
    WaitResult,
)

_MAX_AXES_LISTED = 5
_RUNTIMES = {"tick": ", compiled into the tick", "onnxruntime": ", in ONNX Runtime"}
_MAX_LINES = 8  # of one kind; run.json has them all
_LOADS = {
    "virtual": "simulated",
    "physical": "physical, on the real shaft",
    "dynamometer": "dynamometer, applied by a second motor",
}


def summarise(result: RunResult) -> str:
    """Return the verdict, its reasons and a line for each finding."""
    reasons = [f"  - {line}" for reason in result.reasons for line in reason.splitlines()]
    return "\n".join([headline(result), *reasons, *(f"  {label:7}{text}".rstrip() for label, text in _rows(result))])


def properties_of(result: RunResult) -> list[tuple[str, object]]:
    """Return a run's figures as the properties of a JUnit test case."""
    properties: list[tuple[str, object]] = [
        ("twinrig.scenario", result.scenario),
        ("twinrig.rig", result.rig),
        ("twinrig.seed", result.seed),
        ("twinrig.source", result.source),
        ("twinrig.verdict", result.verdict.value),
        ("twinrig.path", result.path),
    ]
    properties += [("twinrig.requirement", requirement) for requirement in result.requirements]
    properties += [(f"twinrig.label.{key}", value) for key, value in result.labels.items()]
    properties += [(f"twinrig.measurement.{one.name}", one.value) for one in result.measurements]
    return properties + [(f"twinrig.margin.{check.name}", check.margin) for check in result.checks]


def headline(result: RunResult) -> str:
    scenario, source = f"{result.scenario} {describe_case(result)}".rstrip(), result.source
    if source == "hardware" and (served := [name for name, one in result.sources.items() if one == "emulated"]):
        source += f", against an emulated {' and '.join(served)}"
    return f"{result.verdict.upper()}  {scenario} on {result.rig}, seed {result.seed} ({source})"


def describe_case(result: RunResult) -> str:
    values = ", ".join(f"{key}={value}" for key, value in result.case.items())
    return f"[{values}]" if values else ""


def check_outcome(check: CheckResult | MeasurementResult) -> str:
    if check.failed:
        return "FAILED"
    if check.passed is None:
        return "measured"
    if not check.passed:
        return "no data"
    return "vacuous" if check.vacuous else "passed"


def signed(item: CheckResult | MeasurementResult, value: float) -> str:
    """Format a margin or a change with its sign, in the unit that the scenario used."""
    text = describe_value(item, value) if isinstance(item, MeasurementResult) else item.show(value, item.unit)
    return f"+{text}" if value >= 0 and not text.startswith("-") else text


def describe_margin(check: CheckResult) -> str:
    if check.margin is None or check.is_logical:
        return ""
    return f"margin {signed(check, check.margin)} at {show(check.worst_at_s or 0.0, 's')}"


def describe_failure(check: CheckResult) -> str:
    """Say when a check failed, and by how much."""
    text, worst_at = f"failed at {show(check.first_failed_at_s or 0.0, 's')}", show(check.worst_at_s or 0.0, "s")
    has_amount = check.margin is not None and not check.is_logical
    amount = check.show(abs(check.margin or 0.0), check.unit)
    if check.kind in ("eventually", "whenever"):
        return f"{text}: its condition was not met in time" + (f", and was {amount} short at best" * has_amount)
    return text + (f", and was {amount} beyond its limit at {worst_at}" * has_amount)


def describe_values_at_worst(check: CheckResult) -> str:
    from twinrig.loop.axis import State  # not at the top, since the pytest plug-in must start without numpy

    def describe(name: str, value: float | None) -> str:
        if name.endswith(".state") and value in set(State):
            return State(int(value or 0)).name.lower()
        return "inf" if value is None else check.show(value, check.units_at_worst.get(name, ""))

    return ", ".join(f"{name} = {describe(name, value)}" for name, value in check.values_at_worst.items())


def _describe_window(item: PlannedCheck | PlannedMeasurement) -> str:
    window = item.between_s
    between = f", between {show(window[0], 's')} and {show(window[1], 's')}" if window else ""
    return f", during {item.during}{between}" if item.during else between


def describe_check(check: PlannedCheck) -> str:
    text = f"{check.kind}: {check.shown()}"
    if check.kind == "whenever":
        text = f"whenever: {check.shown('trigger')}, then: {check.shown()}, within {show(check.within_s, 's')}"
    if check.held_for_s:
        text += f", held for {show(check.held_for_s, 's')}"
    return text + _describe_window(check)


def describe_measurement(measurement: PlannedMeasurement) -> str:
    if not measurement.expression:
        return "supplied by the test"
    parts = [f"{measurement.kind}: {measurement.shown()}"]
    parts += [f"{key}: {text}" for key in ("when", "to", "input", "against") if (text := measurement.shown(key))]
    if measurement.per_turn:
        parts.append(f"{measurement.per_turn:g} per turn")
    if measurement.delay_s:
        parts.append(f"without a delay of {show(1e3 * measurement.delay_s, 'ms')}")
    if measurement.at_s is not None:
        parts.append(f"at {show(measurement.at_s, 's')}")
    if measurement.rank is not None:
        parts.append(f"rank {100 * measurement.rank:g} %")
    return ", ".join(parts) + _describe_window(measurement)


def display_unit_of(item: CheckResult | MeasurementResult) -> DisplayUnit:
    """Return the unit in which to show a check's margin or a measurement's value."""
    return DisplayUnit(name="%", scale=0.01) if item.kind == "overshoot" else item.display_unit(item.unit)


def describe_value(measurement: MeasurementResult, value: float | None = None) -> str:
    """Format a measurement's value, or another number of the same unit, in the unit that the scenario used."""
    value = measurement.value if value is None else value
    if value is None:
        return ""
    in_db = f" ({20 * math.log10(value):.3g} dB)" if measurement.kind == "gain_margin" and value > 0 else ""
    return show(value, display_unit_of(measurement)) + in_db


def describe_limits(measurement: MeasurementResult) -> str:
    limits = {"at least": measurement.min, "at most": measurement.max}
    return " and ".join(f"{key} {describe_value(measurement, one)}" for key, one in limits.items() if one is not None)


def describe_series(measurement: MeasurementResult) -> str:
    """Say what the value of a measurement with several passes is, and how they differ."""
    if not (series := measurement.series):
        return ""
    known = [value for value in series.values if value is not None]
    low, high = (describe_value(measurement, value) for value in (min(known), max(known)))
    text = f"the {'worst' if measurement.has_limits else 'mean'} of {len(known)} passes, from {low} to {high}"
    return text if series.drift is None else f"{text}, drift {signed(measurement, series.drift)}"


def describe_procedure(procedure: ProcedureResult) -> str:
    done = f"{procedure.steps} completed" + (f", with {procedure.cycles} cycles" if procedure.cycles else "")
    return done if procedure.is_done else f"{done}; ENDED in {procedure.ended_in}"


def describe_wait(wait: WaitResult) -> str:
    return f"{'met' if wait.met else 'TIMED OUT'} at {show(wait.time_s, 's')}"


def describe_expected(expected: ExpectationResult) -> str:
    when = "never occurred" if expected.at_s is None else f"occurred at {show(expected.at_s, 's')}"
    return f"{expected.event} event of {expected.axis} {when}"


def describe_policy(policy: PolicyTiming) -> str:
    rate = f"ran at {show(policy.rate_hz, 'Hz')}" + _RUNTIMES.get(policy.runtime or "", "")
    if policy.max_age_s is None:
        return rate
    return f"{rate}; its command was {show(1e3 * policy.max_age_s, 'ms')} old at most"


def describe_influence(result: RunResult, fault: FaultInfluence) -> str:
    """Describe what one fault did in the negative control."""
    if not fault.changed:
        return "changed nothing"
    items = {item.name: item for item in result.judged}
    moved = [f"{name} {signed(items[name], by)}" for name, by in fault.margins.items() if by and name in items]
    return f"moved margins: {', '.join(moved)}" if moved else "changed the run, but no margin"


def describe_levels(fault: FaultResult) -> tuple[str, str]:
    """Format the level at which a fault was injected, and the level that was requested."""
    assert fault.level
    levels, unit = (fault.level.injected, fault.level.requested), fault.level.unit
    injected, requested = (fault.show(level, unit) if unit else show(100 * level, "%") for level in levels)
    return injected, requested


def describe_injection(fault: FaultResult) -> str:
    counted = {"link": " frames", "rig": " times", None: ""}.get(fault.stage, " ticks")
    text = f"applied to {fault.applied} of {fault.eligible}{counted}"
    if fault.level:
        text += ", {} ({} requested)".format(*describe_levels(fault))
    if fault.bound_s is not None:
        text += f", at its limit for {show(fault.bound_s, 's')}"
        if bound := {axis: own.bound_s for axis, own in fault.members.items() if own.bound_s}:
            text += f" on {max(bound, key=bound.__getitem__)} ({len(bound)} of {len(fault.members)} axes reached it)"
    return text + {"baseline": "; a baseline at level zero", "none": "; NO EFFECT"}.get(fault.effect or "", "")


def describe_timing(timing: Timing) -> str:
    if timing.clock == "virtual":
        return f"{timing.ticks} ticks in virtual time"
    emulator = f" (and {timing.emulator_missed} by the emulator)" if timing.emulator_missed else ""
    return (
        f"{timing.ticks} ticks, {timing.missed} missed{emulator}; start latency {timing.late_p99_us:.1f} us (p99), "
        f"execution time {timing.work_p50_us:.1f} us (median); "
        f"{'with' if timing.realtime_priority else 'WITHOUT'} real-time priority"
    )


def describe_load(load: str) -> str:
    return _LOADS.get(load, load)


def describe_withdrawal(withdrawal: AuthorityWithdrawal) -> str:
    return f"{withdrawal.level} at {show(withdrawal.time_s or 0.0, 's')}, for: {withdrawal.event}"


def describe_attempt(attempt: EffectAttempt) -> str:
    began = f"{'retried' if attempt.attempt > 1 else 'commanded'} at {show(attempt.time_s, 's')}"
    return f"{attempt.id}, {began}, ended as {attempt.outcome} at {show(attempt.outcome_at_s, 's')}"


def describe_shadow(shadow: ShadowResult) -> Iterator[str]:
    for name, gap in shadow.divergence.items():
        if not gap.share:
            yield f"{name} never differs"
        elif gap.max is None:
            yield f"{name} is not a number"
        else:
            yield f"{name} differs in {100 * gap.share:.3g} % of ticks, by {show(gap.max, gap.unit)} at most"
    for check in shadow.would_be_violations:
        yield f"would fail {check.name} at {show(check.first_failed_at_s or 0.0, 's')} ({shadow.label})"
    if passed := [check.name for check in shadow.checks if not (check.failed or check.missing)]:
        yield f"would pass {', '.join(passed)} ({shadow.label})"
    for check in shadow.checks:
        if check.missing and not check.failed:
            yield f"no estimate of {check.name}: {check.missing}"


def _rows(result: RunResult) -> Iterator[tuple[str, str]]:
    if result.timing.ticks:
        yield from _rows_of_the_test(result)
    confirmed = {axis: stop.took_s for axis, stop in result.stop.axes.items() if stop.confirmed}
    if len(confirmed) > _MAX_AXES_LISTED:
        confirmed = {f"{len(confirmed)} axes": max(confirmed.values())}
    yield from (("stop", f"{axis}: confirmed after {took_s:.2f} s") for axis, took_s in confirmed.items())
    yield from (("stop", f"{axis}: NOT CONFIRMED") for axis, stop in result.stop.axes.items() if not stop.confirmed)
    yield from (("note", note) for note in result.notes)
    yield "run", result.path


def _rows_of_the_test(result: RunResult) -> Iterator[tuple[str, str]]:
    names = [item.name for items in (result.checks, result.measurements, result.faults) for item in items]
    width = max(map(len, names), default=0)
    for check in result.checks:
        yield "check", f"{check.name:{width}}  {check_outcome(check):8}  {describe_margin(check)}"
        if check.failed:
            yield "", f"  {describe_check(check)}"
            yield "", f"  where {describe_values_at_worst(check)}"
    for measurement in result.measurements:
        text = describe_value(measurement) + " (supplied by the test)" * measurement.is_supplied
        if measurement.margin is not None:
            text += f", margin {signed(measurement, measurement.margin)} ({describe_limits(measurement)})"
        yield (
            "value",
            f"{measurement.name:{width}}  {check_outcome(measurement):8}  {text}",
        )
        if measurement.series:
            yield "", f"  {describe_series(measurement)}"
    if result.procedure:
        yield "steps", describe_procedure(result.procedure)
    if kept := result.reduction:
        signals = f"{len(kept.signals)} signals at {show(1 / kept.interval_s, 'Hz')}"
        yield "record", f"{signals}, {kept.cycles} cycles, and {len(kept.excerpts)} events at full rate"
    yield from (("wait", f"{wait.condition}: {describe_wait(wait)}") for wait in result.waits)
    yield from (("expect", describe_expected(expected)) for expected in result.expect)
    yield from (("fault", f"{fault.name:{width}}  {describe_injection(fault)}") for fault in result.faults)
    if control := result.control:
        for fault in control.faults:
            yield "effect", f"{fault.name:{width}}  {describe_influence(result, fault)} (as {control.form})"
    for action in result.actions:
        yield "action", f"{action.name} at {show(action.time_s or 0, 's')}{'' if action.succeeded else ' FAILED'}"
    yield from (("event", f"{one.axis}: {one.event} at {show(one.time_s, 's')}") for one in result.events)
    for signal, residual in _largest_residuals(result).items():
        is_simulated = result.sources.get(signal.partition(".")[0]) == "simulated"
        if not is_simulated and residual.rmse is not None and residual.max is not None:
            rms, peak = (show(one, result.display_unit(residual.unit)) for one in (residual.rmse, residual.max))
            yield "twin", f"{signal} residual {rms} RMS, {peak} peak"
    yield from _rows_of_authority(result)
    if result.policy:
        yield "policy", describe_policy(result.policy)
    for axis, load in result.plant.real_joints.items() if result.plant else ():
        through = "virtually, through its own drive" if load == "virtual" else f"through the load motor {load}"
        yield "plant", f"{axis} is {result.sources.get(axis)}, and the others simulated; it is loaded {through}"
    if result.load:
        yield "load", describe_load(result.load)
    yield "timing", describe_timing(result.timing)


def _largest_residuals(result: RunResult) -> dict[str, Residual]:
    """Return all residuals, or with many axes the largest of each quantity."""
    if len({signal.partition(".")[0] for signal in result.residuals}) <= _MAX_AXES_LISTED:
        return result.residuals
    ranked = sorted(result.residuals.items(), key=lambda pair: pair[1].rmse or 0.0)
    return dict({signal.partition(".")[2]: (signal, residual) for signal, residual in ranked}.values())


def _rows_of_authority(result: RunResult) -> Iterator[tuple[str, str]]:
    yield from _first_few("verify", [describe_attempt(attempt) for attempt in result.effects])
    if authority := result.authority:
        share = f"{100 * authority.granted_share:.4g} %"
        yield "grant", f"{authority.policy_version} had authority over {authority.asset_id} in {share} of ticks"
        refusals = [f"refused from {r.from_s:.4g} s to {r.to_s:.4g} s, for: {r.reason}" for r in authority.refusals]
        yield from _first_few("grant", refusals)
        yield from (("grant", f"authority {describe_withdrawal(one)}") for one in authority.withdrawals)
    if result.shadow:
        yield from (("shadow", line) for line in describe_shadow(result.shadow))


def _first_few(label: str, lines: list[str]) -> Iterator[tuple[str, str]]:
    yield from ((label, line) for line in lines[:_MAX_LINES])
    if len(lines) > _MAX_LINES:
        yield label, f"and {len(lines) - _MAX_LINES} more"
