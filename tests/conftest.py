import signal

import pytest

from support import retries, skips
from support.lab import Lab
from support.served import ServedBench

collect_ignore = ["examples/dock"]  # its scenarios need their own rig


def pytest_configure(config):
    config.pluginmanager.register(skips)
    config.pluginmanager.register(retries)
    # Under nohup or in the background these signals are ignored, and the processes that tests kill would inherit that.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark real-time tests as slow, except the kill matrix and the commands' tests, which `make test` runs."""
    for item in items:
        if item.get_closest_marker("realtime") and item.path.name not in ("test_kill_matrix.py", "test_commands.py"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _private_state(tmp_path_factory, monkeypatch):
    """Give each test its own state folder, so that it cannot touch the locks and lockouts of real rigs."""
    monkeypatch.setenv("TWINRIG_STATE", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("user-state")))


@pytest.fixture
def lab(tmp_path):
    """A temporary folder in which to write and run scenarios."""
    made = Lab(tmp_path)
    yield made
    made.close()


@pytest.fixture
def serve(lab):
    """Return a function that starts a `ServedBench`: emulators that keep running between runs."""
    benches = []

    def start(*arguments, **keywords):
        benches.append(ServedBench(lab, *arguments, **keywords))
        return benches[-1]

    yield start
    for served in benches:
        served.close()
