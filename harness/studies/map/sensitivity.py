"""Where the risk comes from: one-at-a-time sweeps, corner cases, and the risk by cell and by family of mismatch."""

import itertools
import re
from typing import get_args

import numpy as np
from scipy.special import ndtr

from twinrig.analysis.intervals import binomial_interval
from twinrig.record.analyses.map import Cell, CellAxis, Cells, Corner, CornerCases, FamilyResult, Sweep
from twinrig.sdk.fault import Family
from twinrig.studies.batch.episodes import OUTCOMES, Episodes
from twinrig.studies.envelope import Floats, Variable
from twinrig.studies.map.assessment import Assessment
from twinrig.studies.map.effort import StageSizes
from twinrig.studies.sampler import Sampler
from twinrig.studies.study import Study

_SWEEP_SIGMAS = 3.09  # from 0.1% to 99.9%
_CORNER_QUANTILES = (0.01, 0.99)
_CORNERS_LISTED = 5
_MIN_CELL_EPISODES = 30  # for a cell to count as covered
_MIN_FAILURES_FOR_SHIFTS = 10
_FAMILY_PATTERNS = {
    "observation": "detector|noise|miss|false_alarm|sight",
    "actuation": r"latency|delay|gain|limit|^policy\.action\.",
    "task": "payload|actor|arrival|obstacle|person|forklift|policy|^inputs",
}


def sweep_variables(sampler: Sampler) -> list[Sweep]:
    """Sweep each variable with the others at their medians, and return the most influential first.

    A variable's influence is its largest share of the variation in any one check's margin.
    """
    envelope = sampler.envelope
    deviates = np.linspace(-_SWEEP_SIGMAS, _SWEEP_SIGMAS, StageSizes(sampler).sweep_points)
    swept = envelope.quantiles(list(ndtr(deviates))).T
    values = np.tile(envelope.nominal, (*swept.shape, 1))
    for index, column in enumerate(swept):
        values[index, :, index] = column
    overall, by_check = _worst_margins(sampler, values.reshape(-1, len(swept)), "sweep")

    def swings(margins: Floats) -> Floats:
        rows = margins.reshape(swept.shape)
        return np.asarray(np.nan_to_num(np.fmax.reduce(rows, axis=1) - np.fmin.reduce(rows, axis=1), posinf=0.0))

    shares = np.max([swings(margins) / (swings(margins).sum() or 1.0) for margins in by_check or [overall]], axis=0)
    sweeps = [
        Sweep(
            key=variable.key,
            unit=variable.unit,
            values=swept[n].tolist(),
            margins=overall.reshape(swept.shape)[n].tolist(),
            swing=swings(overall)[n],
            share=shares[n] / (shares.sum() or 1.0),
        )
        for n, variable in enumerate(envelope.variables)
    ]
    return sorted(sweeps, key=lambda sweep: -sweep.share)


def run_corners(sampler: Sampler, ranked: list[str]) -> CornerCases:
    """Run every combination of low and high values of the most influential variables, ignoring correlations."""
    envelope, keys = sampler.envelope, ranked[: StageSizes(sampler).corner_variables]
    columns = [envelope.keys.index(key) for key in keys]
    corners = np.unique(list(itertools.product(*envelope.quantiles(_CORNER_QUANTILES).T[columns])), axis=0)
    values = np.tile(envelope.nominal, (len(corners), 1))
    values[:, columns] = corners
    margins, _ = _worst_margins(sampler, values, "extreme")
    worst = [n for n in np.argsort(margins, kind="stable")[:_CORNERS_LISTED] if not np.isnan(margins[n])]
    return CornerCases(
        quantiles=_CORNER_QUANTILES,
        count=int(np.count_nonzero(~np.isnan(margins))),
        violated=int(np.count_nonzero(margins < 0)),
        worst=[Corner(values=dict(zip(keys, corners[n], strict=True)), margin=margins[n]) for n in worst],
    )


def _worst_margins(sampler: Sampler, values: Floats, stage: str) -> tuple[Floats, list[Floats]]:
    """Return each sample's smallest margin over its repeats, overall and for each check. Excluded samples get NaN."""
    samples = sampler.envelope.apply_rules(values)
    if not samples.is_allowed.any():
        return np.full(len(values), np.nan), []
    episodes = sampler.simulate_repeats(samples[samples.is_allowed], stage)

    def by_sample(margins: Floats) -> Floats:
        worst = np.full(len(values), np.nan)
        worst[samples.is_allowed] = margins.reshape(-1, sampler.repeats).min(axis=1)
        return worst

    return by_sample(episodes.margin), [by_sample(margins) for margins in episodes.group("check.").values()]


