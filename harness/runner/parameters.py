"""Sets a drive's own parameters for a run, and restores them afterwards, also after a crash."""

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
_ALTERNATIVE_FIX = "Or cycle the drive's power, which undoes the changes, and delete"

_MAX_FAILURES = 3  # a drive that has gone silent would otherwise time out on each setting
_RELATIVE_TOLERANCE = 1e-4  # drives keep 32-bit floats, and some print few digits


class SettingsJournal:
    """The original values of changed settings. Each is on disk before the change, so it survives a crash."""

    def __init__(self, paths: Sequence[Path] = ()) -> None:
        """With no `paths` it is kept in memory only, which is enough for an emulator."""
        self._paths = paths
        self.serial_number: str | None = None
        self.originals: dict[str, str] = {}  # in the order of their first change
        self.written: dict[str, list[str]] = {}  # for the settings whose new values are known

    @classmethod
    def of(cls, rig: Rig, axis: str) -> "SettingsJournal":
        return cls(drive_files(rig, axis, ".settings") if rig.axes[axis].is_controlled else ())

    @property
    def is_from_crash(self) -> bool:
        return not self.originals and any(path.exists() for path in self._paths)

    @property
    def alternative_fix(self) -> str:
        return f"{_ALTERNATIVE_FIX} {' and '.join(map(str, self._paths))}."

    def load(self) -> None:
        """Read the journal that a crashed run left. Raises DeviceError."""
        for path in (path for path in self._paths if path.exists()):
            try:
                stored = json.loads(path.read_bytes())
                if stored["format"] != FORMAT:
                    raise ValueError(f"it has format {stored['format']}")
                if stored["serial_number"] != self.serial_number:
                    found = f"an earlier run changed the settings of another drive here, {stored['serial_number']}"
                    raise DeviceError(f"{found}. Connect that drive, and run `twinrig stop`. {self.alternative_fix}")
                self.originals, self.written = dict(stored["originals"]), dict(stored["written"])
            except (OSError, ValueError, LookupError, TypeError) as error:
                found = f"an earlier run changed its settings, and their journal cannot be read ({error})"
                raise DeviceError(f"{found}. Use the twinrig that wrote it. {self.alternative_fix}") from error

    def add(self, setting: str, value: str, *new_values: str) -> None:
        """Record a setting's value before a change. Only the first is its original. Raises DeviceError."""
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
        """Run the procedure, and record each `Remember` that it yields."""
        response = None
        while True:
            try:
                request = procedure.send(response)
            except StopIteration as finished:
                result: Result = finished.value
                return result
            if isinstance(request, Remember):
                self.add(request.setting, request.value, *request.written)
                response = None
            else:
                response = yield request


def _is_same(one: str, other: str) -> bool:
    if one.isdecimal() and other.isdecimal():
        return int(one) == int(other)
    try:
        first, second = (
            float(int(text, 16)) if text.lower().startswith("0x") else float(text) for text in (one, other)
        )
    except ValueError:
        booleans = {"true": "1", "false": "0"}
        return booleans.get(one.lower(), one.lower()) == booleans.get(other.lower(), other.lower())
    return math.isclose(first, second, rel_tol=_RELATIVE_TOLERANCE) or (math.isnan(first) and math.isnan(second))


class Parameters:
    """The procedures that write, read and restore one drive's parameters."""

    def __init__(self, axis: Driver, journal: SettingsJournal) -> None:
        self._axis, self._journal = axis, journal
        self._configured = dict(axis.configure)

    def write(self, name: str, value: str) -> Procedure[None]:
        original = self._journal.originals.get(name) or (yield from self._axis.read_parameter(name))
        self._journal.add(name, original, value)
        yield from self._write_and_verify(name, value)
        self._configured[name] = value

    def configure(self) -> Procedure[None]:
        """Write the rig's `configure:` values, and any that the test has set. A reboot undoes them."""
        for name, value in list(self._configured.items()):
            yield from self.write(name, value)

    def snapshot(self) -> Procedure[dict[str, str]]:
        values = {}
        for name in (*self._axis.configure, *self._axis.snapshot):
            values[name] = yield from self._axis.read_parameter(name)
        return values

    def restore(self, *, is_from_crash: bool = False) -> Procedure[list[str]]:
        """Restore the settings, last change first. If the drive refuses one, the others are still restored."""
        failures, restored = [], []
        for name, value in reversed(self._journal.originals.items()):
            try:
                restored += yield from self._restore_one(name, value, is_from_crash)
            except (DeviceError, ConfigError) as error:
                failures.append(str(error) if isinstance(error, DeviceError) else f"{name} {error}")
            if len(failures) == _MAX_FAILURES:
                break
        if failures:
            raise DeviceError(" ".join(failures))
        self._journal.clear()
        return restored

    def restore_after_crash(self) -> Procedure[list[str]]:
        """Undo the changes of a run that crashed, and return what was done with each setting."""
        self._journal.load()
        try:
            return (yield from self.restore(is_from_crash=True))
        except DeviceError as error:
            self._journal.originals = {}  # they stay on disk
            found = f"an earlier run changed its settings, and they cannot be restored: {error}"
            raise DeviceError(
                f"{found} Run `twinrig stop` with that run's rig. {self._journal.alternative_fix}"
            ) from error

    def _restore_one(self, name: str, original: str, is_from_crash: bool) -> Procedure[list[str]]:
        if written := self._journal.written.get(name):
            found = yield from self._axis.read_setting(name)
            if found == original:  # as after a reboot, or a write that the drive refused
                return []
            # Someone may have lowered a limit since the crash, and the old value would raise it.
            if is_from_crash and not any(_is_same(found, value) for value in (original, *written)):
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
