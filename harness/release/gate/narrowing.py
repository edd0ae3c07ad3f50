"""The speed and payload that the evidence does support, when it falls short of what was asked."""

import math
from typing import Any

import numpy as np

from twinrig.release.gate.answer import strength
from twinrig.release.gate.criteria.acceptance import shortfalls
from twinrig.release.gate.criteria.authority import reached, sound_pilots
from twinrig.release.gate.criteria.envelope import mapped_payload_kg, payload_key
from twinrig.release.gate.episodes import Episodes
from twinrig.release.gate.evidence_set import EvidenceSet

_STEPS = 10
_SPEEDS = ("speed", "approach_speed", "initial_speed")


def narrow(case: EvidenceSet, least_source: str) -> dict[str, Any] | None:
    """The widest limits that one pilot of that source reached, and within which the map meets every threshold."""
    maps = case.of_kind("map")
    pilots = [reached(case, run) for run in sound_pilots(case) if strength(run.source) >= strength(least_source)]
    if not maps or not pilots:
        return None
    episodes = Episodes.read(case.inventory, maps[-1])
    payload = payload_key(episodes.variables)
    speed = next((key for key in episodes.variables if key.rpartition(".")[2] in _SPEEDS), None)
    lightest_kg, heaviest_kg = case.grant.permitted_payload_kg or (0.0, math.inf)
    if payload and case.grant.permitted_payload_kg:
        lightest_kg, heaviest_kg = mapped_payload_kg(episodes.variables[payload], case.grant.permitted_payload_kg)
    best = max(pilots, key=lambda limits: math.prod(limits.values()))
    top_kg, top_mps = min(best.get("payload_kg", math.inf), heaviest_kg), best.get("speed_mps", math.inf)
    cuts = [(top_kg, top_mps)]
    for share in (step / _STEPS for step in range(_STEPS - 1, 0, -1)):
        cuts += [(lightest_kg + share * (top_kg - lightest_kg), top_mps)] if payload and top_kg < math.inf else []
        cuts += [(top_kg, share * top_mps)] if speed and top_mps < math.inf else []
    for number, (most_kg, most_mps) in enumerate(cuts):
        within = np.ones(len(episodes.violated), bool)
        within &= episodes[payload] <= most_kg if payload else True
        within &= episodes[speed] <= most_mps if speed else True
        # The best of many cuts is luckier than any one, so each is held to a stricter confidence.
        confidence = 1 - 0.05 / len(cuts)
        holds_throughout = not number and not any(shortfalls(case, episodes))
        if most_kg < lightest_kg or not most_mps:
            continue
        if holds_throughout or not any(shortfalls(case, episodes, within, confidence)):
            bound = (
                episodes.violation() if holds_throughout else episodes.violation(within=within, confidence=confidence)
            )
            return {
                "maximum_speed_mps": _rounded(most_mps, math.floor) if most_mps < math.inf else None,
                "permitted_payload_kg": [_rounded(lightest_kg, math.ceil), _rounded(most_kg, math.floor)]
                if most_kg < math.inf
                else None,
                "violation_probability_high": bound.high,
            }
    return None


def _rounded(value: float, inwards: Any) -> float:
    return float(inwards(round(value * 100, 6)) / 100)
