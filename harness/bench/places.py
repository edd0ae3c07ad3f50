"""Holding a rig's labgrid place."""

from collections.abc import Iterator
from contextlib import contextmanager

from twinrig.files.rig import Rig


@contextmanager
def holding_place(rig: Rig, wait_s: float) -> Iterator[None]:
    """Hold the rig's place, if it has one, for runs in child processes. Raises Blocked if it cannot be had in time."""
    yield  # no rig file can name a place yet


def place_environment(rig: Rig) -> dict[str, str]:
    """What those children need in their environment. Ask inside `holding_place`."""
    return {}
