"""Questions 7 and 8: shadow and pilot runs support the requested authority, and every action's effect is read back."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.judge.shadow import estimate_checks
from twinrig.config.units import show
from twinrig.loop.axis import SETPOINT
from twinrig.record.reader import RunFolder
from twinrig.record.result import AuthorityResult, EffectAttempt, EstimatedCheck, ShadowResult
from twinrig.release.gate import commands
from twinrig.release.gate.answer import CriterionResult, counted, strongest
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.integrity import check_failures, check_integrity
from twinrig.release.gate.map_checks import can_judge, map_invariants, note_unjudged_map_checks
from twinrig.release.gate.run_evidence import RunEvidence

# The authority monitor refuses a policy that reaches its limit, so a pilot can only approach that limit.
_REQUIRED_FRACTIONS = {"speed_mps": 0.9, "payload_kg": 0.98}
_SIGNALS = {"speed_mps": "authority.speed", "payload_kg": "authority.context.payload"}
_UNITS = {"speed_mps": "m/s", "payload_kg": "kg"}


def qualifying_pilots(evidence: EvidenceSet) -> list[RunEvidence]:
    """Return the pilots that passed, had authority, and stayed within the manifest's grant."""
    passed = [run for run in evidence.pilots if run.passed]
    return [run for run in passed if _authority_of(run).granted_share and not _grant_mismatches(evidence, run)]


def _authority_of(pilot: RunEvidence) -> AuthorityResult:
    assert pilot.result and pilot.result.authority  # true of every pilot that passed
    return pilot.result.authority


def _grant_mismatches(evidence: EvidenceSet, pilot: RunEvidence) -> list[str]:
    """Return the manifest's keys that the pilot did not comply with.

    The manifest's hash is not compared, since a new waiver changes it. A pilot may have run under other limits,
    provided that it stayed within these.
    """
    assert pilot.record
    grant, authority, record = evidence.grant, _authority_of(pilot), pilot.record
    # The monitor's speed may rest on a declared `travel`, so the world's own speed must comply too.
    peak_mps = max(_peak(record, "authority.speed"), _world_peaks(pilot).get("speed_mps", 0.0))
    complies = {
        "maximum_speed_mps": not grant.maximum_speed_mps or peak_mps <= grant.maximum_speed_mps,
        "commands": _commands_stayed_within(evidence, record),
        "devices": not evidence.mismatched_devices(pilot) and grant.devices.keys() <= set(record.plan.axis_names),
        "maximum_traffic": _stayed_within(record, "authority.context.traffic", 0.0, grant.maximum_traffic),
        "envelope": all(
            _stayed_within(record, f"authority.context.envelope.{key}", low.value, high.value)
            for key, (low, high) in grant.envelope.items()
        ),
        "policy_version": authority.policy_version == evidence.config.policy_version,
        "fallback": authority.grant.get("fallback") == grant.fallback,
        "withdraw_on": set(authority.grant.get("withdraw_on", ())) == set(evidence.config.withdraw_on),
    }
    return [key for key, is_met in complies.items() if not is_met]


def _values_while_granted(record: RunFolder, signal: str) -> NDArray[np.float64]:
    signals = record.running
    return signals[signal][signals["authority.granted"] != 0] if signal in signals else np.empty(0)


def _peak(record: RunFolder, signal: str) -> float:
    return round(float(np.nanmax(np.abs(_values_while_granted(record, signal)), initial=0.0)), 2)


def _stayed_within(record: RunFolder, signal: str, low: float, high: float | None) -> bool:
    """Whether the signal was recorded, and stayed within the bounds while the policy had authority."""
    values = _values_while_granted(record, signal)
    return high is None or bool(len(values) and low <= values.min() and values.max() <= high)


def _commands_stayed_within(evidence: EvidenceSet, record: RunFolder) -> bool:
    """Whether each command stayed in its granted range. If the manifest lists any, the others must be 0."""
    granted = evidence.grant.commands_by_axis(record.plan.groups)
    ranges = {name: (low.value, high.value) for name, (low, high) in granted.items()}
    axes = record.plan.authority.axes if record.plan.authority and ranges else []
    return all(
        _stayed_within(record, f"{axis}.command.{field}", *ranges.get(f"{axis}.{field}", (0.0, 0.0)))
        for axis in axes
        for field in SETPOINT
        if f"{axis}.command.{field}" in record.running
    )


