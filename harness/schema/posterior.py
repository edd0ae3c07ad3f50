"""A loaded posterior file, as rigs and studies use it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.config.document import Document
from twinrig.config.motion import unit_for
from twinrig.config.units import quantities_among
from twinrig.config.yaml_tree import Scalar
from twinrig.record.analyses.posterior import PosteriorDocument
from twinrig.sdk.component import Component, load_component
from twinrig.util.documents import sha256_of

_EXCHANGE_ROUNDS = 3


@dataclass(frozen=True)
class Posterior:
    path: Path
    sha256: str
    document: PosteriorDocument

    @property
    def fitted(self) -> list[str]:
        """The names of the fitted parameters."""
        return list(self.document.model.priors)

    @property
    def best_fit(self) -> NDArray[np.float64]:
        return np.array([self.document.model.parameters[name] for name in self.fitted], np.float64)

    def draws(self, names: Sequence[str]) -> NDArray[np.float64]:
        """Return one row per draw. Use whole rows, because they carry the correlations between parameters."""
        return np.array([self.document.draws[name] for name in names], np.float64).T

    def representative(self, count: int) -> list[dict[str, float]]:
        """Select `count` draws whose second moments about the best fit match those of all draws.

        The draws are whitened first, so that the narrow directions of the posterior are matched too.
        """
        draws = self.draws(self.fitted)
        whitened = np.linalg.svd((draws - self.best_fit) / (draws.std(axis=0) + 1e-300), full_matrices=False)[0]
        moments = len(draws) * np.einsum("ij,ik->ijk", whitened, whitened).reshape(len(draws), -1)
        target, chosen = count * moments.mean(axis=0), np.arange(count) % len(draws)
        for slot in list(range(count)) * _EXCHANGE_ROUNDS:
            remainder = target - moments[np.delete(chosen, slot)].sum(axis=0)
            chosen[slot] = np.argmin(np.sum((moments - remainder) ** 2, axis=1))
        return [dict(zip(self.fitted, draw, strict=True)) for draw in draws[chosen].tolist()]

    def twin_keys(self) -> dict[str, Any]:
        """Return the best fit as the keys of a twin in a rig file."""
        kind = Scalar(self.document.model.kind)
        kind.folder = self.path.absolute().parent
        return {"kind": kind, **self.document.model.keys}

    def axis_keys(self) -> dict[str, Any]:
        """Return `twin_keys` in the units of its axis. A linear model's keys are stored in rotary units."""
        keys = self.twin_keys()
        if self.document.model.motion == "rotary":
            return keys
        if "breakaway_friction" in keys and keys["kind"] == "rigid":  # a rig would scale the default that the fit had
            keys.setdefault("stribeck_velocity", f"{vars(self.twin())['stribeck_velocity']} rad/s")
        for key, value in keys.items():
            for quantity in quantities_among([value] if isinstance(value, str) else []):
                if (unit := unit_for(str(quantity.dimension), True)) != str(quantity.dimension):
                    keys[key] = f"{quantity.value!r} {unit}"
        return keys

    def twin(self, changes: Mapping[str, Any] | None = None) -> Component:
        """Build the twin at the best fit, with `changes` applied to its keys."""
        return load_component(
            Document(self.path, {"model": self.twin_keys() | dict(changes or {})}), ("model",), "twin"
        )


def read_posterior(path: Path) -> Posterior:
    """Read and validate a posterior file. Raises FileError."""
    document = PosteriorDocument.read(path)
    return Posterior(path, sha256_of(path), document)


def posterior_notes(posterior: PosteriorDocument) -> list[str]:
    """Return the caveats that a reader needs before using the estimates."""
    notes = [
        f"Confounded: the data cannot tell {', '.join(group[:-1])} and {group[-1]} apart. The draws cover every "
        "combination that fits. Use `twinrig suggest` to find an excitation that may separate them."
        for group in posterior.confounded
    ]
    if posterior.uninformed:
        names = ", ".join(posterior.uninformed)
        notes.append(f"The data has little information on {names}, so the estimate is mostly the prior.")
    if posterior.run_to_run.recording_count == 1:
        notes.append(
            "Run-to-run variation cannot be estimated from one recording, so the intervals assume "
            f"{100 * posterior.run_to_run.assumed_share:g}%. Give more recordings, or set `run_to_run`."
        )
    for score in posterior.forms:
        if score.best and score.form != posterior.form:
            notes.append(f"The model {score.form} predicts held-out data better. To use it, give --form {score.form}.")
    return notes + posterior.warnings
