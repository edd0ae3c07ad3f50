"""A drive's own parameters: set for a run, kept on record, and put back afterwards."""

import math

from twinrig.bench.journal import SettingsJournal
from twinrig.files.driver import Driver
from twinrig.files.errors import Problem
from twinrig.loop.procedure import Procedure, Refusal

_MOST_REFUSALS = 3  # a drive that has gone silent would otherwise time out on each setting
_SAME = 1e-4  # drives keep 32-bit floats, and some print few digits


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
            except (Refusal, Problem) as refusal:
                refusals.append(str(refusal) if isinstance(refusal, Refusal) else f"{name} {refusal}")
            if len(refusals) == _MOST_REFUSALS:
                break
        if refusals:
            raise Refusal(" ".join(refusals))
        self._journal.clear()
        return restored

    def restore_left_over(self) -> Procedure[list[str]]:
        """Undo what a run that crashed had changed, and say what was done with each setting."""
        self._journal.load()
        try:
            return (yield from self.restore(is_left_over=True))
        except Refusal as refusal:
            self._journal.originals = {}  # they stay on disk
            found = f"an earlier run changed its settings, and they cannot be restored: {refusal}"
            raise Refusal(f"{found} Run `twinrig stop` with that run's rig. {self._journal.way_out}") from refusal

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
            raise Refusal(f"its parameter {name} was set to {value}, but reads {found}. Give a value that it accepts.")
