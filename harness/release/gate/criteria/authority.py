"""Questions 7 and 8: bounded authority, and the readback of its effects."""

import re
from collections import Counter
from datetime import datetime, timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.judge.shadow import estimate_checks
from twinrig.config.units import show
from twinrig.loop.axis import SETPOINT
from twinrig.record.reader import RunFolder
from twinrig.release.gate import commands
from twinrig.release.gate.answer import CriterionResult, counted, strongest
from twinrig.release.gate.definitions import judge_by_map, note_unjudged_map_checks
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.integrity import lack_for_damage, lack_for_failures
from twinrig.release.gate.run_evidence import RunEvidence

# The kernel refuses a policy that touches its ceiling, so a pilot can only come near that.
_REACHED_SHARES = {"speed_mps": 0.9, "payload_kg": 0.98}
_LIMITS = {"speed_mps": ("authority.speed", "m/s"), "payload_kg": ("authority.context.payload", "kg")}


def sound_pilots(case: EvidenceSet) -> list[RunEvidence]:
    return [run for run in case.pilots if run.passed and run.authority["granted_share"] and not _other_terms(case, run)]


def _other_terms(case: EvidenceSet, pilot: RunEvidence) -> list[str]:
    """Not by the manifest's hash, which a waiver changes. A pilot may have had other limits, if it kept to these."""
    assert pilot.record
    grant = pilot.authority["grant"]
    ceiling_mps = case.grant.maximum_speed_mps
    terms = {
        # Under a ceiling that it exceeds, the kernel would have refused it.
        "maximum_speed_mps": not ceiling_mps or _greatest(pilot, "authority.speed") <= ceiling_mps,
        "commands": _kept_to_commands(case, pilot),
        "devices": not case.other_devices(pilot) and case.grant.devices.keys() <= set(pilot.record.plan.axis_names),
        "maximum_traffic": _kept_to(pilot, "authority.context.traffic", 0.0, case.grant.maximum_traffic),
        "envelope": all(
            _kept_to(pilot, f"authority.context.envelope.{key}", low.value, high.value)
            for key, (low, high) in case.grant.envelope.items()
        ),
        "policy_version": pilot.authority["policy_version"] == case.keys.policy_version,
        "fallback": grant["fallback"] == case.grant.fallback,
        "withdraw_on": set(grant["withdraw_on"]) == set(case.keys.withdraw_on),
    }
    return [term for term, is_same in terms.items() if not is_same]


def _granted_values(pilot: RunEvidence, signal: str) -> NDArray[np.float64]:
    assert pilot.record
    signals = pilot.record.running
    return signals[signal][signals["authority.granted"] != 0] if signal in signals else np.empty(0)


def _kept_to(pilot: RunEvidence, signal: str, low: float, high: float | None) -> bool:
    """Whether it recorded the signal, and that stayed within the bounds while the policy had authority."""
    values = _granted_values(pilot, signal)
    return high is None or bool(len(values) and low <= values.min() and values.max() <= high)


def _kept_to_commands(case: EvidenceSet, pilot: RunEvidence) -> bool:
    """Where a manifest lists commands, any other must be 0."""
    assert pilot.record
    listed = {name: (low.value, high.value) for name, (low, high) in case.grant.commands.items()}
    given = [
        f"{axis}.{field}"
        for axis in (pilot.record.plan.authority.axes if pilot.record.plan.authority else ())
        for field in SETPOINT
    ]
    signals = {name: name.replace(".", ".command.") for name in given if listed}
    return all(
        _kept_to(pilot, signal, *listed.get(name, (0.0, 0.0)))
        for name, signal in signals.items()
        if signal in pilot.record.running
    )


def asked_limits(case: EvidenceSet) -> dict[str, float]:
    payloads = case.grant.permitted_payload_kg
    asked = {"speed_mps": case.grant.maximum_speed_mps, "payload_kg": payloads[1] if payloads else None}
    return {key: limit for key, limit in asked.items() if limit}


