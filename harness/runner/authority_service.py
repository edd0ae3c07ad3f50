"""Authority outside the tick: it tells the kernel what only Python knows, and makes each withdrawal last."""

import contextlib
import sys
import threading
from collections.abc import Iterable
from pathlib import Path

from twinrig.graph.authority.grant import ResolvedGrant
from twinrig.graph.authority.wiring import fact_row, raised_row
from twinrig.ledger.append import ledger_of
from twinrig.ledger.authority_level import standing_of, withdraw
from twinrig.ledger.store import Ledger
from twinrig.loop.instance import Instance
from twinrig.record.reader import RunFolder
from twinrig.record.writer import RunWriter
from twinrig.runner.actions.command import RunningAction
from twinrig.schema.authority import ALERT, Level
from twinrig.sdk.link import SOURCES
from twinrig.util.errors import Blocked, FileError
from twinrig.util.reason_codes import ReasonCode

_LEDGER_POLL_S = 0.2
_UNKNOWN = "it is not known whether authority was withdrawn"


class AuthorityService:
    """Any thread may call `raise_event`. Only the conductor calls `brief` and `serve`, which give the tick orders."""

    def __init__(
        self,
        terms: ResolvedGrant,
        writer: RunWriter,
        rig_folder: Path,
        runs_real_actions: bool,
        realtime: bool,
        is_scratch: bool = False,
    ) -> None:
        self._is_scratch = is_scratch
        self._terms, self._writer, self._rig_folder = terms, writer, rig_folder
        self._acts_for_real, self._realtime = runs_real_actions, realtime
        self._ledger = ledger_of(writer.path.parent)
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._raised: set[str] = set()
        self._ordered: set[str] = set()
        self._withdrawn: set[str] = set()
        self._threads: list[threading.Thread] = []
        self._standing = self._told = Level.FULL

    @classmethod
    def take_over(cls, terms: ResolvedGrant, writer: RunWriter, rig_folder: Path) -> "AuthorityService":
        """From a supervisor that has died."""
        record = RunFolder.read(writer.path)
        runs_real_actions = any(event["acts_for_real"] for event in record.events_of("authorised"))
        authority_service = cls(terms, writer, rig_folder, runs_real_actions, realtime=False)
        authority_service._withdrawn = {event["event"] for event in record.events_of("withdrawal")}
        return authority_service

    def brief(self, instance: Instance, serial_numbers: dict[str, str | None]) -> None:
        """Just before the first running tick. Raises Blocked."""
        try:
            self._read_standing()
        except FileError as error:
            raise Blocked(f"{_UNKNOWN}: {error}") from error
        now, self._told = self._terms.now(), self._standing
        facts = self._terms.calendar(now) | {"asset": self._terms.is_the_asset(serial_numbers), "standing": self._told}
        for name, value in facts.items():
            instance.request_value(fact_row(name), value)
        pretended = self._terms.date is not None
        self._writer.event(
            "authorised", date=now.isoformat(), pretended=pretended, runs_real_actions=self._acts_for_real
        )
        self.serve(instance)
        if self._realtime:
            self._threads.append(threading.Thread(target=self._watch_ledger, name="twinrig ledger"))
            self._threads[-1].start()

    def raise_event(self, event: str) -> bool:
        if event not in self._terms.levels:
            return False
        with self._lock:
            self._raised = self._raised | {event}
            is_too_late = self._closed.is_set() and self._claim([event])
        if is_too_late:
            self._enter(event, None, self._alert())
        return True

    def serve(self, instance: Instance) -> None:
        for event in sorted(self._raised - self._ordered):
            self._ordered.add(event)
            instance.request_value(raised_row(event), 1.0)
        if (standing := self._standing) < self._told:
            self._told = standing
            instance.request_value(fact_row("standing"), standing)
        for event in self._claim(self._latched(instance)):
            if self._realtime:  # where a busy ledger must not hold up the conductor
                self._threads.append(threading.Thread(target=self._withdraw, args=(event, instance.time_s)))
                self._threads[-1].start()
            else:
                self._withdraw(event, instance.time_s)

    def close(self, instance: Instance | None) -> None:
        """An event counts even if it came too late for the tick."""
        with self._lock:
            self._closed.set()
            events = self._claim([*(self._latched(instance) if instance else ()), *sorted(self._raised)])
        for thread in self._threads:
            thread.join()
        for event in events:
            self._withdraw(event, instance.time_s if instance else None)

    def _latched(self, instance: Instance) -> list[str]:
        return [event for event in self._terms.levels if instance[f"authority.events.{event}"]]

    def _claim(self, events: Iterable[str]) -> list[str]:
        new = [event for event in dict.fromkeys(events) if event not in self._withdrawn]
        self._withdrawn.update(new)
        return new

    def _read_standing(self) -> None:
        with Ledger(self._ledger) as ledger:
            standing = standing_of(ledger, self._terms.asset_id, on_this_computer=not self._is_scratch)
        others = [found for found in standing["withdrawals"] if found.get("run") != self._writer.path.name]
        if others and (level := Level[standing["level"].upper()]) < self._standing:
            self._standing = level
            self._writer.event("standing", level=standing["level"], withdrawals=others)

    def _watch_ledger(self) -> None:
        """For what a person, or another run, withdraws meanwhile."""
        while not self._closed.wait(_LEDGER_POLL_S):
            try:
                self._read_standing()
            except FileError as error:
                self._standing = Level.WITHDRAWN
                self._writer.event("aborted", code=ReasonCode.LEDGER_FAILED, reason=f"{_UNKNOWN}: {error}")
                return

    def _alert(self) -> RunningAction | None:
        action = self._terms.alert
        return RunningAction(action, self._rig_folder) if action and self._acts_for_real else None

    def _enter(self, event: str, time_s: float | None, alert: RunningAction | None) -> tuple[bool, str]:
        """Returns whether the rig's alert worked, and what it said. Raises FileError."""
        level = self._terms.levels[event].name.lower()
        sources = [found["source"] for found in RunFolder.read(self._writer.path).events_of("identified")]
        body = {"event": event, "level": level, "run": self._writer.path.name, "time_s": time_s}
        body["source"] = min(sources, key=SOURCES.index, default="simulated")
        body["manifest_sha256"] = self._terms.manifest_sha256
        try:
            with Ledger(self._ledger) as ledger:
                withdraw(ledger, self._terms.asset_id, body, on_this_computer=not self._is_scratch)
        finally:  # only now, since a print can block for ever
            with contextlib.suppress(OSError):
                print(f"twinrig: the authority of {self._terms.asset_id} is {level.upper()}: {event}", file=sys.stderr)
        return self._outcome_of(alert)

    def _outcome_of(self, alert: RunningAction | None) -> tuple[bool, str]:
        return alert.wait() if alert else (bool(self._terms.alert and self._terms.alert.emulate), "")

    def _withdraw(self, event: str, time_s: float | None) -> None:
        alert = self._alert()
        try:
            alerted, output = self._enter(event, time_s, alert)
        except FileError as error:
            reason = f"the withdrawal for {event} will NOT HOLD for later runs: {error}"
            self._writer.event("aborted", code=ReasonCode.LEDGER_FAILED, reason=reason)
            alerted, output = self._outcome_of(alert)
        if alert or alerted:
            self._writer.event("action", name=ALERT, time_s=time_s, worked=alerted, output=output)
        if alert and not alerted:
            reason = f"the action {ALERT} failed, so nobody was told: {output}"
            self._writer.event("aborted", code=ReasonCode.ACTION_FAILED, reason=reason)
        self._writer.event("withdrawal", event=event, time_s=time_s, alerted=alerted)
