"""Question 2: the map's envelope is fully specified, and covers the manifest's grant and claims."""

from collections import Counter
from collections.abc import Mapping

from twinrig.config.units import show
from twinrig.record.analyses.map import EnvelopeVariable
from twinrig.record.analyses.posterior import ParameterEstimate, PosteriorDocument
from twinrig.release.gate import commands
from twinrig.release.gate.analysis_evidence import files_of
from twinrig.release.gate.answer import CriterionResult, counted, short_hash
from twinrig.release.gate.evidence_set import EvidenceSet

_UNIT_SUFFIXES = {"ms": (1e-3, "s"), "s": (1.0, "s"), "m": (1.0, "m"), "kg": (1.0, "kg"), "mps": (1.0, "m/s")}
_PROVENANCE_KEYS = ("source", "uncertainty", "observed", "out_of_range")
_RANGE_TOLERANCE = 0.02  # a share of the range: a map gives its 0.1% and 99.9% quantiles, and a claim is rounded
_Range = tuple[float, float]
_Variables = Mapping[str, EnvelopeVariable]
_Quantities = Mapping[str, EnvelopeVariable | ParameterEstimate]


def payload_key(variables: _Variables) -> str | None:
    return next((key for key in variables if key.rpartition(".")[2] == "payload"), None)


def mapped_payload_kg(variable: EnvelopeVariable, permitted_kg: _Range) -> _Range:
    """Return the part of the permitted payload range that the map covers."""
    tolerance_kg = _RANGE_TOLERANCE * (permitted_kg[1] - permitted_kg[0])
    low_kg = permitted_kg[0] if variable.low <= permitted_kg[0] + tolerance_kg else variable.low
    return low_kg, permitted_kg[1] if variable.high >= permitted_kg[1] - tolerance_kg else variable.high


