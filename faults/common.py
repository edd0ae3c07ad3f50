"""How far a random fault may fall from what was asked.

For faults that act once each time their window opens.
"""

import math
from collections.abc import Mapping

from twinrig.loop.jit.primitives import Record
from twinrig.sdk.fault import Dose

SIGMAS = 5.0


def share_dose(probability: float, tally: Mapping[str, float]) -> Dose:
    """Of a fault that takes each of its chances with that probability."""
    deviation = math.sqrt(probability * (1 - probability) / tally["eligible"])
    tolerance = SIGMAS * deviation + (2 / tally["eligible"] if deviation else 0)
    return Dose(probability, tally["applied"] / tally["eligible"], "", tolerance)


def mean_dose(asked: float, unit: str, tally: Mapping[str, float], tolerance: float | None = None) -> Dose | None:
    """Of a fault that adds what it did to `dose` each time it is applied. The tolerance is 1 % unless given."""
    if not tally["applied"]:
        return None
    return Dose(asked, tally["dose"] / tally["applied"], unit, 0.01 * abs(asked) if tolerance is None else tolerance)


def has_opened(window: Record, state: Record) -> bool:
    """Call it once in every tick. The block's state needs `was_active`."""
    opened = window.active != 0.0 and state.was_active == 0.0
    state.was_active = window.active
    return bool(opened)
