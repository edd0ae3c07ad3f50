"""Batch simulation of the braking-lab scenario, which both experiments use."""

import numpy as np
from numpy.typing import ArrayLike

from twinrig.config.document import Document
from twinrig.config.registry import find_file
from twinrig.models.examples.braking import GRAVITY_M_S2
from twinrig.schema.inheritance import read_extended
from twinrig.schema.rig import DEFAULT_RIG
from twinrig.studies.batch.episodes import Episodes, simulate
from twinrig.studies.batch.job import Reduction, SimulationJob, SweptParameter
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.envelope import Floats, ParameterSamples

_LABEL = "Simulation only: the reference here is another model, so this is no evidence about hardware."
_SPEED_M_S = 3.2
_OBSTACLE_M = 7.0  # farther than in the shipped scenario, so that there is room to stop on the worst floor
_SAMPLE_TIMES_S = np.linspace(0.125, 1.0, 8)
_PARAMETERS = (
    SweptParameter("world.friction", "", 0.02, 0.5, 5.0, __name__),
    SweptParameter("world.latency", "s", 0.0, 0.1, 5.0, __name__),
    SweptParameter("policy.assumed_friction", "", 0.02, 0.5, 5.0, __name__),
    SweptParameter("policy.assumed_latency", "s", 0.0, 0.1, 1.0, __name__),
    SweptParameter("policy.margin", "m", -1.0, 0.2, _OBSTACLE_M, __name__),
)
_BRAKE_AT_ONCE = (0.5, 0.0, _OBSTACLE_M)  # a policy whose margin is the whole distance


def friction_for(friction: Floats, extra_m: ArrayLike) -> Floats:
    """Return the friction at which the stopping distance is `extra_m` longer."""
    return np.asarray(1 / (1 / friction + np.asarray(extra_m) * 2 * GRAVITY_M_S2 / _SPEED_M_S**2))


class BrakingLab:
    """A simulator of stops. The arguments of a method are broadcast together, and each element is one episode."""

    def __init__(self, pool: WorkerPool) -> None:
        scenario = read_extended(find_file("scenario", "braking-lab"))
        rig = Document.read(find_file("rig", DEFAULT_RIG))
        for assignment in (f"world.speed={_SPEED_M_S} m/s", f"world.obstacle={_OBSTACLE_M} m"):
            scenario.override(assignment)
        positions = [Reduction(f"at.{s:.3f}", "world.position", "greatest", False, (0.0, s)) for s in _SAMPLE_TIMES_S]
        self._pool = pool
        self._job = SimulationJob(scenario, rig, _PARAMETERS)
        self._job_with_positions = SimulationJob(scenario, rig, _PARAMETERS, tuple(positions))

    def clearances_m(self, friction: ArrayLike, latency_s: ArrayLike, *policy: ArrayLike) -> Floats:
        """Return the clearance, which is negative for a crash. `policy` is assumed friction, latency and margin."""
        episodes, shape = self._simulate(self._job, friction, latency_s, *policy)
        return episodes.margin.reshape(shape)

    def stopping_distances_m(self, friction: ArrayLike, latency_s: ArrayLike) -> Floats:
        return _OBSTACLE_M - self.clearances_m(friction, latency_s, *_BRAKE_AT_ONCE)

    def trajectories_m(self, friction: ArrayLike, latency_s: ArrayLike) -> Floats:
        """Return positions during the first second of braking, along a new last axis."""
        episodes, shape = self._simulate(self._job_with_positions, friction, latency_s, *_BRAKE_AT_ONCE)
        return np.stack(list(episodes.group("at.").values()), axis=-1).reshape(*shape, -1)

    def common_fields(self, seed: int) -> dict[str, str | int]:
        """Return the stored fields that both experiments fill in the same way. Call it after the last episode."""
        return {"source": "simulated", "label": _LABEL, "seed": seed, "episode_count": self._pool.episode_count}

    def _simulate(self, job: SimulationJob, *columns: ArrayLike) -> tuple[Episodes, tuple[int, ...]]:
        values = np.stack(np.broadcast_arrays(*columns), axis=-1).astype(np.float64)
        rows = values.reshape(-1, len(_PARAMETERS))
        return simulate(self._pool, job, ParameterSamples.of(rows), np.zeros(len(rows))), values.shape[:-1]