def reached(case: EvidenceSet, pilot: RunEvidence) -> dict[str, float]:
    """How much of each limit one pilot bears out. Fast when empty and slow when full does not show fast when full."""
    greatest = {key: _greatest(pilot, _LIMITS[key][0]) for key in asked_limits(case)}
    if "speed_mps" in greatest and pilot.authority["context"].get("speed", {}).get("measured"):
        # The kernel also counts the wheels' speed times `travel`, which is only declared.
        greatest["speed_mps"] = _greatest(pilot, "authority.context.speed")
    for key, recorded in _of_its_world(pilot).items():  # a declared figure cannot exceed what the run recorded
        greatest[key] = min(greatest.get(key, recorded), recorded)
    return {
        key: limit if greatest[key] >= _REACHED_SHARES[key] * limit else greatest[key]
        for key, limit in asked_limits(case).items()
    }


def _of_its_world(pilot: RunEvidence) -> dict[str, float]:
    assert pilot.record
    values = (pilot.identities.get("world_settings") or {}).get("values", {})
    found = {"payload_kg": float(values["world.payload"])} if "world.payload" in values else {}
    has_speed = pilot.record.running.units.get("world.speed") == "m/s"
    return found | ({"speed_mps": _greatest(pilot, "world.speed")} if has_speed else {})


def _greatest(pilot: RunEvidence, signal: str) -> float:
    return round(float(np.nanmax(np.abs(_granted_values(pilot, signal)), initial=0.0)), 2)


def expiry(case: EvidenceSet) -> datetime | None:
    """Without `valid_from`, a release lasts from its oldest run."""
    start = min(filter(None, (attempt.started for attempt in case.attempts)), default=case.now)
    lapses = start + timedelta(seconds=case.grant.valid_for) if case.grant.valid_for else None
    return case.grant.expires or lapses


def answer_authority(case: EvidenceSet, answer: CriterionResult) -> None:
    keys, grant = case.keys, case.grant
    bounds = {
        **{key: getattr(keys, key) for key in ("policy_version", "asset_id", "twin_model_family", "withdraw_on")},
        **{f"authority.{key}": getattr(grant, key) for key in ("zones", "maximum_speed_mps", "valid_for", "fallback")},
    }
    answer.need_keys(bounds)
    if all(bounds.values()):
        answer.find(
            f"{keys.policy_version} on {keys.asset_id}, in {', '.join(grant.zones)}, falling back to {grant.fallback}"
        )
    if (lapses := expiry(case)) and lapses <= case.now:
        answer.lack(f"the authority expired on {lapses:%Y-%m-%d}; gather new evidence, and renew it", waivable=False)
    if grant.valid_from and grant.valid_from > case.now + timedelta(days=1):
        answer.lack("authority.valid_from is later than any evidence can be; give the evidence's date", waivable=False)
    _shadow(case, answer)
    _pilot(case, answer)
    note_unjudged_map_checks(case, answer)
    _withdrawals(case, answer)


def _shadow(case: EvidenceSet, answer: CriterionResult) -> None:
    command, clean = commands.run(case.keys, "SHADOW_SCENARIO"), []
    for attempt in case.shadows:
        found = attempt.result["shadow"]
        if found["candidate_fingerprint"] == found["incumbent_fingerprint"]:
            answer.warn(f"{attempt.title} is no shadow run: the policy in shadow is the policy that drove")
            continue
        if attempt.record and _proposes_one_value(attempt.record):
            answer.warn(f"In {attempt.title} the proposals never changed, so its live inputs tested little")
        violations = _would_be_violations(case, attempt)
        if found["loop"] == "open" and (estimated := [check for check in violations if check["margin"] is not None]):
            # The policy never saw the estimate's state, so it had no chance to correct it.
            violations = [check for check in violations if check not in estimated]
            names = ", ".join(dict.fromkeys(check["name"] for check in estimated))
            answer.warn(
                f"The open-loop estimate of {attempt.title} fails {names}. The policy could not react to that "
                "estimate, so it is no evidence either way; the map and the pilot are"
            )
        if violations and not attempt.excuse:
            names = ", ".join(dict.fromkeys(check["name"] for check in violations))
            what = f"the shadow run {attempt.title} has {counted(len(violations), 'would-be violation')}"
            answer.lack(f"{what}, by the twin's estimate: {names}", commands.show(attempt.path))
        elif attempt.is_valid and not violations and any(not check["missing"] for check in found["checks"]):
            clean.append(attempt)
    if clean:
        for loop, count in Counter(attempt.result["shadow"]["loop"] for attempt in clean).items():
            shown = (
                "no would-be violation"
                if loop == "closed"
                else "commands within the rig's limits; checks are not judged in open loop"
            )
            answer.find(f"{counted(count, 'shadow run')} with {shown}")
    else:
        answer.lack("no valid shadow run, beside another policy, shows that this one would keep its checks", command)
    answer.rest_on(strongest(attempt.source for attempt in clean), "a shadow run", command)


