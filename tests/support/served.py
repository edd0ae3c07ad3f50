"""An emulator that runs independently of twinrig's runs, so that a test can kill them, and a rig file for it."""

import contextlib
import os
import select
import subprocess
import sys
import threading
import tty
from pathlib import Path
from signal import SIGKILL, SIGSTOP

import psutil

from support.lab import LOOSE_TIMING, ODRIVE, SERVO_RIGS
from support.retries import must_stop
from support.servos import ramp
from support.servos import scenario as servo_scenario
from support.waiting import wait_for
from twinrig.record.events import EngineLaunched
from twinrig.record.reader import RunFolder
from twinrig.runner.compilation import compile_rig
from twinrig.runner.executors.emulator_process import EmulatorProcess
from twinrig.schema.rig import load_rig

# With no watchdog in the drive, nothing but the harness can stop the motor.
NO_WATCHDOG = {"axes.wheel.watchdog_waiver": "this test is about the harness", "axes.wheel.emulator.watchdog": "0 s"}


def is_alive(pid):
    """Whether a process exists. A zombie counts while it has other threads, since those still hold its locks."""
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        return state != "Z" or len(os.listdir(f"/proc/{pid}/task")) > 1
    except OSError:
        return False


def kill_together(pids):
    """Stop every thread first. Otherwise one process can see the other die, and stop the motor itself."""
    for pid in pids:
        os.kill(pid, SIGSTOP)
    threads = [thread for pid in pids for thread in psutil.Process(pid).threads()]
    wait_for(
        lambda: all(psutil.Process(one.id).status() == psutil.STATUS_STOPPED for one in threads), "all are stopped"
    )
    for pid in pids:
        os.kill(pid, SIGKILL)


class Cable:
    """A pty that relays to the emulator's, under a fixed name. It can be unplugged, and plugged in again."""

    def __init__(self, name, far_channel):
        self.name, self._far = name, os.open(far_channel, os.O_RDWR | os.O_NOCTTY)
        self.plug()

    def plug(self):
        self._master, slave = os.openpty()
        tty.setraw(slave)
        self.name.symlink_to(os.ttyname(slave))
        self._plugged = True
        self._thread = threading.Thread(target=self._relay, args=(slave,), daemon=True)
        self._thread.start()

    def unplug(self):
        if self._plugged:
            self._plugged = False
            self._thread.join()
            self.name.unlink()

    def close(self):
        self.unplug()
        os.close(self._far)

    def _relay(self, slave):
        os.set_blocking(self._master, False)
        other = {self._master: self._far, self._far: self._master}
        while self._plugged:
            for ready in select.select(list(other), [], [], 0.01)[0]:
                with contextlib.suppress(OSError):
                    os.write(other[ready], os.read(ready, 4096))
        os.close(self._master)
        os.close(slave)


class ServedBench:
    """An emulator process in place of a real bench. Index it by row to read or set the state of its axis."""

    def __init__(self, lab, base=ODRIVE, changes=None, with_cable=False, axis="wheel"):
        self.lab, self._cleanup, self._processes = lab, contextlib.ExitStack(), []
        self.axis, self.turning_rad_s = ("joint", 0.3) if base in SERVO_RIGS else (axis, 15)
        self.rest_rad_s = self.turning_rad_s / 30
        emulated = lab.rig(base, LOOSE_TIMING | {f"axes.{self.axis}.limits.readback_age": "400 ms"} | (changes or {}))
        rig = load_rig(emulated)
        compile_rig(rig)
        self.emulation = self._cleanup.enter_context(EmulatorProcess(rig, rig.links, 2_000_000))
        channels = {name: port.channel for name, port in self.emulation.ports.items()}
        if with_cable:
            ((link, channel),) = channels.items()
            self.cable = Cable(lab.folder / "ttyBench", channel)
            self._cleanup.callback(self.cable.close)
            channels[link] = str(self.cable.name)
        self.channel = next(iter(channels.values()))
        self.rig = lab.rig(emulated, {f"links.{name}.channel": channel for name, channel in channels.items()})

    def __getitem__(self, row):
        return self.emulation[self.axis, row]

    def __setitem__(self, row, value):
        self.emulation[self.axis, row] = value

    def spawn(self, module, *arguments, **keywords):
        """Start `twinrig` or `pytest` on this rig, in a new process group."""
        words = [sys.executable, "-m", module, *arguments, f"--rig={self.rig}", "--arm", f"--runs={self.lab.runs}"]
        with (self.lab.folder / "output.txt").open("a") as output:
            process = subprocess.Popen(
                words, cwd=self.lab.folder, stdout=output, stderr=output, start_new_session=True, **keywords
            )
        self._processes.append(process)
        return process

    @property
    def output(self):
        return (self.lab.folder / "output.txt").read_text()

    def wait_until_turning(self):
        """Wait until the motor turns. Return the run's folder, and its process ids by role."""
        process = self._processes[-1]
        wait_for(lambda: self["motor.true_velocity"] > self.turning_rad_s or process.poll() is not None, "it turns")
        assert process.poll() is None, self.output
        folder = max(self.lab.runs.iterdir())
        launched = RunFolder.read(folder).events_of(EngineLaunched)[0]
        return folder, launched.processes

    def wait_until_stopped(self):
        with must_stop():
            wait_for(lambda: not self["firmware.enabled"], "the drive is disabled", 10)
            wait_for(lambda: abs(self["motor.true_velocity"]) < self.rest_rad_s, "the shaft is at rest", 10)

    def scenario(self, duration, **keys):
        """Write a scenario that turns the shaft faster than `turning_rad_s`: a servo's, for at most 6 s."""
        if self.axis == "wheel":
            return self.lab.scenario(duration=duration, **keys)
        moving_s = min(float(duration.removesuffix(" s")), 6)
        policy = ramp(to=f"{0.4 * moving_s} rad", by=f"{moving_s} s")
        return servo_scenario(self.lab, **{"policy": policy, "duration": duration} | keys)

    def run(self, scenario=None, **options):
        """Run a scenario on this rig, in the test's process."""
        return self.lab.run(scenario or self.scenario(duration="0.3 s"), self.rig, None, arm=True, **options)

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        self.lab.close()
        self._cleanup.close()
