"""The braking lab in batches, as both studies use it."""

import numpy as np
from numpy.typing import ArrayLike

from twinrig.config.document import Document
from twinrig.config.registry import find_file
from twinrig.models.examples.braking import GRAVITY_M_S2
from twinrig.schema.inheritance import read_extended
from twinrig.schema.rig import DEFAULT_RIG
from twinrig.studies.batch.episodes import Episodes, play
from twinrig.studies.batch.job import Reduction, SimulationJob, SweptParameter
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.envelope import Floats, ParameterSamples

LABEL = "Simulation only: the reality here is another model, so this is no evidence about hardware."
SPEED_M_S = 3.2
_OBSTACLE_M = 7.0  # further than the lab's own, so that even the worst floor here leaves room to stop
_GLANCES_S = np.linspace(0.125, 1.0, 8)
_KNOBS = (
    SweptParameter("world.friction", "", 0.02, 0.5, 5.0, __name__),
    SweptParameter("world.latency", "s", 0.0, 0.1, 5.0, __name__),
    SweptParameter("policy.assumed_friction", "", 0.02, 0.5, 5.0, __name__),
    SweptParameter("policy.assumed_latency", "s", 0.0, 0.1, 1.0, __name__),
    SweptParameter("policy.margin", "m", -1.0, 0.2, _OBSTACLE_M, __name__),
)


def friction_for(friction: Floats, further_m: ArrayLike) -> Floats:
    """The friction at which a stop is that much longer."""
    return np.asarray(1 / (1 / friction + np.asarray(further_m) * 2 * GRAVITY_M_S2 / SPEED_M_S**2))


class Lab:
    """Every argument is an array, and they are broadcast together: one episode for each element."""

    def __init__(self, runner: WorkerPool) -> None:
        scenario, rig = (
            read_extended(find_file("scenario", "braking-lab")),
            Document.read(find_file("rig", DEFAULT_RIG)),
        )
        for assignment in (f"world.speed={SPEED_M_S} m/s", f"world.obstacle={_OBSTACLE_M} m"):
            scenario.override(assignment)
        glances = tuple(Reduction(f"at.{s:.3f}", "world.position", "greatest", False, (0.0, s)) for s in _GLANCES_S)
        self.runner = runner
        self._plain, self._watched = SimulationJob(scenario, rig, _KNOBS), SimulationJob(scenario, rig, _KNOBS, glances)

    def _play(self, subject: SimulationJob, *columns: ArrayLike) -> tuple[Episodes, tuple[int, ...]]:
        values = np.stack(np.broadcast_arrays(*columns), axis=-1).astype(np.float64)
        rows = values.reshape(-1, len(_KNOBS))
        return play(self.runner, subject, ParameterSamples.of(rows), np.zeros(len(rows))), values.shape[:-1]

    def clearances_m(self, friction: ArrayLike, latency_s: ArrayLike, *policy: ArrayLike) -> Floats:
        """Below 0 it crashed. A policy is its assumed friction, its assumed latency and its margin."""
        episodes, shape = self._play(self._plain, friction, latency_s, *policy)
        return episodes.margin.reshape(shape)

    def stops_m(self, friction: ArrayLike, latency_s: ArrayLike) -> Floats:
        """How far it goes if it brakes at once."""
        return _OBSTACLE_M - self.clearances_m(friction, latency_s, 0.5, 0.0, _OBSTACLE_M)

    def paths_m(self, friction: ArrayLike, latency_s: ArrayLike) -> Floats:
        """Along a new last axis: its position at moments of the first second, if it brakes at once."""
        episodes, shape = self._play(self._watched, friction, latency_s, 0.5, 0.0, _OBSTACLE_M)
        return np.stack(list(episodes.named("at.").values()), axis=-1).reshape(*shape, -1)
