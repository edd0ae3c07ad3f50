"""Every driver and emulator, checked against bytes from the vendors' own encoders.

Each file `NAME.json` has a module `vectors_NAME.py`. Its `check(vector)` tests the vector in both directions, or
returns False if twinrig does not use that message.
"""

import json
import os
import runpy
from functools import cache
from pathlib import Path

import pytest

HERE = Path(__file__).parent
FOLDER = Path(os.environ.get("TWINRIG_VECTORS") or HERE / "vectors")
FILES = {path.stem: json.loads(path.read_text(encoding="utf-8"))["vectors"] for path in sorted(FOLDER.glob("*.json"))}


@cache
def checker(protocol):
    return runpy.run_path(str(HERE / f"vectors_{protocol}.py"))["check"]


def test_there_are_vectors():
    assert FILES, f"{FOLDER} has no vector files"


@pytest.mark.parametrize("protocol", FILES)
def test_vectors(protocol, capsys):
    failures, passed_over = [], []
    for vector in FILES[protocol]:
        try:
            if not checker(protocol)(vector):
                passed_over.append(vector)
        except AssertionError as error:
            failures.append(f"{vector['name']}: {error}")
    with capsys.disabled():
        unused = sorted({f"{vector['dialect']} {vector['message']}" for vector in passed_over})
        checked = len(FILES[protocol]) - len(passed_over)
        print(f"\n{protocol}: {checked} vectors checked; passed over, as not used: {', '.join(unused) or 'none'}")
    assert not failures, "\n".join(failures)
    assert checked
