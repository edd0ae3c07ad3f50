"""labgrid's real coordinator and exporter on loopback, with one place and two users."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.lab import ROOT
from support.served import is_alive
from support.waiting import wait_for

PLACE, US, OTHER = "bench-3", "desk/us", "laptop/other"
SILENCE_S = 600
# The exporter looks its own host name up, whatever --hostname says, and that could ask a name server.
_NO_LOOKUP = "import socket\nsocket.getfqdn = lambda name='': '127.0.0.1'\n"


def find_client():
    given = os.environ.get("TWINRIG_LABGRID_CLIENT")
    found = (
        shutil.which(str(name)) for name in (given, ROOT / ".venv/labgrid/bin/labgrid-client", "labgrid-client") if name
    )
    if not (client := next(filter(None, found), None)):
        pytest.skip("labgrid is not installed: in .venv/labgrid, on PATH, or where TWINRIG_LABGRID_CLIENT says")
    return Path(client).resolve()


def _connection_variables():
    return [name for name in os.environ if name.startswith("LG_") or name.lower().endswith("_proxy")]


@contextlib.contextmanager
def forked_client():
    python = find_client().with_name("python3")
    environment = {name: value for name, value in os.environ.items() if name not in _connection_variables()}
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        words = [python, "-I", "-u", Path(__file__).with_name("labgrid_forks.py"), folder]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as server:
            assert server.stdout.readline() == b"ready\n"
            yield Path(folder, "labgrid-client")
            server.stdin.close()


class Labgrid:
    def __init__(self, folder, monkeypatch, client=None):
        self.client, self._folder, self._started = client or find_client(), folder, []
        for name in _connection_variables():
            monkeypatch.delenv(name)
        for name, value in zip(("LG_HOSTNAME", "LG_USERNAME"), US.split("/"), strict=True):
            monkeypatch.setenv(name, value)
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(_NO_LOOKUP)
        # A class that the exporter does not know is only announced: nothing is opened or spawned for it.
        (folder / "exported.yaml").write_text("bench:\n  MotorBench: {axis: wheel}\n")
        (folder / "places.yaml").write_text(json.dumps({PLACE: {"matches": []}}))

    def start(self, port=0):
        self.coordinator, found = self._serve("coordinator", r"listening on (\S+)\n", "-l", f"127.0.0.1:{port}")
        self.address = found[1]

    def export(self):
        """Start an exporter, and give the place its resource."""
        words = ("-c", self.address, "-n", "rack", "--hostname", "127.0.0.1", "exported.yaml")
        self.exporter, _ = self._serve("exporter", "creating poll task", *words)
        self.call("add-match", "rack/bench/*")
        wait_for(lambda: "rack/bench/" in self.call("resources"), "the coordinator has the resource")

    def restart(self):
        self.coordinator.kill()
        self.coordinator.wait()
        self.start(self.address.rpartition(":")[2])

    def keys(self, **more):
        """Return the rig's `labgrid` key. `max_silence` is long, so that a slow computer cannot exceed it."""
        usual = {"place": PLACE, "coordinator": self.address, "client": str(self.client)}
        return {"labgrid": usual | {"max_silence": f"{SILENCE_S} s"} | more}

    def call(self, *words, who=OTHER):
        host, user = who.split("/")
        done = subprocess.run(
            [self.client, "-x", self.address, "-p", PLACE, *words],
            env=os.environ | {"LG_HOSTNAME": host, "LG_USERNAME": user},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    @property
    def log(self):
        return (self._folder / "coordinator.log").read_text()

    @property
    def holders(self):
        """Everyone who has acquired the place, in order, from the coordinator's log."""
        return re.findall(rf"^{PLACE}: place acquired by (\S+)$", self.log, re.MULTILINE)

    @property
    def holder(self):
        changes = re.findall(rf"^{PLACE}: place (?:acquired by (\S+)|released)$", self.log, re.MULTILINE)
        return (changes[-1] or None) if changes else None

    @property
    def status(self):
        """The status file of this test's latest lease daemon."""
        for path in Path(os.environ["TWINRIG_STATE"]).glob("*.place"):
            with contextlib.suppress(ValueError):
                return json.loads(path.read_text())
        return {}

    @property
    def daemon_pid(self):
        return self.status.get("keeper_pid")

    def close(self):
        if (pid := self.daemon_pid) and is_alive(pid):
            os.kill(pid, signal.SIGKILL)
        for process in self._started:
            process.kill()
            process.wait()

    def _serve(self, role, ready, *words):
        log = self._folder / f"{role}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [find_client().with_name(f"labgrid-{role}"), *words],
                cwd=self._folder,
                env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONPATH": str(self._folder)},
                stdout=output,
                stderr=output,
            )
        self._started.append(process)
        wait_for(lambda: re.search(ready, log.read_text()) or process.poll() is not None, f"the {role} is ready")
        assert process.poll() is None, log.read_text()
        return process, re.search(ready, log.read_text())
