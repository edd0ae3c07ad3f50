"""Writes a run folder as the run goes. A write that fails is remembered, and never raised into a run."""

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from twinrig.analysis.judge.verdict import judge
from twinrig.analysis.run import Run
from twinrig.config.document import MAX_COPIED_BYTES
from twinrig.record import streams
from twinrig.record.reader import EVENTS_FILE, FORMAT, IDENTITIES_FILE, PLAN_FILE, RESULT_FILE, RunFolder, read_json
from twinrig.record.streams import whole_part
from twinrig.util.documents import plain
from twinrig.util.errors import Blocked
from twinrig.util.reason_codes import ReasonCode

_RESERVE_FILE, _RESERVE_BYTES = "reserve", 2**16  # given up when the disk is full, to make room for the verdict


def _replace(path: Path, content: Mapping[str, Any]) -> None:
    draft = path.with_suffix(".draft")
    try:
        draft.write_text(json.dumps(plain(content), indent=1) + "\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:60]


class RunWriter:
    def __init__(self, record: RunFolder) -> None:
        self.path, self._plan, self._events = record.path, record.plan, record.events
        self._schema = streams.signal_schema(record.plan["signals"])
        self.rows_written = self.frames_written = self.samples_written = 0
        self.failure: str | None = None
        self._run: Run | None = None

    @classmethod
    def create(
        cls, runs: Path, plan: Mapping[str, Any], identities: Mapping[str, Any], documents: Mapping[str, bytes]
    ) -> "RunWriter":
        now = datetime.now(UTC)
        stamp = f"{now:%Y%m%d-%H%M%S}.{now.microsecond // 1000:03d}"
        path = runs.absolute() / f"{stamp}-{_slug(plan['scenario'])}-{_slug(plan['rig'])}-{secrets.token_hex(2)}"
        writer = cls(RunFolder(path, plain({"format": FORMAT, "started": now.isoformat(), **plan}), []))
        try:
            path.mkdir(parents=True)
            _replace(path / RESULT_FILE, judge(writer._record()))
            _replace(path / PLAN_FILE, writer._plan)
            _replace(path / IDENTITIES_FILE, {"format": FORMAT, **identities})
            for name, content in documents.items():
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                (path / name).write_bytes(content)
            (path / streams.SIGNALS_FILE).write_bytes(writer._schema.serialize())
            (path / streams.FRAMES_FILE).write_bytes(streams.FRAME_SCHEMA.serialize())
            (path / streams.SAMPLES_FILE).write_bytes(streams.SAMPLE_SCHEMA.serialize())
            (path / _RESERVE_FILE).write_bytes(os.urandom(_RESERVE_BYTES))
        except OSError as error:
            raise Blocked(
                f"no run folder can be written in {runs}: {error.strerror}. Free space, or give --runs."
            ) from error
        return writer

    @classmethod
    def resume(cls, path: Path) -> "RunWriter":
        """Take up a folder whose writer has died, perhaps in the middle of a batch."""
        writer = cls(RunFolder.read(path))
        counts = []
        for name in (streams.SIGNALS_FILE, streams.FRAMES_FILE, streams.SAMPLES_FILE):
            rows, whole_bytes = whole_part(path / name)
            os.truncate(path / name, whole_bytes)
            counts.append(rows)
        writer.rows_written, writer.frames_written, writer.samples_written = counts
        return writer

    def event(self, kind: str, **fields: Any) -> None:
        event = plain({"kind": kind, **fields})
        self._events.append(event)
        self._append(EVENTS_FILE, (json.dumps(event) + "\n").encode())

    def append(self, rows: NDArray[Any], frames: NDArray[Any]) -> None:
        if len(rows) and not self.failure:
            self.rows_written += len(rows) * self._append(
                streams.SIGNALS_FILE, streams.serialized(streams.signal_batch(self._schema, rows))
            )
        if len(frames) and not self.failure:
            self.frames_written += len(frames) * self._append(
                streams.FRAMES_FILE, streams.serialized(streams.frame_batch(self._plan, frames))
            )

    def append_samples(self, samples: NDArray[Any]) -> None:
        if len(samples) and not self.failure:
            self.samples_written += len(samples) * self._append(
                streams.SAMPLES_FILE, streams.serialized(streams.signal_batch(streams.SAMPLE_SCHEMA, samples))
            )

    def write_progress(self) -> None:
        """Once the devices are known. The verdict stays `aborted` until the run is closed."""
        self.update_identities({"devices": {event["axis"]: event for event in self._record().events_of("identified")}})
        with contextlib.suppress(OSError):
            _replace(self.path / RESULT_FILE, judge(self._record()))

    def update_identities(self, entries: Mapping[str, Any]) -> None:
        try:
            _replace(self.path / IDENTITIES_FILE, {**(read_json(self.path / IDENTITIES_FILE) or {}), **entries})
        except OSError as error:
            self._fail(error)

    def keep_copies(self, folder: str, files: Iterable[Path]) -> None:
        """Copy files into the run folder, apart from large ones."""
        try:
            (self.path / folder).mkdir(exist_ok=True)
            for number, file in enumerate(file for file in files if file.stat().st_size <= MAX_COPIED_BYTES):
                shutil.copyfile(file, self.path / folder / f"{number}-{file.name}")
        except OSError as error:
            self._fail(error)

    def close(self, **facts: Any) -> None:
        """Only the first call counts. Judging is left to `finished_run`, so that a rig is not held meanwhile."""
        if not self._record().closing:
            self._give_up_reserve()
            written = {"rows": self.rows_written, "frames": self.frames_written, "samples": self.samples_written}
            self.event("closed", written=written, **facts)

    def finished_run(self) -> Run:
        if self._run is None:
            self._run = Run(self._record(), judge(self._record()))
            try:
                _replace(self.path / RESULT_FILE, self._run.result)
            except OSError as error:
                self._fail(error)
                self._run = Run(self._record(), judge(self._record()))
        return self._run

    def adopt(self, amended: Run) -> Run:
        self._run, self._events = amended, amended.record.events
        return amended

    def _record(self) -> RunFolder:
        return RunFolder(self.path, self._plan, self._events)

    def _append(self, name: str, content: Any) -> bool:
        try:
            with (self.path / name).open("ab") as file:
                file.write(content)
        except OSError as error:
            self._fail(error)
            return False
        return True

    def _fail(self, error: OSError) -> None:
        if not self.failure:
            self.failure = f"the record could not be written: {error.strerror}"
            self._give_up_reserve()
            self.event("aborted", code=ReasonCode.RECORD_DAMAGED, reason=self.failure)

    def _give_up_reserve(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / _RESERVE_FILE).unlink()


def amend(run: Run, kind: str, **fields: Any) -> Run:
    """Add to a finished run what its test found afterwards. That can only make the verdict worse."""
    writer = RunWriter(RunFolder(run.path, run.record.plan, list(run.record.events)))
    writer.event(kind, **fields)
    return writer.finished_run()
