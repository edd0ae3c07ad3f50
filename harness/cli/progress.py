"""The progress of a long command, on a terminal and in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

from twinrig.cli.output import print_message, status_line
from twinrig.cli.terminal import can_redraw, would_block

FIRST_LINE_AFTER_S = 5.0  # so that quick work prints nothing
_MIN_INTERVAL_S, _MAX_INTERVAL_S = 10.0, 60.0
_INTERVAL_FRACTION = 0.1  # of the time so far


def occasional_lines(clock_s: Callable[[], float] = time.monotonic) -> Callable[[str], None]:
    """Return a function that prints its text on stderr, unless it has printed one recently."""
    started_s = clock_s()
    due_s = started_s + FIRST_LINE_AFTER_S

    def update(text: str) -> None:
        nonlocal due_s
        if (now_s := clock_s()) >= due_s and not would_block():
            print_message(text)
            due_s = now_s + min(max(_INTERVAL_FRACTION * (now_s - started_s), _MIN_INTERVAL_S), _MAX_INTERVAL_S)

    return update


@contextlib.contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Yield a function that rewrites one line on a terminal, and anywhere else prints a line now and then."""
    with status_line() as rewrite:
        append = occasional_lines()
        yield lambda text: rewrite(text) if can_redraw() else append(text)
