"""The original values of the drive settings that a run changes, kept on disk until they are restored."""

import json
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
        self.written: dict[str, list[str]] = {}  # for the settings whose new values are known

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
        """Take over what an earlier run left. Raises Refusal."""
        for path in (path for path in self._paths if path.exists()):
            try:
                stored = json.loads(path.read_bytes())
                if stored["format"] != FORMAT:
                    raise ValueError(f"it has format {stored['format']}")
                if stored["serial_number"] != self.serial_number:
                    found = f"an earlier run changed the settings of another drive here, {stored['serial_number']}"
                    raise Refusal(f"{found}. Connect that drive, and run `twinrig stop`. {self.way_out}")
                self.originals, self.written = dict(stored["originals"]), dict(stored["written"])
            except (OSError, ValueError, LookupError, TypeError) as error:
                found = f"an earlier run changed its settings, and their journal cannot be read ({error})"
                raise Refusal(f"{found}. Use the twinrig that wrote it. {self.way_out}") from error

    def add(self, setting: str, value: str, *new_values: str) -> None:
        """Only the first value of a setting is its original. Raises Refusal."""
        originals = self.originals | {setting: self.originals.get(setting, value)}
        written = self.written | {setting: list(dict.fromkeys([*self.written.get(setting, ()), *new_values]))}
        if (originals, written) == (self.originals, self.written):
            return
        content = json.dumps(
            {"format": FORMAT, "serial_number": self.serial_number, "originals": originals, "written": written}
        )
        try:
            for path in self._paths:
                replace_shared(path, content)
        except OSError as error:
            raise Refusal(f"{setting} was not changed, since the journal cannot be written: {error}.") from error
        self.originals, self.written = originals, written

    def clear(self) -> None:
        self.originals, self.written = {}, {}
        for path in self._paths:
            path.unlink(missing_ok=True)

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
                self.add(request.setting, request.value, *request.written)
                answer = None
            else:
                answer = yield request
