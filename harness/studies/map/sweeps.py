"""One variable at a time, and all of them at their extremes together."""

import itertools
from typing import Any

import numpy as np
from scipy.special import ndtr

from twinrig.studies.envelope import Floats
from twinrig.studies.map.sampler import Sampler

_SWEPT_SHARES = list(ndtr(np.linspace(-3.09, 3.09, 11)))  # from 0.1% to 99.9%
_EXTREME_SHARES = [0.01, 0.99]
_MOST_COUPLED, _WORST_LISTED = 8, 5


def _worst(survey: Sampler, values: Floats, stage: str) -> tuple[Floats, dict[str, Floats]]:
    """Each world's least margin over its repeats, also check by check. NaN where the world is excluded."""
    worlds = survey.envelope.ruled(values)
    if not worlds.is_allowed.any():
        return np.full(len(values), np.nan), {}
    episodes = survey.play_repeated(worlds[worlds.is_allowed], stage)

    def spread(margins: Floats) -> Floats:
        whole = np.full(len(values), np.nan)
        whole[worlds.is_allowed] = margins.reshape(-1, survey.repeats).min(axis=1)
        return whole

    return spread(episodes.margin), {name: spread(own) for name, own in episodes.named("check.").items()}


def sweep(survey: Sampler) -> list[dict[str, Any]]:
    """The others stay at their medians. The most telling variable comes first: that whose swing is the largest share
    of any check's swings."""
    envelope = survey.envelope
    swept = envelope.quantiles(_SWEPT_SHARES).T
    values = np.tile(envelope.nominal, (*swept.shape, 1))
    for index, column in enumerate(swept):
        values[index, :, index] = column
    least, checks = _worst(survey, values.reshape(-1, len(swept)), "sweep")

    def swings(margins: Floats) -> Floats:
        rows = margins.reshape(swept.shape)
        return np.asarray(np.nan_to_num(np.fmax.reduce(rows, axis=1) - np.fmin.reduce(rows, axis=1), posinf=0.0))

    shares = np.max([swings(own) / (swings(own).sum() or 1.0) for own in checks.values() or [least]], axis=0)
    rows = [
        {"key": v.key, "unit": v.unit, "values": swept[n], "margins": least.reshape(swept.shape)[n]}
        | {"swing": swings(least)[n], "share": shares[n] / (shares.sum() or 1.0)}
        for n, v in enumerate(envelope.variables)
    ]
    return sorted(rows, key=lambda row: -row["share"])


def extremes(survey: Sampler, ranked: list[str]) -> dict[str, Any]:
    """Every corner of the most telling variables, whatever the correlations say of its chances."""
    envelope, keys = survey.envelope, ranked[:_MOST_COUPLED]
    columns = [envelope.keys.index(key) for key in keys]
    corners = np.unique(list(itertools.product(*envelope.quantiles(_EXTREME_SHARES).T[columns])), axis=0)
    values = np.tile(envelope.nominal, (len(corners), 1))
    values[:, columns] = corners
    margins, _ = _worst(survey, values, "extreme")
    worst = [n for n in np.argsort(margins, kind="stable")[:_WORST_LISTED] if not np.isnan(margins[n])]
    return {
        "shares": _EXTREME_SHARES,
        "corners": int(np.count_nonzero(~np.isnan(margins))),
        "violated": int(np.count_nonzero(margins < 0)),
        "worst": [{"values": dict(zip(keys, corners[n], strict=True)), "margin": margins[n]} for n in worst],
    }
