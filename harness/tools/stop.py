"""`twinrig stop`: stop every drive of a rig at once, even while another process is using it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import TypedDict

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

_HOLDER_TIMEOUT_S = 2.0  # after this the lock's holder may be frozen, and the port is used anyway
_NO_PORT = "this rig names no port, so there is no real drive to stop"
_NOT_NEEDED_TO_STOP = ("twin", "emulator", "configure", "snapshot", "truth", "shaft")


class AxisReport(TypedDict):
    confirmed: bool
    found: str


@dataclass
class StopReport:
    confirmed: bool = True
    axes: dict[str, AxisReport] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def load_rig_to_stop(given: str, overrides: Sequence[str]) -> tuple[Rig, str | None]:
    """Load a rig even if it has an error in keys that a stop does not need. Return it, and that error if any.

    A mistake in the file must not keep a motor running.
    """
    document = Document.read(find_file("rig", given))
    for assignment in overrides:
        document.override(assignment)
    try:
        return rig_from(document), None
    except FileError as error:
        for keeps_stop in (True, False):
            with suppress(FileError):
                warning = "" if keeps_stop else "\nSo NO park position, brake or last resort can be used."
                return rig_from(_reduced_to_essentials(document, keeps_stop)), f"{error}{warning}"
        raise


def _reduced_to_essentials(document: Document, keeps_stop: bool) -> Document:
    """Return a copy with only the keys that reach the drives and, with `keeps_stop`, those for parking and braking."""
    reduced, kept = document.copy(), ("links", "axes", *(("actions", "last_resort") if keeps_stop else ()))
    reduced.blanks = []  # a key that was left blank must not prevent a stop
    reduced.tree = {key: reduced.tree[key] for key in kept if key in reduced.tree} | {"version": "1", "name": "rig"}
    for axis in reduced.tree["axes"].values() if isinstance(reduced.tree.get("axes"), dict) else ():
        if isinstance(axis, dict) and isinstance(limits := axis.get("limits"), dict):
            for key in _NOT_NEEDED_TO_STOP if keeps_stop else (*_NOT_NEEDED_TO_STOP, "stop"):
                axis.pop(key, None)
            axis.pop("joint", None)  # it needs the plant
            axis["limits"] = {key: limits.get(key) for key in ("velocity", "torque")}
    return reduced


def stop_rig(rig: Rig, clear_errors: bool = False) -> StopReport:
    """Stop every axis, lift the lockout of those that confirm it, and run the last resort if one does not."""
    report = _stop_drives(rig, clear_errors)
    # A run may hold only the port to its external controller. That run is stopped last, so that no motor waits for it.
    if controller_links := [name for name in rig.controller_links if rig.links[name].channel]:
        with ExitStack() as cleanup:
            was_confirmed = report.confirmed
            _preempt(rig, controller_links, cleanup, report)
            report.confirmed &= was_confirmed
    for name in (name for name, axis in rig.axes.items() if axis.role == "observed"):
        report.axes[name] = {"confirmed": False, "found": "it is only observed, so twinrig sent nothing to stop it"}
        report.confirmed = False
    return report


def _stop_drives(rig: Rig, clear_errors: bool) -> StopReport:
    report = StopReport()
    controlled = [name for name, axis in rig.axes.items() if axis.is_controlled]
    links = [name for name, link in rig.links_of(controlled).items() if link.channel]
    axes = [name for name in controlled if rig.axes[name].link in links]
    with ExitStack() as cleanup:
        _preempt(rig, links, cleanup, report)
        is_only_user = report.confirmed
        if not axes:
            report.notes.append(_NO_PORT if controlled else "twinrig commands no drive of this rig")
            return report
        cleanup.enter_context(deferring_signals())
        ports: dict[str, OpenPort] = {}
        for name in links:
            try:
                ports[name] = rig.links[name].open()
                cleanup.callback(ports[name].close)
            except Blocked as error:  # the other links must still be stopped
                report.notes.append(str(error))
        stops = _stop_without_compiling(rig, axes, ports, report)
        report.axes = {
            name: {"confirmed": stop.is_safe, "found": STOP_OUTCOMES[stop.outcome]} for name, stop in stops.items()
        }
        report.confirmed = all(stop.is_safe for stop in stops.values())
        report.notes += [describe_abandoned(name, stop.abandoned) for name, stop in stops.items() if stop.abandoned]
        _update_lockout(rig, links, {name: stop.is_safe for name, stop in stops.items()}, report)
        if clear_errors and report.confirmed:
            _clear_errors(rig, axes, ports, report)
        if is_only_user:
            _restore_settings(rig, [name for name, stop in stops.items() if stop.is_safe], ports, report)
    return report


def _stop_without_compiling(
    rig: Rig, axes: list[str], ports: dict[str, OpenPort], report: StopReport
) -> dict[str, standby.AxisStop]:
    """Run the stop as compiled code if that is cached, and otherwise in Python."""
    if not is_compiled(standby.wire_stop(rig, axes, logs=False)[0].entries()):
        try:
            return _run_stop(rig, axes, ports, report, interpreted=True)
        except Exception as error:  # a driver's block may rely on compiled arithmetic, as in a division by zero
            report.notes.append(f"the stop had to wait for the compiler, since it failed in Python: {error!r}")
    return _run_stop(rig, axes, ports, report, interpreted=False)


def _run_stop(
    rig: Rig, axes: list[str], ports: dict[str, OpenPort], report: StopReport, *, interpreted: bool
) -> dict[str, standby.AxisStop]:
    instance, parts = standby.build_standby(rig, axes, ports, logs=False, interpreted=interpreted)
    brakes = {name: rig.keys.actions[brake.engage] for name in axes if (brake := rig.axes[name].stop.brake)}
    folder = rig.document.path.resolve().parent
    with ThreadPoolExecutor(max(len(brakes), 1)) as threads:
        engaging = [threads.submit(standby.engage_when_held, instance, *item, folder) for item in brakes.items()]
        try:
            instance.run(FOREVER)
        finally:  # engage the brakes at once, even if the stop raised an error
            for name in brakes:
                instance[parts.rows[name].stop.wants_brake] = 1
    for succeeded, output in (future.result() for future in engaging):
        if not succeeded:
            report.notes.append(f"a brake FAILED: {output}")
    return standby.stops_of(instance, axes)


def _restore_settings(rig: Rig, axes: list[str], ports: dict[str, OpenPort], report: StopReport) -> None:
    """Restore the settings that a crashed run had changed. The drives must be idle."""
    journals = {name: journal for name in axes if (journal := SettingsJournal.of(rig, name)).is_from_crash}
    if not journals:
        return
    session = ProbeSession(rig, journals, may_compile=False)
    session.attach(ports)

    def restore(name: str) -> Procedure[list[str]]:
        arming = ArmingSequence(session.scheduler, name, journals[name])
        yield from arming.identify()
        return (yield from arming.parameters.restore_after_crash())

    for name, task in session.run_all({name: restore(name) for name in journals}).items():
        report.notes.append(task.error or f"restored on {name}: {', '.join(task.result) or 'nothing'}")


def _preempt(rig: Rig, links: list[str], cleanup: ExitStack, report: StopReport) -> None:
    """Take the lock on the links, and tell any run that holds it to stop."""
    try:
        lock = RigLock(rig, links)
    except Blocked as error:  # a lock that cannot be opened must not prevent the stop
        report.notes.append(str(error))
        return
    cleanup.callback(lock.release)
    slowest_s = max(2 * axis.stop.rest_within for axis in rig.axes.values())
    holder, was_released = lock.preempt(_HOLDER_TIMEOUT_S + _settling_s(rig, links) if links else slowest_s)
    if holder:
        outcome = "did" if was_released else "has not released the rig"
        report.notes.append(f"{holder}; it was told to stop, and {outcome}")
        report.confirmed = was_released


def _settling_s(rig: Rig, links: list[str]) -> float:
    """Return how long a run may take to let a robot down. Two processes on one port would take each other's feedback.

    This is waited for only if the watchdogs would stop every drive, were that run frozen.
    """
    axes = [axis for link in links for axis in rig.axes_on(link).values() if axis.is_controlled]
    if any(axis.watchdog is None or axis.watchdog_waiver or axis.needs_last_resort for axis in axes):
        return 0.0
    return max((axis.stop.rest_within + axis.stop.idle_within for axis in axes if axis.stop.is_shared), default=0.0)


def _update_lockout(rig: Rig, links: list[str], is_confirmed: dict[str, bool], report: StopReport) -> None:
    """Record which stops were confirmed, and run the rig's last resort unless all were."""
    with suppress(OSError):
        unconfirmed = UnconfirmedStops(rig, links)
        for name in is_confirmed:
            if is_confirmed[name]:
                unconfirmed.clear(name)
            else:
                unconfirmed.mark(name, "`twinrig stop` could not confirm a stop")
        if report.confirmed and (reason := unconfirmed.reason()):
            report.notes.append(f"the port stays locked out by a drive that is not in this rig: {reason}")
    if not report.confirmed and (last_resort := rig.keys.last_resort):
        succeeded, output = RunningAction(rig.keys.actions[last_resort], rig.document.path.resolve().parent).wait()
        outcome = "was carried out" if succeeded else f"FAILED: {output}"
        report.notes.append(f"the last resort, {last_resort}, {outcome}")


def _clear_errors(rig: Rig, axes: list[str], ports: dict[str, OpenPort], report: StopReport) -> None:
    session = ProbeSession(rig, axes, may_compile=False)
    session.attach(ports)

    def clear(name: str) -> Procedure[None]:
        arming = ArmingSequence(session.scheduler, name)
        yield from arming.identify()
        session.instance.request_value(session.parts.rows[name].requested_activity, Activity.KEEPALIVE)
        yield from arming.clear_errors()

    for name, task in session.run_all({name: clear(name) for name in axes}).items():
        report.notes.append(task.error or f"{name} has no error now")
