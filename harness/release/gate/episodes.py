"""Recomputes a map's figures from its stored episodes."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from twinrig.analysis.acceptance import CANDIDATE, EPISODES_FILE, has_enough_failures, mean_difference
from twinrig.analysis.intervals import binomial_interval, refutes, weighted_interval
from twinrig.record.analyses.map import Better, MapDocument
from twinrig.record.streams import Table, is_among
from twinrig.release.gate.analysis_evidence import Analysis
from twinrig.release.gate.inventory import Inventory
from twinrig.util.documents import sha256_of
from twinrig.util.errors import FileError

Rows = NDArray[np.bool_]
_TEXT_COLUMNS = ("stage", "policy", "model")
_NUMBER_COLUMNS = ("episode", "weight", "violated", "useful", "margin")


class Estimate(NamedTuple):
    """A probability with its confidence interval."""

    estimate: float
    low: float
    high: float
    trials: int  # episodes, or samples of the envelope


@dataclass
class Episodes:
    map: MapDocument
    _table: Table

    @classmethod
    def read(cls, inventory: Inventory, analysis: Analysis[MapDocument]) -> "Episodes":
        """Read the episodes beside a map. Raises FileError unless the map was made from them."""
        from pyarrow import parquet

        name = (Path(analysis.path).parent / EPISODES_FILE).as_posix()
        if not (path := inventory.root / name).is_file():
            raise FileError(f"{name} is missing, so the map's figures cannot be verified")
        inventory.inputs.append(name)
        try:
            if sha256_of(path) != analysis.document.episodes_sha256:
                raise FileError(f"{name} is not the file that {analysis.path} was made from")
            # With a Python file object, Arrow's threads can abort the interpreter as it exits.
            with pa.OSFile(os.fsencode(path)) as file:
                table = parquet.ParquetFile(file).read()
            return cls(analysis.document, _needed_columns(table, analysis.document))
        except (OSError, pa.ArrowException) as error:
            raise FileError(f"{name} cannot be read as the episodes of {analysis.path}") from error

    def __getitem__(self, column: str) -> NDArray[np.float64]:
        return np.asarray(self._table[column].to_numpy(), dtype=np.float64)

    @cached_property
    def violated(self) -> Rows:
        """Whether each episode violated a check. An episode with no result counts as a violation."""
        return np.asarray((self["violated"] != 0) | (self["margin"] < 0))

    def rows(self, stage: str, policy: str = CANDIDATE) -> Rows:
        """Select one policy's episodes of one stage, in the study's own model."""
        is_alternative = is_among(self._table, "model", self.map.alternative_models)
        return is_among(self._table, "stage", [stage]) & is_among(self._table, "policy", [policy]) & ~is_alternative

    def violation(self, policy: str = CANDIDATE, within: Rows | None = None, confidence: float = 0.95) -> Estimate:
        """Estimate the probability of a violation, in the part of the envelope that `within` selects."""
        plain, rare = self.rows("plain", policy), self.rows("rare", policy)
        inside = np.ones(len(plain), bool) if within is None else within
        count, total = int((self.violated & plain & inside).sum()), int((plain & inside).sum())
        monte_carlo = Estimate(count / max(total, 1), *binomial_interval(count, total, confidence), total)
        if not total:
            return monte_carlo
        terms = (self["weight"] * (self.violated & inside))[rare]
        # The confidence interval of the part's share of the envelope.
        min_share, max_share = (1.0, 1.0) if within is None else binomial_interval(total, int(plain.sum()), confidence)
        if has_enough_failures(terms):
            estimate, low, high = weighted_interval(terms, confidence)
            estimate *= int(plain.sum()) / total
            weighted = Estimate(estimate, low / max_share, min(high / min_share, 1.0), len(terms))
            # The proposal distribution can miss a whole failure region that Monte Carlo sampling has found.
            if refutes(count, total, weighted.high):
                return monte_carlo
            # It also cannot steer an episode's own random numbers, so only Monte Carlo bounds those failures.
            if self.map.is_random:
                return weighted._replace(high=max(weighted.high, monte_carlo.high), trials=len(terms) + total)
            return weighted
        if within is not None and not count:  # a part has no more violations than the whole
            whole = self.violation(policy, None, confidence)
            return monte_carlo._replace(high=min(monte_carlo.high, whole.high / min_share))
        return monte_carlo

    def coverage(self, within: Rows | None = None, confidence: float = 0.95) -> Estimate:
        """Estimate the share of samples in which no episode violated, and at least half were useful."""
        rows = self.rows("coverage") if within is None else self.rows("coverage") & within
        values = np.column_stack([self[key][rows] for key in self.map.envelope.variables])
        sample_numbers = np.unique(values, axis=0, return_inverse=True)[1].ravel()
        episodes, violated, useful = (
            np.bincount(sample_numbers, counts) for counts in (None, self.violated[rows], self["useful"][rows])
        )
        covered, total = int(np.sum((violated == 0) & (2 * useful >= episodes))), len(episodes)
        return Estimate(covered / max(total, 1), *binomial_interval(covered, total, confidence), total)

    def useful_share(self, policy: str = CANDIDATE, within: Rows | None = None) -> float:
        rows = self.rows("plain", policy) if within is None else self.rows("plain", policy) & within
        return float(np.mean(self["useful"][rows] == 1)) if rows.any() else 0.0

    def advantage(self, column: str, baseline: str, better: Better) -> tuple[float, float]:
        """Return the policy's mean gain over the baseline on paired episodes, and the 95% interval's half-width."""
        values, numbers = self[column], self["episode"]
        own, other = self.rows("plain"), self.rows("plain", baseline)
        _, first, second = np.intersect1d(numbers[own], numbers[other], return_indices=True)
        return mean_difference((values[own][first] - values[other][second]) * (1 if better == "higher" else -1))


def _needed_columns(table: Table, mapped: MapDocument) -> Table:
    """Return the columns that the gate reads, as text and floats. Raises ArrowException if that is not possible."""
    metrics = mapped.against_baseline.metrics if mapped.against_baseline else {}
    numbers = [*_NUMBER_COLUMNS, *mapped.envelope.variables]
    numbers += [*(f"check.{name}" for name in mapped.checks), *(f"metric.{name}" for name in metrics)]
    types = dict.fromkeys(_TEXT_COLUMNS, pa.string()) | dict.fromkeys(numbers, pa.float64())
    if not mapped.envelope.variables or any(table.column_names.count(name) != 1 for name in types):
        raise pa.ArrowInvalid("a column is missing")
    return table.select(list(types)).cast(pa.schema(types), safe=False)
