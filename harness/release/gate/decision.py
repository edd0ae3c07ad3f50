"""Decides on a release from its manifest and a folder of runs.

The gate runs no code that a file names and writes nothing. Its decision contains no absolute path.
"""

import os
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from twinrig.ledger.summary import describe_risk
from twinrig.record.verdict import RULES_VERSION
from twinrig.release.gate import commands, traceability
from twinrig.release.gate.analysis_evidence import AnalysisEntry
from twinrig.release.gate.answer import HARDWARE, SIMULATED, CriterionResult, Gap, strength
from twinrig.release.gate.changes import changes_since
from twinrig.release.gate.criteria.authority import expiry, limits_reached, qualifying_pilots, requested_limits
from twinrig.release.gate.deviations import find_deviations
from twinrig.release.gate.document import (
    Decision,
    GateDocument,
    InputFile,
    KnownIssueRow,
    NarrowerLimits,
    NumberedGap,
    OpenRisk,
    Subject,
)
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.inventory import search
from twinrig.release.gate.map_checks import apply_map_checks_to_pilots
from twinrig.release.gate.narrowing import find_narrower_limits
from twinrig.release.gate.policy_file import check_policy_file
from twinrig.release.gate.profiles import evaluate_profile
from twinrig.release.gate.waivers import apply_run_waivers, describe_waivers, waived
from twinrig.release.requirements import read_requirements
from twinrig.schema.manifest import Manifest, load_manifest
from twinrig.util.documents import FORMAT
from twinrig.util.errors import FileError


class _Outcome(NamedTuple):
    decision: Decision
    source: str
    narrower: NarrowerLimits | None
    missing: list[NumberedGap]
    needs_hardware: list[NumberedGap]


def decide(
    manifest_path: str | os.PathLike[str],
    runs_dir: str | os.PathLike[str],
    now: datetime | str | None = None,
    progress: Callable[[str], None] = lambda _: None,
    policy: str | os.PathLike[str] | None = None,
) -> GateDocument:
    """Evaluate the evidence against the manifest. Raises FileError for an invalid manifest.

    To reproduce a decision, pass its `decided_at` as `now`.
    """
    manifest, root = load_manifest(manifest_path), Path(runs_dir).absolute()
    if root.exists() and not root.is_dir():
        raise FileError(f"{runs_dir}: is a file. Give the folder that holds the runs.")
    requirements_path, previous_path = _named_file(manifest, "requirements"), _named_file(manifest, "previous")
    requirements = read_requirements(requirements_path) if requirements_path else []
    previous = GateDocument.read(previous_path) if previous_path else None

    evidence = EvidenceSet.select(manifest.keys, search(root, progress), _decision_time(now))
    find_deviations(evidence)
    apply_map_checks_to_pilots(evidence)
    apply_run_waivers(evidence)
    criteria, general = evaluate_profile(evidence, requirements)
    subject = _subject(evidence, manifest)
    if policy:
        subject.policy_file = check_policy_file(evidence, general, Path(policy))
    for criterion in criteria:
        criterion.waived = criterion.number in waived(evidence, "question")

    rows = traceability.traceability_matrix(evidence, requirements)
    outcome = _conclude(evidence, criteria, general)
    expires = expiry(evidence) if outcome.decision in ("release", "narrower") else None
    gate = GateDocument(
        format=FORMAT,
        kind=GateDocument.KIND,
        created=evidence.now.isoformat(),
        rules_version=RULES_VERSION,
        decision=outcome.decision,
        source=outcome.source,
        narrower=outcome.narrower,
        expires=expires.isoformat(timespec="seconds") if expires else None,
        missing=outcome.missing,
        caveats=[caveat for criterion in (*criteria, general) for caveat in criterion.caveats] or None,
        needs_hardware=outcome.needs_hardware,
        decided_at=evidence.now.isoformat(),
        profile=manifest.keys.profile,
        subject=subject,
        answers=[criterion.to_stored() for criterion in criteria],
        requirements=rows,
        repeats=traceability.count_repeats(evidence.driven),
        runs=[run.to_stored() for run in evidence.runs],
        analyses=[one.to_stored() for one in evidence.analyses if not isinstance(one.document, AnalysisEntry)],
        excluded=evidence.excluded,
        waivers=describe_waivers(evidence, criteria, rows),
        known_issues=[KnownIssueRow(**issue.model_dump()) for issue in manifest.keys.known_issues],
        risks=[OpenRisk(entry=risk.number, text=describe_risk(risk)) for risk in evidence.inventory.open_risks],
        changes=None,
        inputs=_inputs(evidence),
    )
    if previous:
        gate.changes = changes_since(previous, gate)
    return gate