def risk_by_cell(study: Study, assessment: Assessment, ranked: list[str]) -> Cells:
    """Bin the episodes. A cell's risk is its contribution to the violation probability, or else a bound on that."""
    axes, direct = _cell_axes(study, ranked), assessment.episodes
    weighted = assessment.importance_sample if assessment.uses_importance_sample else None

    def bins_of(episodes: Episodes) -> Floats:
        columns = episodes.group("metric.") | dict(zip(study.envelope.keys, episodes.samples.values.T, strict=True))
        return np.stack([np.searchsorted(axis.edges, columns[axis.key], "right") for axis in axes.values()], axis=1)

    direct_bins, weighted_bins = bins_of(direct), bins_of(weighted.episodes) if weighted else None
    has_estimate = bool(direct.violated.any()) or weighted is not None
    cells = []
    for index in itertools.product(*(range(len(axis.edges) + 1) for axis in axes.values())):
        members = direct[np.all(direct_bins == index, axis=1)]
        share, count = len(members) / len(direct), len(members)
        violations = int(members.violated.sum()) / len(direct)
        if weighted:
            is_inside = np.all(weighted_bins == index, axis=1)
            violations = float(np.mean(weighted.weights * (weighted.episodes.violated & is_inside)))
            count += int(is_inside.sum())
        is_covered = count >= _MIN_CELL_EPISODES
        undetected = max(share, 1 / len(direct)) * binomial_interval(0, count)[1]
        cells.append(
            Cell(
                bounds={name: _bin_bounds(axes[name], n) for name, n in zip(axes, index, strict=True)},
                share=share,
                episodes=count,
                violations=violations or None,
                outcomes={name: int(np.sum(members.outcomes == n)) for n, name in enumerate(OUTCOMES)},
                risk=violations + (0.0 if is_covered and has_estimate else undetected),
                covered=is_covered,
                risk_share=0.0,
            )
        )
    total = sum(cell.risk for cell in cells)
    for cell in cells:
        cell.risk_share = cell.risk / total
    return Cells(
        axes=axes,
        cells=sorted(cells, key=lambda cell: -cell.risk),
        risk_weighted_coverage=sum(cell.risk for cell in cells if cell.covered) / total,
    )


def _cell_axes(study: Study, ranked: list[str]) -> dict[str, CellAxis]:
    """Return the study's `cells`, or else the terciles of the two most influential variables."""
    if study.keys.cells:
        return {
            name: CellAxis(key=axis.of, unit=study.units[axis.of], edges=[edge.value for edge in axis.edges])
            for name, axis in study.keys.cells.items()
        }
    terciles = dict(zip(study.envelope.keys, study.envelope.quantiles([1 / 3, 2 / 3]).T.tolist(), strict=True))
    return {key: CellAxis(key=key, unit=study.units[key], edges=sorted(set(terciles[key]))) for key in ranked[:2]}


def _bin_bounds(axis: CellAxis, index: int) -> tuple[float | None, float | None]:
    edges = [None, *axis.edges, None]
    return edges[index], edges[index + 1]


def risk_by_family(study: Study, assessment: Assessment, sweeps: list[Sweep]) -> dict[str, FamilyResult]:
    """Divide the risk among the families of mismatch.

    A variable's share follows the squared shift of its mean among the violations, in standard deviations. With too
    few violations, it follows the variable's sweep.
    """
    variables, direct, weighted = study.envelope.variables, assessment.episodes, assessment.importance_sample
    episodes, weights = (weighted.episodes, weighted.weights) if weighted else (direct, np.ones(len(direct)))
    sweep_shares = {sweep.key: sweep.share for sweep in sweeps}
    shares = np.array([sweep_shares[variable.key] for variable in variables])
    if (failed := episodes.violated & (weights > 0)).sum() >= _MIN_FAILURES_FOR_SHIFTS:
        failure_mean = np.average(episodes.samples.values[failed], axis=0, weights=weights[failed])
        shares = ((failure_mean - direct.samples.values.mean(axis=0)) / direct.samples.scales) ** 2
    injected = [fault for fault in study.graph.scenario.faults if fault.label not in assessment.faults_never_injected]
    results = {}
    for family in get_args(Family):
        members = [n for n, variable in enumerate(variables) if family_of(study, variable) == family]
        faults = [fault.label for fault in injected if fault.family == family]
        results[family] = FamilyResult(
            variables=[variables[n].key for n in members],
            faults=faults,
            covered=bool(members or faults),
            risk_share=float(shares[members].sum() / (shares.sum() or 1.0)),
        )
    return results


def family_of(study: Study, variable: Variable) -> str:
    """Return the variable's stated family, or else that of its fault, or else a guess from its key."""
    if variable.family:
        return variable.family
    if variable.key.startswith("faults["):
        index = study.job.scenario.copy().override(f"{variable.key}=0")[1]
        return study.graph.scenario.faults[int(index)].family
    return next((name for name, pattern in _FAMILY_PATTERNS.items() if re.search(pattern, variable.key)), "dynamics")
