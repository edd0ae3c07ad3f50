import pytest

from support.labgrid import Labgrid
from support.served import NO_WATCHDOG


@pytest.fixture
def labgrid(tmp_path, monkeypatch):
    made = Labgrid(tmp_path / "labgrid", monkeypatch)
    try:
        made.start()
        yield made
    finally:
        made.close()


@pytest.fixture
def placed(labgrid, serve):
    """Makes a bench that stands for the place. Its drive has no watchdog, so only twinrig can stop it."""
    return lambda changes=None, **keys: serve(changes=NO_WATCHDOG | labgrid.keys(**keys) | (changes or {}))
