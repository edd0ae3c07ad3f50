"""Decides the verdict of a run, from its folder alone."""

from collections.abc import Iterator

from twinrig.analysis.judge import authority, checks, effects, metrics, shadow
from twinrig.analysis.judge.figures import Figures
from twinrig.analysis.judge.measurements import supplied_measurement
from twinrig.analysis.judge.notes import notes_on
from twinrig.analysis.judge.procedure import describe_end, judge_procedure
from twinrig.analysis.segments.combination import combine
from twinrig.analysis.summary import describe_expected, describe_failure, describe_limits, describe_value
from twinrig.analysis.validity.conditions import unmet_conditions
from twinrig.analysis.validity.faults import effect_of, effect_times_s
from twinrig.config.units import show
from twinrig.record.events import (
    ActionDone,
    ControlSimulated,
    DeviceIdentified,
    EngineLaunched,
    FaultCounts,
    Measured,
    NegativeControl,
    ParametersRead,
    RunAborted,
    RunBlocked,
    StoppedOnFailure,
    TestFailed,
    Waited,
)
from twinrig.record.reader import RunFolder
from twinrig.record.result import ActionResult, DriveEvent, FaultResult, RunResult, StopSummary, WaitResult
from twinrig.record.verdict import RULES_VERSION, Reason, Verdict
from twinrig.sdk.link import SOURCES
from twinrig.util.reason_codes import ReasonCode

# When a failure ends a run, these only say that the rest of the test was not reached.
_UNMET_AFTER_AN_EARLY_END = frozenset(
    {
        ReasonCode.STIMULUS_INCOMPLETE,
        ReasonCode.STEPS_INCOMPLETE,
        ReasonCode.WINDOW_INCOMPLETE,
        ReasonCode.WORLD_NOT_DONE,
        ReasonCode.ACTION_NOT_DONE,
        ReasonCode.FAULT_NOT_INJECTED,
        ReasonCode.FAULT_NO_EFFECT,
        ReasonCode.DATA_MISSING,
        ReasonCode.NO_SAMPLE_IN_WINDOW,
        ReasonCode.NO_CHECKS,
    }
)


def judge(record: RunFolder) -> RunResult:
    """Evaluate a run, and return the content of its `run.json`."""
    record, figures = combine(record) if record.plan.reduction else (record, Figures.of(record))
    result = _evaluate(record, figures)
    result.verdict, reasons = _decide(record, result)
    result.reasons = [reason.message for reason in reasons]
    result.reason_codes = [str(reason.code) for reason in reasons]
    result.notes = list(notes_on(record, result))
    return RunResult.model_validate(result.to_json())  # exactly as it will be read back


def _decide(record: RunFolder, result: RunResult) -> tuple[Verdict, list[Reason]]:
    """Return the verdict and every reason, with those that decide it first.

    1. A run that was blocked or aborted has that verdict.
    2. A failure gives `fail`, unless an unmet validity condition could have caused it.
    3. Any unmet validity condition gives `invalid`.
    4. Only then is it `pass`.
    """
    failures = [Reason(Verdict.FAIL, code, message) for code, message in failures_of(record, result)]
    if interruptions := list(_interruptions(record, result)):
        verdict = max((reason.verdict for reason in interruptions), key=lambda one: one.exit_code)
        return verdict, interruptions + failures
    unmet = sorted(unmet_conditions(record, result), key=lambda pair: not pair[0].hides_failure)
    if result.procedure and result.procedure.timed_out:
        unmet = [pair for pair in unmet if pair[0].code not in _UNMET_AFTER_AN_EARLY_END]
    elif failures and record.events_of(StoppedOnFailure):
        # Such a run has not `ran_to_its_end`, or a `finally` or an `eventually` would be judged too early.
        excused = {ReasonCode.RUN_INCOMPLETE, *_UNMET_AFTER_AN_EARLY_END}
        unmet = [pair for pair in unmet if pair[0].code not in excused]
    gaps = [Reason(Verdict.INVALID, condition.code, message) for condition, message in unmet]
    if failures and not any(condition.hides_failure for condition, _ in unmet):
        return Verdict.FAIL, failures + gaps
    return Verdict.INVALID if gaps else Verdict.PASS, gaps + failures


def _interruptions(record: RunFolder, result: RunResult) -> Iterator[Reason]:
    """Yield the reasons for `aborted` and `blocked`."""
    aborts = sorted(record.events_of(RunAborted), key=lambda event: not event.is_first_cause)
    for event in [event for event in aborts if not event.unless_explained] or aborts:
        yield Reason(Verdict.ABORTED, event.code, event.reason)
    if not record.is_closed:
        message = "the run was never closed: it is still going, or its processes died, or its folder is cut off"
        yield Reason(Verdict.ABORTED, ReasonCode.RECORD_DAMAGED, message)
    elif not record.is_complete:
        message = "the run folder is cut off: it contains less than was written to it"
        yield Reason(Verdict.ABORTED, ReasonCode.RECORD_DAMAGED, message)
    for axis, stop in result.stop.axes.items():
        if not stop.confirmed:
            message = f"STOP NOT CONFIRMED, {axis} may be running: {stop.found}"
            yield Reason(Verdict.ABORTED, ReasonCode.STOP_NOT_CONFIRMED, message)
    for blocked in record.events_of(RunBlocked):
        yield Reason(Verdict.BLOCKED, blocked.code, blocked.reason)


