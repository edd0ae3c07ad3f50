"""Says what each of a run's frames meant, by showing them one at a time to the driver's own decoders."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from twinrig.bench.assembly.axes import AxisWiring
from twinrig.files.rig import Rig
from twinrig.files.units import show
from twinrig.loop.axis import DRIVE_LIMITS, MEASURED, SETPOINT, Mode, State
from twinrig.loop.frames import FRAME, NOBODY, QUEUE, Flag, Message, Role
from twinrig.loop.layout import Phase
from twinrig.loop.program import Program

_SLOW = ("temperature", "bus_voltage")
_SENT = SETPOINT | DRIVE_LIMITS
_SILENT_ROLES = {"other": "of no axis on this rig", "poll": "poll", "query": "query", "setup": "set-up"}


class Decoder:
    """For one axis. It must see frames in their order, since a protocol may have a state."""

    def __init__(self, rig: Rig, name: str) -> None:
        self._name, self._axis = name, rig.axes[name].model_copy(update={"truth": None})
        program = Program(period_ns=1_000_000)
        wiring = AxisWiring(program, dataclasses.replace(rig, axes={**rig.axes, name: self._axis}), name)
        self._queues = {"command": program.queue(1), "feedback": program.queue(1)}
        wiring.note_sent(self._queues["command"], Mode.IMPEDANCE)
        wiring.decode(self._queues["feedback"])
        self._number = wiring.number
        self._machine = program.build(phase=Phase.RUNNING, start_tick=0)

    def read(self, frame: Mapping[str, Any]) -> list[str]:
        """What the frame told of this axis. `frame` is a row of the frame log."""
        machine, is_command = self._machine, frame["direction"] == "command"
        prefix = f"{self._name}:{'wire' if is_command else 'drive'}."
        rows = [row for row in machine.blueprint.rows if row.startswith(prefix)]
        # A value that a frame repeats looks untouched. So each is first moved by one bit, which a write undoes.
        for row in (prefix + field for field in (_SENT if is_command else MEASURED) if prefix + field in rows):
            machine[row] = math.nextafter(machine[row], math.inf)
        before = {row: machine[row] for row in rows}
        self._show(frame)
        written = {
            row.removeprefix(prefix) for row in rows if machine[row] != before[row] and machine[row] == machine[row]
        }
        return list(self._commands(written) if is_command else self._feedback(written))

    def _show(self, frame: Mapping[str, Any]) -> None:
        machine = self._machine
        for direction, queue in self._queues.items():
            machine.view(queue, QUEUE)["count"] = direction == frame["direction"]
        record = machine.view(self._queues[frame["direction"]], FRAME, (), QUEUE.itemsize)
        Message(frame["id"], frame["data"], sum(flag for flag in Flag if frame[flag.name.lower()])).fill(record)
        record["role"], record["fault"] = Role[frame["role"].upper()], NOBODY
        record["axis"] = self._number if frame["axis"] == self._name else NOBODY
        record["time_ns"] = int(machine.header["tick"]) * int(machine.header["period_ns"])
        machine.run(1)
        machine.rows.take()

    def _commands(self, written: set[str]) -> Iterator[str]:
        machine, name = self._machine, self._name
        if "enabled" in written:
            yield "enable" if machine[f"{name}:wire.enabled"] else "disable"
        if "mode" in written:
            yield f"{Mode(int(machine[f'{name}:wire.mode'])).name.lower()} mode"
        yield from (self._value(f"{name}.sent.{field}", unit) for field, unit in _SENT.items() if field in written)

    def _feedback(self, written: set[str]) -> Iterator[str]:
        machine, name = self._machine, self._name
        if written & {"status_time", "state", "error"}:
            error = int(machine[f"{name}.error"])
            yield State(int(machine[f"{name}.state"])).name.lower()
            yield f"error {self._axis.describe_error(error)}" if error else "no error"
        for field, unit in MEASURED.items():
            if (f"{field}_time" if field in _SLOW else field) in written:
                yield self._value(f"{name}.{field}", unit)

    def _value(self, row: str, unit: str) -> str:
        value = self._machine[row]
        return f"{row.rpartition('.')[2].replace('_', ' ')} {show(0.0 if abs(value) < 1e-300 else value, unit)}"


def meaning_of(frame: Mapping[str, Any], decoders: Mapping[str, Decoder]) -> str:
    """`decoders` are those of the axes on the frame's link."""
    told = {axis: words for axis, decoder in decoders.items() if (words := decoder.read(frame))}
    meaning = "; ".join(f"{axis}: {', '.join(words)}" for axis, words in told.items())
    if frame["role"] == "stop":
        return f"stop. {meaning}".strip()
    is_for_anyone = frame["direction"] == "feedback" and frame["role"] == "other"
    return meaning or (
        "no value that a driver reads" if is_for_anyone else _SILENT_ROLES.get(frame["role"], frame["role"])
    )
