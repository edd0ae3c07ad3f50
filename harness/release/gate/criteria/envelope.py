"""Question 2: the envelope, and the manifest's claims about the real machine."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from twinrig.config.units import show
from twinrig.release.gate import commands
from twinrig.release.gate.answer import CriterionResult, counted, short
from twinrig.release.gate.evidence_set import EvidenceSet

_SUFFIXES = {"ms": (1e-3, "s"), "s": (1.0, "s"), "m": (1.0, "m"), "kg": (1.0, "kg"), "mps": (1.0, "m/s")}
_PEDIGREE = ("source", "uncertainty", "observed", "out_of_range")
_SLACK = 0.02  # of a range: a map gives its 0.1% and 99.9% points, and a claim is rounded
Variables = Mapping[str, Mapping[str, Any]]


def payload_key(variables: Variables) -> str | None:
    return next((key for key in variables if key.rpartition(".")[2] == "payload"), None)


def answer_envelope(case: EvidenceSet, answer: CriterionResult) -> None:
    if not (maps := case.of_kind("map")):
        answer.lack(f"no map of this policy records an envelope{case.hint('map')}", commands.MAP)
        return
    envelope = maps[-1].content["envelope"]
    variables = envelope["variables"]
    parts = [counted(len(envelope.get(f"{noun}s") or ()), noun) for noun in ("correlation", "mode", "exclusion")]
    answer.find(f"{counted(len(variables), 'variable')} ({', '.join(variables)}), with {', '.join(parts)}")
    answer.shown_source, origins = maps[-1].source, Counter(str(one.get("source")) for one in variables.values())
    answer.find(f"Their ranges come from: {'; '.join(f'{origin}, for {count}' for origin, count in origins.items())}")
    if posterior := envelope.get("posterior_sha256"):
        drawn = ", ".join(key for key, variable in variables.items() if variable.get("distribution") == "posterior")
        answer.find(f"Drawn jointly from the posterior {short(posterior)}: {drawn or 'no variable'}")
    needs = {
        "is not joint: it has no correlations, and no posterior": envelope.get("correlations") or posterior,
        "names no modes": envelope.get("modes"),
        "names no exclusions": envelope.get("exclusions"),
        "varies no timing, such as a latency": any(variable.get("unit") == "s" for variable in variables.values()),
    }
    for words in (words for words, found in needs.items() if not found):
        answer.lack(f"the envelope {words}; add that to the study", commands.MAP)
    for key in _PEDIGREE:
        if bare := [name for name, variable in variables.items() if variable.get(key) in (None, "")]:
            answer.lack(f"the envelope gives no `{key}` for {', '.join(bare)}; add that to the study", commands.MAP)
    _cover_payload(case, answer, variables)
    _cover_grant(case, answer, variables)
    fitted = {
        axis: found.content["parameters"] for axis in case.posteriors for found in case.of_axis("posterior", axis)
    }
    for name, claim in case.keys.real_posterior.items():
        # A claim that starts with the name of an axis is about that axis alone.
        concerned = [own for axis, own in fitted.items() if name.startswith(f"{axis}_")] or list(fitted.values())
        for parameters in concerned or [{}]:
            _weigh_claim(answer, name, claim.credible_interval, variables, parameters)


def _cover_payload(case: EvidenceSet, answer: CriterionResult, variables: Variables) -> None:
    if not (permitted := case.grant.permitted_payload_kg):
        return
    if not (key := payload_key(variables)):
        answer.lack("the manifest permits a range of payloads, and the envelope varies none; add it", commands.MAP)
    elif not _holds(mapped := (variables[key]["low"], variables[key]["high"]), permitted):
        what = f"the manifest permits {_span(permitted, 'kg')}, and the envelope has only {_span(mapped, 'kg')}"
        answer.lack(what, commands.MAP, narrowable=True)


def _cover_grant(case: EvidenceSet, answer: CriterionResult, variables: Variables) -> None:
    for key, (low, high) in case.grant.envelope.items():
        if key not in variables:
            answer.find(f"The kernel bounds {key}, which the map does not vary")
        elif not _holds(mapped := (variables[key]["low"], variables[key]["high"]), (low.value, high.value)):
            granted = f"authority.envelope allows {key} from {low.text} to {high.text}"
            answer.lack(f"{granted}, and the envelope has only {_span(mapped, variables[key]['unit'])}", commands.MAP)


def mapped_payload_kg(variable: Mapping[str, Any], permitted: tuple[float, float]) -> tuple[float, float]:
    slack = _SLACK * (permitted[1] - permitted[0])
    low = permitted[0] if variable["low"] <= permitted[0] + slack else variable["low"]
    return low, permitted[1] if variable["high"] >= permitted[1] - slack else variable["high"]


def _weigh_claim(
    answer: CriterionResult, name: str, given: tuple[float, float], mapped: Variables, fitted: Variables
) -> None:
    """A claim answers nothing. But one that the records contradict, or do not cover, stands against the release."""
    stem, _, suffix = name.rpartition("_")
    stem, (scale, unit) = (stem, _SUFFIXES[suffix]) if suffix in _SUFFIXES else (name, (1.0, ""))
    claimed = (given[0] * scale, given[1] * scale)
    words = f"real_posterior.{name} claims {_span(claimed, unit)}"
    if key := _namesake(stem, unit, fitted):
        if _holds(claimed, found := (fitted[key]["low"], fitted[key]["high"])):
            answer.find(f"{words}, which holds the posterior's {_span(found, unit)}")
        else:
            answer.lack(f"{words}, but the posterior gives {_span(found, unit)}; correct the manifest")
    elif key := _namesake(stem, unit, mapped):
        if _holds(found := (mapped[key]["low"], mapped[key]["high"]), claimed):
            answer.find(f"{words}. No posterior bears that out, but {key} was mapped over {_span(found, unit)}")
        else:
            answer.lack(f"{words}, but {key} was mapped over only {_span(found, unit)}", commands.MAP)
    else:
        answer.find(f"{words}. No record has a quantity of that name, so the claim counts for nothing")


def _namesake(stem: str, unit: str, quantities: Variables) -> str | None:
    """control_latency is world.latency, but friction is not coulomb_friction."""
    alike = (key for key, quantity in quantities.items() if (quantity.get("unit") or "") == unit or not unit)
    return next((key for key in alike if stem == key or f"_{stem}".endswith(f"_{key.rpartition('.')[2]}")), None)


def _holds(outer: tuple[float, float], inner: tuple[float, float]) -> bool:
    slack = _SLACK * (inner[1] - inner[0])
    return outer[0] <= inner[0] + slack and outer[1] >= inner[1] - slack


def _span(bounds: tuple[float, float], unit: str) -> str:
    return f"{bounds[0]:.4g} to {show(bounds[1], unit)}"
