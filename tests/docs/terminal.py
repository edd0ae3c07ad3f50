"""Types a page's commands. To spare each its imports, `twinrig` runs in this process, on words that bash expanded."""

import contextlib
import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from docs.manual import ShownFile
from typer.testing import CliRunner

from support.lab import ROOT, assignments
from support.roles import LONG_TIMEOUTS
from support.waiting import TIMEOUT_S, wait_for
from twinrig.cli import app
from twinrig.config.document import Document

_DEVICE = re.compile(r"/dev/(?!pts/|null)[\w/.:-]+")


def as_flags(changes):
    return shlex.join(f"--set={assignment}" for assignment in assignments(changes))


def user_environment(programs):
    """Without what the pytest and the make around this test have set."""
    kept = {name: value for name, value in os.environ.items() if not re.match("PYTEST_|MAKE|MFLAGS|BENCH_", name)}
    return kept | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}


class Terminal:
    """No device of this computer is ever opened: each that a page names leads to one of `ports`, or to nothing."""

    def __init__(self, home):
        self.home, self.folder = home, home / "work"
        self.folder.mkdir()
        self.environment = user_environment(Path(sys.executable).parent)
        self.ports = {}
        self.cleanup = contextlib.ExitStack()
        self._numbers = itertools.count()

    def follow(self, step, adjustment=""):
        """`adjustment` is added to the command's words."""
        if isinstance(step, ShownFile):
            (self.folder / step.name).write_text(step.content, encoding="utf-8")
        elif step.text.endswith("&") or step.text.startswith("twinrig emulate"):
            self.start(step.text.removesuffix("&"), step.exit_codes)
        else:
            self.run(f"{step.text} {adjustment}".strip(), step.exit_codes)

    def run(self, text, exit_codes=(0,)):
        text = self._made_harmless(text)
        if text.startswith("twinrig run") and "--as emulated" in text:
            text += f" {as_flags(LONG_TIMEOUTS)}"
        if text.startswith("twinrig ") and not re.search(r" (\|\|?|>>?|&&) |; ", text):
            status, output = self._twinrig(text.removeprefix("twinrig "))
        else:
            status, output = self._bash(text)
        assert status in exit_codes, f"`{text}` exited with {status}, not {exit_codes}:\n{output}"
        return output

    def start(self, text, exit_codes=(0,)):
        """In the background. A twinrig command is ready once it says so, and its output up to then is returned."""
        text, log = self._made_harmless(text), self.home / f"background-{next(self._numbers)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                ["bash", "-c", f"exec {text}"], cwd=self.folder, env=self.environment, stdout=file, stderr=file
            )
        self.cleanup.enter_context(self._ending(text, exit_codes, process, log))
        if text.startswith("twinrig "):
            wait_for(
                lambda: process.poll() is not None or re.search("emulators are running|Waiting", log.read_text()), text
            )
            assert process.poll() is None, log.read_text()
        return log.read_text()

    @contextlib.contextmanager
    def _ending(self, text, exit_codes, process, log):
        """At the page's end, what serves for ever is interrupted, and other twinrig commands are waited for."""
        with process:
            try:
                yield
                if text.startswith("twinrig emulate"):
                    process.send_signal(signal.SIGINT)
                if text.startswith("twinrig "):
                    assert process.wait(TIMEOUT_S) in exit_codes, f"`{text}`:\n{log.read_text()}"
            finally:
                process.terminate()

    def _made_harmless(self, text):
        for rig in self.folder.glob("*.rig.yaml"):
            if _DEVICE.search(rig.read_text()):
                document = Document.read(rig)
                for assignment in assignments(LONG_TIMEOUTS) if "wheel" in rig.read_text() else ():
                    document.override(assignment)
                rig.write_text(self._redirected(document.to_yaml()))
        return self._redirected(text.replace(" /tmp/twinrig-", f" {self.home}/twinrig-"))

    def _redirected(self, text):
        return _DEVICE.sub(lambda device: self.ports.get(device[0], f"{self.home}/unplugged"), text)

    def _twinrig(self, arguments):
        status, words = self._bash(f"printf '%s\\0' {arguments}")
        assert status == 0, words
        with contextlib.chdir(self.folder):
            done = CliRunner().invoke(app, words.split("\0")[:-1], catch_exceptions=False)
        return done.exit_code, done.output

    def _bash(self, text):
        """The folder and the variables carry over to the next command. The project's own tests run in the project."""
        is_own_test = text.startswith("pytest") and " tests/" in text
        script = f"set -ao pipefail; {f'(cd {shlex.quote(str(ROOT))}; {text})' if is_own_test else text}"
        script += f"\nstatus=$?; env -0 > {shlex.quote(str(self.home / 'variables'))}; exit $status"
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(["bash", "-c", script], cwd=self.folder, env=self.environment, text=True, **pipes)
        self.environment = dict(line.split("=", 1) for line in (self.home / "variables").read_text().split("\0")[:-1])
        self.folder = Path(self.environment["PWD"])
        return done.returncode, done.stdout
