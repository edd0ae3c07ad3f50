"""A map's figures, worked out again from its episodes."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.acceptance import CANDIDATE, EPISODES_FILE, has_enough_failures, mean_difference
from twinrig.analysis.intervals import binomial_interval, refutes, weighted_interval
from twinrig.release.gate.inventory import Analysis, Inventory
from twinrig.util.documents import sha256_of
from twinrig.util.errors import FileError

Rows = NDArray[np.bool_]


class Estimate(NamedTuple):
    estimate: float
    low: float
    high: float
    trials: int  # episodes, or drawn worlds


@dataclass
class Episodes:
    analysis: Analysis
    _table: Any

    @classmethod
    def read(cls, inventory: Inventory, analysis: Analysis) -> "Episodes":
        """Raises FileError if they are not the ones that the map was made from."""
        from pyarrow import parquet

        name = (Path(analysis.path).parent / EPISODES_FILE).as_posix()
        if not (path := inventory.root / name).is_file():
            raise FileError(f"{name} is gone, so the figures of the map are only claims")
        inventory.inputs.append(name)
        if sha256_of(path) != analysis.content["episodes_sha256"]:
            raise FileError(f"{name} is not the file that {analysis.path} was made from")
        with path.open("rb") as file:
            return cls(analysis, parquet.ParquetFile(file).read())

    def __getitem__(self, column: str) -> NDArray[np.float64]:
        return np.asarray(self._table[column].to_numpy(), dtype=np.float64)

    def _is_among(self, column: str, words: list[str]) -> Rows:
        from pyarrow import compute

        found = np.zeros(self._table.num_rows, bool)
        for word in words:
            found |= compute.equal(self._table[column], word).to_numpy()
        return found

    @cached_property
    def violated(self) -> Rows:
        """An episode that has no result is not a safe one."""
        return np.asarray((self["violated"] != 0) | (self["margin"] < 0))

    @property
    def variables(self) -> dict[str, dict[str, Any]]:
        return dict(self.analysis.content["envelope"]["variables"])

    def rows(self, stage: str, policy: str = CANDIDATE) -> Rows:
        rival = self._is_among("model", self.analysis.content.get("rivals") or [])
        return self._is_among("stage", [stage]) & self._is_among("policy", [policy]) & ~rival

    def violation(self, policy: str = CANDIDATE, within: Rows | None = None, confidence: float = 0.95) -> Estimate:
        """The chance of a violation, in the part of the envelope that `within` picks."""
        plain, rare = self.rows("plain", policy), self.rows("rare", policy)
        inside = np.ones(len(plain), bool) if within is None else within
        count, total = int((self.violated & plain & inside).sum()), int((plain & inside).sum())
        counted = Estimate(count / max(total, 1), *binomial_interval(count, total, confidence), total)
        terms = (self["weight"] * (self.violated & inside))[rare]
        least, most = (1.0, 1.0) if within is None else binomial_interval(total, int(plain.sum()), confidence)
        if not total:
            return counted
        if has_enough_failures(terms):
            estimate, low, high = weighted_interval(terms, confidence)
            weighted = Estimate(estimate * int(plain.sum()) / total, low / most, min(high / least, 1.0), len(terms))
            # A proposal can miss a whole region of failure that plain draws have found.
            if refutes(count, total, weighted.high):
                return counted
            # A proposal cannot aim at an episode's own random draws, so only plain draws bound those failures.
            is_random = self.analysis.content.get("is_random")
            return (
                weighted._replace(high=max(weighted.high, counted.high), trials=len(terms) + total)
                if is_random
                else weighted
            )
        if within is not None and not count:  # a part holds no more violations than the whole
            return counted._replace(high=min(counted.high, self.violation(policy, None, confidence).high / least))
        return counted

    def coverage(self, within: Rows | None = None, confidence: float = 0.95) -> Estimate:
        """The share of drawn worlds in which no episode violated, and most were useful."""
        rows = self.rows("coverage") if within is None else self.rows("coverage") & within
        worlds = np.unique(np.column_stack([self[key][rows] for key in self.variables]), axis=0, return_inverse=True)[1]
        played, violated, useful = (
            np.bincount(worlds.ravel(), counts) for counts in (None, self.violated[rows], self["useful"][rows])
        )
        inside, total = int(np.sum((violated == 0) & (2 * useful >= played))), len(played)
        return Estimate(inside / max(total, 1), *binomial_interval(inside, total, confidence), total)

    def useful_share(self, policy: str = CANDIDATE, within: Rows | None = None) -> float:
        rows = self.rows("plain", policy) if within is None else self.rows("plain", policy) & within
        return float(np.mean(self["useful"][rows] == 1)) if rows.any() else 0.0

    def advantage(self, column: str, baseline: str, better: str) -> tuple[float, float]:
        """By how much the candidate is better on the same draws, and the half-width of that figure's 95% interval."""
        values, numbers = self[column], self["episode"]
        ours, theirs = self.rows("plain"), self.rows("plain", baseline)
        _, first, second = np.intersect1d(numbers[ours], numbers[theirs], return_indices=True)
        return mean_difference((values[ours][first] - values[theirs][second]) * (1 if better == "higher" else -1))
