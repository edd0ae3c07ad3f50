"""The script of a run: identify, arm, run with its actions, stop, restore."""

import math
from collections.abc import Callable

from twinrig.graph.axis.stop_sequence import StopOutcome
from twinrig.graph.build import RunGraph
from twinrig.loop.axis import Mode
from twinrig.loop.layout import Phase
from twinrig.loop.procedure import Procedure
from twinrig.record.writer import RunWriter
from twinrig.runner.actions.scheduler import ENDED, Acting
from twinrig.runner.arming import ArmingSequence
from twinrig.runner.authority_service import AuthorityService
from twinrig.runner.executors.policy_host import PolicyHost
from twinrig.runner.options import Options
from twinrig.runner.parameters import SettingsJournal
from twinrig.runner.plan import hashes_of
from twinrig.runner.procedure_scheduler import Task
from twinrig.runner.resources import VIRTUAL_STRIDE_TICKS, Stage
from twinrig.runner.startup import Opening
from twinrig.util.errors import ConfigError
from twinrig.util.reason_codes import ReasonCode


class Conductor:
    def __init__(
        self,
        graph: RunGraph,
        options: Options,
        stage: Stage,
        writer: RunWriter,
        authority_service: AuthorityService | None = None,
    ) -> None:
        self._graph, self._stage, self._writer = graph, stage, writer
        self._instance, self._scheduler = stage.instance, stage.scheduler
        self._armings = {
            name: ArmingSequence(stage.scheduler, name, SettingsJournal.of(graph.rig, name))
            for name in graph.parts.axes
        }
        self._acting = Acting(graph, stage, writer, self._armings)
        self._opening = Opening(graph, options, stage, writer, self._armings, self._acting)
        self._hosts: dict[str, PolicyHost] = {}  # by component
        self._authority_service = authority_service

    def arm(self) -> None:
        """Leaves the run running, unless it was stopped meanwhile. Raises Blocked."""
        parts = self._graph.parts
        for part in (part for part in self._graph.binding.components if part.design.hosted):
            self._hosts[part.key] = PolicyHost(
                self._instance, parts.mailboxes[part.key], part.design, self._acting.abort
            )
            if self._graph.rig.realtime:
                self._hosts[part.key].serve_in_background()
        self._opening.identify()
        driven = self._opening.arm()
        if parts.external_axes:
            self._opening.leave_to_controller()
        for name in (name for name in driven if self._hosts and parts.modes[name] >= Mode.POSITION):
            for row in {f"{name}.command.position", f"{name}.proposed.position"} & self._instance.compiled.rows.keys():
                self._instance.request_value(row, self._scheduler[f"{name}.position"])  # until it answers
        if self._authority_service:
            self._authority_service.brief(self._instance, self._opening.serial_numbers)
            while self._instance.has_pending_requests and not self._stage.has_reached(Phase.STOPPING):
                self._stage.step()  # or a tick that has just taken its orders could start without them
        self._instance.header.start_request = 1
        while not self._stage.has_reached(Phase.RUNNING):
            self._stage.step()

    def run_until(self, holds: Callable[[], bool] | None = None, until_s: float = math.inf) -> None:
        """Returns early if the run ends. In virtual time a condition is looked at in every tick."""
        while not self._stage.has_reached(Phase.STOPPING) and not (holds and holds()):
            time_s = (self._instance.time_s or 0.0) + 1e-9
            self._acting.begin_scheduled(time_s)
            self._serve_the_tick()
            if time_s >= until_s:
                return
            free_s = min(until_s, self._acting.next_due_s) - time_s
            is_watched = holds or self._hosts or self._acting.may_be_due_in_any_tick or self._authority_service
            self._stage.step(
                1 if is_watched else math.ceil(min(free_s / self._instance.period_s, VIRTUAL_STRIDE_TICKS))
            )

    def act(self, name: str, axis: str | None = None) -> Task:
        return self._acting.begin(name, axis)

    def begin(self, procedure: Procedure[None]) -> Task:
        return self._scheduler.add(procedure)

    def finish(self) -> None:
        for host in self._hosts.values():
            host.end()
        while not self._stage.has_reached(Phase.STOPPING):
            self._stage.step()
        self._scheduler.cancel_all(ENDED)
        self._acting.brakes.engage_for_the_stop()
        while not self._stage.has_reached(Phase.STOPPED):
            self._stage.step(VIRTUAL_STRIDE_TICKS)
        self._restore()
        self._instance.header.close_request = 1
        while not self._stage.has_ended:
            self._stage.step()
        self._record_files_opened()
        self._stage.close()

    def with_parameters(self, axis: str, name: str, value: str | None) -> Task:
        """Begin reading a parameter of a drive, or with a `value` writing it. Raises Problem."""
        driver, parameters = self._graph.parts.axes[axis], self._armings[axis].parameters
        if axis in self._graph.parts.external_axes:
            raise ConfigError("cannot be used: a controller outside has the drive, and would hear the answer.")
        driver.check_parameter(name, value)
        if value is not None:
            driver.check_test_may_set(name)

        def write(text: str) -> Procedure[None]:
            yield from parameters.write(name, text)
            self._writer.event("note", text=f"the test set {name} of {axis} to {text}, at {self._instance.time_s:g} s")

        return self._scheduler.add(driver.read_parameter(name) if value is None else write(value), axis)

    def _serve_the_tick(self) -> None:
        self._acting.brakes.catch_falling_loads()
        if self._authority_service:
            self._authority_service.serve(self._instance)
        for host in () if self._graph.rig.realtime else self._hosts.values():
            host.serve()
        for axis in self._graph.parts.relayed_errors:
            self._stage.connections.relay_error(axis)
        self._acting.begin_those_of_faults()

    def _record_files_opened(self) -> None:
        """Add to each Python policy's fingerprint the files that it first opened once it was started."""
        for part in (part for part in self._graph.binding.components if part.key in self._hosts):
            used = self._hosts[part.key].files_used()
            if late := {path: digest for path, digest in used.items() if part.identity.files.get(path) != digest}:
                self._writer.update_identities(hashes_of(part.key, part.identity.with_files(late)))
                self._writer.keep_copies(f"{part.key}-opened", late)
                self._writer.event("opened_files", component=part.key, files=[str(path) for path in late])

    def _restore(self) -> None:
        """Only to a drive that is known to be idle, since its old settings may have no watchdog and wider limits."""
        while self._stage.has_reached(Phase.CLOSED) and not self._stage.has_ended:  # the guard is still stopping
            self._stage.step()
        procedures = {}
        for name, arming in ((name, arming) for name, arming in self._armings.items() if arming.has_changed_settings):
            if self._stage.stop_row(f"{name}:outcome") in (StopOutcome.CONFIRMED, StopOutcome.NOT_AT_REST):
                procedures[name] = arming.parameters.restore()
            else:
                self._writer.event("note", text=f"the settings of {name} were NOT restored: it may not be idle")
        for name, task in self._stage.carry_out_after_stop(procedures).items():
            if task.refusal is not None:
                reason = f"the settings of {name} were NOT restored: {task.refusal}"
                self._writer.event("aborted", code=ReasonCode.SETTINGS_NOT_RESTORED, reason=reason)
