"""A study's output folder: its lock, its checkpoints, and the scenarios that the study writes there."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from twinrig.config.document import Document
from twinrig.config.yaml_tree import Scalar
from twinrig.schema.scenario import scenario_from
from twinrig.util.documents import file_stem, write_file
from twinrig.util.errors import Blocked, FileError

_LOCK_FILE, _CHECKPOINT_FOLDER = ".lock", "unfinished"
_CHECKPOINT_PATTERN = "[0-9a-f]" * 64 + ".npz"


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[Path]:
    """Lock the folder, and yield the subfolder for checkpoints. Raises FileError or Blocked.

    The checkpoints are deleted when the study completes. If it is interrupted, they stay so that it can resume.
    """
    checkpoints = folder / _CHECKPOINT_FOLDER
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(folder / _LOCK_FILE, blocking=False))
            checkpoints.mkdir(exist_ok=True)
        except filelock.Timeout:
            raise Blocked(f"another study is running in {folder}. Wait for it, or give --out another folder.") from None
        except OSError as error:
            raise FileError(f"{folder}: cannot be written: {error.strerror}. Give --out another folder.") from error
        yield checkpoints
        for path in [*checkpoints.glob(_CHECKPOINT_PATTERN), *checkpoints.glob(f".{_CHECKPOINT_PATTERN}.*.draft")]:
            path.unlink()
        with contextlib.suppress(OSError):  # any other file in it belongs to the user
            checkpoints.rmdir()


def write_scenario(scenario: Document, folder: Path, **keys: str) -> str:
    """Write a scenario and the files that it refers to, and return its file name.

    `keys` replace the scenario's own, and must include `name`.
    """
    scenario.tree |= {key: Scalar(text) for key, text in keys.items()}
    scenario_from(scenario)  # loading it finds the files that it refers to
    stem = file_stem(keys["name"]) + ".scenario"
    for file, content in scenario.packed(stem).items():
        write_file(folder / file, content)
    return f"{stem}.yaml"
