"""Which posterior stands for each axis that the policy commands."""

from twinrig.evidence.gate.answer import is_same
from twinrig.evidence.gate.holdings import Analysis, Holdings
from twinrig.files.manifest import ManifestKeys

UNNAMED_AXIS = ""  # where no run or map names the policy's axes


def axes_measured(holdings: Holdings, analysis: Analysis) -> set[str]:
    """Return the axes that the analysis's data was recorded on. A log may name none."""
    if named := {str(data["axis"]) for data in analysis.recordings if data.get("axis")}:
        return named
    if isinstance(reading := analysis.content.get("reading"), dict) and reading.get("axis"):
        return {str(reading["axis"])}
    plans = [run.record.plan for run in holdings.attempts if run.record and analysis.has_read(run)]
    driven = [[name for name, axis in plan["axes"].items() if axis["mode"]] for plan in plans]
    return {names[0] for names in driven if len(names) == 1}


def choose_posteriors(keys: ManifestKeys, holdings: Holdings) -> dict[str, str | None]:
    """Return the hash of each axis's posterior, or None if it has none. No posterior serves two axes."""
    maps = [
        analysis
        for analysis in holdings.analyses
        if analysis.kind == "map" and is_same(keys.policy_fingerprint, analysis.content.get("policy_fingerprint"))
    ]
    runs = [
        run for run in holdings.attempts if is_same(keys.policy_fingerprint, run.identities.get("policy_fingerprint"))
    ]
    sources = [*(found.content for found in maps), *(run.identities for run in runs)]
    axes = sorted({str(axis) for source in sources for axis in source.get("policy_axes") or ()}) or [UNNAMED_AXIS]
    posteriors = [analysis for analysis in holdings.analyses if analysis.kind == "posterior"]
    measured = {posterior.sha256: axes_measured(holdings, posterior) for posterior in posteriors}
    pinned = keys.posterior_sha256 if isinstance(keys.posterior_sha256, dict) else {}
    preferred = [keys.posterior_sha256] if isinstance(keys.posterior_sha256, str) else []
    preferred = preferred or [found.posterior_sha256 for found in maps if found.posterior_sha256][-1:]
    if len(axes) == 1:
        pinned = dict.fromkeys(axes, preferred[0]) | pinned if preferred else pinned
    chosen: dict[str, str | None] = {}
    for axis in axes:
        if axis in pinned:
            chosen[axis] = next((found for found in measured if is_same(pinned[axis], found)), pinned[axis])
            others = measured.get(str(chosen[axis]), set()) - {axis}
            is_assigned = isinstance(keys.posterior_sha256, dict) and not others.intersection(axes)
            if others and axis != UNNAMED_AXIS and not is_assigned:
                chosen[axis] = None
        else:
            own = [found for found, names in measured.items() if _is_of_axis(names, axis, len(axes))]
            wanted = [found for found in own if any(is_same(start, found) for start in preferred)]
            chosen[axis] = next(reversed(wanted or own), None)
        if list(chosen.values()).count(chosen[axis]) > 1:
            chosen[axis] = None
    return chosen


def _is_of_axis(measured: set[str], axis: str, axis_count: int) -> bool:
    return measured == {axis} or axis == UNNAMED_AXIS or (not measured and axis_count == 1)
