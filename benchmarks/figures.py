"""A measured figure, and its formatting."""

import math
from dataclasses import dataclass

_COLUMNS = "  {:46} {:>11} {:>11} {:>8}  {:18} {}"
HEADER = _COLUMNS.format("", "twinrig", "baseline", "ratio", "target", "")


class MeasurementError(Exception):
    """A measurement could not be made, or would not have been fair."""


@dataclass(frozen=True)
class Figure:
    """A value with its baseline and an optional target. NaN is printed as "none"."""

    name: str
    unit: str
    value: float
    baseline: float
    max_ratio: float | None = None
    maximum: float | None = None
    minimum: float | None = None

    def __str__(self) -> str:
        target, is_met = "", None
        if self.max_ratio is not None:
            target, is_met = f"ratio <= {self.max_ratio:g}", self.value <= self.max_ratio * self.baseline
        elif self.maximum is not None:
            target, is_met = f"<= {self.maximum:g} {self.unit}", self.value <= self.maximum
        elif self.minimum is not None:
            target, is_met = f">= {self.minimum:g} {self.unit}", self.value >= self.minimum
        ratio = f"{self.value / self.baseline:.3g}" if self.baseline > 0 and not math.isnan(self.value) else "-"
        measured, baseline = (
            "none" if math.isnan(value) else f"{round(value, 2):.5g} {self.unit}".strip()
            for value in (self.value, self.baseline)
        )
        outcome = "" if is_met is None else "met" if is_met else "MISSED"
        return _COLUMNS.format(self.name, measured, baseline, ratio, target, outcome).rstrip()
