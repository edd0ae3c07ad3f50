"""What a run folder gives to a run that repeats it: its files, its seed, and when its faults acted."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from twinrig.analysis.run import Run
from twinrig.graph.external.modes import external_of
from twinrig.record.events import TestRequest
from twinrig.schema.rig import Rig, is_rig_override, load_rig, load_stored_rig
from twinrig.schema.scenario import Scenario, load_scenario
from twinrig.tools.replay.scratch import VIRTUAL_FORMS
from twinrig.util.errors import FileError


def _kept_file(run: Run, name: str) -> Path:
    if run.record.plan.is_missing or not (run.path / name).is_file():
        raise FileError(f"{run.path}: is cut off, and lacks its plan or its {name}, so it cannot be run again.")
    return run.path / name


def recorded_scenario(run: Run, overrides: Iterable[str] = ()) -> Scenario:
    """With the seed that the run had, which `--seed` may have replaced."""
    changes = [f"seed={run.record.plan.seed}", *(change for change in overrides if not is_rig_override(change))]
    return load_scenario(_kept_file(run, "scenario.yaml"), changes)


def virtual_rig(run: Run | None, given: str | None, form: str | None, overrides: Iterable[str] = ()) -> Rig:
    """The given rig, or else the run's. It always stands in for the file, so it opens no port and runs no command."""
    if form not in (None, *VIRTUAL_FORMS):
        raise FileError(f"--as {form}: this runs in virtual time, so it must be sim or lockstep.")
    changes = filter(is_rig_override, overrides)
    if given or not run:
        return load_rig(given, form or "lockstep", changes)  # which is `sim` for a rig with no links
    own_form = run.record.plan.form if run.record.plan.form in VIRTUAL_FORMS else "lockstep"
    return load_stored_rig(_kept_file(run, "rig.yaml"), form or own_form, changes)


def was_steered(run: Run) -> bool:
    """Whether a test gave it commands, which are not in its scenario."""
    return any(request.is_command for request in run.record.events_of(TestRequest))


def refuse_if_external(scenario: Scenario, fix: str) -> None:
    if external_of(scenario):
        raise scenario.document.error(("policy",), f"is external, and so cannot be run in virtual time. {fix}")


def window_edges_s(run: Run, fault: str) -> list[float]:
    """The times at which a fault opened and closed, by turns."""
    is_open = run[f"fault.{fault}.active"] != 0
    return [float(time_s) for time_s in run["time"][np.diff(is_open, prepend=False)]]


def recorded_windows(run: Run, scenario: Scenario) -> dict[str, list[float]]:
    """A fault with a timetable is left to it where the recording is shorter than the scenario."""
    last_s = run.signals.last().get("time", -np.inf)
    covers_it = last_s > scenario.keys.duration - 1.6 * run.record.plan.period_s
    return {
        fault.label: window_edges_s(run, fault.label)
        for fault in scenario.faults
        if f"fault.{fault.label}.active" in run.signals and (covers_it or fault.on_demand or fault.when is not None)
    }
