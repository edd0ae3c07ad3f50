"""What must be true before a motor may move."""

import subprocess
import sys

import pytest

from support.lab import EXAMPLES, LOOSE_TIMING
from support.served import NO_WATCHDOG
from support.waiting import TIMEOUT_S
from twinrig.runner.rig_lock import UnconfirmedStops
from twinrig.schema.rig import load_rig


def test_a_named_port_needs_arm(lab):
    run = lab.run(rig=EXAMPLES / "bench.rig.yaml", form=None)
    assert run.verdict == "blocked"
    assert "--arm" in run.reasons[0]
    assert run.frames.num_rows == 0


def test_a_missing_port_blocks(lab):
    run = lab.run(rig=lab.rig(changes={"links.can0.channel": str(lab.folder / "absent")}), form=None, arm=True)
    assert (run.verdict, "does not exist" in run.reasons[0]) == ("blocked", True)


@pytest.mark.parametrize(
    ("named", "verdict"), [("3866346F3331", "pass"), ("3866346f3331", "pass"), ("1234", "blocked")]
)
def test_the_serial_number_must_be_the_rigs(lab, named, verdict):
    run = lab.run(changes={"axes.wheel.serial_number": named, "axes.wheel.emulator.serial_number": "3866346F3331"})
    assert run.verdict == verdict
    if verdict == "blocked":  # a stranger's drive gets nothing but questions
        assert all(frame["remote"] for frame in run.frames.to_pylist() if frame["direction"] == "command")


@pytest.mark.parametrize(("actual", "verdict"), [("60 ms", "pass"), ("115 ms", "pass"), ("150 ms", "blocked")])
def test_the_watchdog_must_be_as_quick_as_the_rig_says(lab, actual, verdict):
    assert lab.run(changes={"axes.wheel.emulator.watchdog": actual}).verdict == verdict


def test_the_proof_is_made_enabled_at_zero_torque(lab):
    live = lab.start()
    assert live.emulator("firmware.watchdog_trips") == 1  # it counts only trips of an enabled drive
    assert live.emulator("motor.true_position") == 0


def test_a_waiver_skips_the_proof_and_every_run_says_so(lab):
    run = lab.run(changes=NO_WATCHDOG)
    assert run.verdict == "pass"
    assert "NOT tested" in run.result["notes"][0]
    assert NO_WATCHDOG["axes.wheel.watchdog_waiver"] in run.result["notes"][0]


@pytest.mark.parametrize("form", ["sim", "lockstep", "emulated"])
def test_require_hardware_blocks_every_substituted_form(lab, form):
    assert lab.run(form=form, require="hardware").verdict == "blocked"


@pytest.mark.realtime
def test_a_pty_is_never_hardware(serve):
    bench = serve()
    assert bench.run().source == "emulated"
    run = bench.run(require="hardware")
    assert (run.verdict, run.source) == ("blocked", "emulated")


@pytest.mark.realtime
def test_a_busy_rig_names_its_holder_and_wait_waits(serve):
    bench = serve(changes=NO_WATCHDOG)
    holder = bench.spawn("twinrig", "run", bench.lab.scenario(name="first-comer", duration="3 s"))
    bench.wait_until_turning()
    refused = bench.run()
    assert refused.verdict == "blocked"
    assert f"process {holder.pid}, for first-comer" in refused.reasons[0]
    assert bench.run(wait=True).verdict == "pass"
    assert holder.wait(TIMEOUT_S) == 0


@pytest.mark.realtime
def test_the_lock_is_on_the_port_whatever_it_is_called(serve):
    bench = serve(changes=NO_WATCHDOG)
    (bench.lab.folder / "alias").symlink_to(bench.channel)
    other = bench.lab.rig(bench.rig, {"name": "other", "links.can0.channel": str(bench.lab.folder / "alias")})
    bench.lab.start(bench.lab.scenario(duration="30 s"), bench.rig, None, arm=True)
    assert "busy" in bench.lab.run(rig=other, form=None, arm=True).reasons[0]


@pytest.mark.realtime
def test_xdist_workers_take_turns(serve):
    bench = serve(changes=NO_WATCHDOG)
    scenarios = [bench.lab.scenario(duration="0.5 s") for _ in range(4)]
    assert bench.spawn("pytest", *scenarios, "-n", "2").wait(2 * TIMEOUT_S) == 0, bench.output
    assert "4 passed" in bench.output


@pytest.mark.realtime
def test_another_program_on_the_port_is_named(serve):
    bench = serve()
    script = f"import os, sys; os.open({bench.channel!r}, os.O_RDWR | os.O_NOCTTY); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        run = bench.run()
    assert (run.verdict, f"process {other.pid}" in run.reasons[0]) == ("blocked", True)


@pytest.mark.realtime
def test_frames_from_before_the_run_do_not_satisfy_it(serve):
    bench = serve(changes=LOOSE_TIMING)
    with open(bench.channel, "r+b", buffering=0) as port:
        port.write(b"S8\rO\r")
        port.read(1)  # its heartbeats are queueing now
        bench["muted"] = 1
        assert "no heartbeat" in bench.run().reasons[0]


@pytest.mark.realtime
def test_a_stop_reaches_a_command_that_has_not_begun_its_run(serve):
    bench = serve()
    waiting = bench.lab.prepare(rig=bench.rig, form=None, arm=True)
    assert bench.lab.command("stop", bench.rig).returncode == 0
    assert waiting.start().wait().reasons == ["stopped by `twinrig stop`"]
    assert bench["motor.true_position"] == 0


@pytest.mark.realtime
def test_stop_works_with_a_mistake_elsewhere_in_the_rig(serve):
    bench = serve()
    done = bench.lab.command("stop", bench.rig, "--set", "axes.wheel.twin.inertia=4")
    assert (done.returncode, "needs a unit" in done.stderr, "wheel: stopped" in done.stdout) == (0, True, True)


def test_only_its_own_stop_clears_a_drives_lockout(lab):
    port = {"links.can0.channel": str(lab.folder / "port")}
    mine, other = (UnconfirmedStops(load_rig(lab.rig(changes=port | {"axes.wheel.node": n})), ["can0"]) for n in (3, 4))
    mine.mark("wheel", "a long first reason")
    mine.mark("wheel", "killed")
    other.clear("wheel")
    assert other.reason().startswith("killed, for wheel") and other.reason().endswith("3)")
    mine.clear("wheel")
    assert other.reason() is None
