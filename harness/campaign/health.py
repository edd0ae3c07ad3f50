"""Whether a rig is fit for its next test, by read-only queries."""

import dataclasses
import math
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Literal

from twinrig.loop.procedure import Procedure, Until
from twinrig.runner.arming import ArmingSequence
from twinrig.runner.executors.ports import Ports
from twinrig.runner.messages import STOPPED_BY_OPERATOR
from twinrig.runner.probe_session import ProbeSession
from twinrig.runner.rig_lock import RigLock, UnconfirmedStops
from twinrig.schema.rig import Rig
from twinrig.tools.doctor import DEFAULT_PERIOD_NS, examine_link
from twinrig.util.errors import Blocked

_TEMPERATURE_PATIENCE_S = 3.0


@dataclass(frozen=True)
class Health:
    """Waiting mends `busy` and `hot`, and perhaps `unwell`. Only a person mends `barred`."""

    state: Literal["fit", "busy", "hot", "unwell", "barred"]
    reason: str = ""

    def stored(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def _links_with_ports(rig: Rig) -> list[str]:
    return [name for name, link in rig.links_of(rig.members).items() if link.channel]


def dirt_on(rig: Rig, patience_s: float = 0.0) -> str | None:
    """Why it is dirty. None while it is held, since a run that is going has marked it too."""
    if not (links := _links_with_ports(rig)):
        return None
    with suppress(Blocked), ExitStack() as cleanup:
        claim = RigLock(rig, links)
        cleanup.callback(claim.release)
        claim.acquire("a health check", patience_s)
        return UnconfirmedStops(rig, links).reason()
    return None


def health_of_dirty(dirt: str) -> Health:
    return Health("barred", f"it is dirty: {dirt}. Make sure that it is safe, then run `twinrig stop`")


def check_health(rig: Rig, began_ns: int, cool_below_degc: float | None) -> Health:
    links = _links_with_ports(rig)
    with ExitStack() as cleanup:
        claim = RigLock(rig, links)
        cleanup.callback(claim.release)
        try:
            claim.acquire("a health check", 0.0)
        except Blocked as refusal:
            return Health("busy", str(refusal).partition(". Try")[0])
        if claim.was_stopped_since(began_ns):
            return Health("barred", f"it was {STOPPED_BY_OPERATOR}")
        if reason := UnconfirmedStops(rig, links).reason():
            return health_of_dirty(reason)
        if cool_below_degc is not None and (health := _check_temperature(rig, links, cool_below_degc)).state != "fit":
            return health
    problems = [problem for name in links for problem in _problems_of(rig, name)]
    return Health("unwell", f"its health check failed: {'; '.join(problems)}") if problems else Health("fit")


def _problems_of(rig: Rig, link: str) -> list[str]:
    with ExitStack() as cleanup:
        try:
            findings = list(examine_link(rig, link, DEFAULT_PERIOD_NS, cleanup))
        except Blocked as refusal:
            return [str(refusal).rstrip(".")]
    return [f"{finding.subject}: {finding.found}" for finding in findings if finding.level == "problem"]


def _check_temperature(rig: Rig, links: list[str], cool_below_degc: float) -> Health:
    axes = [name for name, axis in rig.axes.items() if axis.link in links and axis.is_controlled]
    if not axes:
        return Health("fit")
    inspection = ProbeSession(rig, axes)

    def read(axis: str) -> Procedure[float]:
        yield from ArmingSequence(inspection.scheduler, axis).identify()
        yield Until(lambda: math.isfinite(inspection.scheduler[f"{axis}.temperature"]), _TEMPERATURE_PATIENCE_S)
        return inspection.scheduler[f"{axis}.temperature"]

    with ExitStack() as cleanup:
        try:
            Ports(rig, inspection.parts, inspection.instance, cleanup).start_emulators()
        except Blocked as refusal:
            return Health("unwell", f"its health check failed: {refusal}")
        tasks = inspection.run_all({axis: read(axis) for axis in axes})
    if refusals := [task.error for task in tasks.values() if task.error]:
        return Health("unwell", f"its health check failed: {'; '.join(refusals)}")
    if not (known := {axis: task.result for axis, task in tasks.items() if math.isfinite(task.result)}):
        return Health("unwell", "no drive reports a temperature, which `cool_below` needs. Give it only to other rigs")
    hottest = max(known, key=known.__getitem__)
    if known[hottest] < cool_below_degc:
        return Health("fit")
    return Health("hot", f"{hottest} is at {known[hottest]:.1f} °C, and must be below {cool_below_degc:g} °C")
