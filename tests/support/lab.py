"""Writes scenarios and rigs for a test, runs them, and gives access to the emulator."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.skips import NO_DATA_FOLDER
from twinrig.config.document import Document
from twinrig.config.registry import find_file, shipped
from twinrig.runner.compilation import compile_run
from twinrig.runner.options import Options, prepare
from twinrig.runner.session import execute
from twinrig.sdk.testing import EmulatedRun
from twinrig.util.errors import FileError

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "tests" / "examples"
SAMPLES = ROOT / "tests" / "stored"  # files written by released versions
ODRIVE = "emulated-odrive"
SERVO_RIGS = ["emulated-dynamixel", "emulated-feetech"]  # each has a single axis, `joint`, in position mode
# One for each other driver and link. Each has a single axis, `wheel`, with the same load and limits.
EMULATED_RIGS = [name for name in shipped("rig") if name.startswith("emulated-") and name not in SERVO_RIGS]
# Of the shipped scenarios that need no `wheel`.
OWN_RIGS = {"road-load": ["dynamometer"], "servo-swing": SERVO_RIGS, "biped-walk": ["biped"]}
# For real-time tests that are not about timing, on a computer that may be busy with other tests.
LOOSE_TIMING = {"timing.max_missed": "100 %", "timing.max_gap": "200 ms"}


def shared_data(name):
    """Return the path of a third-party recording or device description. Skips the test if it is missing."""
    folder = Path(os.environ.get("TWINRIG_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / name).exists():
        pytest.skip(f"{folder} lacks the data file {name}" if folder.is_dir() else NO_DATA_FOLDER)
    return folder / name


def profile(command, *points, **keys):
    return {"kind": "profile", "axis": "wheel", "command": command, "points": [list(p) for p in points], **keys}


def cruise(speed="20 rad/s"):
    return profile("velocity", ("0 s", "0 rad/s"), ("0.3 s", speed))


def on_wheel(**keys):
    """Return overrides for the axis `wheel`. In a key, `__` means a dot."""
    return {f"axes.wheel.{key.replace('__', '.')}": value for key, value in keys.items()}


def assignments(changes):
    return [f"{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in (changes or {}).items()]


def while_stopping(run, signal):
    return np.array(run.record.signal_table[signal].to_pylist()[run.signals.rows :])


def frames_with_id(run, frame_id):
    return [frame for frame in run.frames.to_pylist() if frame["id"] == frame_id]


class PreparedRun:
    """A scenario and a rig that are loaded and compiled."""

    def __init__(self, graph, options, sessions):
        self.graph, self._options, self._sessions = graph, options, sessions

    def start(self, on_launched=None, on_created=lambda session: None):
        """Start the run. `on_launched` is called once its ports are open, before any drive is identified."""

        def keep(session):
            self._sessions.append(session)
            on_created(session)

        axis = "wheel" if "wheel" in self.graph.rig.axes else next(iter(self.graph.rig.axes))
        launched = on_launched and (lambda session: on_launched(EmulatedRun(session, axis)))
        return EmulatedRun(execute(self.graph, self._options, on_created=keep, on_launched=launched), axis)


class Lab:
    """A test's folder, with the scenarios, rigs and runs that it creates."""

    def __init__(self, folder):
        self.folder, self.runs = folder, folder / "runs"
        self._numbers = itertools.count()
        self._sessions = []

    def write(self, name, text):
        (self.folder / name).write_text(text, encoding="utf-8")
        return self.folder / name

    def scenario(self, **keys):
        """Write a scenario, by default a 1 s run at 20 rad/s that always passes. A key given as None is left out."""
        usual = {"version": 1, "name": "test", "rate": "500 Hz", "duration": "1 s", "policy": cruise()}
        usual["checks"] = [{"name": "sane", "always": "wheel.age >= 0 s"}]
        tree = {key: value for key, value in (usual | keys).items() if value is not None}
        return self.write(f"s{next(self._numbers)}.scenario.yaml", json.dumps(tree, indent=1))

    def rig(self, base=ODRIVE, changes=None):
        """Write a copy of a rig with some keys changed, such as {"axes.wheel.node": 4}."""
        document = Document.read(find_file("rig", base))
        for assignment in assignments(changes):
            document.override(assignment)
        for beside in document.path.parent.iterdir():  # such as its DBC file
            if beside.is_file() and beside.name in document.to_yaml() and not (self.folder / beside.name).exists():
                (self.folder / beside.name).write_bytes(beside.read_bytes())
        return self.write(f"r{next(self._numbers)}.rig.yaml", document.to_yaml())

    def prepare(self, scenario=None, rig=ODRIVE, form="lockstep", changes=None, **options):
        chosen = Options(rig, form, overrides=assignments(changes), runs=self.runs, **options)
        graph = prepare(scenario or self.scenario(), chosen)
        compile_run(graph)
        return PreparedRun(graph, chosen, self._sessions)

    def refusal(self, **keys):
        """Return the error message that a scenario with these keys gives on the simulated rig."""
        with pytest.raises(FileError) as caught:
            prepare(self.scenario(**keys), Options("sim"))
        return str(caught.value)

    def start(self, *arguments, emulator=None, **options):
        """Start a run. `emulator` has overrides that are set before the drive is identified."""

        def set_overrides(live):
            for name, value in (emulator or {}).items():
                live.override(name, value)

        return self.prepare(*arguments, **options).start(set_overrides)

    def run(self, *arguments, **options):
        return self.start(*arguments, **options).wait()

    def command(self, *arguments, **keywords):
        """Run the `twinrig` command in a subprocess."""
        words = [sys.executable, "-m", "twinrig", *map(str, arguments)]
        return subprocess.run(words, cwd=self.folder, capture_output=True, text=True, timeout=240, **keywords)

    def close(self):
        for session in self._sessions:
            session.abort("the test is over")
