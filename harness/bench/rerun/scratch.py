"""Runs in virtual time whose folders are thrown away."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from twinrig.bench.assembly.run import Assembly, assemble
from twinrig.bench.options import Options
from twinrig.bench.session import Session
from twinrig.evidence.run import Run
from twinrig.files.rig import Rig
from twinrig.files.scenario import Scenario

VIRTUAL_FORMS = ("sim", "lockstep")
Result = dict[str, Any]  # the content of a `run.json`


@contextlib.contextmanager
def scratch_run(assembly: Assembly) -> Iterator[Run]:
    with tempfile.TemporaryDirectory(prefix="twinrig-scratch-") as folder:
        session = Session(assembly, Options(runs=Path(folder), is_scratch=True))
        session.start()
        yield session.wait()


def simulate(
    scenario: Scenario, rig: Rig, seed: int | None = None, windows: Mapping[str, Sequence[float]] | None = None
) -> Result:
    """The scenario's own blocks must be known to compile. Raises FileError."""
    if rig.realtime or not rig.stands_in:
        raise ValueError("a scratch run needs a rig that was loaded as sim or lockstep")
    with scratch_run(assemble(scenario, rig, seed, recorded_windows=windows)) as run:
        return run.result


def judged_items(result: Mapping[str, Any]) -> dict[str, Any]:
    """By name, each check, and each measurement that has limits."""
    limited = [item for item in result.get("measurements", ()) if item.get("margin") is not None]
    return {item["name"]: item for item in (*limited, *result["checks"])}


def margin_changes(result: Mapping[str, Any], reference: Mapping[str, Any]) -> dict[str, float | None]:
    """Each margin minus the reference's; None where either has none."""
    others = {name: item["margin"] for name, item in judged_items(reference).items()}
    return {
        name: None if item["margin"] is None or others.get(name) is None else item["margin"] - others[name]
        for name, item in judged_items(result).items()
    }