def failures_of(record: RunFolder, result: RunResult) -> Iterator[tuple[ReasonCode, str]]:
    """Yield what the run showed to be wrong with the device or the policy, whatever its verdict."""
    for check in result.checks:
        if check.failed:
            faults = ", ".join(check.active_faults) or "none"
            yield ReasonCode.CHECK_FAILED, f"the check {check.name} {describe_failure(check)}; faults active: {faults}"
    for one in result.measurements:
        if one.failed:
            message = f"the measurement {one.name} is {describe_value(one)}, and must be {describe_limits(one)}"
            yield ReasonCode.MEASUREMENT_FAILED, message
    if result.procedure and result.procedure.timed_out:
        yield ReasonCode.STEP_TIMED_OUT, f"{describe_end(result.procedure)}: {result.procedure.timed_out}"
    for wait in result.waits:
        if not wait.met:
            yield ReasonCode.WAIT_TIMED_OUT, f"the wait for `{wait.condition}` timed out at {show(wait.time_s, 's')}"
    for expected in result.expect:
        if record.ran_to_its_end and not expected.passed:
            deadline = f", and was due by {show(expected.by_s, 's')}" if expected.by_s else ""
            yield ReasonCode.EXPECTED_EVENT_MISSING, f"the expected {describe_expected(expected)}{deadline}"
    for message in effects.failures(record, result.effects):
        yield ReasonCode.EFFECT_NOT_CONFIRMED, message
    if record.plan.authority and result.authority:
        for message in authority.failures(record, record.plan.authority, result.authority):
            yield ReasonCode.AUTHORITY_VIOLATED, message
    for event in record.events_of(TestFailed):
        yield ReasonCode.TEST_FAILED, f"{event.test}: {event.message}"


def _evaluate(record: RunFolder, figures: Figures) -> RunResult:
    """Return all of the result except its verdict, reasons and notes."""
    plan, closing, events = record.plan, record.closing, figures.events
    sources = dict.fromkeys([*plan.axes, "policy"] if plan.external else plan.axes, "simulated")
    sources |= {event.axis: event.source for event in record.events_of(DeviceIdentified)}
    # A served drive or sensor is part of the bench, and not under test.
    served = [*plan.axes_with_role("served"), *(name for name, sensor in plan.sensors.items() if sensor.is_served)]
    tested = [source for name, source in sources.items() if name not in served]
    result = RunResult(
        format=plan.format,
        rules_version=RULES_VERSION,
        scenario=plan.scenario,
        rig=plan.rig,
        form=plan.form,
        seed=plan.seed,
        started=plan.started,
        labels=plan.labels,
        requirements=plan.requirements,
        source=min(tested, key=SOURCES.index, default="simulated"),
        sources=sources,
        verdict=Verdict.ABORTED,
        reasons=[],
        notes=[],
        path=str(record.path),
        checks=figures.checks,
        measurements=[*figures.measurements, *map(supplied_measurement, record.events_of(Measured))],
        waits=[WaitResult(condition=one.condition, time_s=one.time_s, met=one.met) for one in record.events_of(Waited)],
        expect=list(checks.judge_expectations(record, events)),
        events=events,
        actions=[
            ActionResult(name=one.name, time_s=one.time_s, succeeded=one.succeeded, output=one.output)
            for one in record.events_of(ActionDone)
        ],
        faults=list(_faults(record, events)),
        timing=figures.timing,
        links=closing.links,
        parameters={event.axis: event.values for event in record.events_of(ParametersRead)},
        clamps=figures.clamps,
        residuals=figures.residuals,
        final=metrics.final_values(record),
        stop=StopSummary(confirmed=_is_stop_confirmed(record), axes=closing.stops or {}),
        event_count=len(record.events),
    )
    controls = record.events_of(ControlSimulated)
    optional = {
        "case": plan.case,
        "load": plan.load,
        "plant": plan.plant,
        "procedure": judge_procedure(record),
        "reduction": figures.reduction,
        "definition": plan.definition,
        "authority": plan.authority and authority.judge_authority(record, plan.authority),
        "shadow": plan.shadow and shadow.judge_shadow(record, plan.shadow),
        "blocked_frames": closing.blocked_frames,
        "policy": metrics.policy_timing(record),
        "control": controls and NegativeControl(form=controls[-1].form, faults=controls[-1].faults),
    }
    if plan.effects:
        result.effects = effects.judge_effects(record)
    return result.model_copy(update={key: part for key, part in optional.items() if part})


def _faults(record: RunFolder, events: list[DriveEvent]) -> Iterator[FaultResult]:
    for planned in record.plan.faults:
        counts = record.closing.faults.get(planned.name) or FaultCounts(eligible=0, applied=0)
        fault = FaultResult(**planned.to_json(), **counts.to_json())
        fault.effect = effect_of(record, fault, events)
        if fault.applied and (times_s := effect_times_s(record, fault)):
            fault.first_effect_s = times_s[0]
        yield fault


def _is_stop_confirmed(record: RunFolder) -> bool:
    if record.closing.stops is None:  # the tick was never started, or never reported back
        return record.is_closed and not record.events_of(EngineLaunched)
    return all(stop.confirmed for stop in record.closing.stops.values())
