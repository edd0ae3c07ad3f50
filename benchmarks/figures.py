"""A measured figure, and how it is printed."""

import math
from dataclasses import dataclass

_COLUMNS = "  {:46} {:>11} {:>11} {:>8}  {:18} {}"
HEADER = _COLUMNS.format("", "twinrig", "baseline", "ratio", "target", "")


class Unmeasured(Exception):
    """A measurement could not be made, or would not have been fair."""


@dataclass(frozen=True)
class Figure:
    """The target, if there is one, is a highest ratio, a highest value or a lowest value. NaN is shown as none."""

    name: str
    unit: str
    ours: float
    baseline: float
    most_ratio: float | None = None
    most: float | None = None
    least: float | None = None

    def __str__(self) -> str:
        target, is_met = "", None
        if self.most_ratio is not None:
            target, is_met = f"ratio <= {self.most_ratio:g}", self.ours <= self.most_ratio * self.baseline
        elif self.most is not None:
            target, is_met = f"<= {self.most:g} {self.unit}", self.ours <= self.most
        elif self.least is not None:
            target, is_met = f">= {self.least:g} {self.unit}", self.ours >= self.least
        ratio = f"{self.ours / self.baseline:.3g}" if self.baseline > 0 and not math.isnan(self.ours) else "-"
        ours, baseline = (
            "none" if math.isnan(value) else f"{round(value, 2):.5g} {self.unit}".strip()
            for value in (self.ours, self.baseline)
        )
        outcome = "" if is_met is None else "met" if is_met else "MISSED"
        return _COLUMNS.format(self.name, ours, baseline, ratio, target, outcome).rstrip()
