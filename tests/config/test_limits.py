"""Each limit matches the manual. Input at the limit is read, and larger input is refused using little memory."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from support.excess import EXTREME_INPUTS
from support.lab import ROOT
from support.limits import LIMITS
from twinrig.release.bundle.archive import Refused
from twinrig.util.errors import ConfigError, FileError

LOWERED_TO = 1000
REFUSALS = (FileError, ConfigError, Refused)


def test_the_manual_lists_the_limits_in_the_code():
    section = (ROOT / "docs" / "files.md").read_text().partition("\n## Limits\n")[2].partition("\n## ")[0]
    _heading, *rows = re.findall(r"^\| (.+) \| (.+) \|$", section, re.MULTILINE)
    assert set(rows) == {(limit.row, limit.shown(limit.maximum)) for limit in LIMITS.values()}


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # some of the files are large


@pytest.mark.slow
@pytest.mark.parametrize("name", LIMITS)
def test_input_at_a_limit_is_accepted(name, folder, monkeypatch):
    limit = LIMITS[name]
    if name.startswith("fmu"):
        pytest.importorskip("fmpy")
    size = LOWERED_TO if limit.lowered else limit.maximum
    for module in limit.lowered:
        monkeypatch.setattr(module, limit.constant, size)
    if limit.next_error:
        with pytest.raises(REFUSALS, match=limit.next_error) as caught:
            limit.attempt(folder, size)
        assert "larger than" not in str(caught.value)
    else:
        limit.attempt(folder, size)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    # Arrow's own allocator, and each thread's heap, would reserve addresses that the cap counts.
    settings = {"PYTHONPATH": str(ROOT / "tests"), "ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "1"}
    command = [sys.executable, "-m", "support.excess", root]
    child = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=280)
    shutil.rmtree(root)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*LIMITS, *EXTREME_INPUTS])
def test_input_past_a_limit_is_refused_under_a_memory_cap(name, outcomes):
    if name.startswith("fmu"):
        pytest.importorskip("fmpy")
    kind, message = outcomes[name]
    assert kind in [refusal.__name__ for refusal in REFUSALS], message
    assert (LIMITS[name].message if name in LIMITS else EXTREME_INPUTS[name][1]) in message


@pytest.mark.slow
def test_the_memory_cap_is_effective(outcomes):
    assert outcomes["memory_cap"][0] == "MemoryError"
