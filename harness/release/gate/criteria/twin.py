"""Question 3: verification, calibration, validation and discrepancy, and whether the twin has drifted since."""

from twinrig.release.gate import commands
from twinrig.release.gate.answer import HARDWARE, IMPORTED, CriterionResult, counted, short, strength, strongest
from twinrig.release.gate.evidence_set import EvidenceSet, axes_measured
from twinrig.release.gate.integrity import note_failures_set_aside
from twinrig.release.gate.inventory import Analysis


def answer_twin(case: EvidenceSet, answer: CriterionResult) -> None:
    for axis in case.posteriors:
        _answer_for_axis(case, answer, axis)
    for analysis in (analysis for analysis in case.analyses if analysis.is_unproven):
        answer.find(
            f"{analysis.path} says hardware, but counts as imported: its data is no hardware run in this folder"
        )
    note_failures_set_aside(case, answer, "validation", "track")


def _answer_for_axis(case: EvidenceSet, answer: CriterionResult, axis: str) -> None:
    posterior, sound = next(reversed(case.of_axis("posterior", axis)), None), []
    if posterior:
        _calibration(answer, posterior, axis)
        sound = _validation(case, answer, posterior, axis)
        _drift(case, answer, posterior, axis)
    else:
        wanted = f" {short(case.posteriors[axis])}" if case.posteriors[axis] else ""
        what = f"calibration{_of(axis)}: there is no posterior{wanted} from its own data{case.hint('posterior')}"
        answer.lack(what, commands.calibrate(axis))
    # A log from elsewhere may calibrate a twin, since the validation on hardware then tests the result.
    fitted_to = posterior.source if posterior else None
    source = HARDWARE if fitted_to == IMPORTED else fitted_to
    answer.rest_on(source, f"a calibration{_of(axis)}", commands.calibrate(axis))
    answer.rest_on(strongest(found.source for found in sound), f"a validation{_of(axis)}", commands.validate(axis))


def _of(axis: str) -> str:
    return f" of {axis}" if axis else ""


def _calibration(answer: CriterionResult, posterior: Analysis, axis: str) -> None:
    content = posterior.content
    if content["diagnostics"]["converged"] and content["data"]:
        fitted = f"{counted(len(content['parameters']), 'parameter')} from {counted(len(content['data']), 'recording')}"
        answer.find(f"Calibration{_of(axis)}: {posterior.path} ({posterior.source}) has {fitted}, and converged")
    else:
        answer.lack(f"calibration{_of(axis)}: {posterior.path} did not converge", commands.calibrate(axis))
    for names in content.get("confounded") or ():
        answer.find(f"The data cannot tell {' from '.join(names)}")
    if discrepancy := content.get("discrepancy"):
        answer.find(f"Discrepancy: kept apart from the parameters, for {', '.join(discrepancy)}")
    else:
        answer.lack(f"discrepancy: {posterior.path} models none", commands.calibrate(axis))


def _validation(case: EvidenceSet, answer: CriterionResult, posterior: Analysis, axis: str) -> list[Analysis]:
    """Those that passed, on data that was not fitted. One that failed is not undone by another that passed."""
    fitted, sound = {data["sha256"] for data in posterior.content["data"]}, []
    validations = case.of_axis("validation", axis)
    for validation in validations:
        content = validation.content
        if content["passed"] is not True or content.get("reasons"):
            reasons = "; ".join(content.get("reasons", ()))
            what = f"validation{_of(axis)}: {validation.path} ({validation.source}) failed: {reasons}"
            answer.lack(what, commands.calibrate(axis))
        elif content.get("is_gone"):
            continue
        elif not content["data"] or fitted & {data["sha256"] for data in content["data"]}:
            answer.find(f"{validation.path} used data that was fitted, and counts for nothing")
        elif not content.get("tolerances"):
            answer.find(f"{validation.path} was held to no tolerance, and counts for nothing")
        else:
            sound.append(validation)
            answer.find(
                f"Validation{_of(axis)}: {validation.path} ({validation.source}) passed on data that was not fitted"
            )
    if not sound and all(validation.content["passed"] for validation in validations):
        what = f"validation{_of(axis)}: there is none of {posterior.path}, on other data and to tolerances"
        answer.lack(what + case.hint("validation"), commands.validate(axis))
    verified = {v.path: (v.content.get("verification") or {}).get("passed") for v in validations}
    if failed := [path for path, passed in verified.items() if passed is False]:
        answer.lack(f"verification: the model failed it, in {failed[-1]}; mend the model", commands.validate(axis))
    elif any(verified.values()):
        answer.find("Verification: the model's code solves its equations")
    else:
        answer.lack("verification: no validation of this posterior records it", commands.validate(axis))
    return sound


def _drift(case: EvidenceSet, answer: CriterionResult, posterior: Analysis, axis: str) -> None:
    for track in case.of_axis("track", axis):
        troubles = [f"{name} has left its interval" for name in track.content["drifted"]]
        troubles += sorted({f"it raised {alarm['kind']}" for alarm in track.content["alarms"]})
        if troubles:
            what = f"the posterior has drifted: in {track.path} ({track.source}), {'; '.join(troubles)}"
            answer.lack(what, commands.calibrate(axis))
        else:
            answer.find(f"{track.path} ({track.source}) shows no drift")
    released = posterior.content["parameters"]
    for later in case.inventory.analyses:
        is_refit = later.kind == "posterior" and later.content.get("name") == posterior.content.get("name")
        is_refit = is_refit and axes_measured(case.inventory, later) == axes_measured(case.inventory, posterior)
        if is_refit and later.created >= posterior.created and strength(later.source) >= strength(posterior.source):
            moved = [
                name
                for name, found in later.content["parameters"].items()
                if name in released and (found["low"] > released[name]["high"] or found["high"] < released[name]["low"])
            ]
            if moved:
                what = f"the posterior has drifted: the later {later.path} disagrees on {', '.join(moved)}"
                answer.lack(f"{what}; validate that one, and map with it", commands.MAP)
