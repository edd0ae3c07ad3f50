"""The forked workers that fill the compile cache."""

import os
import socket
import time

import pytest

from support.waiting import wait_for
from twinrig.loop.jit import cache

ITEMS = list("abcdef")


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(cache, "core_count", lambda: 2)


def test_a_worker_starts_from_the_last_item_releases_descriptors_and_is_not_waited_for(tmp_path):
    def work(item):
        (tmp_path / "draft").write_text(f"{item} {os.getpid()}")
        (tmp_path / "draft").rename(tmp_path / "begun")
        time.sleep(600)

    near, far = socket.socketpair()
    with far, cache.forked_workers(work, ITEMS):
        wait_for((tmp_path / "begun").exists, "the worker has started")
        near.close()
        assert far.recv(1, socket.MSG_DONTWAIT) == b""
    item, process = (tmp_path / "begun").read_text().split()
    assert item == "f"
    with pytest.raises(ProcessLookupError):
        os.kill(int(process), 0)


def test_the_caller_continues_if_fork_fails(monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    done = []
    with cache.forked_workers(done.append, ITEMS):
        done.append("by the caller")
    assert done == ["by the caller"]