def check_envelope(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    if not (mapped := evidence.newest_map):
        criterion.add_gap(f"no map of this policy records an envelope{evidence.exclusion_hint('map')}", commands.MAP)
        return
    criterion.shown_source = mapped.source
    envelope, variables = mapped.document.envelope, mapped.document.envelope.variables
    counts = {"correlation": len(envelope.correlations), "mode": len(envelope.modes)}
    counts["exclusion"] = len(envelope.exclusions)
    parts = ", ".join(counted(count, noun) for noun, count in counts.items())
    criterion.add_finding(f"{counted(len(variables), 'variable')} ({', '.join(variables)}), with {parts}")
    sources = Counter(str(variable.source) for variable in variables.values())
    listed = "; ".join(f"{source} ({count})" for source, count in sources.items())
    criterion.add_finding(f"Sources of their ranges: {listed}")
    if posterior := ", ".join(map(short_hash, envelope.posterior_hashes)):
        drawn = ", ".join(key for key, variable in variables.items() if variable.distribution == "posterior")
        criterion.add_finding(f"Sampled jointly from the posterior {posterior}: {drawn or 'no variable'}")
    conditions = {
        "is not joint: it has no correlations, and no posterior": envelope.correlations or posterior,
        "names no modes": envelope.modes,
        "names no exclusions": envelope.exclusions,
        "varies no timing, such as a latency": any(variable.unit == "s" for variable in variables.values()),
    }
    for problem in (problem for problem, is_met in conditions.items() if not is_met):
        criterion.add_gap(f"the envelope {problem}; add that to the study", commands.MAP)
    for key in _PROVENANCE_KEYS:
        if names := ", ".join(name for name, variable in variables.items() if not getattr(variable, key)):
            criterion.add_gap(f"the envelope gives no `{key}` for {names}; add that to the study", commands.MAP)
    _check_payload(evidence, criterion, variables)
    _check_granted_envelope(evidence, criterion, variables)
    _check_claims(evidence, criterion, variables)


def _check_payload(evidence: EvidenceSet, criterion: CriterionResult, variables: _Variables) -> None:
    if not (permitted_kg := evidence.grant.permitted_payload_kg):
        return
    if not (key := payload_key(variables)):
        what = "the manifest permits a range of payloads, and the envelope varies none; add it"
        criterion.add_gap(what, commands.MAP)
    elif not _contains(mapped_kg := _range_of(variables[key]), permitted_kg):
        permitted, mapped = _show_range(permitted_kg, "kg"), _show_range(mapped_kg, "kg")
        what = f"the manifest permits {permitted}, and the envelope has only {mapped}"
        criterion.add_gap(what, commands.MAP, narrowable=True)


def _check_granted_envelope(evidence: EvidenceSet, criterion: CriterionResult, variables: _Variables) -> None:
    for key, (low, high) in evidence.grant.envelope.items():
        if key not in variables:
            criterion.add_finding(f"The authority monitor limits {key}, which the map does not vary")
        elif not _contains(_range_of(variables[key]), (low.value, high.value)):
            granted = f"authority.envelope allows {key} from {low.text} to {high.text}"
            mapped = _show_range(_range_of(variables[key]), variables[key].unit)
            criterion.add_gap(f"{granted}, and the envelope has only {mapped}", commands.MAP)


def _check_claims(evidence: EvidenceSet, criterion: CriterionResult, variables: _Variables) -> None:
    fitted = {
        axis: posterior.document.parameters
        for axis in evidence.posteriors
        for posterior in files_of(PosteriorDocument, evidence.analyses_of(axis))
    }
    for name, claim in evidence.config.real_posterior.items():
        # A claim that starts with the name of an axis is about that axis alone.
        concerned = [own for axis, own in fitted.items() if name.startswith(f"{axis}_")] or list(fitted.values())
        for parameters in concerned or [{}]:
            _check_claim(criterion, name, claim.credible_interval, variables, parameters)


def _check_claim(
    criterion: CriterionResult, name: str, given: _Range, mapped: _Quantities, fitted: _Quantities
) -> None:
    """Add a gap if the posterior contradicts a claim, or the map does not cover it. A claim is never evidence."""
    stem, _, suffix = name.rpartition("_")
    stem, (scale, unit) = (stem, _UNIT_SUFFIXES[suffix]) if suffix in _UNIT_SUFFIXES else (name, (1.0, ""))
    claimed = (given[0] * scale, given[1] * scale)
    text = f"real_posterior.{name} claims {_show_range(claimed, unit)}"
    if key := _matching_key(stem, unit, fitted):
        found = _show_range(_range_of(fitted[key]), unit)
        if _contains(claimed, _range_of(fitted[key])):
            criterion.add_finding(f"{text}, which contains the posterior's {found}")
        else:
            criterion.add_gap(f"{text}, but the posterior gives {found}; correct the manifest")
    elif key := _matching_key(stem, unit, mapped):
        found = _show_range(_range_of(mapped[key]), unit)
        if _contains(_range_of(mapped[key]), claimed):
            criterion.add_finding(f"{text}. No posterior confirms that, but {key} was mapped over {found}")
        else:
            criterion.add_gap(f"{text}, but {key} was mapped over only {found}", commands.MAP)
    else:
        criterion.add_finding(f"{text}. No record has a quantity of that name, so the claim is ignored")


def _matching_key(stem: str, unit: str, quantities: _Quantities) -> str | None:
    """Find a claim's quantity: `control_latency` matches `world.latency`, but `friction` not `coulomb_friction`."""
    keys = (key for key, quantity in quantities.items() if quantity.unit == unit or not unit)
    return next((key for key in keys if stem == key or f"_{stem}".endswith(f"_{key.rpartition('.')[2]}")), None)


def _range_of(quantity: EnvelopeVariable | ParameterEstimate) -> _Range:
    return quantity.low, quantity.high


def _contains(outer: _Range, inner: _Range) -> bool:
    tolerance = _RANGE_TOLERANCE * (inner[1] - inner[0])
    return outer[0] <= inner[0] + tolerance and outer[1] >= inner[1] - tolerance


def _show_range(bounds: _Range, unit: str) -> str:
    return f"{bounds[0]:.4g} to {show(bounds[1], unit)}"