def _proposes_one_value(record: RunFolder) -> bool:
    proposals = (
        record.running[signal] for signal in (record.plan.shadow.compared.values() if record.plan.shadow else ())
    )
    return all(len(np.unique(values[np.isfinite(values)])) <= 1 for values in proposals)


def _would_be_violations(case: EvidenceSet, attempt: RunEvidence) -> list[dict[str, Any]]:
    """Return those of the run's own checks, and of the map's, which its file may have loosened."""
    own, record = list(attempt.result["shadow"].get("would_be_violations") or ()), attempt.record
    of_map = judge_by_map(
        case,
        attempt,
        lambda check: estimate_checks(record, record.plan.shadow, [check]) if record and record.plan.shadow else [],
    )
    return own + [check for check in of_map if all(check["name"] != one["name"] for one in own)]


def _pilot(case: EvidenceSet, answer: CriterionResult) -> None:
    command, asked = commands.run(case.keys, "PILOT_SCENARIO"), asked_limits(case)
    lack_for_failures(answer, case.pilots)
    pilots = sound_pilots(case)
    for pilot in (pilot for pilot in case.pilots if pilot.passed and _other_terms(case, pilot)):
        answer.find(
            f"{pilot.title} ran with another {' and '.join(_other_terms(case, pilot))}, and proves nothing here"
        )
    full = [pilot for pilot in pilots if reached(case, pilot) == asked]
    if not pilots:
        answer.lack(f"no pilot run under this manifest's authority has passed{case.hint('run')}", command)
    elif not full:
        best = max((reached(case, pilot) for pilot in pilots), key=lambda found: list(found.values()))
        answer.lack(f"no pilot reached {_words(asked)}; the best had {_words(best)}", command, narrowable=True)
    else:
        enough = " and ".join(f"{_REACHED_SHARES[k]:.0%} of {show(limit, _LIMITS[k][1])}" for k, limit in asked.items())
        passed = f"{counted(len(pilots), 'pilot run')} passed under the kernel"
        answer.find(f"{passed}; {len(full)} reached at least {enough}" if asked else passed)
    declared = {key for pilot in pilots for key, given in pilot.authority["context"].items() if not given["measured"]}
    declared |= {"travel" for pilot in pilots if not pilot.authority["context"].get("speed", {}).get("measured")}
    if declared:
        answer.warn(f"Declared to the kernel, and not measured: {', '.join(sorted(declared))}")
    _zones(case, answer, pilots)
    refusals = Counter(refusal["reason"] for pilot in case.pilots for refusal in pilot.authority.get("refusals", ()))
    if refusals:
        answer.find(f"The kernel refused: {', '.join(f'{reason} ({count})' for reason, count in refusals.items())}")
    answer.rest_on(strongest(pilot.source for pilot in pilots), "a pilot run", command)


