"""Descriptions of a run's frames in words, made by passing each frame through the driver's own decoders."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from twinrig.config.units import show
from twinrig.graph.axis.gearing import SLOW
from twinrig.graph.axis.wiring import wire_decoders
from twinrig.loop.axis import DRIVE_LIMITS, MEASURED, SETPOINT, Mode, State
from twinrig.loop.io.frames import NO_INDEX, Flag, Frame, FrameClass, Message, Queue
from twinrig.loop.layout import Phase
from twinrig.loop.program import Program
from twinrig.schema.rig import Rig

_SENT = SETPOINT | DRIVE_LIMITS
_PERIOD_NS = 100_000
_PERTURBED_ZERO = 1e-300  # anything smaller is a zero that `_fields_written` perturbed
_ROLE_DESCRIPTIONS = {"other": "of no axis on this rig", "poll": "poll", "query": "query", "setup": "set-up"}


class Decoder:
    """The decoders of one axis. Frames must be passed in order, since a protocol may have state."""

    def __init__(self, rig: Rig, name: str) -> None:
        self._name, self._axis = name, rig.axes[name]
        program = Program(period_ns=_PERIOD_NS)
        self._queues = {"command": program.queue(1), "feedback": program.queue(1)}
        self._number = wire_decoders(program, rig, name, self._queues["command"], self._queues["feedback"]).number
        self._instance = program.build(phase=Phase.RUNNING, start_tick=0)

    def read(self, frame: Mapping[str, Any]) -> list[str]:
        """Return the commands or feedback for this axis in a frame, which is a row of the frame log."""
        is_command = frame["direction"] == "command"
        prefix = f"{self._name}:{'wire' if is_command else 'drive'}."
        # A decoder may calculate a rate of change, so its clock must follow the frames' times.
        self._instance.header.tick = round(frame["rig_time"] * 1e9 / _PERIOD_NS) - 1
        always_written = self._fields_written(prefix, None)  # some decoders write a value in every tick
        before = self._values(prefix)
        written = self._fields_written(prefix, frame)
        written -= {
            field for field, value in self._values(prefix).items() if field in always_written and value == before[field]
        }
        return list(self._commands(written) if is_command else self._feedback(written))

    def _values(self, prefix: str) -> dict[str, float]:
        rows = self._instance.compiled.rows
        return {row.removeprefix(prefix): self._instance[row] for row in rows if row.startswith(prefix)}

    def _fields_written(self, prefix: str, frame: Mapping[str, Any] | None) -> set[str]:
        """Run one tick, and return the fields that the decoder wrote.

        Writing an unchanged value would go unnoticed, so each value is first perturbed by one bit.
        """
        for field, value in self._values(prefix).items():
            if field in _SENT or field in MEASURED:
                self._instance[prefix + field] = math.nextafter(value, math.inf)
        before = self._values(prefix)
        self._tick(frame)
        return {
            field for field, value in self._values(prefix).items() if value != before[field] and not math.isnan(value)
        }

    def _tick(self, frame: Mapping[str, Any] | None) -> None:
        instance = self._instance
        for direction, queue in self._queues.items():
            instance.view(queue, Queue).count = bool(frame and frame["direction"] == direction)
        if frame:
            record = instance.array(self._queues[frame["direction"]], Frame.dtype, (), Queue.dtype.itemsize)
            Message(frame["id"], frame["data"], sum(flag for flag in Flag if frame[flag.name.lower()])).fill(record)
            record["role"], record["fault"] = FrameClass[frame["role"].upper()], NO_INDEX
            record["axis"] = self._number if frame["axis"] == self._name else NO_INDEX
            record["time_ns"] = instance.header.tick * instance.header.period_ns
        instance.run(1)
        instance.rows.take()

    def _commands(self, written: set[str]) -> Iterator[str]:
        instance, name = self._instance, self._name
        if "enabled" in written:
            yield "enable" if instance[f"{name}:wire.enabled"] else "disable"
        mode = Mode(int(instance[f"{name}:wire.mode"])).name.lower()
        if "mode" in written:
            yield f"{mode} mode"
        for field, unit in _SENT.items():
            is_idle = field in SETPOINT and field != mode and abs(instance[f"{name}:wire.{field}"]) < _PERTURBED_ZERO
            if field in written and not (is_idle and mode in written):
                yield self._describe(f"{name}.sent.{field}", unit)

    def _feedback(self, written: set[str]) -> Iterator[str]:
        instance, name = self._instance, self._name
        if written & {"status_time", "state", "error"}:
            error = int(instance[f"{name}.error"])
            yield State(int(instance[f"{name}.state"])).name.lower()
            yield f"error {self._axis.describe_error(error)}" if error else "no error"
        for field, unit in MEASURED.items():
            if (f"{field}_time" if field in SLOW else field) in written:
                yield self._describe(f"{name}.{field}", unit)

    def _describe(self, row: str, unit: str) -> str:
        value, unit = self._instance[row], self._axis.unit(unit)
        return (
            f"{row.rpartition('.')[2].replace('_', ' ')} {show(0.0 if abs(value) < _PERTURBED_ZERO else value, unit)}"
        )


def describe_frame(frame: Mapping[str, Any], decoders: Mapping[str, Decoder]) -> str:
    """Describe a frame in words, given the decoders of the axes on its link."""
    by_axis = {axis: items for axis, decoder in decoders.items() if (items := decoder.read(frame))}
    meaning = "; ".join(f"{axis}: {', '.join(items)}" for axis, items in by_axis.items())
    if frame["role"] == "stop":
        return f"stop. {meaning}".strip()
    is_unclaimed = frame["direction"] == "feedback" and frame["role"] == "other"
    return meaning or (
        "no value that a driver reads" if is_unclaimed else _ROLE_DESCRIPTIONS.get(frame["role"], frame["role"])
    )
