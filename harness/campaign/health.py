"""Checks with read-only queries whether a rig is ready for its next test."""

import math
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from twinrig.campaign.child.launcher import HealthState
from twinrig.loop.procedure import Procedure, Until
from twinrig.runner.arming import ArmingSequence
from twinrig.runner.executors.ports import Ports
from twinrig.runner.messages import STOPPED_BY_OPERATOR
from twinrig.runner.probe_session import ProbeSession
from twinrig.runner.rig_lock import RigLock, UnconfirmedStops
from twinrig.schema.rig import Rig
from twinrig.tools.doctor import DEFAULT_PERIOD_NS, examine_link
from twinrig.util.errors import Blocked

_TEMPERATURE_TIMEOUT_S = 3.0


@dataclass(frozen=True)
class Health:
    """A rig's state. `busy` and `hot` clear with time, `unhealthy` may do so, and `unusable` needs an operator."""

    state: HealthState
    reason: str = ""

    @classmethod
    def locked_out(cls, reason: str) -> "Health":
        return cls("unusable", f"it is locked out: {reason}. Make sure that it is safe, then run `twinrig stop`")

    @classmethod
    def check_failed(cls, *problems: str) -> "Health":
        return cls("unhealthy", f"its health check failed: {'; '.join(problems)}")


HEALTHY = Health("healthy")


def lockout_reason(rig: Rig, timeout_s: float = 0.0) -> str | None:
    """Return why the rig is locked out after an unconfirmed stop, or None.

    It is also None while the rig is in use, since every run marks its stop as unconfirmed until it ends.
    """
    if not (links := _links_with_ports(rig)):
        return None
    with suppress(Blocked), ExitStack() as cleanup:
        lock = RigLock(rig, links)
        cleanup.callback(lock.release)
        lock.acquire("a health check", timeout_s)
        return UnconfirmedStops(rig, links).reason()
    return None


def check_health(rig: Rig, campaign_started_ns: int, cool_below_degc: float | None) -> Health:
    links = _links_with_ports(rig)
    with ExitStack() as cleanup:
        lock = RigLock(rig, links)
        cleanup.callback(lock.release)
        try:
            lock.acquire("a health check", 0.0)
        except Blocked as refusal:
            return Health("busy", str(refusal).partition(". Try")[0])
        if lock.was_stopped_since(campaign_started_ns):
            return Health("unusable", f"it was {STOPPED_BY_OPERATOR}")
        if reason := UnconfirmedStops(rig, links).reason():
            return Health.locked_out(reason)
        if cool_below_degc is not None and (health := _check_temperature(rig, links, cool_below_degc)) != HEALTHY:
            return health
    problems = [problem for link in links for problem in _link_problems(rig, link)]
    return Health.check_failed(*problems) if problems else HEALTHY


def _links_with_ports(rig: Rig) -> list[str]:
    return [name for name, link in rig.links_of(rig.members).items() if link.channel]


def _link_problems(rig: Rig, link: str) -> list[str]:
    with ExitStack() as cleanup:
        try:
            findings = list(examine_link(rig, link, DEFAULT_PERIOD_NS, cleanup))
        except Blocked as refusal:
            return [str(refusal).rstrip(".")]
    return [f"{finding.subject}: {finding.found}" for finding in findings if finding.level == "problem"]


def _check_temperature(rig: Rig, links: list[str], cool_below_degc: float) -> Health:
    axes = [name for name, axis in rig.axes.items() if axis.link in links and axis.is_controlled]
    if not axes:
        return HEALTHY
    session = ProbeSession(rig, axes)

    def read_temperature_degc(axis: str) -> Procedure[float]:
        yield from ArmingSequence(session.scheduler, axis).identify()
        yield Until(lambda: math.isfinite(session.scheduler[f"{axis}.temperature"]), _TEMPERATURE_TIMEOUT_S)
        return session.scheduler[f"{axis}.temperature"]

    with ExitStack() as cleanup:
        try:
            Ports(rig, session.parts, session.instance, cleanup).start_emulators()
        except Blocked as refusal:
            return Health.check_failed(str(refusal))
        tasks = session.run_all({axis: read_temperature_degc(axis) for axis in axes})
    if errors := [task.error for task in tasks.values() if task.error]:
        return Health.check_failed(*errors)
    temperatures_degc = {axis: task.result for axis, task in tasks.items() if math.isfinite(task.result)}
    if not temperatures_degc:
        return Health("unhealthy", "`cool_below` needs a temperature, and no drive reports one. Remove it for this rig")
    axis, hottest_degc = max(temperatures_degc.items(), key=lambda item: item[1])
    if hottest_degc < cool_below_degc:
        return HEALTHY
    return Health("hot", f"{axis} is at {hottest_degc:.1f} °C, and must be below {cool_below_degc:g} °C")
