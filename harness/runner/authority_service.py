"""Connects the tick's authority monitor to the ledger, the calendar and the rig's alert action."""

import contextlib
import sys
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path

from twinrig.graph.authority.grant import ResolvedGrant
from twinrig.graph.authority.wiring import fact_row, raised_row
from twinrig.graph.build import RunGraph
from twinrig.ledger.append import ledger_of
from twinrig.ledger.authority_level import authority_status_of, withdraw
from twinrig.ledger.store import Ledger
from twinrig.loop.instance import Instance
from twinrig.record.events import (
    ActionDone,
    AuthorityChecked,
    AuthorityLevelRead,
    AuthorityWithdrawn,
    DeviceIdentified,
    EarlierWithdrawal,
)
from twinrig.record.writer import RunWriter
from twinrig.runner.actions.command import ActionOutcome, RunningAction
from twinrig.runner.options import Options
from twinrig.schema.authority import ALERT, Level
from twinrig.sdk.link import SOURCES
from twinrig.util.errors import Blocked, FileError
from twinrig.util.reason_codes import ReasonCode

_LEDGER_POLL_S = 0.2
_LEVEL_UNKNOWN = "it is not known whether authority was withdrawn"


class AuthorityService:
    """Any thread may call `raise_event`. Only the sequencer calls `start` and `serve`, which write to the tick."""

    def __init__(
        self,
        grant: ResolvedGrant,
        writer: RunWriter,
        rig_folder: Path,
        runs_real_actions: bool,
        realtime: bool = False,
        is_scratch: bool = False,
    ) -> None:
        self._grant, self._writer, self._rig_folder = grant, writer, rig_folder
        self._runs_real_actions, self._realtime, self._is_scratch = runs_real_actions, realtime, is_scratch
        self._ledger = ledger_of(writer.path.parent)
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._raised: set[str] = set()
        self._sent_to_tick: set[str] = set()
        self._withdrawn: set[str] = set()
        self._threads: list[threading.Thread] = []
        self._level = self._level_in_tick = Level.FULL

    @classmethod
    def of(cls, graph: RunGraph, options: Options, writer: RunWriter) -> "AuthorityService | None":
        """Return the service for a run under authority, and None for any other."""
        rig, grant = graph.rig, graph.parts.grant
        folder, runs_real_actions = rig.document.path.resolve().parent, options.runs_real_actions(rig)
        return cls(grant, writer, folder, runs_real_actions, rig.realtime, options.is_scratch) if grant else None

    @classmethod
    def take_over(cls, grant: ResolvedGrant, writer: RunWriter, rig_folder: Path) -> "AuthorityService":
        """Continue from the events of a supervisor that has died."""
        record = writer.record()
        runs_real_actions = any(event.runs_real_actions for event in record.events_of(AuthorityChecked))
        service = cls(grant, writer, rig_folder, runs_real_actions)
        service._withdrawn = {one.event for one in record.events_of(AuthorityWithdrawn)}
        return service

    def start(self, instance: Instance, serial_numbers: Mapping[str, str | None]) -> None:
        """Give the tick the date, the asset's identity and its level, just before the scenario. Raises Blocked."""
        try:
            self._read_level()
        except FileError as error:
            raise Blocked(f"{_LEVEL_UNKNOWN}: {error}") from error
        grant, now, self._level_in_tick = self._grant, self._grant.now(), self._level
        facts = grant.time_inputs(now) | {
            "asset": grant.is_granted_asset(dict(serial_numbers)),
            "standing": self._level,
        }
        for name, value in facts.items():
            instance.request_value(fact_row(name), value)
        self._writer.add_event(
            AuthorityChecked(
                date=now.isoformat(), is_scenario_date=grant.date is not None, runs_real_actions=self._runs_real_actions
            )
        )
        self.serve(instance)
        if self._realtime:
            self._start_thread(threading.Thread(target=self._watch_ledger, name="twinrig ledger"))

    def raise_event(self, event: str) -> bool:
        """Return whether the manifest withdraws authority for the event."""
        if event not in self._grant.levels:
            return False
        with self._lock:
            self._raised = self._raised | {event}
            is_after_run = self._closed.is_set() and self._take_new([event])
        if is_after_run:
            alert = self._start_alert()
            self._enter_in_ledger(event, None)
            self._await_alert(alert)
        return True

    def serve(self, instance: Instance) -> None:
        """Pass new events and a lowered level to the tick, and enter the tick's new withdrawals in the ledger."""
        for event in sorted(self._raised - self._sent_to_tick):
            self._sent_to_tick.add(event)
            instance.request_value(raised_row(event), 1.0)
        if (level := self._level) < self._level_in_tick:
            self._level_in_tick = level
            instance.request_value(fact_row("standing"), level)
        for event in self._take_new(self._latched_events(instance)):
            if self._realtime:  # a busy ledger must not delay the sequencer
                self._start_thread(threading.Thread(target=self._withdraw, args=(event, instance.time_s)))
            else:
                self._withdraw(event, instance.time_s)

    def close(self, instance: Instance | None) -> None:
        """Enter the remaining withdrawals, including those that came too late for the tick."""
        with self._lock:
            self._closed.set()
            events = self._take_new([*(self._latched_events(instance) if instance else ()), *sorted(self._raised)])
        for thread in self._threads:
            thread.join()
        for event in events:
            self._withdraw(event, instance.time_s if instance else None)

    def _start_thread(self, thread: threading.Thread) -> None:
        self._threads.append(thread)
        thread.start()

    def _latched_events(self, instance: Instance) -> list[str]:
        return [event for event in self._grant.levels if instance[f"authority.events.{event}"]]

    def _take_new(self, events: Iterable[str]) -> list[str]:
        """Return the events that have not caused a withdrawal yet, and count them as having done so."""
        new = [event for event in dict.fromkeys(events) if event not in self._withdrawn]
        self._withdrawn.update(new)
        return new

    def _read_level(self) -> None:
        with Ledger(self._ledger) as ledger:
            found = authority_status_of(ledger, self._grant.asset_id, on_this_computer=not self._is_scratch)
        others = [one for one in found["withdrawals"] if one.get("run") != self._writer.path.name]
        if others and (level := Level[found["level"].upper()]) < self._level:
            self._level = level
            self._writer.add_event(
                AuthorityLevelRead(
                    level=found["level"], withdrawals=[EarlierWithdrawal.model_validate(one) for one in others]
                )
            )

    def _watch_ledger(self) -> None:
        """Notice withdrawals that a person or another run makes during this run."""
        while not self._closed.wait(_LEDGER_POLL_S):
            try:
                self._read_level()
            except FileError as error:
                self._level = Level.WITHDRAWN
                self._writer.add_abort(ReasonCode.LEDGER_FAILED, f"{_LEVEL_UNKNOWN}: {error}")
                return

    def _withdraw(self, event: str, time_s: float | None) -> None:
        alert = self._start_alert()
        try:
            self._enter_in_ledger(event, time_s)
        except FileError as error:
            reason = f"the withdrawal for {event} will NOT APPLY to later runs: {error}"
            self._writer.add_abort(ReasonCode.LEDGER_FAILED, reason)
        alerted, output = self._await_alert(alert)
        if alert or alerted:
            self._writer.add_event(ActionDone(name=ALERT, time_s=time_s, succeeded=alerted, output=output))
        if alert and not alerted:
            self._writer.add_abort(
                ReasonCode.ACTION_FAILED, f"the action {ALERT} failed, so no alert was sent: {output}"
            )
        self._writer.add_event(AuthorityWithdrawn(event=event, time_s=time_s, alerted=alerted))

    def _enter_in_ledger(self, event: str, time_s: float | None) -> None:
        level, asset = self._grant.levels[event].name.lower(), self._grant.asset_id
        sources = [device.source for device in self._writer.record().events_of(DeviceIdentified)]
        entry = {
            "event": event,
            "level": level,
            "run": self._writer.path.name,
            "time_s": time_s,
            "source": min(sources, key=SOURCES.index, default="simulated"),
            "manifest_sha256": self._grant.manifest_sha256,
        }
        try:
            with Ledger(self._ledger) as ledger:
                withdraw(ledger, asset, entry, on_this_computer=not self._is_scratch)
        finally:  # only now, since a print can block for ever
            with contextlib.suppress(OSError):
                print(f"twinrig: the authority of {asset} is {level.upper()}: {event}", file=sys.stderr)

    def _start_alert(self) -> RunningAction | None:
        action = self._grant.alert
        return RunningAction(action, self._rig_folder) if action and self._runs_real_actions else None

    def _await_alert(self, alert: RunningAction | None) -> ActionOutcome:
        return alert.wait() if alert else ActionOutcome(bool(self._grant.alert and self._grant.alert.emulate), "")
