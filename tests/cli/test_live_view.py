"""The live view and the status line, on real pseudo-terminals."""

import fcntl
import json
import os
import re
import select
import signal
import struct
import subprocess
import sys
import termios
import threading
import time

import pytest
import typer

from support.lab import LOOSE_TIMING, ODRIVE, assignments
from support.retries import must_stop
from support.served import NO_WATCHDOG
from support.waiting import wait_for
from twinrig import open_run
from twinrig.cli import terminal
from twinrig.cli.live_view import LiveView
from twinrig.cli.output import compile_progress, status_line
from twinrig.runner.sequencer import Sequencer
from twinrig.util.tables import aligned

LOSS = {"kind": "packet_loss", "direction": "command", "probability": "20 %", "start": "0.5 s", "duration": "0.3 s"}
TIMEOUT_S = 120
_CODE = re.compile(r"\x1b\[[?\d;]*[A-Za-z]|\x1b[D78]|.", re.DOTALL)


class Terminal:
    def __init__(self, columns=80, rows=24):
        self.near, self.far = os.openpty()
        fcntl.ioctl(self.far, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        self.received = b""

    def read(self, wait_s=0.0):
        while select.select([self.near], [], [], wait_s)[0]:
            self.received, wait_s = self.received + os.read(self.near, 65536), 0.0
        return self.received.decode(errors="replace")

    def screen(self):
        """Return the lines on the screen, including those that have scrolled off."""
        lines, row, column, saved = {}, 0, 0, (0, 0)
        for code in _CODE.findall(self.read(0.01)):
            if code in ("\n", "\x1bD"):
                row += 1
            elif code == "\r":
                column = 0
            elif code == "\x1b7":
                saved = row, column
            elif code == "\x1b8":
                row, column = saved
            elif code in ("\x1b[K", "\x1b[J"):
                lines = {at: line for at, line in lines.items() if at <= row or code == "\x1b[K"}
                lines[row] = lines.get(row, "")[:column]
            elif code.startswith("\x1b"):
                row -= int(code[2:-1]) if code.endswith("A") else 0
            else:
                line = lines.get(row, "").ljust(column)
                lines[row], column = line[:column] + code + line[column + 1 :], column + 1
        return [line for _, line in sorted(lines.items()) if line]

    def await_text(self, text):
        return wait_for(
            lambda: text in "\n".join(screen := self.screen()) and screen, f"the terminal shows {text}", TIMEOUT_S
        )

    def block(self, is_blocked):
        """Suspend or resume output, as Ctrl-S and Ctrl-Q do."""
        termios.tcflow(self.far, termios.TCOOFF if is_blocked else termios.TCOON)

    def hang_up(self):
        os.close(self.near)
        self.near = None


@pytest.fixture
def attach(monkeypatch):
    """Return a function that creates a terminal, which by default becomes this process's stderr."""
    made, streams = [], []
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(terminal, "FIRST_DRAW_DELAY_S", 0.0)
    monkeypatch.setattr(terminal, "REDRAW_PERIOD_S", 0.005)

    def make(as_stderr=True, **size):
        made.append(Terminal(**size))
        if as_stderr:
            streams.append(open(made[-1].far, "w", buffering=1, encoding="utf-8", closefd=False))  # noqa: SIM115
            monkeypatch.setattr(sys, "stderr", streams[-1])
        return made[-1]

    yield make
    monkeypatch.undo()
    for one in made:
        os.close(one.far)
        if one.near is not None:
            one.hang_up()


def test_the_view_shows_the_recorded_values(lab):
    first_lines, prepared = [], lab.prepare(lab.scenario(faults=[LOSS]))
    session = prepared.start(on_created=lambda created: first_lines.extend(LiveView(created).lines())).session
    view = LiveView(session)
    assert first_lines == ["arming: test on emulated-odrive as lockstep"]
    session.advance(until_s=0.6)
    time_s, (top, headings, wheel, bottom) = session.time_s, view.lines()
    run = session.wait()
    row = round(time_s * 500)
    recorded = [f"{run[f'wheel.{part}velocity'][row]:.3f}" for part in ("command.", "", "twin.")]
    assert top == f"running 0.6 of 1 s [{'━' * 12:20}] test on emulated-odrive as lockstep"
    assert headings.split() == ["axis", "state", "command", "feedback", "twin"]
    assert wheel.split() == ["wheel", "enabled", *recorded, "velocity,", "rad/s"]
    assert bottom == "virtual time   active faults: packet_loss"
    assert view.lines()[0].startswith("stopping") and view.lines()[2].split()[1] == "idle"


def test_a_record_is_identical_with_and_without_the_view(lab, attach):
    scenario = lab.scenario(faults=[LOSS])
    plain, tty, session = lab.run(scenario), attach(), lab.start(scenario).session
    view = LiveView(session)
    with terminal.live_lines(view.lines):
        session.advance(until_s=0.6)
        tty.await_text("active faults: packet_loss")
        watched = session.wait()
    for name in ("signals.arrows", "frames.arrows"):
        assert (watched.path / name).read_bytes() == (plain.path / name).read_bytes()
    assert tty.screen() == []


def test_the_view_does_not_change_the_state_of_the_run(lab):
    session = lab.start().until(0.5).session
    before = session.instance.save()
    assert "enabled" in LiveView(session).lines()[2]
    assert session.instance.save() == before


def test_messages_are_never_drawn_over(attach):
    tty, frames = attach(), iter(range(10**9))
    with terminal.live_lines(lambda: [f"frame {next(frames)}", "a second line, which is longer than any message"]):
        tty.await_text("frame")
        print("twinrig: STOP NOT CONFIRMED\nof wheel\nand arm", file=sys.stderr)
        tty.await_text("and arm\nframe")
        os.write(tty.far, b"from another ")
        seen = next(frames)
        wait_for(lambda: next(frames) > seen + 5, "more frames are drawn", TIMEOUT_S)
        os.write(tty.far, b"process\n")
        tty.await_text("process\nframe")
    assert tty.screen() == ["twinrig: STOP NOT CONFIRMED", "of wheel", "and arm", "from another process"]


def test_a_blocked_terminal_blocks_no_print_and_loses_no_message(attach):
    tty = attach()
    with terminal.live_lines(lambda: ["frame"]):
        tty.await_text("frame")
        tty.block(True)
        printer = threading.Thread(target=lambda: print("STOP NOT CONFIRMED", file=sys.stderr, flush=True))
        printer.start()
        printer.join(30)
        was_blocked = printer.is_alive()
        tty.block(False)
    assert (was_blocked, tty.screen()) == (False, ["STOP NOT CONFIRMED"])


def test_a_view_that_fails_still_prints_messages(attach):
    tty = attach()
    with terminal.live_lines(lambda: [1 / 0]):
        tty.await_text("the view failed")
        print("STOP NOT CONFIRMED", file=sys.stderr)
    assert tty.screen() == ["STOP NOT CONFIRMED"]


def test_a_policy_that_prints_through_click_does_not_suppress_later_messages(attach):
    tty = attach()
    with terminal.live_lines(lambda: ["frame"]):
        typer.echo("from a policy", err=True)
        print("STOP NOT CONFIRMED", file=sys.stderr)
    assert tty.screen() == ["from a policy", "STOP NOT CONFIRMED"]


def test_lines_fit_a_small_terminal_and_names_stay_text(attach):
    tty = attach(columns=12, rows=4)
    with terminal.live_lines(lambda: ["a\x1b[2J\nb", "wheel  -123.456", "too many"]):
        assert tty.await_text("wheel >") == ["a [2J b", "wheel >"]
    with status_line() as update:
        update("x " * 50)
        assert tty.await_text(">") == ["x x x x x >"]


def test_a_table_keeps_markup_as_text_and_is_never_wrapped(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    long_cell = "word " * 100 + "end"
    assert aligned([["[red]a[/]", long_cell], ["速度", ":smile:"]]) == [
        f"  [red]a[/]  {long_cell}",
        "  速度       :smile:",
    ]


def test_a_dumb_terminal_or_a_pipe_gets_nothing(attach, monkeypatch, capfd):
    def try_to_draw():
        with terminal.live_lines(lambda: ["frame"]), status_line() as update:
            update("status")
            print("only this", file=sys.stderr)
            time.sleep(0.05)

    try_to_draw()
    assert capfd.readouterr() == ("", "only this\n")
    tty = attach()
    monkeypatch.setenv("TERM", "dumb")
    try_to_draw()
    assert tty.read(1.0) == "only this\r\n"


@pytest.mark.realtime
@pytest.mark.parametrize("failure", ["blocked, then interrupted", "closed"])
def test_a_terminal_that_is_blocked_or_closed_delays_neither_the_record_nor_the_stop(lab, attach, failure):
    tty, is_interrupted = attach(as_stderr=False), failure.endswith("interrupted")
    scenario = lab.scenario(duration="60 s" if is_interrupted else "2.5 s", rate="200 Hz")
    command = [sys.executable, "-m", "twinrig", "run", scenario, "--rig", ODRIVE, "--runs", lab.runs, "--json"]
    command += [f"--set={change}" for change in assignments(LOOSE_TIMING)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=tty.far, start_new_session=True) as process:
        try:
            tty.await_text("missed ticks: ")
            tty.hang_up() if failure == "closed" else tty.block(True)
            if is_interrupted:
                process.send_signal(signal.SIGINT)
            (folder,) = lab.runs.iterdir()
            wait_for(
                lambda: json.loads((folder / "run.json").read_text())["stop"]["axes"],
                "the stop is recorded",
                TIMEOUT_S,
            )
        finally:
            if failure != "closed":
                tty.block(False)
        (result,) = json.loads(process.communicate(timeout=120)[0])
    assert result["stop"]["confirmed"] and open_run(folder).record.is_complete
    assert result["reasons"] == ["interrupted by SIGINT"] * is_interrupted


@pytest.mark.realtime
def test_without_the_view_a_blocked_terminal_does_not_delay_the_last_resort(lab, serve, attach):
    resort = {"actions.power_off": {"command": "touch powered-off"}, "last_resort": "power_off"}
    served, tty = serve(changes=NO_WATCHDOG | resort), attach()
    live = lab.start(lab.scenario(duration="100 s", rate="100 Hz"), served.rig, None, arm=True).until(0.1)
    tty.block(True)
    try:
        served["muted"] = 1
        wait_for((lab.folder / "powered-off").exists, "it is powered off", TIMEOUT_S)
    finally:
        tty.block(False)
    assert not live.wait().result["stop"]["confirmed"] and "STOP NOT CONFIRMED" in tty.read(1.0)


@pytest.mark.realtime
def test_without_the_view_a_blocked_terminal_does_not_delay_the_stop_after_a_crash(lab, serve, attach, monkeypatch):
    served, tty, run_until = serve(changes=NO_WATCHDOG), attach(), Sequencer.run_scenario

    def crash_once_turning(sequencer):
        monkeypatch.setattr(Sequencer, "run_scenario", run_until)
        run_until(sequencer, lambda: served["motor.true_velocity"] > 15)
        tty.block(True)
        raise RuntimeError("a bug in the harness")

    monkeypatch.setattr(Sequencer, "run_scenario", crash_once_turning)
    live = lab.start(lab.scenario(duration="200 s", rate="100 Hz"), served.rig, None, arm=True)
    try:
        with must_stop():
            wait_for(lambda: not served["firmware.enabled"], "the drive is disabled", TIMEOUT_S)
    finally:
        tty.block(False)
    assert "a bug in the harness" in live.wait().reasons[0] and "Traceback" in tty.read(1.0)


def test_a_blocked_terminal_does_not_delay_compiling_which_a_stop_may_wait_for(attach):
    tty = attach()
    with compile_progress() as progress:
        tty.block(True)
        caller = threading.Thread(target=progress, args=("a block", 0, 1))
        caller.start()
        caller.join(10)
        is_blocked = caller.is_alive()
        tty.block(False)
        progress("a block", 0, 1)
    assert not is_blocked and "Compiling" in tty.read(1.0)
