"""Each disaster strikes while the emulated motor turns, and is judged from the emulator's side of the wire."""

import os
import resource
import shutil
import subprocess
import time
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM

import pytest

from support.lab import EMULATED_RIGS, ODRIVE, SERVO_RIGS
from support.retries import must_stop
from support.served import NO_WATCHDOG, is_alive, kill_together
from support.servos import DYNAMIXEL, on_joint
from support.waiting import TIMEOUT_S, wait_for
from twinrig import open_run

pytestmark = pytest.mark.realtime
ON_A_PTY = [name for name in EMULATED_RIGS if "socketcan" not in name]
WAYWARD_POLICY = """
import twinrig
from twinrig.loop.jit.primitives import floats_at

@twinrig.policy(state=["x"], writes={"speed": "rad/s"}, connect={"speed": "wheel.command.velocity"})
def wayward(inputs, outputs, parameters, state, clock):
    outputs.speed = 20.0
    if clock.time_s > 1.0:
        %s
"""
TURNING_TEST = """
import ctypes, pathlib, time

def test_turning(bench):
    live = bench.start("%s")
    live.wait_until(0.8)
    %s
    live.wait()
"""
HOLD_THE_GIL = 'pathlib.Path("holding").touch(); ctypes.PyDLL(None).sleep(4); pathlib.Path("released").touch()'


def run_cli(bench, **keys):
    victim = bench.spawn("twinrig", "run", bench.scenario(duration="60 s", **keys))
    return victim, *bench.wait_until_turning()


def run_pytest(bench, body, *options):
    test = bench.lab.write("test_turning.py", TURNING_TEST % (bench.lab.scenario(duration="60 s"), body))
    victim = bench.spawn("pytest", test, *options)
    return victim, *bench.wait_until_turning()


def assert_aftermath(bench, victim, folder, processes, reason, *, confirmed=True, next_run="pass"):
    bench.wait_until_stopped()
    assert victim.wait(TIMEOUT_S) != 0
    wait_for(lambda: not any(map(is_alive, processes.values())), "no process is left")
    run = open_run(folder)
    assert run.verdict == "aborted", bench.output
    assert reason in " ".join(run.reasons), (run.reasons, bench.output)
    assert run.result["stop"]["confirmed"] == confirmed, run.reasons
    assert run[f"{bench.axis}.velocity"].max() > bench.turning_rad_s * 2 / 3  # on a busy computer, the readback lags
    assert run.frames.num_rows > run.signals.rows
    with must_stop():
        assert not bench["firmware.enabled"]
    following = bench.run()
    assert following.verdict == next_run, following.reasons
    return run, following


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["process", "group"])
@pytest.mark.parametrize(
    "number",
    [*(pytest.param(number, marks=pytest.mark.slow) for number in (SIGINT, SIGTERM, SIGHUP)), SIGKILL],
    ids=lambda number: number.name,
)
def test_a_signal_to_the_supervisor(serve, number, send):
    bench = serve(changes=NO_WATCHDOG)
    victim, folder, processes = run_cli(bench)
    send(victim.pid, number)
    assert_aftermath(bench, victim, folder, processes, "supervisor died" if number == SIGKILL else number.name)
    assert victim.returncode == (-SIGKILL if number == SIGKILL else 5)


@pytest.mark.slow
def test_ctrl_c_again_and_again_does_not_cut_the_stop_short(serve):
    bench = serve(changes=NO_WATCHDOG | {"axes.wheel.stop.method": "coast"})
    victim, folder, processes = run_cli(bench)
    for _ in range(5):
        victim.send_signal(SIGINT)
        time.sleep(0.05)
    assert_aftermath(bench, victim, folder, processes, "SIGINT")


@pytest.mark.slow
@pytest.mark.parametrize("victim_role", ["supervisor", "engine"])
def test_a_run_with_record_keeps_its_last_ticks(serve, victim_role):
    bench = serve(changes=NO_WATCHDOG)
    victim, folder, processes = run_cli(bench, record={"segment": "1 s"})
    os.kill(processes[victim_role], SIGKILL)
    bench.wait_until_stopped()
    assert victim.wait(TIMEOUT_S) != 0
    wait_for(lambda: not any(map(is_alive, processes.values())), "no process is left")
    run = open_run(folder)
    assert (run.verdict, run.reason_codes[0], run.result["stop"]["confirmed"]) == ("aborted", "process_lost", True)
    assert run.full_rate[f"{bench.axis}.velocity"].max() > bench.turning_rad_s * 2 / 3


