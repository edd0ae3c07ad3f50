"""What CONTRIBUTING.md says of skipped tests."""

import pytest

from support.lab import shared_data
from support.skips import NO_DATA_FOLDER

TESTS = f"""
import pytest

def test_runs(): pass

def test_wants_a_tool(): pytest.skip("no tool")

@pytest.mark.skipif(True, reason="no compiler")
def test_wants_a_compiler(): pass

def test_wants_data(): pytest.skip({NO_DATA_FOLDER!r})
"""


@pytest.mark.parametrize(
    ("switch", "outcomes"), [("", {"skipped": 4}), ("1", {"skipped": 1, "failed": 1, "errors": 2})]
)
def test_under_the_switch_only_absent_data_excuses_a_test(pytester, monkeypatch, switch, outcomes):
    monkeypatch.setenv("TWINRIG_NO_SKIPS", switch)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(test_some=TESTS, test_module="import pytest; pytest.importorskip('no_such_package')")
    done = pytester.runpytest("-p", "support.skips", "-ra", "--continue-on-collection-errors")
    done.assert_outcomes(passed=1, **outcomes)
    assert all(reason in done.stdout.str() for reason in ("no tool", "no compiler", "no_such_package"))


@pytest.mark.parametrize(("folder", "is_excused"), [("absent", True), (".", False)])
def test_a_file_that_the_data_folder_lacks_is_no_excuse(tmp_path, monkeypatch, folder, is_excused):
    monkeypatch.setenv("TWINRIG_DATA", str(tmp_path / folder))
    with pytest.raises(pytest.skip.Exception) as skip:
        shared_data("emps/estimation.csv")
    assert (skip.value.msg == NO_DATA_FOLDER) == is_excused
