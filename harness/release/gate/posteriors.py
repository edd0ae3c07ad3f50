"""Selects the posterior of each axis that the policy commands."""

from twinrig.record.analyses.map import MapDocument
from twinrig.record.analyses.posterior import PosteriorDocument
from twinrig.release.gate.analysis_evidence import AnyAnalysis, files_of
from twinrig.release.gate.answer import hash_matches
from twinrig.release.gate.inventory import Inventory
from twinrig.schema.manifest import ManifestConfig

UNNAMED_AXIS = ""  # used if no run or map names the policy's axes


def axes_measured(inventory: Inventory, analysis: AnyAnalysis) -> set[str]:
    """Return the axes on which the analysis's data was recorded. An imported log may name none."""
    if named := {recording.axis for recording in analysis.recordings if recording.axis}:
        return named
    if isinstance(analysis.document, PosteriorDocument) and analysis.document.reading.axis:
        return {analysis.document.reading.axis}
    plans = [run.record.plan for run in inventory.runs if run.record and analysis.uses(run)]
    driven = [[name for name, axis in plan.axes.items() if axis.mode] for plan in plans]
    return {names[0] for names in driven if len(names) == 1}


def sampled_posteriors(mapped: MapDocument) -> dict[str, str]:
    """Return the hashes that bind a map, by axis or assigned key. An axis that the policy does not command has none."""
    if mapped.envelope.posteriors is None:  # a map without any, or from before maps could have several
        return {UNNAMED_AXIS: found} if (found := mapped.envelope.posterior_sha256) else {}
    others = set(mapped.axes or ()) - set(mapped.policy_axes or ())
    return {owner: digest for owner, digest in mapped.envelope.posteriors.items() if owner not in others}


def choose_posteriors(config: ManifestConfig, inventory: Inventory) -> dict[str, str | None]:
    """Return the hash of each axis's posterior, or None if it has none. No posterior is used for two axes."""
    policy = config.policy_fingerprint
    maps = [one for one in files_of(MapDocument, inventory.analyses) if hash_matches(policy, one.policy_fingerprint)]
    identities = [run.identities for run in inventory.runs if hash_matches(policy, run.identities.policy_fingerprint)]
    commanded = {axis for one in maps for axis in one.document.policy_axes or ()}
    axes = sorted(commanded.union(*(one.policy_axes for one in identities))) or [UNNAMED_AXIS]
    measured = {one.sha256: axes_measured(inventory, one) for one in files_of(PosteriorDocument, inventory.analyses)}
    pinned = config.posterior_sha256 if isinstance(config.posterior_sha256, dict) else {}
    preferred = [config.posterior_sha256] if isinstance(config.posterior_sha256, str) else []
    sampled = next(filter(None, (sampled_posteriors(one.document) for one in reversed(maps))), {})
    preferred = preferred or list(dict.fromkeys(sampled.values()))
    if len(axes) == 1 and len(preferred) == 1:
        pinned = dict.fromkeys(axes, preferred[0]) | pinned
    chosen: dict[str, str | None] = {}
    for axis in axes:
        if axis in pinned:
            chosen[axis] = next((found for found in measured if hash_matches(pinned[axis], found)), pinned[axis])
            others = measured.get(str(chosen[axis]), set()) - {axis}
            is_assigned = isinstance(config.posterior_sha256, dict) and not others.intersection(axes)
            if others and axis != UNNAMED_AXIS and not is_assigned:
                chosen[axis] = None
        else:
            own = [found for found, names in measured.items() if _is_of_axis(names, axis, len(axes))]
            wanted = [found for found in own if any(hash_matches(prefix, found) for prefix in preferred)]
            chosen[axis] = next(reversed(wanted or own), None)
        if list(chosen.values()).count(chosen[axis]) > 1:
            chosen[axis] = None
    return chosen


def _is_of_axis(measured: set[str], axis: str, axis_count: int) -> bool:
    return measured == {axis} or axis == UNNAMED_AXIS or (not measured and axis_count == 1)