@pytest.mark.slow
def test_a_frozen_supervisor(serve):
    bench = serve(changes=NO_WATCHDOG)
    victim, folder, processes = run_cli(bench)
    victim.send_signal(SIGSTOP)
    bench.wait_until_stopped()
    victim.send_signal(SIGCONT)
    assert_aftermath(bench, victim, folder, processes, "supervisor stopped responding")


ENGINE_SIGNALS = [(SIGTERM, "ended by a signal"), (SIGKILL, "died (SIGKILL)"), (SIGSTOP, "hung")]


@pytest.mark.parametrize(("number", "reason"), ENGINE_SIGNALS, ids=["SIGTERM", "SIGKILL", "SIGSTOP"])
def test_a_signal_to_the_engine(serve, number, reason):
    bench = serve(changes=NO_WATCHDOG)
    victim, folder, processes = run_cli(bench)
    os.kill(processes["engine"], number)
    run, _ = assert_aftermath(bench, victim, folder, processes, reason)
    assert "stop" in run.frames["role"].to_pylist()


@pytest.mark.parametrize(("number", "reason"), ENGINE_SIGNALS, ids=["SIGTERM", "SIGKILL", "SIGSTOP"])
@pytest.mark.slow
def test_a_signal_to_the_engine_while_a_test_holds_the_gil(serve, number, reason):
    bench = serve(changes=NO_WATCHDOG)
    victim, folder, processes = run_pytest(bench, HOLD_THE_GIL)
    wait_for((bench.lab.folder / "holding").exists, "the test holds the GIL")
    time.sleep(0.1)
    os.kill(processes["engine"], number)
    bench.wait_until_stopped()
    assert not (bench.lab.folder / "released").exists()
    assert_aftermath(bench, victim, folder, processes, reason)


def test_both_killed_at_once_leaves_the_watchdog_and_a_locked_out_rig(serve):
    bench = serve()
    victim, folder, processes = run_cli(bench)
    time.sleep(0.5)
    kill_together([processes["engine"], processes["supervisor"]])
    _, blocked = assert_aftermath(bench, victim, folder, processes, "never closed", confirmed=False, next_run="blocked")
    assert bench["firmware.watchdog_trips"] == 2
    assert blocked.reason_codes[0] == "rig_locked_out"
    assert bench.lab.command("stop", bench.rig).returncode == 0
    assert bench.run().verdict == "pass"


@pytest.mark.parametrize(("method", "reason"), [("signal", "Timeout"), ("thread", "supervisor died")])
@pytest.mark.slow
def test_pytest_timeout(serve, method, reason):
    bench = serve(changes=NO_WATCHDOG)
    bench.run()  # so that the time-out is not spent compiling
    victim, folder, processes = run_pytest(bench, "pass", "--timeout=8", f"--timeout-method={method}")
    assert_aftermath(bench, victim, folder, processes, reason)


@pytest.mark.parametrize(("body", "reason"), [("raise OSError('oops')", "OSError: oops"), ("assert 1 == 2", "1 == 2")])
@pytest.mark.slow
def test_an_exception_in_a_test(serve, body, reason):
    bench = serve(changes=NO_WATCHDOG)
    assert_aftermath(bench, *run_pytest(bench, body), reason)


@pytest.mark.parametrize(
    ("misdeed", "reason"),
    [
        ("while state.x >= 0.0: state.x += 1.0", "hung in the block `policy`"),
        ("floats_at(8)[clock.tick] = 1.0", "died (SIGSEGV) in the block `policy`"),
        ("raise ValueError()", "the block `policy` raised"),
    ],
    ids=["loops", "segfaults", "raises"],
)
@pytest.mark.slow
def test_a_wayward_block(serve, misdeed, reason):
    bench = serve(changes=NO_WATCHDOG)
    bench.lab.write("wayward.py", WAYWARD_POLICY % misdeed)
    run, _ = assert_aftermath(bench, *run_cli(bench, policy={"kind": "./wayward.py:wayward"}), reason)
    assert run["time"][-1] > 0.9


