"""Runs set-up procedures on the rig's clock, and passes their frames through the tick's queues."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Generic

from twinrig.graph.pipeline import GraphIndex
from twinrig.loop.instance import Instance
from twinrig.loop.io.frames import Direction, Message
from twinrig.loop.procedure import DeviceError, Expect, Listen, Procedure, Request, Result, Send, Until, Wait

_PENDING = object()
_ROUND_TRIP_TICKS = 3  # added to every time-out: for the request to leave, and the reply to be read and decoded


@dataclass(eq=False)
class Task(Generic[Result]):
    """A procedure that has been started."""

    procedure: Procedure[Result]
    axis: str | None
    done: bool = False
    result: Result = field(init=False)  # once it is done without an error
    error: str | None = None
    request: Request | None = None  # the one that it waits on
    requested_at_s: float = 0.0
    received: list[Message] = field(default_factory=list)


class ProcedureScheduler:
    """`scheduler[row]` is that row's value between two ticks, as of the last poll."""

    def __init__(self, instance: Instance, parts: GraphIndex) -> None:
        self.instance, self.parts = instance, parts
        self.frames_seen = 0
        self.now_s = 0.0
        self._tasks: deque[Task[Any]] = deque()  # any thread may add to it
        self._values = instance.snapshot()

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def __getitem__(self, row: str) -> float:
        return float(self._values[self.instance.compiled.rows[row]])

    def add(self, procedure: Procedure[Result], axis: str | None = None) -> Task[Result]:
        task = Task(procedure, axis)
        self._tasks.append(task)
        return task

    def cancel_all(self, reason: str) -> None:
        while self._tasks:
            task = self._tasks.popleft()
            task.procedure.close()
            task.error, task.done = reason, True

    def poll(self) -> None:
        """Resume each procedure whose request is complete."""
        # The time is read first, so that a request cannot time out on a reply that has already arrived.
        self.now_s, self._values = self.instance.now_s, self.instance.snapshot()
        if not self._tasks:
            self.frames_seen = self.instance.frames.written
            return
        frames = self.instance.frames.since(self.frames_seen)
        self.frames_seen += len(frames)
        feedback = frames[frames["direction"] == Direction.FEEDBACK]
        for task in list(self._tasks):
            if task.axis and isinstance(task.request, Expect | Listen):
                on_link = feedback[feedback["link"] == self.parts.link_of(task.axis).number]
                task.received += [Message.from_frame(f) for f in on_link if f["time_ns"] / 1e9 > task.requested_at_s]
            self._resume(task)
            if task.done:
                self._tasks.remove(task)

    def _resume(self, task: Task[Any]) -> None:
        while (response := self._serve_request(task)) is not _PENDING:
            try:
                task.request = task.procedure.send(response)
            except StopIteration as finished:
                task.result, task.done = finished.value, True
                return
            except DeviceError as error:
                task.error, task.done = f"{task.axis}: {error}" if task.axis else str(error), True
                return
            task.requested_at_s, task.received = self.now_s, []

    def _serve_request(self, task: Task[Any]) -> object:
        """Return the value with which the procedure resumes, or _PENDING."""
        waited_s = self.now_s - task.requested_at_s + 1e-9
        round_trip_s = _ROUND_TRIP_TICKS * self.instance.period_s
        match task.request:
            case Send(message):
                assert task.axis
                number = self.parts.axis_names.index(task.axis)
                self.instance.request_frame(self.parts.link_of(task.axis).fresh, message, number)
            case Expect(matches, timeout_s):
                received, task.received = task.received, []
                return next(filter(matches, received), _PENDING if waited_s < timeout_s + round_trip_s else None)
            case Listen(duration_s):
                return task.received if waited_s >= duration_s else _PENDING
            case Wait(duration_s):
                return None if waited_s >= duration_s else _PENDING
            case Until(condition, timeout_s):
                return True if condition() else _PENDING if waited_s < timeout_s + round_trip_s else False
        return None
