"""The size of each stage of a map. Whatever `effort` leaves open follows its `draws` and the number of variables.

The stages that shrink only describe the risk, or state the interval of the sample that they really had.
"""

import math
from dataclasses import dataclass

from twinrig.studies.sampler import Sampler
from twinrig.studies.schema import DEFAULT_DRAWS
from twinrig.studies.study import Study

COARSEST_CELLS = 16  # along each axis of the plane
_NODES_WITH_ONE_SAMPLE, _NODES_WITH_SEVERAL, _FEWEST_NODES = 129, 33, 5
_SAMPLES_PER_NODE = 8
_BOUNDARY_NODES_PER_LINE = 4  # about what refining one smooth boundary costs
_SWEEP_POINTS, _FEWEST_SWEEP_POINTS = 11, 3
_MAX_CORNER_VARIABLES, _MIN_CORNER_VARIABLES = 8, 2
_SHORTLIST, _MIN_SHORTLIST = 384, 24
_USUAL_PILOTS = 5  # of importance sampling, which adapts until it converges


@dataclass(frozen=True)
class StageSizes:
    sampler: Sampler

    @property
    def study(self) -> Study:
        return self.sampler.study

    @property
    def _budget(self) -> float:
        """The number of episodes that one descriptive stage may take."""
        draws = self.study.keys.effort.draws
        return draws if draws < DEFAULT_DRAWS else math.inf

    @property
    def _variable_count(self) -> int:
        return len(self.study.envelope.variables)

    @property
    def coverage_samples(self) -> int:
        """A required coverage keeps the full sample, since a smaller one might be unable to show it."""
        keys = self.study.keys
        usual = DEFAULT_DRAWS if keys.accept.coverage is not None else min(keys.effort.draws, DEFAULT_DRAWS)
        return keys.effort.coverage or usual

    @property
    def sweep_points(self) -> int:
        """An odd number, so that the median is one of them."""
        affordable = int(min(self._budget / (self._variable_count * self.sampler.repeats), _SWEEP_POINTS))
        return max(affordable - 1 + affordable % 2, _FEWEST_SWEEP_POINTS)

    @property
    def corner_variables(self) -> int:
        affordable = int(min(math.log2(self._budget / self.sampler.repeats), _MAX_CORNER_VARIABLES))
        return min(max(affordable, _MIN_CORNER_VARIABLES), self._variable_count)

    @property
    def samples_per_node(self) -> int:
        is_deterministic = self._variable_count == 2 and not self.sampler.is_random
        return 1 if is_deterministic else self.study.keys.effort.repeats or _SAMPLES_PER_NODE

    @property
    def grid_nodes(self) -> int:
        """The nodes along each axis of the plane, which may take twice the budget."""
        if given := self.study.keys.effort.grid:
            return given
        nodes = _NODES_WITH_ONE_SAMPLE if self.samples_per_node == 1 else _NODES_WITH_SEVERAL
        while nodes > _FEWEST_NODES and self._plane_episodes(nodes) > 2 * self._budget:
            nodes = nodes // 2 + 1
        return nodes

    @property
    def shortlist(self) -> int:
        """Roughly the most episodes from which the candidates are chosen."""
        return max(int(min(self._budget / 4, _SHORTLIST)), _MIN_SHORTLIST, 4 * self.study.keys.candidates)

    def _plane_episodes(self, nodes: int) -> int:
        if self.study.keys.effort.search == "full" or nodes <= COARSEST_CELLS + 1:
            return nodes**2 * self.samples_per_node
        return ((COARSEST_CELLS + 1) ** 2 + _BOUNDARY_NODES_PER_LINE * nodes) * self.samples_per_node

    def expected_episodes(self) -> dict[str, int]:
        """Return about how many episodes each stage takes, in their order."""
        study, effort = self.study, self.study.keys.effort
        repeats = self.sampler.repeats
        rare = effort.rare and effort.rare + _USUAL_PILOTS * max(effort.rare // 4, 64)
        return {
            **{f"assess {name}": effort.draws + rare for name in study.policies},
            "coverage": self.coverage_samples * repeats,
            "sweeps": self._variable_count * self.sweep_points * repeats,
            "plane": self._plane_episodes(self.grid_nodes) * len(study.policies) if self._variable_count > 1 else 0,
            "corners": 2**self.corner_variables * repeats,
            "candidates": self.shortlist // 2 * len(study.models) if study.keys.candidates else 0,
        }
