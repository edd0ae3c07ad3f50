"""Asks pytest which tests some files, folders and node ids stand for."""

import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from twinrig.bench.options import Options
from twinrig.files.errors import FileError
from twinrig.nightly.dispatch import Dispatch
from twinrig.nightly.errand import Errand

_TIMEOUT_S = 600.0


def collect_nodes(targets: Sequence[str], options: Options, folder: Path) -> tuple[list[str], list[str]]:
    """Those selected, and those deselected. In a process of its own, since it runs their code. Raises FileError."""
    with tempfile.TemporaryDirectory(prefix="twinrig-") as scratch:
        errand = Errand("collect", options, list(dict.fromkeys(targets)), Path(scratch, "answer"))
        ended = Dispatch(folder, threading.Event()).send(errand, Path(scratch, "output"), _TIMEOUT_S)
        if ended.answer is None or not ended.answer["is_whole"]:
            raise FileError(f"pytest could not collect this campaign's tests:\n{ended.output}")
    return list(ended.answer["nodes"]), list(ended.answer["deselected"])
