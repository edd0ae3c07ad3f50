"""A drive's own parameters: set for a run, kept on record, and put back afterwards.

The original values of the drive settings that a run changes, kept on disk until they are restored.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from twinrig.loop.procedure import DeviceError, Procedure, Remember, Result
from twinrig.runner.rig_lock import drive_files
from twinrig.schema.rig import Rig
from twinrig.sdk.driver import Driver
from twinrig.util.errors import ConfigError
from twinrig.util.state_dir import replace_shared

FORMAT = 1
_WAY_OUT = "Or cycle the drive's power, which undoes the changes, and delete"

_MOST_REFUSALS = 3  # a drive that has gone silent would otherwise time out on each setting
_SAME = 1e-4  # drives keep 32-bit floats, and some print few digits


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
        return cls(drive_files(rig, axis, ".settings") if rig.axes[axis].is_controlled else ())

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
                    raise DeviceError(f"{found}. Connect that drive, and run `twinrig stop`. {self.way_out}")
                self.originals, self.written = dict(stored["originals"]), dict(stored["written"])
            except (OSError, ValueError, LookupError, TypeError) as error:
                found = f"an earlier run changed its settings, and their journal cannot be read ({error})"
                raise DeviceError(f"{found}. Use the twinrig that wrote it. {self.way_out}") from error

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
            raise DeviceError(f"{setting} was not changed, since the journal cannot be written: {error}.") from error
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


def _is_same(one: str, other: str) -> bool:
    if one.isdecimal() and other.isdecimal():
        return int(one) == int(other)
    try:
        first, second = (
            float(int(text, 16)) if text.lower().startswith("0x") else float(text) for text in (one, other)
        )
    except ValueError:
        truths = {"true": "1", "false": "0"}
        return truths.get(one.lower(), one.lower()) == truths.get(other.lower(), other.lower())
    return math.isclose(first, second, rel_tol=_SAME) or (math.isnan(first) and math.isnan(second))


class Parameters:
    def __init__(self, axis: Driver, journal: SettingsJournal) -> None:
        self._axis, self._journal = axis, journal
        self._wanted = dict(axis.configure)

    def write(self, name: str, value: str) -> Procedure[None]:
        original = self._journal.originals.get(name) or (yield from self._axis.read_parameter(name))
        self._journal.add(name, original, value)
        yield from self._write_and_verify(name, value)
        self._wanted[name] = value

    def configure(self) -> Procedure[None]:
        """Also after a reboot, which has undone it."""
        for name, value in list(self._wanted.items()):
            yield from self.write(name, value)

    def snapshot(self) -> Procedure[dict[str, str]]:
        values = {}
        for name in (*self._axis.configure, *self._axis.snapshot):
            values[name] = yield from self._axis.read_parameter(name)
        return values

    def restore(self, *, is_left_over: bool = False) -> Procedure[list[str]]:
        """Last change first. One setting that is refused does not keep the others from being restored."""
        refusals, restored = [], []
        for name, value in reversed(self._journal.originals.items()):
            try:
                restored += yield from self._restore_one(name, value, is_left_over)
            except (DeviceError, ConfigError) as refusal:
                refusals.append(str(refusal) if isinstance(refusal, DeviceError) else f"{name} {refusal}")
            if len(refusals) == _MOST_REFUSALS:
                break
        if refusals:
            raise DeviceError(" ".join(refusals))
        self._journal.clear()
        return restored

    def restore_left_over(self) -> Procedure[list[str]]:
        """Undo what a run that crashed had changed, and say what was done with each setting."""
        self._journal.load()
        try:
            return (yield from self.restore(is_left_over=True))
        except DeviceError as refusal:
            self._journal.originals = {}  # they stay on disk
            found = f"an earlier run changed its settings, and they cannot be restored: {refusal}"
            raise DeviceError(f"{found} Run `twinrig stop` with that run's rig. {self._journal.way_out}") from refusal

    def _restore_one(self, name: str, original: str, is_left_over: bool) -> Procedure[list[str]]:
        if written := self._journal.written.get(name):
            found = yield from self._axis.read_setting(name)
            if found == original:  # as after a reboot, or a write that the drive refused
                return []
            # Someone may have lowered a limit since the crash, and the old value would raise it.
            if is_left_over and not any(_is_same(found, value) for value in (original, *written)):
                return [f"not {name}, which was {original} and has since been set to {found}"]
        yield from self._axis.restore_setting(name, original)
        return [name]

    def _write_and_verify(self, name: str, value: str) -> Procedure[None]:
        yield from self._axis.write_parameter(name, value)
        found = yield from self._axis.read_parameter(name)
        if not _is_same(found, value):
            raise DeviceError(
                f"its parameter {name} was set to {value}, but reads {found}. Give a value that it accepts."
            )
