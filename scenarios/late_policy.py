"""The policy of late-policy.scenario.yaml. Its bug appears only in real time."""

import time
from collections.abc import Mapping


class Ramp:
    def __init__(self, acceleration: float, period: float, planning: float) -> None:
        self.acceleration_rad_s2, self.period_s, self.planning_s = acceleration, period, planning
        self.speed_rad_s = 0.0

    def __call__(self, inputs: Mapping[str, float], time_s: float) -> float:
        time.sleep(self.planning_s)  # simulates a planner that takes longer than the period
        # The bug: it assumes one call per period. `self.acceleration_rad_s2 * time_s` is right at any rate.
        self.speed_rad_s += self.acceleration_rad_s2 * self.period_s
        return self.speed_rad_s
