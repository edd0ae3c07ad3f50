"""The original values of the drive settings that a run changes, kept on disk until they are restored."""

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from twinrig.bench.claims import drive_files
from twinrig.files.rig import Rig
from twinrig.files.state import replace_shared
from twinrig.loop.procedure import Procedure, Refusal, Remember, Result

FORMAT = 1
_WAY_OUT = "Or cycle the drive's power, which undoes the changes, and delete"


class SettingsJournal:
    """Each value is on disk before its setting is written, so no crash can leave a changed drive looking unchanged."""

    def __init__(self, paths: Sequence[Path] = ()) -> None:
        """With no `paths` it lives in memory, as an emulator's settings do."""
        self._paths = paths
        self.serial_number: str | None = None
        self.originals: dict[str, str] = {}  # in the order of their first change

    @classmethod
    def of(cls, rig: Rig, axis: str) -> "SettingsJournal":
        return cls(drive_files(rig, axis, ".settings") if rig.axes[axis].is_ours_to_stop else ())

    @property
    def is_left_over(self) -> bool:
        return not self.originals and any(path.exists() for path in self._paths)

    @property
    def way_out(self) -> str:
        return f"{_WAY_OUT} {' and '.join(map(str, self._paths))}."

    def load(self) -> None:
        """Take over what an earlier run left, unless that was of another drive. Raises Refusal."""
        for path in (path for path in self._paths if path.exists()):
            try:
                stored = json.loads(path.read_bytes())
                if stored["format"] != FORMAT:
                    raise ValueError(f"it has format {stored['format']}")
                if stored["serial_number"] == self.serial_number:
                    self.originals = dict(stored["originals"])
            except (OSError, ValueError, LookupError, TypeError) as error:
                found = f"an earlier run changed its settings, and their journal cannot be read ({error})"
                raise Refusal(f"{found}. Use the twinrig that wrote it. {self.way_out}") from error

    def add(self, setting: str, value: str) -> None:
        """Only the first value of a setting is its original. Raises Refusal."""
        if setting in self.originals:
            return
        originals = self.originals | {setting: value}
        content = json.dumps({"format": FORMAT, "serial_number": self.serial_number, "originals": originals})
        try:
            for path in self._paths:
                replace_shared(path, content)
        except OSError as error:
            raise Refusal(f"{setting} was not changed, since the journal cannot be written: {error}.") from error
        self.originals = originals

    def clear(self) -> None:
        self.originals = {}
        for path in self._paths:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def recording(self, procedure: Procedure[Result]) -> Procedure[Result]:
        """Carry out the procedure, and journal what it asks to have remembered."""
        answer = None
        while True:
            try:
                request = procedure.send(answer)
            except StopIteration as finished:
                result: Result = finished.value
                return result
            if isinstance(request, Remember):
                self.add(request.setting, request.value)
                answer = None
            else:
                answer = yield request
