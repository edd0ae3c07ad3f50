import pytest

from support.labgrid import Labgrid, forked_client
from support.served import NO_WATCHDOG


@pytest.fixture(scope="session")
def quick_client():
    with forked_client() as client:
        yield client


@pytest.fixture
def labgrid(tmp_path, monkeypatch, quick_client):
    made = Labgrid(tmp_path / "labgrid", monkeypatch, quick_client)
    try:
        made.start()
        yield made
    finally:
        made.close()


@pytest.fixture
def placed(labgrid, serve):
    """Return a function that makes a bench with a place. Its drive has no watchdog, so only twinrig stops it."""
    return lambda changes=None, **keys: serve(changes=NO_WATCHDOG | labgrid.keys(**keys) | (changes or {}))