def requested_limits(evidence: EvidenceSet) -> dict[str, float]:
    """Return the manifest's `speed_mps` and `payload_kg`, where it gives them."""
    payloads_kg = evidence.grant.permitted_payload_kg
    limits = {"speed_mps": evidence.grant.maximum_speed_mps, "payload_kg": payloads_kg[1] if payloads_kg else None}
    return {key: limit for key, limit in limits.items() if limit}


def limits_reached(evidence: EvidenceSet, pilot: RunEvidence) -> dict[str, float]:
    """Return how much of each requested limit one pilot reached.

    Pilots are never combined: a fast run when empty and a slow run when loaded do not test a fast run when loaded.
    """
    requested, peaks = requested_limits(evidence), _peaks_of(evidence, pilot)
    return {
        key: limit if peaks[key] >= _REQUIRED_FRACTIONS[key] * limit else peaks[key] for key, limit in requested.items()
    }


def _peaks_of(evidence: EvidenceSet, pilot: RunEvidence) -> dict[str, float]:
    """Return the highest value that the pilot recorded for each requested limit."""
    assert pilot.record
    requested = requested_limits(evidence)
    peaks = {key: _peak(pilot.record, _SIGNALS[key]) for key in requested}
    if "speed_mps" in peaks and _has_measured_speed(pilot):
        # `authority.speed` also includes the wheel speed times `travel`, which is only declared.
        peaks["speed_mps"] = _peak(pilot.record, "authority.context.speed")
    for key, recorded in _world_peaks(pilot).items():  # a declared value cannot exceed what the run recorded
        peaks[key] = min(peaks.get(key, recorded), recorded)
    return {key: peaks[key] for key in requested}


def _has_measured_speed(pilot: RunEvidence) -> bool:
    speed = _authority_of(pilot).context.get("speed")
    return bool(speed and speed.measured)


def _world_peaks(pilot: RunEvidence) -> dict[str, float]:
    assert pilot.record
    peaks, settings = {}, pilot.identities.world_settings
    if settings and "world.payload" in settings.values:
        peaks["payload_kg"] = float(settings.values["world.payload"])
    if pilot.record.running.units.get("world.speed") == "m/s":
        peaks["speed_mps"] = _peak(pilot.record, "world.speed")
    return peaks


def expiry(evidence: EvidenceSet) -> datetime | None:
    """Return when the release expires. Without `valid_from`, its validity starts with the oldest run."""
    grant = evidence.grant
    start = min(filter(None, (run.started for run in evidence.runs)), default=evidence.now)
    return grant.expires or (start + timedelta(seconds=grant.valid_for) if grant.valid_for else None)


