"""A gateway's delay and frame rate, measured outside its two ports.

python -m benchmarks.gateway ECU_PORT DRIVE_PORT runs the baseline relay.
"""

import contextlib
import os
import re
import select
import subprocess
import sys
import time
import tty
from collections.abc import Iterator
from dataclasses import dataclass

import can
import numpy as np

from benchmarks.figures import Figure, MeasurementError
from benchmarks.pacing import PERIOD_NS, at_priority
from benchmarks.workbench import ROOT, Workbench, emulated_drive, rig_tree
from twinrig.runner.executors import scheduling

FULL_BUS_PER_S = 1e6 / 111  # frames of 8 bytes with no stuff bits, at 1 Mbit/s
_LOADS = (0.125, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16)  # in full buses
_LINE, _LINE_BYTES = b"t5558%016X\r", 22  # an id that no drive has, and the frame's number
_NUMBERED = re.compile(rb"t5558([0-9A-F]{16})\r")
_SETPOINT = b"t06D80000000000000000\r"  # zero velocity for the ODrive, which stays idle
_START_S, _DRAIN_S, _BACKLOG_US = 120.0, 0.1, 20_000


@dataclass(frozen=True)
class Trial:
    lost: int
    delays_us: list[float]

    def delay_us(self, percentile: float) -> float:
        return float(np.percentile(self.delays_us, percentile))

    @property
    def is_sustained(self) -> bool:
        return not self.lost and self.delay_us(99) < _BACKLOG_US


class RelayPorts:
    """The two ptys around a relay: one from the controller, and one to an emulated drive."""

    def __init__(self, emulator: str, cleanup: contextlib.ExitStack) -> None:
        (self.ecu, self.ecu_port), (self.drive, self.drive_port) = os.openpty(), os.openpty()
        self._emulator = os.open(emulator, os.O_RDWR | os.O_NOCTTY)
        for descriptor in (self.ecu, self.ecu_port, self.drive, self.drive_port, self._emulator):
            cleanup.callback(os.close, descriptor)
            tty.setraw(descriptor)
            os.set_blocking(descriptor, False)
        self.channels = os.ttyname(self.ecu_port), os.ttyname(self.drive_port)

    def _exchange(self, timeout_s: float, outlet: int) -> bytes:
        """Return the bytes that have arrived at `outlet`, and pass the drive's feedback to the relay."""
        ready = select.select([outlet, self.ecu, self._emulator], [], [], timeout_s)[0]
        received = os.read(outlet, 65536) if outlet in ready else b""
        if self.ecu in ready:
            os.read(self.ecu, 65536)
        if self._emulator in ready:
            _try_write(self.drive, os.read(self._emulator, 65536))
        return received

    def await_relay(self, process: "subprocess.Popen[bytes]") -> None:
        deadline_s, received = time.monotonic() + _START_S, b""
        while _LINE % 0 not in received:
            if process.poll() is not None or time.monotonic() > deadline_s:
                raise MeasurementError("the relay forwarded nothing")
            _try_write(self.ecu, _SETPOINT + _LINE % 0)
            received = self.serve(0.02)
        self.serve(0.3)

    def serve(self, duration_s: float) -> bytes:
        """Connect the relay to the emulator for a time, and return what the relay sent."""
        end_s, received = time.monotonic() + duration_s, b""
        while time.monotonic() < end_s:
            received += (chunk := self._exchange(0.001, self.drive))
            _try_write(self._emulator, chunk)
        return received

    def _has_backlog(self, outlet: int) -> bool:
        end_s, received = time.monotonic() + _DRAIN_S, b""
        while time.monotonic() < end_s:
            received += self._exchange(0.001, outlet)
        return bool(_NUMBERED.search(received))

    def load(self, per_s: float, duration_s: float, outlet: int) -> Trial:
        """Send numbered frames at a fixed rate. A frame's delay includes any wait for room in the port."""
        count = round(per_s * duration_s)
        content = memoryview(b"".join(_LINE % number for number in range(count)))
        sent_s, chunks, due, written = np.zeros(count), [], 0, 0
        start_s = time.monotonic()
        while (now_s := time.monotonic()) < start_s + duration_s + _DRAIN_S:
            due, before = min(int((now_s - start_s) * per_s) + 1, count), due
            sent_s[before:due] = now_s
            written += _try_write(self.ecu, content[written : due * _LINE_BYTES])
            if received := self._exchange(1 / FULL_BUS_PER_S / 2, outlet):
                chunks.append((time.monotonic(), received))
        _try_write(self.ecu, content[written : written + -written % _LINE_BYTES])
        while self._has_backlog(outlet):  # drain it, so that it does not affect the next trial
            pass
        ends = np.cumsum([len(received) for _, received in chunks])
        found = {
            int(line[1], 16): line.end() for line in _NUMBERED.finditer(b"".join(received for _, received in chunks))
        }
        received_s = np.array([time_s for time_s, _ in chunks])[np.searchsorted(ends, list(found.values()))]
        return Trial(count - len(found), list(1e6 * (received_s - sent_s[list(found)])) or [np.inf])


