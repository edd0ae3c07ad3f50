"""Terminal summaries of a map, a tuning and a transfer."""

from collections.abc import Iterable, Sequence

from twinrig.config.units import DisplayUnit, show
from twinrig.record.analyses.map import MapDocument, Probability, ViolationProbability, model_label
from twinrig.record.analyses.transfer import BAND_LABELS, ErrorStatistics, ExcludedRun, TransferDocument
from twinrig.record.analyses.tuning import TuningDocument
from twinrig.release.gate.answer import counted
from twinrig.studies.tuning.problem import WEIGHTS
from twinrig.util.tables import aligned


def _line(label: str, text: str) -> str:
    return f"  {label:<13}{text}"


def _lines(label: str, texts: Iterable[str]) -> list[str]:
    return [_line(label, text) for text in texts]


def _quantity(value: float | None, unit: str | DisplayUnit) -> str:
    return "unknown" if value is None else show(value, unit)


def _signed(margin: float | None, default: str = "none") -> str:
    return default if margin is None else f"{margin:+.3g}"


def describe_probability(probability: Probability) -> str:
    """Format an estimate with its interval, or only the upper bound if there is no estimate."""
    if probability.estimate is not None:
        return f"{probability.estimate:.2g} ({probability.low:.2g} to {probability.high:.2g})"
    rough = probability.rough_estimate if isinstance(probability, ViolationProbability) else None
    return f"below {probability.high:.2g} ({f'roughly {rough:.0e}' if rough else 'none seen'})"


def describe_map(mapped: MapDocument) -> str:
    verdict, result = ("PASS", "accepted") if mapped.accepted else ("FAIL", "not accepted")
    probability, coverage, corners = mapped.violation_probability, mapped.coverage, mapped.corners
    influences = ", ".join(f"{sweep.key} {sweep.share:.0%}" for sweep in mapped.sensitivity[:4] if sweep.share)
    untested = ", ".join(name for name, family in mapped.families.items() if not family.covered)
    covered = f"{coverage.estimate:.2%} of the {coverage.population} is safe and useful"
    lines = [
        f"{verdict} {mapped.name}: the policy is {result} ({mapped.source}, {mapped.episode_count} episodes)",
        *_lines("reason", mapped.reasons),
        _line(
            "violation", f"probability {describe_probability(probability)}, 95% interval, by {probability.method_label}"
        ),
        _line("coverage", f"{covered} (lower bound {coverage.low:.2%})"),
        _line("sensitivity", influences or "no single variable changes the margin"),
        _line("corners", f"{corners.violated} of {corners.count} corner cases fail"),
        _line("cells", f"{mapped.cells.risk_weighted_coverage:.0%} of the risk lies in cells with enough episodes"),
        _line("mismatch", f"families not varied: {untested}" if untested else "all five families are varied"),
        "",
        *_policy_table(mapped),
    ]
    if comparison := mapped.against_baseline:
        objective = comparison.metrics[comparison.objective]
        outcome = "beats the baseline" if comparison.beats else f"does not beat the baseline: {comparison.reasons[0]}"
        difference = f"{comparison.objective} differs by {_quantity(objective.difference, objective.unit)}"
        lines += ["", _line("baseline", f"the policy {outcome}; {difference}")]
    if mapped.candidates:
        lines += ["", *_candidate_table(mapped)]
    if mapped.resumed:
        lines.append(_line("note", f"{mapped.resumed} episodes were reused, since they had been run already."))
    return "\n".join([*lines, *_lines("note", mapped.notes)])


def _policy_table(mapped: MapDocument) -> list[str]:
    policies = list(mapped.policies.values())
    rows = [
        ["", *mapped.policies],
        ["accepted", *("yes" if policy.accepted else "no" for policy in policies)],
        ["violation probability", *(describe_probability(policy.violation_probability) for policy in policies)],
        ["useful episodes", *(f"{policy.useful_share:.1%}" for policy in policies)],
    ]
    for name, metric in policies[0].metrics.items():
        unit = mapped.unit_of(name, metric.unit)
        rows.append([f"mean {name}", *(_quantity(policy.metrics[name].mean, unit) for policy in policies)])
    return aligned(rows)


def _candidate_table(mapped: MapDocument) -> list[str]:
    rows = [["to run on a rig, with the margin in each model", *map(model_label, mapped.candidates[0].margins), ""]]
    for candidate in mapped.candidates:
        remark = "models disagree" if candidate.disagree else ""
        rows.append([candidate.file, *map(_signed, candidate.margins.values()), remark])
    return aligned(rows)


