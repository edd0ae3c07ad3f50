import signal

import pytest

from support import retries, skips
from support.lab import Lab
from support.served import ServedBench

collect_ignore = ["examples/dock"]  # its scenarios need their own rig


def pytest_configure(config):
    config.pluginmanager.register(skips)
    config.pluginmanager.register(retries)
    # Under nohup, or in the background, a signal is ignored; and the processes that tests kill would inherit that.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Real-time tests are slow, so `make test` runs only the kill matrix and the demo among them."""
    for item in items:
        if item.get_closest_marker("realtime") and item.path.name not in ("test_kill_matrix.py", "test_commands.py"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _private_state(tmp_path_factory, monkeypatch):
    """No test may see, or leave, the locks and lock-out marks of this computer's real rigs."""
    monkeypatch.setenv("TWINRIG_STATE", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("user-state")))


@pytest.fixture
def lab(tmp_path):
    made = Lab(tmp_path)
    yield made
    made.close()


@pytest.fixture
def serve(lab):
    """Starts emulators that the test owns."""
    benches = []

    def start(*arguments, **keywords):
        benches.append(ServedBench(lab, *arguments, **keywords))
        return benches[-1]

    yield start
    for served in benches:
        served.close()