def _try_write(descriptor: int, content: bytes | memoryview) -> int:
    with contextlib.suppress(BlockingIOError):
        return os.write(descriptor, content) if content else 0
    return 0


def _timed(ports: RelayPorts, per_s: float, duration_s: float, outlet: int) -> Trial:
    return at_priority(scheduling.EMULATOR_PRIORITY, lambda: ports.load(per_s, duration_s, outlet), pinned=False)


def _command(bench: Workbench, ports: RelayPorts, is_twinrig: bool) -> list[str]:
    if not is_twinrig:
        return ["benchmarks.gateway", *ports.channels]
    rig = rig_tree()
    rig["links"] = {
        n: rig["links"]["can0"] | {"channel": c} for n, c in zip(("ecu", "can0"), ports.channels, strict=True)
    }
    rig["axes"]["wheel"] |= {"role": "gateway", "ecu_link": "ecu"}
    scenario = {"version": 1, "name": "relay", "rate": f"{1e9 / PERIOD_NS:g} Hz", "duration": "600 s"}
    files = bench.write(".scenario.yaml", scenario | {"policy": {"kind": "external"}}), bench.write(".rig.yaml", rig)
    return ["twinrig", "run", str(files[0]), f"--rig={files[1]}", "--arm", f"--runs={bench.new_folder()}"]


def _trials(bench: Workbench, is_twinrig: bool) -> tuple[float, dict[float, Trial]]:
    """Return a bare pty's median delay, and a trial for each load. Above a full bus, stop at the first overload."""
    with contextlib.ExitStack() as cleanup:
        ports = RelayPorts(cleanup.enter_context(emulated_drive(bench.write(".rig.yaml", rig_tree()))).channel, cleanup)
        bare_us = _timed(ports, FULL_BUS_PER_S, 0.3, ports.ecu_port).delay_us(50)
        command = [sys.executable, "-m", *_command(bench, ports, is_twinrig)]
        process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            ports.await_relay(process)
            trials: dict[float, Trial] = {}
            for load in _LOADS:
                if load <= 1 or trials[max(trials)].is_sustained:
                    duration_s = bench.seconds(5 if load == 1 else 1)
                    trials[load] = _timed(ports, load * FULL_BUS_PER_S, duration_s, ports.drive)
            if process.poll() is not None:
                raise MeasurementError("the relay ended under the load")
            return bare_us, trials
        finally:
            process.terminate()
            while process.poll() is None:  # twinrig needs the drive's replies to confirm its stop
                ports.serve(0.05)


def gateway(bench: Workbench) -> Iterator[Figure | str]:
    """Frames of a 1 Mbit/s bus, controller to drive. Baseline: a python-can relay (select, timeout=0), real-time."""
    (twinrig_bare_us, twinrig), (bare_us, python) = (_trials(bench, is_twinrig) for is_twinrig in (True, False))
    yield Figure("full bus: frames lost or overdue", "", twinrig[1].lost, python[1].lost, maximum=0)
    for name, load, rank in (("eighth of a bus", _LOADS[0], 50), ("full bus", 1, 50), ("full bus", 1, 99)):
        added_us = twinrig[load].delay_us(rank) - twinrig_bare_us, python[load].delay_us(rank) - bare_us
        yield Figure(f"{name}: delay beyond a pty's, p{rank}", "us", *added_us, maximum=PERIOD_NS / 1e3)
    for name, trials in (("twinrig", twinrig), ("the baseline", python)):
        highest = max((load for load, trial in trials.items() if trial.is_sustained), default=0.0)
        found = f"{'at least ' * (highest == _LOADS[-1])}{highest * FULL_BUS_PER_S:,.0f} frames/s"
        yield f"highest rate tried with no loss or backlog, for {name}: {found} ({highest:g} of a full bus)"


def relay(*channels: str) -> None:
    """Forward each frame as soon as possible, without checking limits or recording."""
    buses = [can.Bus(channel, "slcan", bitrate=1_000_000, sleep_after_open=0, timeout=0) for channel in channels]

    def forward() -> None:
        while True:
            for source in select.select(buses, [], [])[0]:
                while frame := source.recv(0):
                    buses[source is buses[0]].send(frame)

    scheduling.lock_memory()
    at_priority(scheduling.ENGINE_PRIORITY, forward)


if __name__ == "__main__":
    relay(*sys.argv[1:])