def _decision_time(now: datetime | str | None) -> datetime:
    time = datetime.fromisoformat(now) if isinstance(now, str) else now or datetime.now(UTC)
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).astimezone(UTC).replace(microsecond=0)


def _named_file(manifest: Manifest, key: str) -> Path | None:
    """Return the file that a key of the manifest names, if it has a value. Raises FileError if the file is missing."""
    if not (given := getattr(manifest.keys, key)):
        return None
    if not (path := manifest.document.path.parent / str(given)).is_file():
        raise manifest.document.error(
            (key,), f"is {given}, but there is no file {path}. It is relative to the manifest."
        )
    return path


def _conclude(evidence: EvidenceSet, criteria: Sequence[CriterionResult], general: CriterionResult) -> _Outcome:
    results = [*criteria, general]
    blocking = [(result.number, gap) for result in results for gap in result.blocking_gaps]
    needs_hardware = [(result.number, gap) for result in results for gap in result.needs_hardware]
    sources = [source for result in results for source in result.sources]
    source = min(sources, key=strength, default=SIMULATED)
    if not needs_hardware and source != HARDWARE:  # for example, every requirement is waived
        needs_hardware.append((general.number, Gap("a run that passed on hardware", commands.run(evidence.config))))
    requested = requested_limits(evidence)
    at_limits = {run.source for run in qualifying_pilots(evidence) if limits_reached(evidence, run) == requested}
    if at_limits and HARDWARE not in at_limits and not needs_hardware:
        what = "no pilot run on hardware reached the requested speed and payload"
        blocking.append((general.number, Gap(what, commands.run(evidence.config, "PILOT_SCENARIO"), narrowable=True)))
    narrower = None
    if blocking and all(gap.narrowable for _, gap in blocking):
        narrower = find_narrower_limits(evidence, SIMULATED if needs_hardware else HARDWARE)
    decision: Decision
    if blocking and not narrower:
        decision = "refusal"
        if not sources:  # nothing passed, so report the source of what was attempted
            source = min((run.source for run in evidence.runs), key=strength, default=source)
    else:
        decision = "rehearsal" if needs_hardware else "narrower" if narrower else "release"
    return _Outcome(
        decision,
        source,
        narrower,
        missing=[gap.to_numbered(number) for number, gap in blocking],
        needs_hardware=[gap.to_numbered(number) for number, gap in needs_hardware],
    )


def _subject(evidence: EvidenceSet, manifest: Manifest) -> Subject:
    config, identities = evidence.config, [run.identities for run in evidence.runs]
    posteriors = evidence.posteriors if config.profile == "transfer" else {}
    return Subject(
        policy_version=config.policy_version,
        policy_fingerprint=config.policy_fingerprint,
        build=config.build,
        asset_id=config.asset_id,
        posterior_sha256=posteriors if len(posteriors) > 1 else next(iter(posteriors.values()), None),
        manifest_sha256=manifest.sha256,
        window_from=evidence.window_from.isoformat() if evidence.window_from else None,
        commits=sorted({one.git.commit for one in identities if one.git}),
        firmware=sorted({device.firmware for one in identities for device in one.devices.values() if device.firmware}),
    )


def _inputs(evidence: EvidenceSet) -> list[InputFile]:
    named = filter(None, (evidence.config.requirements, evidence.config.previous))
    return [
        *(InputFile(root="manifest", path=path) for path in named),
        *(InputFile(root="runs", path=path) for path in sorted(set(evidence.inventory.inputs))),
    ]