@pytest.mark.slow
def test_the_port_vanishes_and_returns(serve):
    bench = serve(changes=NO_WATCHDOG, with_cable=True)
    started = run_cli(bench)
    bench.cable.unplug()
    time.sleep(0.5)
    assert bench["firmware.enabled"]
    bench.cable.plug()
    assert_aftermath(bench, *started, "the port was lost")


@pytest.mark.slow
def test_the_port_stays_away_so_the_last_resort_is_used(serve):
    resort = {"actions.power_off": {"command": "touch powered-off"}, "last_resort": "power_off"}
    bench = serve(changes=resort | {"axes.wheel.watchdog": "300 ms"}, with_cable=True)
    victim, folder, processes = run_cli(bench)
    bench.cable.unplug()
    victim.wait(TIMEOUT_S)
    bench.cable.plug()
    run, blocked = assert_aftermath(
        bench, victim, folder, processes, "NOT CONFIRMED", confirmed=False, next_run="blocked"
    )
    assert blocked.reason_codes[0] == "rig_locked_out"
    assert "STOP NOT CONFIRMED" in bench.output
    assert (bench.lab.folder / "powered-off").exists()
    assert [action["name"] for action in run.result["actions"]] == ["power_off"]


@pytest.mark.slow
def test_the_drive_reboots(serve):
    bench = serve(changes=NO_WATCHDOG)
    started = run_cli(bench)
    bench["powered"] = 0
    wait_for(lambda: bench["sensed.booting"], "it is off")
    bench["powered"] = 1
    assert_aftermath(bench, *started, "rebooted")


@pytest.mark.slow
def test_the_drive_faults(serve):
    bench = serve(changes=NO_WATCHDOG)
    started = run_cli(bench)
    bench["injected_fault"] = 1
    _, blocked = assert_aftermath(bench, *started, "gate driver", next_run="blocked")
    assert "active error: gate driver" in blocked.reasons[0]
    bench["injected_fault"] = 0
    assert bench.lab.command("stop", bench.rig, "--clear-errors").returncode == 0
    assert bench.run().verdict == "pass"


@pytest.mark.slow
def test_the_drive_falls_silent(serve):
    bench = serve(changes=NO_WATCHDOG)
    started = run_cli(bench)
    bench["muted"] = 1
    assert_aftermath(bench, *started, "fell silent", confirmed=False, next_run="blocked")
    assert bench.lab.command("stop", bench.rig).returncode == 5
    bench["muted"] = 0
    assert bench.run().reason_codes[0] == "rig_locked_out"


@pytest.fixture
def small_disk(lab):
    if not shutil.which("mount"):
        pytest.skip("there is no `mount` to make a small disk with")
    lab.runs.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", lab.runs], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield
    subprocess.run(["umount", "--lazy", lab.runs], check=True)


@pytest.mark.slow
def test_the_disk_fills(serve, small_disk):
    bench = serve(changes=NO_WATCHDOG)
    victim, folder, processes = run_cli(bench)
    time.sleep(0.5)
    with pytest.raises(OSError, match="No space"):
        (bench.lab.runs / "ballast").write_bytes(bytes(2**24))
    victim.wait(TIMEOUT_S)
    refused = bench.lab.command("run", "lossy-link", "--runs", bench.lab.runs)
    assert (refused.returncode, "No space left" in refused.stderr) == (4, True)
    (bench.lab.runs / "ballast").unlink()
    assert_aftermath(bench, victim, folder, processes, "No space left")


