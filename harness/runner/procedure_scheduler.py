"""Carries procedures out through a machine's queues, on the rig's clock."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from twinrig.graph.pipeline import GraphIndex
from twinrig.loop.instance import Instance
from twinrig.loop.io.frames import Direction, Message
from twinrig.loop.procedure import DeviceError, Expect, Listen, Procedure, Request, Send, Until, Wait

_PENDING = object()


@dataclass(eq=False)
class Task:
    procedure: Procedure[Any]
    axis: str | None
    done: bool = False
    result: Any = None
    refusal: str | None = None
    request: Request | None = None
    since_s: float = 0.0
    heard: list[Message] = field(default_factory=list)


class ProcedureScheduler:
    """`pump[row]` is that row as it stood between two ticks, at the last poll."""

    def __init__(self, instance: Instance, parts: GraphIndex) -> None:
        self.instance, self.parts = instance, parts
        self.frames_seen = 0
        self.now_s = 0.0
        self._tasks: deque[Task] = deque()  # any thread may add to it
        self._values = instance.snapshot()

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def __getitem__(self, row: str) -> float:
        return float(self._values[self.instance.compiled.rows[row]])

    def add(self, procedure: Procedure[Any], axis: str | None = None) -> Task:
        task = Task(procedure, axis)
        self._tasks.append(task)
        return task

    def cancel_all(self, why: str) -> None:
        while self._tasks:
            task = self._tasks.popleft()
            task.procedure.close()
            task.refusal, task.done = why, True

    def poll(self) -> None:
        # The time is read first, so that a wait cannot run out on an answer that has already come.
        self.now_s, self._values = self.instance.now_s, self.instance.snapshot()
        if not self._tasks:
            self.frames_seen = self.instance.frames.written
            return
        frames = self.instance.frames.since(self.frames_seen)
        self.frames_seen += len(frames)
        received = frames[frames["direction"] == Direction.FEEDBACK]
        for task in list(self._tasks):
            if task.axis and isinstance(task.request, Expect | Listen):
                mine = received[received["link"] == self.parts.link_of(task.axis).number]
                task.heard += [Message.from_frame(frame) for frame in mine if frame["time_ns"] / 1e9 > task.since_s]
            self._advance(task)
            if task.done:
                self._tasks.remove(task)

    def _advance(self, task: Task) -> None:
        while (answer := self._answer(task)) is not _PENDING:
            try:
                task.request = task.procedure.send(answer)
            except StopIteration as finished:
                task.result, task.done = finished.value, True
                return
            except DeviceError as refusal:
                task.refusal, task.done = f"{task.axis}: {refusal}" if task.axis else str(refusal), True
                return
            task.since_s, task.heard = self.now_s, []

    def _answer(self, task: Task) -> Any:
        waited_s = self.now_s - task.since_s + 1e-9
        match task.request:
            case Send(message):
                assert task.axis
                number = self.parts.axis_names.index(task.axis)
                self.instance.request_frame(self.parts.link_of(task.axis).fresh, message, number)
            case Expect(matches, timeout_s):
                heard, task.heard = task.heard, []
                return next(filter(matches, heard), _PENDING if waited_s < self._at_least_a_reply(timeout_s) else None)
            case Listen(duration_s):
                return task.heard if waited_s >= duration_s else _PENDING
            case Wait(duration_s):
                return None if waited_s >= duration_s else _PENDING
            case Until(holds, timeout_s):
                return True if holds() else _PENDING if waited_s < self._at_least_a_reply(timeout_s) else False
        return None

    def _at_least_a_reply(self, timeout_s: float) -> float:
        return timeout_s + 3 * self.instance.period_s
