"""The sole use of a folder, for as long as a map or a tuning works in it.

Writes a scenario that a study has made, with the files that it names.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from twinrig.config.document import Document
from twinrig.config.yaml_tree import Scalar
from twinrig.schema.scenario import scenario_from
from twinrig.util.documents import file_stem, write_file
from twinrig.util.errors import Blocked, FileError
from twinrig.util.locks import try_lock

UNFINISHED = "unfinished"
_TASKS = "[0-9a-f]" * 64 + ".npz"


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[Path]:
    """Gives the place for finished tasks, which stay if the work is cut short. Raises FileError or Blocked."""
    unfinished = folder / UNFINISHED
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            if not try_lock(descriptor):
                raise Blocked(f"another study is at work in {folder}. Wait for it, or give --out another folder.")
            unfinished.mkdir(exist_ok=True)
        except OSError as error:
            raise FileError(f"{folder}: cannot be written: {error.strerror}. Give --out another folder.") from error
        yield unfinished
        for path in [*unfinished.glob(_TASKS), *unfinished.glob(f".{_TASKS}.*.draft")]:
            path.unlink()
        with contextlib.suppress(OSError):  # what else is there is somebody's own
            unfinished.rmdir()


def write_scenario(scenario: Document, folder: Path, **keys: str) -> str:
    """`keys` replace its own, and include its `name`. Returns the name of its file."""
    scenario.tree |= {key: Scalar(text) for key, text in keys.items()}
    scenario_from(scenario)  # which notes the files that it names
    stem = file_stem(keys["name"]) + ".scenario"
    for file, content in scenario.packed(stem).items():
        write_file(folder / file, content)
    return f"{stem}.yaml"
