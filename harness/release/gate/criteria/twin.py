"""Question 3: each axis's twin is verified, calibrated and validated, models its discrepancy, and has not drifted."""

from twinrig.record.analyses.posterior import PosteriorDocument
from twinrig.record.analyses.track import TrackDocument
from twinrig.record.analyses.validation import ValidationDocument
from twinrig.release.gate import commands
from twinrig.release.gate.analysis_evidence import Analysis, files_of, results_of
from twinrig.release.gate.answer import HARDWARE, IMPORTED, CriterionResult, counted, short_hash, strength, strongest
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.integrity import note_excluded_failures
from twinrig.release.gate.plants import joints_of
from twinrig.release.gate.posteriors import axes_measured

_Posterior = Analysis[PosteriorDocument]


def check_twins(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    joints = joints_of(evidence)
    from_model = [axis for axis, chosen in evidence.posteriors.items() if axis in joints and not chosen]
    for axis in (axis for axis in evidence.posteriors if axis not in from_model):
        _check_axis(evidence, criterion, axis)
    if from_model:
        _require_actuator_calibrations(evidence, criterion, from_model)
    if joints:
        criterion.add_caveat(
            "The plant's masses, geometry and contacts come from its model. No calibration covers them, so only the "
            "envelope and the runs on the robot do"
        )
    for analysis in (analysis for analysis in evidence.analyses if analysis.is_unproven):
        criterion.add_finding(
            f"{analysis.path} claims hardware, but counts as imported: its data is not a hardware run in this folder"
        )
    _note_data_of_unknown_asset(evidence, criterion)
    note_excluded_failures(evidence, criterion, "validation", "track")
    for run in (run for run in evidence.inventory.runs if run.failures and run not in evidence.runs):
        if users := [analysis.path for analysis in evidence.analyses if analysis.uses(run)]:
            criterion.add_caveat(f"{run.title} FAILED, and is the data of {' and '.join(users)}: {run.failures[0]}")


def _require_actuator_calibrations(evidence: EvidenceSet, criterion: CriterionResult, axes: list[str]) -> None:
    """A model's armature and friction are assumptions, so such a joint is as uncalibrated as any other axis."""
    names, command = ", ".join(axes), commands.calibrate(axes[0])
    criterion.add_gap(
        f"calibration of {names}: there is no posterior from their own data{evidence.exclusion_hint('posterior')}, "
        "and a plant's model is not a calibration. Calibrate and validate each actuator alone, under its axis's name, "
        "on a rig without `plant`",
        command,
    )
    criterion.require_hardware(None, f"a calibration of {names}", command)
    criterion.require_hardware(None, f"a validation of {names}", commands.validate(axes[0]))


def _note_data_of_unknown_asset(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    """Name each calibration and validation whose runs are absent, since only a run says which asset it is from."""
    present = {run.recording_sha256 for run in evidence.inventory.runs}
    for analysis in (one for one in evidence.analyses if one.kind in ("posterior", "validation")):
        if any(recording.sha256 not in present for recording in analysis.recordings):
            criterion.add_caveat(f"{analysis.path} has data that is not a run in this folder, so its asset is unknown")


def _check_axis(evidence: EvidenceSet, criterion: CriterionResult, axis: str) -> None:
    posterior = next(reversed(files_of(PosteriorDocument, evidence.analyses_of(axis))), None)
    calibrated_on = validated_on = None
    if posterior:
        _check_calibration(criterion, posterior, axis)
        validated_on = _check_validation(evidence, criterion, posterior, axis)
        _check_verification(evidence, criterion, axis)
        _check_tracks(evidence, criterion, axis)
        _check_later_failures(evidence, criterion, axis)
        _check_later_calibrations(evidence, criterion, posterior)
        # An imported log is enough to calibrate a twin, since the validation on hardware then tests the result.
        calibrated_on = HARDWARE if posterior.source == IMPORTED else posterior.source
    else:
        wanted = f" {short_hash(evidence.posteriors[axis])}" if evidence.posteriors[axis] else ""
        what = f"calibration{_of(axis)}: there is no posterior{wanted} from its own data"
        criterion.add_gap(what + evidence.exclusion_hint("posterior"), commands.calibrate(axis))
    criterion.require_hardware(calibrated_on, f"a calibration{_of(axis)}", commands.calibrate(axis))
    criterion.require_hardware(validated_on, f"a validation{_of(axis)}", commands.validate(axis))


def _of(axis: str) -> str:
    return f" of {axis}" if axis else ""


def _check_calibration(criterion: CriterionResult, posterior: _Posterior, axis: str) -> None:
    document = posterior.document
    if document.diagnostics.converged:
        fit = f"{counted(len(document.parameters), 'parameter')} from {counted(len(document.recordings), 'recording')}"
        criterion.add_finding(f"Calibration{_of(axis)}: {posterior.path} ({posterior.source}) has {fit}, and converged")
    else:
        criterion.add_gap(f"calibration{_of(axis)}: {posterior.path} did not converge", commands.calibrate(axis))
    for names in document.confounded:
        criterion.add_finding(f"The data cannot distinguish {' from '.join(names)}")
    # A posterior without a discrepancy model fails validation when it is read.
    criterion.add_finding(
        f"Discrepancy: modelled separately from the parameters, for {', '.join(document.discrepancy)}"
    )


def _check_validation(
    evidence: EvidenceSet, criterion: CriterionResult, posterior: _Posterior, axis: str
) -> str | None:
    """Return the strongest source of a validation that passed on held-out data. A pass never cancels a failure."""
    fitted, sources = {recording.sha256 for recording in posterior.recordings}, []
    validations = results_of(ValidationDocument, evidence.analyses_of(axis))
    for validation in validations:
        document, title = validation.document, f"{validation.path} ({validation.source})"
        if not document.passed or document.reasons:
            what = f"validation{_of(axis)}: {title} failed: {'; '.join(document.reasons)}"
            criterion.add_gap(what, commands.calibrate(axis))
        elif not isinstance(document, ValidationDocument):
            continue  # a ledger entry alone can show a failure, but not a pass
        elif not document.recordings or fitted.intersection(recording.sha256 for recording in document.recordings):
            criterion.add_finding(f"{validation.path} does not count, because it used the calibration data")
        elif not document.tolerances.signals:
            criterion.add_finding(f"{validation.path} does not count, because it has no tolerances")
        else:
            sources.append(validation.source)
            criterion.add_finding(f"Validation{_of(axis)}: {title} passed on held-out data")
    if not sources and all(validation.document.passed for validation in validations):
        what = f"validation{_of(axis)}: there is none of {posterior.path} with held-out data and tolerances"
        criterion.add_gap(what + evidence.exclusion_hint("validation"), commands.validate(axis))
    return strongest(sources)


def _check_verification(evidence: EvidenceSet, criterion: CriterionResult, axis: str) -> None:
    validations, command = files_of(ValidationDocument, evidence.analyses_of(axis)), commands.validate(axis)
    if failed := [one.path for one in validations if not one.document.verification.passed]:
        criterion.add_gap(f"verification: the model failed it in {failed[-1]}; fix the model", command)
    elif validations:
        criterion.add_finding("Verification: the simulation solves the model's equations correctly")
    else:
        criterion.add_gap("verification: no validation of this posterior records it", command)


def _check_tracks(evidence: EvidenceSet, criterion: CriterionResult, axis: str) -> None:
    for track in results_of(TrackDocument, evidence.analyses_of(axis)):
        problems = [f"{name} has left its credible interval" for name in track.document.drifted]
        problems += sorted({f"it raised {alarm.kind}" for alarm in track.document.alarms})
        if problems:
            what = f"the posterior has drifted: in {track.path} ({track.source}), {'; '.join(problems)}"
            criterion.add_gap(what, commands.calibrate(axis))
        else:
            criterion.add_finding(f"{track.path} ({track.source}) shows no drift")


def _check_later_failures(evidence: EvidenceSet, criterion: CriterionResult, axis: str) -> None:
    """Add a gap if the test that the twin was validated on has failed since, as it would after a change of hardware."""
    validations = files_of(ValidationDocument, evidence.analyses_of(axis))
    runs = [run for run in evidence.inventory.runs if evidence.is_of_the_asset(run)]  # oldest first
    data = [run for run in runs if any(validation.uses(run) for validation in validations)]
    for run in runs[runs.index(data[-1]) + 1 :] if data else ():
        is_repeat = any(run.scenario == one.scenario and strength(run.source) >= strength(one.source) for one in data)
        if is_repeat and run.failures and run not in evidence.runs and not run.is_of_a_sweep:
            what = f"validation{_of(axis)}: its test has failed since, in {run.title}: {run.failures[0]}"
            criterion.add_gap(
                f"{what}. Validate on that run or a later one, into the runs folder", commands.validate(axis)
            )


def _check_later_calibrations(evidence: EvidenceSet, criterion: CriterionResult, posterior: _Posterior) -> None:
    """Add a gap if a later calibration of the same twin has a credible interval that does not overlap this one's."""
    inventory, released = evidence.inventory, posterior.document.parameters
    axes = axes_measured(inventory, posterior)
    for later in files_of(PosteriorDocument, inventory.analyses):
        is_same_twin = later.document.name == posterior.document.name and axes_measured(inventory, later) == axes
        if is_same_twin and later.created >= posterior.created and strength(later.source) >= strength(posterior.source):
            moved = [
                name
                for name, found in later.document.parameters.items()
                if name in released and (found.low > released[name].high or found.high < released[name].low)
            ]
            if moved:
                what = f"the posterior has drifted: the later {later.path} disagrees on {', '.join(moved)}"
                criterion.add_gap(f"{what}; validate that posterior, and make the map with it", commands.MAP)
