"""Question 6: runs on a rig test the map's pass/fail boundary, and discriminate between its alternative models."""

import itertools
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from twinrig.analysis.acceptance import BOUNDARY_FRACTION, typical_margin
from twinrig.analysis.judge.metrics import torque_shortfall
from twinrig.record.analyses.map import Candidate, MapDocument
from twinrig.record.analyses.transfer import TransferDocument
from twinrig.release.gate import commands
from twinrig.release.gate.analysis_evidence import Analysis, results_of
from twinrig.release.gate.answer import HARDWARE, CriterionResult, counted, strength
from twinrig.release.gate.criteria.candidate_match import differing_keys
from twinrig.release.gate.episodes import Episodes
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.integrity import check_failures, note_excluded_failures
from twinrig.release.gate.run_evidence import CheckSummary, RunEvidence
from twinrig.release.gate.waivers import waived
from twinrig.util.errors import FileError

_RESOLUTION_FRACTION = 0.01  # of the typical margin; predictions that are closer than this count as equal
_MAX_LISTED_KEYS = 4


@dataclass(frozen=True)
class _Trial:
    """A run of one candidate, with the margin that each model predicted for it."""

    candidate: str
    run: RunEvidence
    predicted: Mapping[str, float]  # the study's own model comes first
    measured: float | None

    def __str__(self) -> str:
        title = f"{self.candidate} ({self.run.source})"
        if self.measured is None or not self.predicted:
            return f"{title}: {self.run.verdict}"
        names = {model: model if index else "the study's model" for index, model in enumerate(self.predicted)}
        models = ", ".join(f"{margin:.3g} by {names[model]}" for model, margin in self.predicted.items())
        nearest = names[min(self.predicted, key=self.error_of)]
        return f"{title}: margin {self.measured:.3g}, predicted best by {nearest} ({models})"

    @property
    def models_disagree(self) -> bool:
        """Whether one model predicts a failure and another a pass."""
        return min(self.predicted.values(), default=0) < 0 <= max(self.predicted.values(), default=0)

    def error_of(self, model: str) -> float:
        assert self.measured is not None
        return abs(self.predicted[model] - self.measured)

    def separates(self, first: str, second: str, resolution: float) -> bool:
        has_both = first in self.predicted and second in self.predicted
        return has_both and abs(self.predicted[first] - self.predicted[second]) > resolution

    def favours(self, first: str, second: str, resolution: float) -> bool:
        """Whether the second model's prediction error is at least twice that of the first."""
        is_measured = self.measured is not None and self.separates(first, second, resolution)
        return is_measured and 2 * self.error_of(first) <= self.error_of(second)