def describe_tuning(tuning: TuningDocument) -> str:
    verdict, result = ("PASS", "meets") if tuning.passed else ("FAIL", "does not meet")
    title = f"{verdict} {tuning.name}: the tuned policy {result} the requirements"
    settings = tuning.settings
    lines = [
        f"{title} ({tuning.source}, {tuning.episode_count} episodes)",
        *_lines("reason", tuning.reasons),
        "",
        *_parameter_table(tuning),
        "",
        f"  Results on {settings.evaluation} held-out samples of the whole envelope. "
        f"A tail value is the mean of the worst {100 * settings.tail:g}%.",
        *_score_table(tuning),
    ]
    return "\n".join([*lines, *_lines("note", tuning.notes)])


def _parameter_table(tuning: TuningDocument) -> list[str]:
    named = {key: parameter for key, parameter in tuning.parameters.items() if not key.startswith(f"{WEIGHTS}[")}
    rows = [["", "tuned", f"range over {counted(tuning.settings.seeds, 'seed')}"]]
    for key, parameter in named.items():
        unit = tuning.unit_of(key, parameter.unit)
        spread = f"{show(parameter.min_found, unit)} to {show(parameter.max_found, unit)}"
        rows.append([key, show(parameter.value, unit), spread])
    if weight_count := len(tuning.parameters) - len(named):
        rows.append([WEIGHTS, f"{weight_count} numbers", ""])
    return aligned(rows)


def _score_table(tuning: TuningDocument) -> list[str]:
    scores = dict(tuning.evaluation)
    scores |= {f"seed {n}": seed.evaluation for n, seed in enumerate(tuning.seeds, 1)}
    scores |= {f"seed 1, {ablation.frozen} fixed": ablation.evaluation for ablation in tuning.ablation}
    check_units, objective = tuning.check_units, tuning.objective
    units = [*check_units.values(), tuning.unit_of(objective.name, objective.unit)]
    rows = [["", *(f"tail margin: {name}" for name in check_units), f"tail {objective.name}", "useful", "violations"]]
    for label, score in scores.items():
        tails = [*(score.tail_margins[name] for name in check_units), score.tail_objective]
        shown = [_quantity(tail and round(tail, 12), unit) for tail, unit in zip(tails, units, strict=True)]
        rows.append([label, *shown, f"{score.useful_share:.1%}", str(score.violations)])
    return aligned(rows)


def describe_transfer(transfer: TransferDocument) -> str:
    verdict, missed = ("FAIL", counted(len(transfer.missed), "failure")) if transfer.missed else ("PASS", "no failure")
    runs = counted(len(transfer.runs), "run")
    lines = [f"{verdict} {transfer.name}: simulation missed {missed} in {runs} ({transfer.source})"]
    for run in transfer.runs:
        if run.missed:
            trip = f" ({run.trip})" if run.trip else ""
            lines.append(_line("missed", f"{run.name} ({run.source}): {', '.join(run.missed_labels)}{trip}"))
    for label, region in (("envelope", transfer.envelope), ("plane", transfer.plane)):
        if region:
            lines.append(_line(label, ", ".join(f"{share:.1%} {name}" for name, share in region.shares.items())))
    lines += ["", *_run_table(transfer), "", *_error_table(transfer), ""]
    if transfer.targets:
        rows = [[one.file, _signed(next(iter(one.margins.values()))), one.purpose_label] for one in transfer.targets]
        lines += aligned([["to run next", "margin", ""], *rows])
    return "\n".join([*lines, *describe_excluded(transfer.excluded_runs), *_lines("note", transfer.notes)])


def describe_excluded(runs: Sequence[ExcludedRun]) -> list[str]:
    return _lines("excluded", (f"{run.name} ({run.source or 'unknown'}): {run.reason}" for run in runs))


def _run_table(transfer: TransferDocument) -> list[str]:
    rows = [["margins (* wrong prediction)", "source", "rig", *map(model_label, transfer.models)]]
    for run in transfer.runs:
        predicted = [_signed(margin) + " *" * (name in run.wrong_models) for name, margin in run.margins.items()]
        rows.append([run.scenario, run.source, _signed(run.margin, "trip" if run.trip else "fail"), *predicted])
    counts = [f"{model.wrong} of {len(transfer.runs)}" for model in transfer.models.values()]
    return aligned([*rows, ["wrong predictions", "", "", *counts]])


def _error_table(transfer: TransferDocument) -> list[str]:
    def cell(errors: ErrorStatistics | None, unit: str) -> str:
        if not errors:
            return "no data"
        return f"{errors.rms:.2g} / {show(float(f'{errors.max:.2g}'), unit)}"

    rows = [["error: RMS / maximum", *(BAND_LABELS[band] for band in transfer.bands)]]
    rows += [[name, *(cell(band, signal.unit) for band in signal.bands.values())] for name, signal in transfer.errors]
    return aligned(rows)