@pytest.mark.slow
def test_the_record_cannot_grow(serve):
    """A full disk, for those who cannot mount one."""
    bench = serve(changes=NO_WATCHDOG)
    victim, folder, processes = run_cli(bench)
    time.sleep(0.5)
    resource.prlimit(victim.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
    assert_aftermath(bench, victim, folder, processes, "could not be written")


def test_twinrig_stop_while_a_run_holds_the_rig(serve):
    bench = serve(changes=NO_WATCHDOG)
    started = run_cli(bench)
    stopped = bench.lab.command("stop", bench.rig)
    assert stopped.returncode == 0, stopped
    assert f"process {started[0].pid}" in stopped.stdout
    assert_aftermath(bench, *started, "twinrig stop")


@pytest.mark.slow
def test_twinrig_stop_while_both_processes_are_frozen(serve):
    bench = serve(changes=NO_WATCHDOG)
    _, _, processes = run_cli(bench)
    for pid in processes.values():
        os.kill(pid, SIGSTOP)
    try:
        with must_stop():
            assert bench.lab.command("stop", bench.rig).returncode == 0
            assert not bench["firmware.enabled"]
    finally:
        for pid in processes.values():
            os.kill(pid, SIGKILL)


@pytest.mark.parametrize("rig", [name for name in ON_A_PTY if name != ODRIVE])
@pytest.mark.parametrize(("role", "reason"), [("supervisor", "supervisor died"), ("engine", "engine died")])
@pytest.mark.slow
def test_each_driver_is_stopped_by_the_survivor(serve, rig, role, reason):
    bench = serve(rig, {"axes.wheel.watchdog": "400 ms"})
    victim, folder, processes = run_cli(bench)
    os.kill(processes[role], SIGKILL)
    bench.wait_until_stopped()
    assert bench["firmware.watchdog_trips"] == 1  # only the proof
    assert_aftermath(bench, victim, folder, processes, reason)


@pytest.mark.parametrize("rig", [name for name in ON_A_PTY if name != ODRIVE])
@pytest.mark.slow
def test_each_driver_is_recovered_after_both_are_killed(serve, rig):
    bench = serve(rig, {"axes.wheel.watchdog": "300 ms"})
    _, _, processes = run_cli(bench)
    kill_together(processes.values())
    with must_stop():
        wait_for(lambda: bench["firmware.watchdog_trips"] >= 2, "the watchdog trips")
        wait_for(lambda: abs(bench["motor.true_velocity"]) < 0.5, "the shaft is at rest")
    assert bench["firmware.watchdog_trips"] == 2
    assert bench.run().reason_codes[0] == "rig_locked_out"
    stopped = bench.lab.command("stop", bench.rig, "--clear-errors")
    assert stopped.returncode == 0, stopped
    assert bench.run().reasons == []


def start_servo(serve, rig):
    bench = serve(rig, on_joint(watchdog="400 ms") if rig == DYNAMIXEL else {})
    started = run_cli(bench)
    wait_for(lambda: bench["motor.true_position"] > 0.2, "it has moved")
    return bench, *started


@pytest.mark.parametrize("rig", SERVO_RIGS)
@pytest.mark.parametrize(("role", "reason"), [("supervisor", "supervisor died"), ("engine", "engine died")])
@pytest.mark.slow
def test_each_servo_is_stopped_by_the_survivor(serve, rig, role, reason):
    bench, victim, folder, processes = start_servo(serve, rig)
    os.kill(processes[role], SIGKILL)
    bench.wait_until_stopped()
    assert bench["firmware.watchdog_trips"] == (rig == DYNAMIXEL)  # only the proof
    assert_aftermath(bench, victim, folder, processes, reason)


@pytest.mark.parametrize("rig", SERVO_RIGS)
@pytest.mark.slow
def test_each_servo_halts_still_powered_after_both_are_killed_and_is_recovered(serve, rig):
    bench, _, _, processes = start_servo(serve, rig)
    kill_together(processes.values())
    killed_at_rad = bench["motor.true_position"]
    with must_stop():
        wait_for(lambda: bench["firmware.watchdog_trips"] == 2 * (rig == DYNAMIXEL), "a watchdog trips")
        wait_for(lambda: abs(bench["motor.true_velocity"]) < bench.rest_rad_s, "the shaft is at rest")
    assert (bench["firmware.enabled"], bench["motor.true_position"]) == (1, pytest.approx(killed_at_rad, abs=0.1))
    assert bench.run().reason_codes[0] == "rig_locked_out"
    stopped = bench.lab.command("stop", bench.rig)
    assert stopped.returncode == 0, stopped
    with must_stop():
        assert not bench["firmware.enabled"]
    assert bench.run().reasons == []
