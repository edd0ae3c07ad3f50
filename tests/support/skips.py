"""A pytest plugin. With TWINRIG_NO_SKIPS set, as in CI, a skip is a failure."""

import os

import pytest

# The only skip that is allowed, since third-party data cannot be shipped or installed.
NO_DATA_FOLDER = "there is no folder of other people's data; TWINRIG_DATA names it"


def _refuse_skip(report):
    if os.environ.get("TWINRIG_NO_SKIPS") and report.skipped and not hasattr(report, "wasxfail"):
        path, line, reason = report.longrepr
        if not reason.endswith(NO_DATA_FOLDER):
            report.outcome, report.longrepr = "failed", f"{path}:{line}: TWINRIG_NO_SKIPS forbids this. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))
