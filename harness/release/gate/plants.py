"""Checks that the runs and the map had one plant, and finds the axes that are its joints."""

from collections import defaultdict

from twinrig.release.gate import commands
from twinrig.release.gate.answer import CriterionResult, short_hash
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.run_evidence import RunEvidence


def joints_of(evidence: EvidenceSet) -> set[str]:
    """Return the axes that drive a plant's joint in some run or map."""
    plants = [run.record.plan.plant for run in evidence.runs if run.record]
    of_runs = {axis for plant in plants if plant for axis in plant.joints}
    return of_runs.union(*(one.document.joints or () for one in evidence.maps))


def check_plants(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    runs = [run for run in evidence.runs if run.passed and not run.is_waived and _has_plant_as_written(run)]
    # A build may be tested on several robots, each with its own rig. A policy is released for one.
    is_one_robot = evidence.config.profile == "transfer"
    versions: dict[str, dict[str | None, RunEvidence]] = defaultdict(dict)
    for run in runs:
        versions["" if is_one_robot else f" of the rig {run.summary.rig}"][run.identities.plant_fingerprint] = run
    for of_rig, by_plant in versions.items():
        if len(by_plant) > 1:
            listed = " and ".join(f"{short_hash(plant)} ({run.name})" for plant, run in by_plant.items())
            what = f"the plant{of_rig} was tested in {len(by_plant)} versions: {listed}"
            criterion.add_gap(f"{what}. Run all tests on one version, under a new `build`", waivable=False)
    if not (mapped := evidence.newest_map):
        return
    plant = mapped.document.plant_fingerprint
    if other := next((run for run in reversed(runs) if run.identities.plant_fingerprint != plant), None):
        own = f"the plant {short_hash(plant)}" if plant else "no plant"
        what = f"{mapped.path} has {own}, but {other.name} has {short_hash(other.identities.plant_fingerprint)}"
        criterion.add_gap(f"{what}. Map the plant that the runs have", commands.MAP, waivable=False)


def _has_plant_as_written(run: RunEvidence) -> bool:
    """Whether the run used a plant. A Python test that varies the plant, as with a payload, makes no new version."""
    definition = run.summary.definition
    is_varied = definition and any(value.lstrip().startswith("plant.") for value in definition.test_values)
    return bool(run.identities.plant_fingerprint and run.record and run.record.plan.plant and not is_varied)
