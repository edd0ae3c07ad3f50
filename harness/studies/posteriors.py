"""The posteriors that a study samples: those of its `posterior:` key, and those that the rig's twins name."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from twinrig.config.document import Document, suggest
from twinrig.schema.posterior import Posterior, read_posterior
from twinrig.schema.rig import POSTERIOR, rig_from, twin_keys
from twinrig.studies.batch.job import SimulationJob
from twinrig.studies.schema import PosteriorConfig, StudyConfig
from twinrig.util.errors import ConfigError, FileError, KeyPath


@dataclass(frozen=True)
class AppliedPosterior:
    """One independent draw from a posterior in each episode."""

    posterior: Posterior
    targets: dict[str, str]  # the key that each parameter sets
    axis: str | None = None  # whose twin it is; None with `as`


def apply_posteriors(
    document: Document, keys: StudyConfig, job: SimulationJob
) -> tuple[SimulationJob, list[AppliedPosterior]]:
    """Return the job with each posterior's model as its axis's twin, and the posteriors. Raises FileError."""
    applied: list[AppliedPosterior] = []
    for number, config in enumerate(keys.posteriors):
        path: KeyPath = ("posterior", number) if isinstance(keys.posterior, list) else ("posterior",)
        with document.locating(*path):
            for one in _stated(config, job):
                for key in (key for other in applied for key in one.targets.values() if key in other.targets.values()):
                    raise ConfigError(f"sets {key}, as an earlier posterior does. Give each axis or key only one.")
                applied.append(one)
                if one.axis:
                    job = job.with_keys({f"axes.{one.axis}.twin": one.posterior.twin_keys()}, document, path)
    for axis, posterior in _named_by_twins(job).items():
        twin = twin_keys(job.rig.at(("axes", axis, "twin")), posterior)
        job = job.with_keys({f"axes.{axis}.twin": twin}, job.rig, ("axes", axis, "twin"))
        applied.append(_on_axis(posterior, axis))
    return job, applied


def _on_axis(posterior: Posterior, axis: str) -> AppliedPosterior:
    return AppliedPosterior(posterior, {name: f"axes.{axis}.twin.{name}" for name in posterior.document.draws}, axis)


def _stated(config: PosteriorConfig, job: SimulationJob) -> Iterator[AppliedPosterior]:
    posterior = read_posterior(config.file)
    names, axes = list(posterior.document.draws), list(job.rig.tree.get("axes") or ())
    if targets := config.keys:
        for name in targets.keys() - set(names):
            raise ConfigError(f"is not a parameter of the posterior. {suggest(name, names)}", "as", name)
        if len(set(targets.values())) < len(targets):
            raise ConfigError("assigns two parameters to one key. Give each parameter its own key.", "as")
        yield AppliedPosterior(posterior, targets)
        return
    owner = config.axis or (axes[0] if len(axes) == 1 else "")
    members = [key.split(".")[1] for key in job.member_keys(f"axes.{owner}.twin")]
    if not set(members) <= set(axes):
        known = [*axes, *(job.rig.tree.get("groups") or ())]
        raise ConfigError(f"must name one of the rig's axes or groups. {suggest(owner, known)}", "axis")
    if posterior.document.model.motion != "rotary":
        raise ConfigError("models linear motion, but a rig's axes are rotary. Assign its parameters with `as`.")
    yield from (_on_axis(posterior, axis) for axis in members)


def _named_by_twins(job: SimulationJob) -> dict[str, Posterior]:
    """Return the posteriors that the twins of the scenario's axes name."""
    axes = job.rig.tree.get("axes")
    twins = [axis.get("twin") for axis in axes.values() if isinstance(axis, dict)] if isinstance(axes, dict) else []
    if not any(isinstance(twin, dict) and POSTERIOR in twin for twin in twins):
        return {}
    posteriors = rig_from(job.rig.copy(), "sim").posteriors
    with contextlib.suppress(FileError):  # the scenario may be incomplete until its variables are set
        used = job.to_graph(logs=False).parts.axes
        return {axis: posterior for axis, posterior in posteriors.items() if axis in used}
    return posteriors