def check_authority(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    config, grant = evidence.config, evidence.grant
    required = {
        **{key: getattr(config, key) for key in ("policy_version", "asset_id", "twin_model_family", "withdraw_on")},
        **{f"authority.{key}": getattr(grant, key) for key in ("zones", "maximum_speed_mps", "valid_for", "fallback")},
    }
    criterion.require_keys(required)
    if all(required.values()):
        zones = ", ".join(grant.zones)
        criterion.add_finding(
            f"{config.policy_version} on {config.asset_id}, in {zones}, falling back to {grant.fallback}"
        )
    if (expires := expiry(evidence)) and expires <= evidence.now:
        what = f"the authority expired on {expires:%Y-%m-%d}; gather new evidence, and renew it"
        criterion.add_gap(what, waivable=False)
    if grant.valid_from and grant.valid_from > evidence.now + timedelta(days=1):
        what = "authority.valid_from is in the future; give the date of the evidence"
        criterion.add_gap(what, waivable=False)
    _check_shadow_runs(evidence, criterion)
    _check_pilots(evidence, criterion)
    note_unjudged_map_checks(evidence, criterion)
    for entry in (entry for entry in evidence.inventory.withdrawals if entry.subject == config.asset_id):
        what = f"authority was withdrawn on {entry.body.get('event')} (ledger entry {entry.number}), and not restored"
        criterion.add_gap(what, commands.restore(entry.subject), waivable=False)


def _check_shadow_runs(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    command, sources, loops = commands.run(evidence.config, "SHADOW_SCENARIO"), [], Counter[str]()
    for run in evidence.shadows:
        if (shadow := run.summary.shadow) and _check_shadow_run(evidence, criterion, run, shadow):
            sources.append(run.source)
            loops[shadow.loop] += 1
    for loop, count in loops.items():
        shown = "no predicted violation"
        if loop != "closed":
            shown = "commands within the rig's limits; checks are not judged in open loop"
        criterion.add_finding(f"{counted(count, 'shadow run')} with {shown}")
    if not sources:
        what = "no valid shadow run beside another policy predicts that this policy passes its checks"
        criterion.add_gap(what, command)
    criterion.require_hardware(strongest(sources), "a shadow run", command)


def _check_shadow_run(
    evidence: EvidenceSet, criterion: CriterionResult, run: RunEvidence, shadow: ShadowResult
) -> bool:
    """Report on one shadow run, and return whether it supports the release."""
    if shadow.candidate_fingerprint == shadow.incumbent_fingerprint:
        criterion.add_caveat(f"{run.title} does not count as a shadow run: the same policy was in control")
        return False
    if run.record and _has_constant_proposals(run.record):
        criterion.add_caveat(f"In {run.title} the proposed commands never changed, so the run tested little")
    violations = _predicted_violations(evidence, run, shadow)
    if shadow.loop == "open" and (estimated := [check for check in violations if check.margin is not None]):
        # In open loop the policy does not see the estimated state, and so cannot correct it.
        violations = [check for check in violations if check.margin is None]
        criterion.add_caveat(
            f"The open-loop estimate of {run.title} fails {_check_names(estimated)}. The policy could not react to "
            "that estimate, so it is not evidence; the map and the pilot runs decide"
        )
    if violations and not run.excuse:
        what = f"the shadow run {run.title} has {counted(len(violations), 'predicted violation')}"
        criterion.add_gap(f"{what}, by the twin's estimate: {_check_names(violations)}", commands.show(run.path))
    return run.is_valid and not violations and any(not check.missing for check in shadow.checks)


def _check_names(checks: Sequence[EstimatedCheck]) -> str:
    return ", ".join(dict.fromkeys(check.name for check in checks))


def _has_constant_proposals(record: RunFolder) -> bool:
    signals = record.plan.shadow.compared.values() if record.plan.shadow else ()
    proposals = (record.running[signal] for signal in signals)
    return all(len(np.unique(values[np.isfinite(values)])) <= 1 for values in proposals)


def _predicted_violations(evidence: EvidenceSet, run: RunEvidence, shadow: ShadowResult) -> list[EstimatedCheck]:
    """Return the run's own checks and the map's invariants that fail on the twin's estimate."""
    violations = list(shadow.would_be_violations)
    if run.record and run.record.plan.shadow:
        known = {check.name for check in violations}
        checks = [check for check in map_invariants(evidence) if check.name not in known and can_judge(run, check)]
        violations += [one for one in estimate_checks(run.record, run.record.plan.shadow, checks) if one.failed]
    return violations


def _check_pilots(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    command, requested = commands.run(evidence.config, "PILOT_SCENARIO"), requested_limits(evidence)
    check_failures(criterion, evidence.pilots)
    for pilot in evidence.pilots:
        if pilot.passed and (keys := _grant_mismatches(evidence, pilot)):
            criterion.add_finding(f"{pilot.title} does not count: it does not comply with {' and '.join(keys)}")
    pilots = qualifying_pilots(evidence)
    reached = [limits_reached(evidence, pilot) for pilot in pilots]
    if not pilots:
        paths = {run.path or run.name for run in evidence.inventory.runs if run.stage == "pilot"}
        what = f"no pilot run under this manifest's authority has passed{evidence.exclusion_hint('run', paths)}"
        criterion.add_gap(what, command)
    elif requested not in reached:
        best = _peaks_of(evidence, max(pilots, key=lambda pilot: list(limits_reached(evidence, pilot).values())))
        what = f"no pilot reached {_show_limits(requested)}; the best had {_show_limits(best)}"
        criterion.add_gap(what, command, narrowable=True)
    else:
        text = f"{counted(len(pilots), 'pilot run')} passed under the authority monitor"
        shares = [f"{_REQUIRED_FRACTIONS[key]:.0%} of {show(limit, _UNITS[key])}" for key, limit in requested.items()]
        text += f"; {reached.count(requested)} reached at least {' and '.join(shares)}" if requested else ""
        criterion.add_finding(text)
    _note_declared_context(criterion, pilots)
    _note_untested_zones(evidence, criterion, pilots)
    results = [pilot.result.authority for pilot in evidence.pilots if pilot.result and pilot.result.authority]
    if refusals := Counter(refusal.reason for result in results for refusal in result.refusals):
        listed = ", ".join(f"{reason} ({count})" for reason, count in refusals.items())
        criterion.add_finding(f"The authority monitor refused: {listed}")
    criterion.require_hardware(strongest(pilot.source for pilot in pilots), "a pilot run", command)


def _show_limits(limits: Mapping[str, float]) -> str:
    return " with ".join(show(value, _UNITS[key]) for key, value in limits.items()) or "its limits"


def _note_declared_context(criterion: CriterionResult, pilots: Sequence[RunEvidence]) -> None:
    declared = {key for pilot in pilots for key, source in _authority_of(pilot).context.items() if not source.measured}
    declared |= {"travel" for pilot in pilots if not _has_measured_speed(pilot)}
    if declared:
        criterion.add_caveat(f"Declared to the authority monitor, but not measured: {', '.join(sorted(declared))}")


def _note_untested_zones(evidence: EvidenceSet, criterion: CriterionResult, pilots: Sequence[RunEvidence]) -> None:
    """Name the granted zones with no pilot of the strongest source. A pilot that lists several zones proves none."""
    best = strongest(pilot.source for pilot in pilots)
    zones = [_authority_of(pilot).context.get("zone") for pilot in pilots if pilot.source == best]
    tested = {zone.names[0] for zone in zones if zone and len(zone.names) == 1}
    if pilots and (names := ", ".join(zone for zone in evidence.grant.zones if zone not in tested)):
        criterion.add_caveat(f"No {best} pilot run is known to have been in {names}, which the manifest also requests")


def check_effects(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    command, inventory = commands.run(evidence.config, "PILOT_SCENARIO"), evidence.inventory
    for run in filter(_effects_of, evidence.driven):
        _check_outcomes(criterion, run)
        _check_authorisations(evidence, criterion, run)
    pilots = [run for run in qualifying_pilots(evidence) if _confirms_outcome(evidence, run)]
    if not pilots:
        what = "no passed pilot run has an action whose effect was confirmed by the manifest's outcome_readback"
        criterion.add_gap(what, command)
    if not inventory.ledgers:
        criterion.add_gap("there is no ledger", commands.START_LEDGER)
    elif not inventory.ledger_errors:
        criterion.add_finding(f"The ledger's hash chain of {len(inventory.entries)} entries is intact")
    check_integrity(evidence, criterion)
    criterion.require_hardware(strongest(pilot.source for pilot in pilots), "effects read back in a pilot run", command)


def _effects_of(run: RunEvidence) -> list[EffectAttempt]:
    return run.result.effects if run.result else []


def _confirms_outcome(evidence: EvidenceSet, pilot: RunEvidence) -> bool:
    """Whether the pilot confirmed an effect whose postcondition includes every term of `outcome_readback`."""
    wanted = _conjuncts(evidence.config.outcome_readback)
    confirmed = (effect for effect in _effects_of(pilot) if effect.outcome == "confirmed" and effect.was_needed)
    return any(wanted <= _conjuncts(effect.postcondition) for effect in confirmed)


def _conjuncts(condition: str) -> set[str]:
    parts = [condition] if re.search(r"\b(or|not)\b", condition) else re.split(r"\band\b", condition)
    return {"".join(part.split()) for part in parts} - {""}


def _check_outcomes(criterion: CriterionResult, run: RunEvidence) -> None:
    assert run.record
    # A drill may lose a command on purpose, and so expect another outcome than `confirmed`.
    expected = {planned.name: planned.expect for planned in run.record.plan.effects}
    remarks = dict.fromkeys(set(expected.values()) - {"confirmed"}, " (as this drill expects)")
    outcomes = Counter(effect.outcome for effect in _effects_of(run))
    counts = ", ".join(f"{count} {outcome}{remarks.get(outcome, '')}" for outcome, count in outcomes.items())
    criterion.add_finding(f"{run.title}: effects {counts}")
    for effect in _effects_of(run) if not run.excuse else ():
        if effect.outcome not in ("confirmed", expected[effect.name]) and not effect.cut_short:
            what = f"the action {effect.id} of {run.title} ended as {effect.outcome}"
            criterion.add_gap(what, commands.show(run.path), waivable=False)


def _check_authorisations(evidence: EvidenceSet, criterion: CriterionResult, run: RunEvidence) -> None:
    if not evidence.inventory.ledgers:
        return
    entries = evidence.inventory.entries
    authorised = {entry.subject for entry in entries if entry.kind == "authorisation" and entry.body.get("allowed")}
    if count := sum(f"{run.name}/{effect.id}" not in authorised for effect in _effects_of(run)):
        what = f"the ledger has no authorisation for {counted(count, 'action')} of {run.title}"
        criterion.add_gap(what, commands.ENTER)
