"""Judges a run and stores the result: in `run.json`, and in the ledger if its folder of runs has one."""

import contextlib
import json
import sys
from pathlib import Path

from twinrig.analysis.judge.verdict import judge
from twinrig.analysis.run import Run, open_run
from twinrig.graph.build import RunGraph
from twinrig.ledger import append
from twinrig.ledger.store import Ledger
from twinrig.record.events import DeviceIdentified, Event, RunAborted
from twinrig.record.geometry import GEOMETRY_FILE
from twinrig.record.writer import RunWriter
from twinrig.runner.live.pytest_outcome import CURRENT_TEST
from twinrig.runner.options import Options
from twinrig.runner.plan import identities_of, plan_of
from twinrig.schema.rig import Rig
from twinrig.util.errors import Blocked, FileError
from twinrig.util.reason_codes import ReasonCode


def create_run_folder(graph: RunGraph, options: Options) -> RunWriter:
    """Write the plan and copies of the files. Until the run is closed, its stored verdict is `aborted`."""
    documents = graph.scenario.document.packed("scenario") | graph.rig.packed() | _geometry_file(graph.rig)
    return RunWriter.create(options.runs, plan_of(graph, options), identities_of(graph), documents, judge)


def _geometry_file(rig: Rig) -> dict[str, bytes]:
    if not (rig.plant and rig.plant.component.kind == "mujoco"):
        return {}
    from twinrig.models.foreign.mujoco_geometry import geometry_of
    from twinrig.models.foreign.mujoco_plant import MujocoPlant

    keys, joints = rig.plant.component, [joint.name for joint in rig.plant.model.joints.values()]
    assert isinstance(keys, MujocoPlant)
    geometry = geometry_of(keys.model, keys.base == "fixed", rig.start_keyframe or keys.keyframe, joints)
    return {GEOMETRY_FILE: json.dumps(geometry.to_json()).encode()}


def enter_start(writer: RunWriter, under_authority: bool) -> None:
    """Enter the run's start in the ledger. Under authority a damaged ledger blocks, as it may lack a withdrawal."""
    if not (under_authority or _has_ledger(writer.path)):
        return
    try:
        with Ledger(append.ledger_of(writer.path.parent)) as ledger:
            if under_authority and (damage := ledger.damage()):
                raise FileError(f"{ledger.path}: {damage[0]}")
            append.enter_start(ledger, writer.path)
    except FileError as error:
        if under_authority:
            raise Blocked(f"a run under authority needs an intact ledger that can be written: {error}") from error
        writer.add_note(f"the start of this run is NOT in the ledger: {error}")


def store_devices(writer: RunWriter) -> None:
    """Store the devices that were identified, so that a run that is killed later still names them."""
    record = writer.record()
    writer.update_identities({"devices": {one.axis: one.to_json() for one in record.events_of(DeviceIdentified)}})
    writer.write_result(judge(record))


def judge_and_store(writer: RunWriter) -> Run:
    record = writer.record()
    result = judge(record)
    if not writer.write_result(result):  # that failure is now an event of the run
        record = writer.record()
        result = judge(record)
    run = Run(record, result)
    run.amender = _amend_in_place
    return run


def _amend_in_place(run: Run, event: Event) -> None:
    """Amend a run that a test already has. If `twinrig.run` made it under pytest, a worse verdict must be read."""
    before, amended = run.evaluation.verdict, amend_run(open_run(run.path), event)
    run.record, run.evaluation = amended.record, amended.evaluation
    vars(run).pop("result", None)
    if run.evaluation.verdict != before and (test := CURRENT_TEST.get()) and run.path in test.verdicts:
        test.require_verdict_read(run)


def finish_run(writer: RunWriter, under_authority: bool) -> Run:
    """Judge a closed run, and enter it in the ledger."""
    run = judge_and_store(writer)
    if not (under_authority or _has_ledger(run.path)):
        return run
    try:
        append.enter_run(append.ledger_of(run.path.parent), run)
    except FileError as error:
        message = f"the end of this run is NOT in the ledger: {error}"
        if under_authority and run.signals.rows:
            writer.add_event(RunAborted(code=ReasonCode.LEDGER_FAILED, reason=message))
            return judge_and_store(writer)
        with contextlib.suppress(OSError):
            print(f"twinrig: {message}", file=sys.stderr)
    return run


def amend_run(run: Run, event: Event) -> Run:
    """Add an event to a finished run, and judge it again. No event can improve a verdict."""
    writer = RunWriter(run.record)
    writer.add_event(event)
    amended = judge_and_store(writer)
    if _has_ledger(run.path):
        with contextlib.suppress(FileError):  # the gate judges the folder itself, and notices the difference
            append.enter_run(append.ledger_of(run.path.parent), amended)
    return amended


def _has_ledger(run_folder: Path) -> bool:
    return append.ledger_of(run_folder.parent).exists()
