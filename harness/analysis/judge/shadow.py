"""How a candidate in shadow differed from the policy that drove, and what a twin estimates that it would have done."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from twinrig.analysis.judge.checks import judge_check
from twinrig.config.units import show
from twinrig.record.reader import RunFolder

LABEL = "the twin's estimate"
_DOTTED_NAME = re.compile(r"[A-Za-z_]\w*(?:\.\w+)+")


def judge_shadow(record: RunFolder) -> dict[str, Any]:
    planned = record.plan["shadow"]
    estimates = list(estimate_checks(record, record.plan["checks"]))
    return {
        **{key: planned[key] for key in ("candidate_fingerprint", "incumbent_fingerprint", "loop")},
        "divergence": {
            name: _divergence(record, name, theirs)
            for name, theirs in planned["compared"].items()
            if record.running.rows
        },
        "checks": estimates,
        "would_be_violations": [check for check in estimates if check["broken"]] + list(_clamps(record)),
        "label": LABEL,
    }


def _divergence(record: RunFolder, name: str, candidate: str) -> dict[str, Any]:
    """Both answered the same live inputs, so this is no estimate. Sizes are of the ticks in which both are numbers."""
    times, sizes = record.running["time"], np.abs(record.running[candidate] - record.running[name])
    differs, known = sizes != 0, np.isfinite(sizes)
    return {
        "unit": record.running.units[name],
        "share": float(differs.mean()),
        "first_at_s": float(times[differs][0]) if differs.any() else None,
        "rms": float(np.sqrt(np.mean(sizes[known] ** 2))) if known.any() else None,
        "max": float(sizes[known].max()) if known.any() else None,
        "max_at_s": float(times[known][sizes[known].argmax()]) if known.any() else None,
    }


def estimate_checks(record: RunFolder, checks: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """Judge the checks on the twin's estimate of what the candidate would have done."""
    names, last = record.plan["shadow"]["estimated"], record.running.last()
    was_cut_off = last.get("world.done") and not last.get(names.get("world.done", ""))
    for check in (check for check in checks if check["kind"] != "follows_twin"):
        texts = {key: check[key] for key in ("expression", "trigger") if key in check}
        renamed = {key: _DOTTED_NAME.sub(lambda name: names.get(name[0], name[0]), text) for key, text in texts.items()}
        if renamed == texts:
            continue
        judged = judge_check(record, {**check, **renamed})
        found = {key: judged.get(key) for key in ("name", "broken", "margin", "unit", "worst_at_s", "missing")}
        found |= {"first_broken_at_s": judged.get("first_broken_at_s"), "expression": check["expression"]}
        if was_cut_off and judged["broken"] and check["kind"] in ("finally", "eventually"):
            found |= {"broken": False, "margin": None, "first_broken_at_s": None}
            found["missing"] = "the live world was done before the estimate's"
        yield found


def _clamps(record: RunFolder) -> Iterator[dict[str, Any]]:
    for name, estimate in record.plan["shadow"]["estimated"].items():
        if name.endswith(".clamped") and len(rows := np.flatnonzero(record.running[estimate])):
            yield {
                "name": f"the rig's limits on {name.removesuffix('.clamped')}",
                "expression": f"{name} == 0",
                "broken": True,
                "first_broken_at_s": record.running.row(rows[0])["time"],
                **{"margin": None, "unit": "", "worst_at_s": None, "missing": None},
            }


def describe(found: Mapping[str, Any]) -> Iterator[str]:
    for name, gap in found["divergence"].items():
        if not gap["share"]:
            yield f"{name} never differs"
        elif gap["max"] is None:
            yield f"{name} is not a number"
        else:
            yield f"{name} differs in {100 * gap['share']:.3g} % of ticks, by {show(gap['max'], gap['unit'])} at most"
    for check in found["would_be_violations"]:
        yield f"would break {check['name']} at {show(check['first_broken_at_s'], 's')} ({LABEL})"
    if held := [check["name"] for check in found["checks"] if not (check["broken"] or check["missing"])]:
        yield f"would keep {', '.join(held)} ({LABEL})"
    for check in (check for check in found["checks"] if check["missing"] and not check["broken"]):
        yield f"no estimate of {check['name']}: {check['missing']}"
