"""A few lines that are rewritten in place on a terminal, by a thread that nothing waits for until they are taken down.

The lines are drawn below the cursor, which is then put back. So whatever another process prints lands above them, and
is never drawn over.
"""

import contextlib
import os
import queue
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

from twinrig.util.text import without_controls

_FRAME_S, _FIRST_FRAME_S = 0.1, 0.3  # quick work is over before anything is drawn
_USUAL_SIZE = (80, 24)
_DOWN, _SAVE, _RESTORE, _ERASE_BELOW, _ERASE_LINE = "\x1bD", "\x1b7", "\x1b8", "\x1b[J", "\x1b[K"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"


def can_redraw() -> bool:
    """On stderr. A job in the background would draw over the prompt, or be stopped for trying."""
    if not (sys.stderr and sys.stderr.isatty()) or os.environ.get("TERM") in ("dumb", "unknown"):
        return False
    try:
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    except OSError:  # it is a terminal, but not the one that controls this process
        return True


def is_held() -> bool:
    """Whether a write to stderr would block, as after Ctrl-S or on a pipe that nobody reads."""
    try:
        return not select.select([], [sys.stderr], [], 0)[1]
    except (OSError, TypeError, ValueError):  # it is no file
        return False


def fitted(lines: Sequence[str]) -> list[str]:
    """To the terminal's size, and with no control characters."""
    try:
        size: Sequence[int] = os.get_terminal_size(sys.stderr.fileno())
    except OSError:
        size = _USUAL_SIZE
    columns, rows = (given or usual for given, usual in zip(size, _USUAL_SIZE, strict=True))
    return [_cut(without_controls(line).rstrip(), columns - 1) for line in lines[: max(rows - 2, 1)]]


def _cut(line: str, width: int) -> str:
    """Between words, since the first digits of a number read as another number."""
    return line if len(line) <= width else f"{line[: max(width - 1, 0)].rpartition(' ')[0].rstrip()} >"[:width]


class _Diverted:
    """Stands in for a stream, so that a terminal which is held up holds up no thread that prints."""

    def __init__(self, stream: TextIO, panel: "_Panel") -> None:
        self._stream, self._panel = stream, panel

    def write(self, text: str) -> int:
        """click finds out whether a stream is binary by writing bytes to it, which the stream itself must refuse."""
        is_passed_on = isinstance(text, str) and self._panel.pass_on(self._stream, text)
        return len(text) if is_passed_on else self._stream.write(text)

    def flush(self) -> None:
        pass  # a terminal's stream is flushed at each line's end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Panel(threading.Thread):
    def __init__(self, read_lines: Callable[[], Sequence[str]]) -> None:
        super().__init__(name="twinrig view", daemon=True)
        self._read_lines, self._terminal = read_lines, sys.stderr
        self._messages: queue.SimpleQueue[tuple[TextIO, str] | None] = queue.SimpleQueue()
        self._door, self._is_open, self._is_drawn = threading.RLock(), True, False

    def pass_on(self, stream: TextIO, text: str) -> bool:
        """False once the panel has been taken down, and in a forked child, which has no such thread."""
        if not self.is_alive():
            return False
        with self._door:
            if self._is_open:
                self._messages.put((stream, text))
            return self._is_open

    def take_down(self) -> None:
        with self._door:
            self._is_open = False
            self._messages.put(None)
        self.join()

    def run(self) -> None:
        due_s = time.monotonic() + _FIRST_FRAME_S
        while True:
            with contextlib.suppress(queue.Empty):
                message = self._messages.get(timeout=max(due_s - time.monotonic(), 0.0))
                self._erase()
                if message is None:
                    return
                _write(*message)
            if time.monotonic() >= due_s:
                self._draw()
                due_s = time.monotonic() + _FRAME_S

    def _draw(self) -> None:
        if not can_redraw():
            return
        try:
            lines = fitted(self._read_lines())
        except Exception as error:  # this thread must live, since messages go through it
            lines = fitted([f"the view failed: {error!r}"])
        room = _DOWN * len(lines) + f"\x1b[{len(lines)}A"  # scrolls if need be, and keeps the column
        body = "".join(f"\r\n{_ERASE_LINE}{line}" for line in lines)
        _write(self._terminal, room + _SAVE + _NO_WRAP + body + _ERASE_BELOW + _WRAP + _RESTORE)
        self._is_drawn = True

    def _erase(self) -> None:
        if self._is_drawn and can_redraw():
            _write(self._terminal, _ERASE_BELOW)
        self._is_drawn = False


def _write(stream: TextIO, text: str) -> None:
    """Past the stream's buffer, so that its lock is not held while the terminal is."""
    left = text.encode(stream.encoding, "replace")
    with contextlib.suppress(OSError, ValueError):
        while left:
            left = left[os.write(stream.fileno(), left) :]


@contextlib.contextmanager
def live_lines(read_lines: Callable[[], Sequence[str]]) -> Iterator[None]:
    """`read_lines` is called from another thread, and only on a terminal."""
    if not can_redraw():
        yield
        return
    panel = _Panel(read_lines)
    panel.start()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(panel.take_down)
        for stream, redirect in ((sys.stderr, contextlib.redirect_stderr), (sys.stdout, contextlib.redirect_stdout)):
            if stream and stream.isatty():
                diverted: Any = _Diverted(stream, panel)
                cleanup.enter_context(redirect(diverted))
        yield
