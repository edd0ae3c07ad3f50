"""Checks that all runs tested one version of each scenario, policy, plant and firmware, and notes weak tests."""

from collections import defaultdict
from collections.abc import Iterator

from twinrig.record.result import RunResult
from twinrig.record.verdict import Verdict
from twinrig.release.gate import commands
from twinrig.release.gate.answer import CriterionResult, counted
from twinrig.release.gate.deviations import world_inputs
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.plants import check_plants
from twinrig.release.gate.run_evidence import RunEvidence, parse_time
from twinrig.release.gate.waivers import newer_than_kept


def check_consistency(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    _check_scenario_versions(evidence, criterion)
    _check_mapped_version(evidence, criterion)
    _check_policy_versions(evidence, criterion)
    _check_firmware_versions(evidence, criterion)
    check_plants(evidence, criterion)
    _note_axes_outside_world(evidence, criterion)
    _note_untested_rigs(evidence, criterion)
    _note_clamped_commands(evidence, criterion)
    for run in (run for run in evidence.runs if run.deviations and run.verdict == Verdict.PASS):
        state = "counts only because of a waiver" if run.is_waived else "passed, but does not count"
        criterion.add_caveat(f"{run.title} {state}: {'; '.join(run.deviations)}")


def _check_scenario_versions(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    for runs in _version_conflicts(evidence):
        versions = defaultdict(list)
        for run in runs:
            versions[run.version].append(run)
        listed = "; ".join(
            f"{name} ({counted(len(own), 'run')}, last {own[-1].name})" for name, own in versions.items()
        )
        what = f"the scenario {runs[0].scenario} was run in {len(versions)} versions: {listed}"
        advice = "Give each test its own name, or waive the `scenario` version that was replaced"
        if newer := sorted(newer_than_kept(evidence).intersection(versions)):
            advice = (
                f"The waiver of {newer[0]} does not apply, because that version ran after the one that is kept. "
                "Waive the older version, or run it again if you went back to it"
            )
        criterion.add_gap(f"{what}. {advice}", commands.show(runs[0].path), waivable=False)


def _version_conflicts(evidence: EvidenceSet) -> Iterator[list[RunEvidence]]:
    """Yield the runs of each scenario that was run in more than one version."""
    # Each new map reuses its candidates' names, and question 6 compares their runs with the newest map.
    candidates = {candidate.name for one in evidence.maps for candidate in one.document.candidates}
    by_scenario = defaultdict(list)
    for run in evidence.runs:
        if run.version and not run.is_replaced and run.verdict != Verdict.BLOCKED and run.scenario not in candidates:
            by_scenario[run.scenario].append(run)
    for runs in by_scenario.values():
        definitions = [run.summary.definition for run in runs if run.summary.definition]
        # A matrix or a test may choose other files, so files are compared only among runs with the same values.
        files = defaultdict(set)
        for definition in definitions:
            files[repr((definition.case, definition.test_values))].add(definition.files_sha256)
        if len({one.sha256 for one in definitions}) > 1 or any(len(own) > 1 for own in files.values()):
            yield runs


def _check_mapped_version(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    """Require that the map's scenario was not edited afterwards, as far as later runs of it show."""
    if not (newest := evidence.newest_map) or not newest.document.scenario_sha256:
        return
    mapped, made = newest.document, parse_time(newest.created)
    runs = [run for run in evidence.inventory.runs if run.scenario == mapped.scenario and run.summary.definition]
    if not runs or not (last := runs[-1]).summary.definition or not (made and last.started and last.started >= made):
        return
    if last.summary.definition.sha256 != mapped.scenario_sha256 and not last.is_replaced:
        what = f"the scenario {mapped.scenario} was edited after {newest.path} was made, as {last.name} shows"
        criterion.add_gap(f"{what}. Map it again, or undo the edit and run it again", commands.MAP, waivable=False)


def _check_policy_versions(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    """Require one version of each policy in a build, even across scenarios."""
    if evidence.config.policy_fingerprint:  # runs of other versions are already excluded
        return
    versions: dict[tuple[str, str], dict[str, RunEvidence]] = defaultdict(dict)
    for run in (run for run in evidence.driven if run.passed and not run.is_waived):
        for file in run.identities.policy_files:
            versions[run.identities.policy_files[0].path, file.path][file.sha256] = run
    for (main, path), runs in versions.items():
        if len({run.scenario for run in runs.values()}) > 1:
            listed = " and ".join(f"{run.version} ({run.name})" for run in runs.values())
            what = f"the policy {main} was tested with different contents of {path}, in {listed}"
            advice = "Run all its tests again under a new `build`, or waive the `scenario` version that was replaced"
            criterion.add_gap(f"{what}. {advice}", waivable=False)


def _check_firmware_versions(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    """Require one firmware on each axis of a rig, since otherwise no firmware has passed all the tests."""
    versions: dict[tuple[str, str, str], dict[str, RunEvidence]] = defaultdict(dict)
    for run in (run for run in evidence.driven if run.passed and not run.is_waived):
        for axis, device in run.identities.devices.items():
            if device.firmware:
                versions[run.summary.rig, run.source, axis][device.firmware] = run
    for (rig, _, axis), runs in versions.items():
        if len(runs) > 1:
            listed = " and ".join(f"{version} ({run.name})" for version, run in runs.items())
            what = f"{axis} of the rig {rig} was tested with the firmware {listed}"
            criterion.add_gap(f"{what}. Give each its own `build`")


def _note_axes_outside_world(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    unread = {axis for run in evidence.pilots for axis, fields in world_inputs(run.identities).items() if not fields}
    if unread:
        criterion.add_caveat(f"The world's checks do not cover {', '.join(sorted(unread))}, which it does not read")


def _note_untested_rigs(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    attempted = dict.fromkeys((run.scenario, run.summary.rig) for run in evidence.runs)
    tested = {(run.scenario, run.summary.rig) for run in evidence.runs if run.verdict in (Verdict.PASS, Verdict.FAIL)}
    for scenario, rig in attempted:
        if (scenario, rig) not in tested and any(scenario == name for name, _ in tested):
            criterion.add_caveat(f"{scenario} was also attempted on the rig {rig}, with no valid result")


def _note_clamped_commands(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    if clamped := [run for run in evidence.runs if run.passed and run.result and _is_mostly_clamped(run.result)]:
        names = ", ".join(dict.fromkeys(run.scenario for run in clamped))
        criterion.add_caveat(f"In {names}, the rig's limits or the protocol clamped the command for most of the run")


def _is_mostly_clamped(result: RunResult) -> bool:
    return any(2 * clamp.ticks > result.timing.ticks for clamp in result.clamps.values())
