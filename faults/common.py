"""How far a random fault may fall from what was asked.

For faults that act once each time their window opens.
"""

import math
from collections.abc import Mapping

from twinrig.loop.jit.primitives import Struct
from twinrig.sdk.fault import Delivery

SIGMAS = 5.0


def share_dose(probability: float, tally: Mapping[str, float]) -> Delivery:
    """Of a fault that takes each of its chances with that probability."""
    deviation = math.sqrt(probability * (1 - probability) / tally["eligible"])
    tolerance = SIGMAS * deviation + (2 / tally["eligible"] if deviation else 0)
    return Delivery(probability, tally["applied"] / tally["eligible"], "", tolerance)


def mean_dose(asked: float, unit: str, tally: Mapping[str, float], tolerance: float | None = None) -> Delivery | None:
    """Of a fault that adds what it did to `dose` each time it is applied. The tolerance is 1 % unless given."""
    if not tally["applied"]:
        return None
    return Delivery(
        asked, tally["dose"] / tally["applied"], unit, 0.01 * abs(asked) if tolerance is None else tolerance
    )


def has_opened(window: Struct, state: Struct) -> bool:
    """Call it once in every tick. The block's state needs `was_active`."""
    opened = window.active != 0.0 and state.was_active == 0.0
    state.was_active = window.active
    return bool(opened)