def _zones(case: EvidenceSet, answer: CriterionResult, pilots: list[RunEvidence]) -> None:
    """Of the pilots with the best source. One that knew several zones does not record which it was in."""
    best = strongest(pilot.source for pilot in pilots)
    known = [pilot.authority["context"]["zone"].get("names", ()) for pilot in pilots if pilot.source == best]
    piloted = {names[0] for names in known if len(names) == 1}
    if pilots and (others := [zone for zone in case.grant.zones if zone not in piloted]):
        answer.warn(f"No {best} pilot shows that it drove in {', '.join(others)}, which the manifest asks for too")


def _withdrawals(case: EvidenceSet, answer: CriterionResult) -> None:
    for entry in (entry for entry in case.inventory.withdrawals if entry.subject == case.keys.asset_id):
        what = f"authority was withdrawn on {entry.body.get('event')} (ledger entry {entry.number}), and not restored"
        answer.lack(what, commands.restore(entry.subject), waivable=False)


def answer_effects(case: EvidenceSet, answer: CriterionResult) -> None:
    command = commands.run(case.keys, "PILOT_SCENARIO")
    acting = [attempt for attempt in case.driven if attempt.result.get("effects")]
    for attempt in acting:
        _read_back(answer, attempt)
        _trace(case, answer, attempt)
    pilots = [run for run in sound_pilots(case) if _confirms_outcome(case, run)]
    if not pilots:
        what = "no pilot run that passed has an action whose effect was read back by the manifest's outcome_readback"
        answer.lack(what, command)
    if not case.inventory.ledgers:
        answer.lack("there is no ledger", commands.START_LEDGER)
    elif not case.inventory.ledger_damage:
        answer.find(f"The ledger's chain of {len(case.inventory.entries)} entries is whole")
    lack_for_damage(case, answer)
    answer.rest_on(strongest(pilot.source for pilot in pilots), "effects read back in a pilot run", command)


def _confirms_outcome(case: EvidenceSet, pilot: RunEvidence) -> bool:
    """Whether it confirmed an effect whose postcondition asks for all that the manifest's outcome does."""
    wanted = _conjuncts(case.keys.outcome_readback)
    confirmed = (
        effect
        for effect in pilot.result.get("effects", ())
        if effect["outcome"] == "confirmed" and effect["was_needed"]
    )
    return any(wanted <= _conjuncts(effect["postcondition"]) for effect in confirmed)


def _conjuncts(condition: str) -> set[str]:
    parts = [condition] if re.search(r"\b(or|not)\b", condition) else re.split(r"\band\b", condition)
    return {"".join(part.split()) for part in parts} - {""}


def _read_back(answer: CriterionResult, attempt: RunEvidence) -> None:
    effects = attempt.result["effects"]
    outcomes = Counter(effect["outcome"] for effect in effects)
    assert attempt.record
    # A drill may lose a command on purpose, and an action that a run's end cuts short has had no time.
    expected = {planned.name: planned.expect for planned in attempt.record.plan.effects}
    drilled = dict.fromkeys(set(expected.values()) - {"confirmed"}, " (as this drill expects)")
    counts = ", ".join(f"{count} {outcome}{drilled.get(outcome, '')}" for outcome, count in outcomes.items())
    answer.find(f"{attempt.title}: effects {counts}")
    for effect in effects if not attempt.excuse else ():
        if effect["outcome"] not in ("confirmed", expected[effect["name"]]) and not effect["cut_short"]:
            what = f"the action {effect['id']} of {attempt.title} ended as {effect['outcome']}"
            answer.lack(what, commands.show(attempt.path), waivable=False)


def _trace(case: EvidenceSet, answer: CriterionResult, attempt: RunEvidence) -> None:
    if not case.inventory.ledgers:
        return
    entered = {
        entry.subject for entry in case.inventory.entries if entry.kind == "authorisation" and entry.body.get("allowed")
    }
    if untraced := [effect for effect in attempt.result["effects"] if f"{attempt.name}/{effect['id']}" not in entered]:
        what = f"the ledger does not say why {attempt.title} was allowed {counted(len(untraced), 'action')}"
        answer.lack(what, commands.ENTER)


def _words(limits: dict[str, Any]) -> str:
    return " with ".join(show(value, _LIMITS[key][1]) for key, value in limits.items()) or "its limits"
