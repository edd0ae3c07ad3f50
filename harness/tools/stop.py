"""`twinrig stop`: stops a rig now, whoever has it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from twinrig.config.document import Document
from twinrig.config.registry import find_file
from twinrig.loop.axis import Activity
from twinrig.loop.jit.cache import is_compiled
from twinrig.loop.procedure import Procedure
from twinrig.loop.tick import FOREVER
from twinrig.runner.actions.command import RunningAction
from twinrig.runner.arming import ArmingSequence
from twinrig.runner.executors import standby
from twinrig.runner.messages import STOP_OUTCOMES, describe_abandoned
from twinrig.runner.parameters import SettingsJournal
from twinrig.runner.probe_session import ProbeSession
from twinrig.runner.rig_lock import RigLock, UnconfirmedStops
from twinrig.schema.rig import Rig, rig_from
from twinrig.sdk.link import OpenPort
from twinrig.util.errors import Blocked, FileError
from twinrig.util.signals import deferring_signals

_HOLDER_PATIENCE_S = 2.0  # after that the holder may be frozen, and the port is used regardless
_NO_PORT = "this rig names no port, so there is no drive of its own to stop"


@dataclass
class StopReport:
    confirmed: bool = True
    axes: dict[str, dict[str, object]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def load_rig_to_stop(given: str, overrides: Sequence[str]) -> tuple[Rig, str | None]:
    """A mistake in a part of the file that a stop does not need must not keep a motor running. Returns it too."""
    document = Document.read(find_file("rig", given))
    for assignment in overrides:
        document.override(assignment)
    try:
        return rig_from(document), None
    except FileError as mistake:
        for keeps_stop in (True, False):
            with suppress(FileError):
                lost = "" if keeps_stop else "\nSo NO park pose, brake or last resort can be used."
                return rig_from(_bare(document, keeps_stop)), f"{mistake}{lost}"
        raise


def _bare(document: Document, keeps_stop: bool) -> Document:
    bare, kept = document.copy(), ("links", "axes", *(("actions", "last_resort") if keeps_stop else ()))
    bare.tree = {key: bare.tree[key] for key in kept if key in bare.tree} | {"version": "1", "name": "rig"}
    for axis in bare.tree["axes"].values() if isinstance(bare.tree.get("axes"), dict) else ():
        if isinstance(axis, dict) and isinstance(limits := axis.get("limits"), dict):
            for key in (
                "twin",
                "emulator",
                "configure",
                "snapshot",
                "truth",
                "shaft",
                *(() if keeps_stop else ("stop",)),
            ):
                axis.pop(key, None)
            axis["limits"] = {key: limits.get(key) for key in ("velocity", "torque")}
    return bare


def stop_rig(rig: Rig, clear_errors: bool = False) -> StopReport:
    report = _stop_drives(rig, clear_errors)
    # Afterwards, so that no motor waits for it: a run may hold only the port of its controller.
    if facing := [
        name for name in {axis.controller_link for axis in rig.axes.values()} if name and rig.links[name].channel
    ]:
        with ExitStack() as cleanup:
            was_confirmed = report.confirmed
            _seize(rig, facing, cleanup, report)
            report.confirmed &= was_confirmed
    for name in (name for name, axis in rig.axes.items() if axis.role == "observed"):
        report.axes[name] = {"confirmed": False, "found": "it is only observed, so twinrig sent nothing to stop it"}
        report.confirmed = False
    return report


def _stop_drives(rig: Rig, clear_errors: bool) -> StopReport:
    report = StopReport()
    ours = [name for name, axis in rig.axes.items() if axis.is_controlled]
    links = [name for name, link in rig.links_of(ours).items() if link.channel]
    axes = [name for name in ours if rig.axes[name].link in links]
    with ExitStack() as cleanup:
        _seize(rig, links, cleanup, report)
        has_the_rig = report.confirmed
        if not axes:
            report.notes.append(_NO_PORT if ours else "twinrig commands no drive of this rig")
            return report
        cleanup.enter_context(deferring_signals())
        ports: dict[str, OpenPort] = {}
        for name in links:
            try:
                ports[name] = rig.links[name].open()
                cleanup.callback(ports[name].close)
            except Blocked as refusal:  # the other links must still be stopped
                report.notes.append(str(refusal))
        stops = _stop_without_compiling(rig, axes, ports, report)
        report.axes = {
            name: {"confirmed": stop.is_safe, "found": STOP_OUTCOMES[stop.outcome]} for name, stop in stops.items()
        }
        report.confirmed = all(stop.is_safe for stop in stops.values())
        report.notes += [describe_abandoned(name, stop.abandoned) for name, stop in stops.items() if stop.abandoned]
        _settle(rig, links, {name: stop.is_safe for name, stop in stops.items()}, report)
        if clear_errors and report.confirmed:
            _clear_errors(rig, axes, ports, report)
        if has_the_rig:
            _restore_settings(rig, [name for name, stop in stops.items() if stop.is_safe], ports, report)
    return report


def _stop_without_compiling(
    rig: Rig, axes: list[str], ports: dict[str, OpenPort], report: StopReport
) -> dict[str, standby.AxisStop]:
    if not is_compiled(standby.wire_stop(rig, axes, logs=False)[0].entries()):
        try:
            return _run_stop(rig, axes, ports, report, interpreted=True)
        except Exception as error:  # a driver's block may rely on compiled arithmetic, as in a division by zero
            report.notes.append(f"the stop had to wait for the compiler, since it failed in Python: {error!r}")
    return _run_stop(rig, axes, ports, report, interpreted=False)


def _run_stop(
    rig: Rig, axes: list[str], ports: dict[str, OpenPort], report: StopReport, *, interpreted: bool
) -> dict[str, standby.AxisStop]:
    instance, _ = standby.build_standby(rig, axes, ports, logs=False, interpreted=interpreted)
    brakes = {name: rig.keys.actions[b.engage] for name in axes if (b := rig.axes[name].stop.brake)}
    folder = rig.document.path.resolve().parent
    with ThreadPoolExecutor(max(len(brakes), 1)) as threads:
        engaging = [threads.submit(standby.engage_when_held, instance, *brake, folder) for brake in brakes.items()]
        try:
            instance.run(FOREVER)
        finally:  # or a stop that failed would keep its brakes waiting
            for name in brakes:
                instance[f"{name}:wants_brake"] = 1
    report.notes += [f"a brake FAILED: {said}" for worked, said in (one.result() for one in engaging) if not worked]
    return standby.stops_of(instance, axes)


def _restore_settings(rig: Rig, axes: list[str], ports: dict[str, OpenPort], report: StopReport) -> None:
    """Undo what a run that crashed had changed in drives that are now idle."""
    journals = {name: journal for name in axes if (journal := SettingsJournal.of(rig, name)).is_from_crash}
    if not journals:
        return
    inspection = ProbeSession(rig, journals, may_compile=False)
    inspection.attach(ports)

    def restore(name: str) -> Procedure[list[str]]:
        arming = ArmingSequence(inspection.scheduler, name, journals[name])
        yield from arming.identify()
        return (yield from arming.parameters.restore_after_crash())

    for name, task in inspection.run_all({name: restore(name) for name in journals}).items():
        report.notes.append(task.error or f"restored on {name}: {', '.join(task.result) or 'nothing'}")


def _seize(rig: Rig, links: list[str], cleanup: ExitStack, report: StopReport) -> None:
    try:
        claim = RigLock(rig, links)
    except Blocked as refusal:  # no reason to leave a motor running
        report.notes.append(str(refusal))
        return
    cleanup.callback(claim.release)
    slowest_s = max(2 * axis.stop.rest_within for axis in rig.axes.values())
    holder, let_go = claim.preempt(_HOLDER_PATIENCE_S if links else slowest_s)
    if holder:
        report.notes.append(f"{holder}; it was told to stop, and {'did' if let_go else 'has not let go'}")
        report.confirmed = let_go


def _settle(rig: Rig, links: list[str], is_safe: dict[str, bool], report: StopReport) -> None:
    with suppress(OSError):
        marks = UnconfirmedStops(rig, links)
        for name in is_safe:
            marks.clear(name) if is_safe[name] else marks.mark(name, "`twinrig stop` could not confirm a stop")
        if report.confirmed and (reason := marks.reason()):
            report.notes.append(f"the port stays dirty, since this rig lacks that drive: {reason}")
    if not report.confirmed and (resort := rig.keys.last_resort):
        worked, output = RunningAction(rig.keys.actions[resort], rig.document.path.resolve().parent).wait()
        report.notes.append(f"the last resort, {resort}, " + ("was carried out" if worked else f"FAILED: {output}"))


def _clear_errors(rig: Rig, axes: list[str], ports: dict[str, OpenPort], report: StopReport) -> None:
    inspection = ProbeSession(rig, axes, may_compile=False)
    inspection.attach(ports)

    def clear(name: str) -> Procedure[None]:
        arming = ArmingSequence(inspection.scheduler, name)
        yield from arming.identify()
        inspection.instance.request_value(f"{name}:requested_activity", Activity.KEEPALIVE)
        yield from arming.clear_errors()

    for name, task in inspection.run_all({name: clear(name) for name in axes}).items():
        report.notes.append(task.error or f"{name} has no error now")
