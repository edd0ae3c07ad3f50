"""Where the risk lies, by cell and by family of mismatch, and how much of it the episodes have covered."""

import itertools
import re
from typing import Any, get_args

import numpy as np

from twinrig.analysis.intervals import binomial_interval
from twinrig.sdk.fault import Family
from twinrig.studies.batch.episodes import OUTCOMES, Episodes
from twinrig.studies.envelope import Floats, Variable
from twinrig.studies.map.probability import Assessment
from twinrig.studies.study import Study

_LEAST_EPISODES = 30  # for a cell to count as covered
_FAMILY_WORDS = {"observation": "detector|noise|miss|false_alarm|sight", "actuation": "latency|delay|gain|limit"}
_FAMILY_WORDS |= {"task": "payload|actor|arrival|obstacle|person|forklift|policy"}


def family_of(study: Study, variable: Variable) -> str:
    """As given; or a fault's own; or guessed from the key."""
    if given := variable.about.get("family"):
        return given
    if variable.key.startswith("faults["):
        number = study.subject.scenario.copy().override(f"{variable.key}=0")[1]
        return study.graph.scenario.faults[int(number)].family
    return next((family for family, words in _FAMILY_WORDS.items() if re.search(words, variable.key)), "dynamics")


def _axes(study: Study, ranked: list[str]) -> dict[str, tuple[str, list[float]]]:
    """As the study gives them, or else the thirds of the two most telling variables."""
    if study.keys.cells:
        return {name: (axis.of, [edge.value for edge in axis.edges]) for name, axis in study.keys.cells.items()}
    thirds = dict(zip(study.envelope.keys, study.envelope.quantiles([1 / 3, 2 / 3]).T, strict=True))
    return {key: (key, sorted(set(thirds[key].tolist()))) for key in ranked[:2]}


def cells(study: Study, assessment: Assessment, ranked: list[str]) -> dict[str, Any]:
    """A cell's risk is its part of the violation probability; or, where that is not known, the most that it may be."""
    axes, plain, rare = _axes(study, ranked), assessment.plain, assessment.rare

    def places(episodes: Episodes) -> Floats:
        columns = episodes.named("metric.") | dict(zip(study.envelope.keys, episodes.worlds.values.T, strict=True))
        return np.stack([np.searchsorted(edges, columns[of], "right") for of, edges in axes.values()], axis=1)

    plain_places, rare_places = places(plain), places(rare.episodes) if rare else None
    rows: list[dict[str, Any]] = []
    is_estimated = bool(plain.violated.any()) or assessment.is_weighted
    for cell in itertools.product(*(range(len(edges) + 1) for _, edges in axes.values())):
        own = plain[np.all(plain_places == cell, axis=1)]
        share, failures = len(own) / len(plain), int(own.violated.sum())
        violations, sought = failures / len(plain), 0
        if rare and assessment.is_weighted:
            inside = np.all(rare_places == cell, axis=1)
            violations, sought = float(np.mean(rare.weights * (rare.episodes.violated & inside))), int(inside.sum())
        is_covered = len(own) + sought >= _LEAST_EPISODES
        unknown = max(share, 1 / len(plain)) * binomial_interval(0, len(own) + sought)[1]
        bounds = {
            name: [None, *edges, None][n : n + 2] for (name, (_, edges)), n in zip(axes.items(), cell, strict=True)
        }
        rows.append(
            {"bounds": bounds, "share": share, "episodes": len(own) + sought, "violations": violations or None}
            | {"outcomes": dict(zip(OUTCOMES, np.bincount(own.outcomes, minlength=len(OUTCOMES)), strict=True))}
            | {"risk": violations + (0.0 if is_covered and is_estimated else unknown)}
            | {"covered": is_covered}
        )
    total = sum(row["risk"] for row in rows)
    units = {v.key: v.unit for v in study.envelope.variables} | {name: m["unit"] for name, m in study.metrics.items()}
    return {
        "axes": {name: {"of": of, "unit": units[of], "edges": edges} for name, (of, edges) in axes.items()},
        "cells": sorted((row | {"risk_share": row["risk"] / total} for row in rows), key=lambda row: -row["risk"]),
        "risk_weighted_coverage": sum(row["risk"] for row in rows if row["covered"]) / total,
    }


def families(study: Study, assessment: Assessment, sensitivity: list[dict[str, Any]]) -> dict[str, Any]:
    """A variable's share of the risk is by how unusual its values are among the violations; or, with too few of
    those, by its sweep."""
    variables, rare = study.envelope.variables, assessment.rare
    episodes, weights = (rare.episodes, rare.weights) if rare else (assessment.plain, np.ones(len(assessment.plain)))
    shares = np.array([next(row["share"] for row in sensitivity if row["key"] == v.key) for v in variables])
    if (failed := episodes.violated & (weights > 0)).sum() >= 10:
        usual = assessment.plain.worlds.values
        shifts = np.average(episodes.worlds.values[failed], axis=0, weights=weights[failed]) - usual.mean(axis=0)
        shares = (shifts / assessment.plain.worlds.spreads) ** 2
    found = {}
    for family in get_args(Family):
        own = [n for n, variable in enumerate(variables) if family_of(study, variable) == family]
        faults = [fault.label for fault in study.graph.scenario.faults if fault.family == family]
        faults = [name for name in faults if name not in assessment.idle_faults]
        found[family] = {"variables": [variables[n].key for n in own], "faults": faults, "covered": bool(own or faults)}
        found[family]["risk_share"] = float(shares[own].sum() / (shares.sum() or 1.0))
    return found
