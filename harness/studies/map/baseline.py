"""Policies side by side, on the same draws."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from twinrig.analysis.acceptance import CANDIDATE, mean_gain
from twinrig.studies.batch.episodes import BASELINE, OUTCOMES
from twinrig.studies.map.probability import Assessment
from twinrig.studies.study import Study


def objections(study: Study, assessment: Assessment) -> Iterator[str]:
    accept, probability = study.keys.accept, assessment.probability
    if probability["high"] > accept.violation_probability:
        how = "is above" if probability["low"] > accept.violation_probability else "is not shown to be below"
        yield f"the probability of a violation {how} the accepted {accept.violation_probability:g}"
    if assessment.useful_share < accept.useful_share:
        yield f"it is useful in {assessment.useful_share:.1%} of the episodes, and needs {accept.useful_share:.1%}"


def describe_policy(study: Study, name: str, assessment: Assessment) -> dict[str, Any]:
    metrics = {}
    for metric, values in assessment.plain.named("metric.").items():
        known = values[np.isfinite(values)] if np.isfinite(values).any() else np.array([np.nan])
        percentiles = dict(zip(("p05", "p50", "p95"), np.percentile(known, [5, 50, 95]), strict=True))
        metrics[metric] = study.metrics[metric] | {"mean": known.mean(), **percentiles}
    counts, reasons = assessment.counts, list(objections(study, assessment))
    return {
        "role": {CANDIDATE: "candidate", BASELINE: "baseline"}.get(name, "other"),
        "fingerprint": study.policies[name].policy_fingerprint(),
        "accepted": not reasons,
        "reasons": reasons,
        "violation_probability": assessment.probability,
        "useful_share": assessment.useful_share,
        "draws": assessment.draws,
        "outcomes": {outcome: counts[outcome] for outcome in OUTCOMES},
        "causes": {name.removeprefix("check."): n for name, n in counts.items() if name.startswith("check.")},
        **{name: counts[name] for name in ("tripped", "clipped", "out_of_range")},
        "metrics": metrics,
    }


def against_baseline(study: Study, ours: Assessment, theirs: Assessment) -> dict[str, Any]:
    """To beat it, a policy must be safe enough, and then either safer, more useful, or better on the objective."""
    metrics: dict[str, Mapping[str, Any]] = {}
    for name, values in ours.plain.named("metric.").items():
        mean, half = mean_gain(values - theirs.plain.named("metric.")[name])
        metrics[name] = study.metrics[name] | {"difference": mean, "low": mean - half, "high": mean + half}
    objective = metrics[study.objective]
    is_better = objective["high"] < 0 if objective["better"] == "lower" else objective["low"] > 0
    reasons = [f"it is not accepted: {objection}" for objection in objections(study, ours)]
    if not reasons and not is_better and not list(objections(study, theirs)):
        reasons.append(f"the baseline is accepted too, and is no worse on {study.objective}")
    return {"beats": not reasons, "reasons": reasons, "objective": study.objective, "metrics": metrics}
