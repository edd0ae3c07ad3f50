"""A panel of lines that a background thread redraws in place on the terminal.

The terminal may block at any time, as after Ctrl-S, and that must never delay a motor's stop. So while the panel is
shown, only its own thread writes to the terminal, and other threads' output reaches it through a queue.

The panel is drawn below the cursor, which is then moved back. Output from other processes, such as the warning of
an unconfirmed stop, therefore appears above it. `rich.live.Live` erases upwards, and would overwrite that output.
"""

import contextlib
import os
import queue
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO, cast

from rich.cells import cell_len, set_cell_size

from twinrig.util.text import without_controls

REDRAW_PERIOD_S = 0.1
FIRST_DRAW_DELAY_S = 0.3  # so that quick work finishes before anything is drawn
_DEFAULT_SIZE = (80, 24)
_DOWN, _SAVE, _RESTORE, _ERASE_BELOW, _ERASE_LINE = "\x1bD", "\x1b7", "\x1b8", "\x1b[J", "\x1b[K"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"


def can_redraw() -> bool:
    """Whether stderr is a terminal that supports redrawing, with this process in the foreground.

    A background job would draw over the prompt, or be suspended for writing.
    """
    if not (sys.stderr and sys.stderr.isatty()) or os.environ.get("TERM") in ("dumb", "unknown"):
        return False
    try:
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    except OSError:  # a terminal, but not this process's controlling terminal
        return True


def would_block() -> bool:
    """Whether a write to stderr would block, as after Ctrl-S or on a pipe that nobody reads."""
    try:
        return not select.select([], [sys.stderr], [], 0)[1]
    except (OSError, TypeError, ValueError):  # stderr has no file descriptor
        return False


def fit_to_terminal(lines: Sequence[str]) -> list[str]:
    """Crop lines to the terminal's width and height, and remove control characters."""
    try:
        size: Sequence[int] = os.get_terminal_size(sys.stderr.fileno())
    except OSError:
        size = _DEFAULT_SIZE
    columns, rows = (reported or default for reported, default in zip(size, _DEFAULT_SIZE, strict=True))
    return [_crop(without_controls(line).rstrip(), columns - 1) for line in lines[: max(rows - 2, 1)]]


def _crop(line: str, width: int) -> str:
    """Crop a line between words, because the first digits of a number would read as another number."""
    if cell_len(line) <= width:
        return line
    whole_words = set_cell_size(line, max(width - 1, 0)).rpartition(" ")[0].rstrip()
    return f"{whole_words} >"[:width]


class _QueuedStream:
    """A replacement for stdout or stderr that queues text for the panel's thread, and so never blocks."""

    def __init__(self, stream: TextIO, panel: "_Panel") -> None:
        self._stream, self._panel = stream, panel

    def write(self, text: str) -> int:
        # click tests whether a stream is binary by writing bytes to it, which the real stream must refuse.
        is_queued = isinstance(text, str) and self._panel.enqueue(self._stream, text)
        return len(text) if is_queued else self._stream.write(text)

    def flush(self) -> None:
        pass  # the panel's thread writes without buffering

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Panel(threading.Thread):
    """The thread that draws the panel, and prints queued messages above it."""

    def __init__(self, read_lines: Callable[[], Sequence[str]]) -> None:
        super().__init__(name="twinrig view", daemon=True)
        self._read_lines, self._terminal = read_lines, sys.stderr
        self._messages: queue.SimpleQueue[tuple[TextIO, str] | None] = queue.SimpleQueue()
        self._lock, self._is_open, self._is_drawn = threading.RLock(), True, False

    def enqueue(self, stream: TextIO, text: str) -> bool:
        """Queue a message. Return False if the panel is closed, or in a forked child, where its thread is gone."""
        if not self.is_alive():
            return False
        with self._lock:
            if self._is_open:
                self._messages.put((stream, text))
            return self._is_open

    def close(self) -> None:
        """Wait until the queued messages are printed and the panel is erased."""
        with self._lock:
            self._is_open = False
            self._messages.put(None)
        self.join()

    def run(self) -> None:
        due_s = time.monotonic() + FIRST_DRAW_DELAY_S
        while True:
            with contextlib.suppress(queue.Empty):
                message = self._messages.get(timeout=max(due_s - time.monotonic(), 0.0))
                self._erase()
                if message is None:
                    return
                _write(*message)
            if time.monotonic() >= due_s:
                self._draw()
                due_s = time.monotonic() + REDRAW_PERIOD_S

    def _draw(self) -> None:
        if not can_redraw():
            return
        try:
            lines = fit_to_terminal(self._read_lines())
        except Exception as error:  # this thread must keep running, because it also prints the messages
            lines = fit_to_terminal([f"the view failed: {error!r}"])
        make_room = _DOWN * len(lines) + f"\x1b[{len(lines)}A"  # scrolls if necessary, and keeps the column
        body = "".join(f"\r\n{_ERASE_LINE}{line}" for line in lines)
        _write(self._terminal, make_room + _SAVE + _NO_WRAP + body + _ERASE_BELOW + _WRAP + _RESTORE)
        self._is_drawn = True

    def _erase(self) -> None:
        if self._is_drawn and can_redraw():
            _write(self._terminal, _ERASE_BELOW)
        self._is_drawn = False


def _write(stream: TextIO, text: str) -> None:
    """Write directly to the descriptor, so that a blocked terminal does not keep the stream's buffer locked."""
    remaining = text.encode(stream.encoding, "replace")
    with contextlib.suppress(OSError, ValueError):
        while remaining:
            remaining = remaining[os.write(stream.fileno(), remaining) :]


@contextlib.contextmanager
def live_lines(read_lines: Callable[[], Sequence[str]]) -> Iterator[None]:
    """Show a panel for the duration of the block. `read_lines` is called in another thread, and only on a terminal."""
    if not can_redraw():
        yield
        return
    panel = _Panel(read_lines)
    panel.start()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(panel.close)
        for stream, redirect in ((sys.stderr, contextlib.redirect_stderr), (sys.stdout, contextlib.redirect_stdout)):
            if stream and stream.isatty():
                cleanup.enter_context(redirect(cast(TextIO, _QueuedStream(stream, panel))))
        yield
