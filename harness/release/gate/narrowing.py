"""Finds the reduced speed and payload that the evidence supports, when it does not support the requested ones."""

import math
from collections.abc import Callable

import numpy as np

from twinrig.release.gate.answer import strength
from twinrig.release.gate.criteria.acceptance import unmet_thresholds
from twinrig.release.gate.criteria.authority import limits_reached, qualifying_pilots
from twinrig.release.gate.criteria.envelope import mapped_payload_kg, payload_key
from twinrig.release.gate.document import NarrowerLimits
from twinrig.release.gate.episodes import Episodes
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.util.errors import FileError

_STEPS = 10
_SPEED_NAMES = ("speed", "approach_speed", "initial_speed")


def find_narrower_limits(evidence: EvidenceSet, weakest_source: str) -> NarrowerLimits | None:
    """Return the widest limits that one pilot reached, and within which the map meets every threshold."""
    pilots = [run for run in qualifying_pilots(evidence) if strength(run.source) >= strength(weakest_source)]
    if not evidence.newest_map or not pilots:
        return None
    try:
        episodes = Episodes.read(evidence.inventory, evidence.newest_map)
    except FileError:  # question 4 reported this, and was waived
        return None
    variables, permitted_kg = episodes.map.envelope.variables, evidence.grant.permitted_payload_kg
    payload = payload_key(variables)
    speed = next((key for key in variables if key.rpartition(".")[2] in _SPEED_NAMES), None)
    lightest_kg, heaviest_kg = permitted_kg or (0.0, math.inf)
    if payload and permitted_kg:
        lightest_kg, heaviest_kg = mapped_payload_kg(variables[payload], permitted_kg)
    best = max((limits_reached(evidence, run) for run in pilots), key=lambda limits: math.prod(limits.values()))
    top_kg, top_mps = min(best.get("payload_kg", math.inf), heaviest_kg), best.get("speed_mps", math.inf)
    options = [(top_kg, top_mps)]
    for share in (step / _STEPS for step in range(_STEPS - 1, 0, -1)):
        options += [(lightest_kg + share * (top_kg - lightest_kg), top_mps)] if payload and top_kg < math.inf else []
        options += [(top_kg, share * top_mps)] if speed and top_mps < math.inf else []
    confidence = 1 - 0.05 / len(options)  # the Bonferroni correction for trying several limits
    for number, (max_kg, max_mps) in enumerate(options):
        if max_kg < lightest_kg or not max_mps:
            continue
        within = np.ones(len(episodes.violated), bool)
        within &= episodes[payload] <= max_kg if payload else True
        within &= episodes[speed] <= max_mps if speed else True
        if number == 0 and not any(unmet_thresholds(evidence, episodes)):
            violation = episodes.violation()
        elif not any(unmet_thresholds(evidence, episodes, within, confidence)):
            violation = episodes.violation(within=within, confidence=confidence)
        else:
            continue
        payloads_kg = [_round(lightest_kg, math.ceil), _round(max_kg, math.floor)] if max_kg < math.inf else None
        return NarrowerLimits(
            maximum_speed_mps=_round(max_mps, math.floor) if max_mps < math.inf else None,
            permitted_payload_kg=payloads_kg,
            violation_probability_high=violation.high,
        )
    return None


def _round(value: float, direction: Callable[[float], int]) -> float:
    """Round to two decimals in the given direction, ignoring floating-point error."""
    return direction(round(value * 100, 6)) / 100
