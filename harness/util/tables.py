"""Tables and progress bars, laid out by rich and returned as plain text."""

from collections.abc import Sequence

from rich.console import Console, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from twinrig.util.text import without_controls

_UNLIMITED_WIDTH = 10**6  # output may be redirected, so it is never wrapped or cut to the terminal's width


def aligned(rows: Sequence[Sequence[str]], indent: int = 2) -> list[str]:
    """Return one line for each row, with the cells in left-aligned columns."""
    return [(" " * indent + line).rstrip() for line in render_table(Table.grid(padding=(0, 2)), rows)]


def render_table(table: Table, rows: Sequence[Sequence[str]]) -> list[str]:
    """Add rows to a table and return its lines. Cells are literal text, never rich markup."""
    for row in rows:
        table.add_row(*(Text(without_controls(cell)) for cell in row))
    return _render(table) if rows else []


def progress_bar(fraction: float, width: int = 20) -> str:
    """Return a bar in brackets, in characters that stderr can encode."""
    bar = "".join(_render(ProgressBar(total=1.0, completed=fraction, width=width)))
    return f"[{bar:{width}}]"


def _render(renderable: RenderableType) -> list[str]:
    console = Console(stderr=True, width=_UNLIMITED_WIDTH, height=1, color_system=None, force_terminal=False)
    return ["".join(segment.text for segment in line) for line in console.render_lines(renderable, pad=False)]