def check_boundary_tests(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    mapped = evidence.newest_map
    if mapped and mapped.document.candidates:
        _check_candidates(evidence, criterion, mapped)
    else:
        what = "the map proposes no candidate runs" if mapped else "there is no map to propose candidate runs"
        criterion.add_gap(what, commands.MAP)
        command = commands.run(evidence.config, "RUNS/map/candidates/*.scenario.yaml")
        criterion.require_hardware(None, "the map's candidates", command)
    check_failures(criterion, [run for run in evidence.driven if run.stage != "pilot"])
    _check_missed_failures(evidence, criterion)
    note_excluded_failures(evidence, criterion, "run", "transfer")


def _check_candidates(evidence: EvidenceSet, criterion: CriterionResult, mapped: Analysis[MapDocument]) -> None:
    candidates, folder, bands = mapped.document.candidates, Path(mapped.path).parent, _boundary_bands(evidence, mapped)
    untested, trials = [], []
    for candidate in candidates:
        runs = _runs_of(evidence, criterion, folder, candidate)
        for run in (run for run in runs if run.failures and _was_predicted(run, candidate, bands)):
            run.excuse = run.excuse or "the map predicted it for this case on the pass/fail boundary"
            run.failed_as_predicted = True
        if valid := [run for run in runs if run.is_valid]:
            best = max(reversed(valid), key=lambda run: strength(run.source))
            trials.append(_Trial(candidate.name, best, _known(candidate.margins), _min_margin(best, mapped.document)))
            criterion.add_finding(str(trials[-1]))
        else:
            untested.append(candidate)
    _note_simulated_world(evidence, criterion)
    files = " ".join(f"RUNS/{shlex.quote((folder / one.file).as_posix())}" for one in untested or candidates)
    command, band = commands.run(evidence.config, files), bands.get("margin", 0.0)
    if untested:
        names = ", ".join(candidate.name for candidate in untested)
        what = f"{len(untested)} of the map's {counted(len(candidates), 'candidate')} had no valid run: {names}"
        criterion.add_gap(what, command)
    elif not any(margin <= band for trial in trials for margin in trial.predicted.values()):
        criterion.add_gap("no candidate is near the pass/fail boundary; widen the study's search", commands.MAP)
    else:
        _check_model_discrimination(criterion, trials, _RESOLUTION_FRACTION * band / BOUNDARY_FRACTION)
    source = next((trial.run.source for trial in trials if trial.run.source != HARDWARE), HARDWARE)
    criterion.require_hardware(None if untested else source, "each of the map's candidates", command)


def _boundary_bands(evidence: EvidenceSet, mapped: Analysis[MapDocument]) -> dict[str, float]:
    """Return the largest margin that counts as on the boundary, for `margin` and for each `check.NAME`."""
    try:
        episodes = Episodes.read(evidence.inventory, mapped)
    except FileError:  # question 4 reports this
        return {}
    columns, rows = ("margin", *(f"check.{name}" for name in mapped.document.checks)), episodes.rows("plain")
    return {column: BOUNDARY_FRACTION * (typical_margin(episodes[column][rows]) or 0.0) for column in columns}


def _runs_of(
    evidence: EvidenceSet, criterion: CriterionResult, folder: Path, candidate: Candidate
) -> list[RunEvidence]:
    """Return the runs of a candidate, and report those that only have its name."""
    runs = []
    for run in evidence.driven:
        if run.scenario != candidate.name or not run.record:
            continue
        if keys := differing_keys(evidence.inventory, folder, candidate, run.record):
            listed = ", ".join(keys[:_MAX_LISTED_KEYS])
            criterion.add_finding(f"{run.title} is not the candidate {candidate.name}: it differs in {listed}")
        else:
            runs.append(run)
    return runs


def _known(margins: Mapping[str, float | None]) -> dict[str, float]:
    return {name: margin for name, margin in margins.items() if margin is not None}


def _was_predicted(run: RunEvidence, candidate: Candidate, bands: Mapping[str, float]) -> bool:
    """Whether the study's own model put each failed check on the boundary, and some model predicted its severity."""
    failed = [check for check in run.summary.checks if check.failed]
    predicted, worst = _known(candidate.checks), min([0.0, *_known(candidate.margins).values()])

    def is_predicted(check: CheckSummary) -> bool:
        own, band = predicted.get(check.name, math.inf), bands.get(f"check.{check.name}", 0.0)
        return own <= band and (check.margin or 0.0) >= min(own, worst) - band

    return len(failed) == len(run.failures) and all(map(is_predicted, failed))


def _min_margin(run: RunEvidence, mapped: MapDocument) -> float | None:
    """Return the run's smallest margin among the map's checks."""
    margins = [check.margin for check in run.summary.checks if check.name in mapped.checks]
    return min((margin for margin in margins if margin is not None), default=None)


def _note_simulated_world(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    if any(run.identities.world_fingerprint for run in evidence.driven):
        criterion.add_caveat(
            "The world around the rig was simulated, so the runs test only the rig's own axes and sensors"
        )
    if count := sum(bool(run.record and torque_shortfall(run.record)) for run in evidence.driven):
        criterion.add_caveat(f"In {counted(count, 'run')} the simulated world needed more torque than the drive has")


def _check_model_discrimination(criterion: CriterionResult, trials: Sequence[_Trial], resolution: float) -> None:
    if not any(trial.models_disagree for trial in trials):
        criterion.add_gap(
            "no candidate distinguishes the alternative models; give the study `rivals` that disagree", commands.MAP
        )
        return
    models = list(dict.fromkeys(model for trial in trials for model in trial.predicted))
    for first, second in itertools.combinations(models, 2):
        if not any(trial.separates(first, second, resolution) for trial in trials):
            what = f"the models {first} and {second} predict the same margins, so no run can distinguish them"
            criterion.add_gap(f"{what}; change or remove {second} in the study", commands.MAP)
        elif first != models[0]:
            continue
        elif names := ", ".join(trial.candidate for trial in trials if trial.favours(second, first, resolution)):
            criterion.add_caveat(f"On {names}, the model {second} predicted the run better than the study's own model")
        elif not any(trial.favours(first, second, resolution) for trial in trials):
            what = f"no run clearly favours either of the models {first} and {second}"
            criterion.add_gap(f"{what}; improve the model, or map more candidates", commands.MAP)


def _check_missed_failures(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    """Add a gap for each failure on a rig that simulation missed, even if its run is in another folder."""
    excuses: dict[str | int, str | None] = {run.name: "its run is excluded" for run in evidence.inventory.runs}
    excuses |= dict.fromkeys(waived(evidence, "run"), "it is waived")
    excuses.update((run.name, run.excuse) for run in evidence.runs)
    for transfer in results_of(TransferDocument, evidence.analyses):
        title = f"{transfer.path} ({transfer.source})"
        if not transfer.document.missed:
            criterion.add_finding(f"{title} found no failure that simulation missed")
        for name in transfer.document.missed:
            text = f"{title} found that simulation missed the failure of {name}"
            if excuse := excuses.get(name):
                criterion.add_caveat(f"{text}. It does not block the release, because {excuse}")
            else:
                advice = "Fix the model and the policy, or waive this run"
                criterion.add_gap(f"{text}. {advice}", commands.MAP, waivable=False)
