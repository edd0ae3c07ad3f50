"""Evaluates what the authority monitor did in a run, and what that means for the verdict."""

import shlex
from collections.abc import Iterator

import numpy as np

from twinrig.analysis.summary import describe_withdrawal
from twinrig.config.units import show
from twinrig.loop.axis import SETPOINT
from twinrig.record.events import AuthorityChecked, AuthorityLevelRead, AuthorityWithdrawn
from twinrig.record.plan import AuthorityIdentity, PlannedAuthority
from twinrig.record.reader import RunFolder
from twinrig.record.result import AuthorityDecision, AuthorityRefusal, AuthorityResult, AuthorityWithdrawal, PeakValues
from twinrig.schema.authority import EVENTS, REASONS, InControl, Level


def judge_authority(record: RunFolder, planned: PlannedAuthority) -> AuthorityResult:
    signals, level_reads = record.running, record.events_of(AuthorityLevelRead)

    def peak(name: str) -> float | None:
        return float(np.nanmax(signals[name])) if name in signals and np.isfinite(signals[name]).any() else None

    return AuthorityResult(
        **{key: getattr(planned, key) for key in AuthorityIdentity.model_fields},
        date=next((event.date for event in record.events_of(AuthorityChecked)), None),
        granted_share=float(signals["authority.granted"].mean()) if signals.rows else 0.0,
        refusals=sorted(_refusals(record), key=lambda refusal: refusal.from_s),
        withdrawals=list(_withdrawals(record, planned)),
        earlier_withdrawals=level_reads[-1].withdrawals if level_reads else [],
        greatest=PeakValues(speed_mps=peak("authority.speed"), payload_kg=peak("authority.context.payload")),
    )


def decision_in(record: RunFolder, planned: PlannedAuthority, row: int) -> AuthorityDecision:
    """Return the monitor's inputs and its decision in one tick."""
    values = record.running.row(row)

    def commands(kind: str) -> dict[str, float | None]:
        names = {f"{axis}.{field}": f"{axis}.{kind}.{field}" for axis in planned.axes for field in SETPOINT}
        return {name: values[signal] for name, signal in names.items() if signal in values}

    return AuthorityDecision(
        granted=bool(values["authority.granted"]),
        refused=[name for name, bit in REASONS.items() if int(values["authority.refused"]) & bit],
        level=Level(int(values["authority.level"])).name.lower(),
        in_control=InControl(int(values["authority.in_control"])).name.lower(),
        speed_mps=values["authority.speed"],
        context={key: values[f"authority.context.{key}"] for key in planned.context},
        proposed=commands("proposed"),
        command=commands("command"),
    )


def _refusals(record: RunFolder) -> Iterator[AuthorityRefusal]:
    """Yield each interval in which the policy was refused, from its first tick to its last."""
    times, refused = record.running["time"], record.running["authority.refused"].astype(np.int64)
    for reason, bit in REASONS.items():
        edges = np.flatnonzero(np.diff((refused & bit) != 0, prepend=False, append=False))
        for first, after in edges.reshape(-1, 2):
            yield AuthorityRefusal(reason=reason, from_s=float(times[first]), to_s=float(times[after - 1]))


def _withdrawals(record: RunFolder, planned: PlannedAuthority) -> Iterator[AuthorityWithdrawal]:
    logged = {event.event: event for event in record.events_of(AuthorityWithdrawn)}
    for event, level in planned.levels.items():
        rows, entry = np.flatnonzero(record.running[f"authority.events.{event}"]), logged.get(event)
        if len(rows) or entry:
            time_s = record.running.row(rows[0])["time"] if len(rows) else logged[event].time_s
            yield AuthorityWithdrawal(event=event, time_s=time_s, level=level, alerted=bool(entry and entry.alerted))


def _unexpected_refusals(planned: PlannedAuthority, result: AuthorityResult) -> dict[str, AuthorityRefusal]:
    """Return the first refusal for each reason. One that follows from a withdrawal in this run is reported as that."""
    accepted = {"recovering", *planned.expect}
    if any(withdrawal.level == "withdrawn" for withdrawal in result.withdrawals):
        accepted.add("withdrawn")
    return {refusal.reason: refusal for refusal in result.refusals[::-1] if refusal.reason not in accepted}


def never_granted(planned: PlannedAuthority, result: AuthorityResult) -> Iterator[str]:
    if (unexpected := _unexpected_refusals(planned, result)) and not result.granted_share:
        yield f"the policy never had authority, so it was not tested. Refused for: {', '.join(sorted(unexpected))}"


def failures(record: RunFolder, planned: PlannedAuthority, result: AuthorityResult) -> Iterator[str]:
    if result.granted_share:
        for reason, refusal in reversed(_unexpected_refusals(planned, result).items()):
            yield f"the authority monitor refused the policy at {show(refusal.from_s, 's')}, for: {reason}"
    for withdrawal in result.withdrawals:
        if withdrawal.event not in planned.expect:
            yield f"authority was {describe_withdrawal(withdrawal)}"
    occurred = {refusal.reason for refusal in result.refusals} | {one.event for one in result.withdrawals}
    for name in planned.expect:
        if record.ran_to_its_end and name not in occurred:
            yield f"the expected {'withdrawal' if name in EVENTS else 'refusal'} for {name} never occurred"


def notes(record: RunFolder, result: AuthorityResult) -> Iterator[str]:
    if declared := [key for key, source in result.context.items() if not source.measured]:
        yield f"the authority monitor took these from the scenario, unmeasured: {', '.join(declared)}"
    if any(event.is_scenario_date for event in record.events_of(AuthorityChecked)):
        yield f"hours and expiry were judged as of the scenario's date, {result.date}"
    for earlier in result.earlier_withdrawals:
        cause = f"by {earlier.by}: {earlier.reason}" if earlier.by else f"for: {earlier.event}"
        yield f"authority was {earlier.level} on {earlier.time}, {cause}"
    if not all(withdrawal.alerted for withdrawal in result.withdrawals):
        yield "NOBODY WAS ALERTED of the withdrawal: the rig's action `alert` is missing, or did not work"
    if result.withdrawals or result.earlier_withdrawals:
        asset = shlex.quote(result.asset_id)
        yield f"that applies to later runs too, until `twinrig authority restore {asset} --by WHO --reason WHY`"
