"""An external controller in its own process, on pseudo-terminals in real time. It shares no code with twinrig."""

import os
import subprocess
import sys
from contextlib import ExitStack, closing
from signal import SIGKILL, SIGSTOP

import pytest

from support.lab import ROOT
from support.pty_bus import PtyBus
from support.retries import must_stop
from support.roles import CRUISE, LONG_TIMEOUTS, example, slower_example_dbc
from support.served import NO_WATCHDOG, is_alive
from support.waiting import TIMEOUT_S, wait_for
from twinrig import open_run
from twinrig.analysis.summary import summarise
from twinrig.drivers.links.serial import devices
from twinrig.schema.rig import load_rig
from twinrig.tools.stop import stop_rig

pytestmark = pytest.mark.realtime
slow = pytest.mark.slow
ECU = [sys.executable, "-I", ROOT / "tests" / "support" / "example_ecu.py"]
DBC = ROOT / "rigs" / "example-drive.dbc"
REACTION = {"policy.wait": "60 s", "duration": "2.2 s", "checks[1].within": "900 ms", "checks[1].held_for": "200 ms"}
LISTENING = [b"C", b"S8", b"M1", b"L", b"O", b"C", b"M0"]


@pytest.fixture(autouse=True)
def _slower_reports(lab):
    """Write the DBC file that copies of the shipped rigs refer to, with slower reports."""
    lab.write(DBC.name, slower_example_dbc())


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_ecu(cleanup):
    def start(port, *options):
        process = cleanup.enter_context(subprocess.Popen([*ECU, port, DBC, *options]))
        cleanup.callback(process.kill)
        return process

    return start


@pytest.fixture
def run_with_ecu(lab, start_ecu):
    """Return a function that runs a scenario on a port that twinrig creates, which needs no --arm."""

    def run(scenario, rig, changes, *options):
        start_ecu(lab.folder / "ecu", *options)
        finished = lab.run(
            scenario, lab.rig(rig), None, LONG_TIMEOUTS | {"links.ecu.alias": str(lab.folder / "ecu")} | changes
        )
        assert not (lab.folder / "ecu").is_symlink()
        return finished

    return run


def on_bus(bus):
    return {"links.ecu": {"interface": "slcan", "bitrate": 1000000, "channel": bus.twinrig.channel}}


@pytest.mark.parametrize("role", ["served", pytest.param("gateway", marks=slow)])
def test_the_controller_passes_on_a_port_that_twinrig_created(lab, run_with_ecu, capsys, role):
    run = run_with_ecu(example("ecu-cruise"), f"ecu-{role}", CRUISE)
    assert run.verdict == "pass", run.reasons
    assert run["wheel.velocity"][-1] == pytest.approx(20.94, abs=1)
    assert run.result["sources"] == {"wheel": "emulated", "policy": "emulated"}
    assert f"Waiting up to 60 s for the controller on {lab.folder / 'ecu'} (slcan)." in capsys.readouterr().err


@slow
@pytest.mark.parametrize("role", ["served", "gateway"])
def test_the_controller_passes_on_an_existing_bus_only_when_armed(lab, cleanup, start_ecu, role):
    bus = cleanup.enter_context(closing(PtyBus()))
    arguments = (example("ecu-cruise"), lab.rig(f"ecu-{role}"), None, LONG_TIMEOUTS | CRUISE | on_bus(bus))
    assert "not armed" in lab.run(*arguments).reasons[0]
    assert "emulated, and --require hardware" in lab.run(*arguments, arm=True, require="hardware").reasons[0]
    assert bus.twinrig.frames == []
    start_ecu(bus.ecu.channel)
    run = lab.run(*arguments, arm=True)
    assert run.verdict == "pass", run.reasons
    assert run.source == "emulated"


@slow
def test_a_real_controller_against_a_served_drive_is_evidence_about_the_controller(
    lab, cleanup, start_ecu, monkeypatch
):
    """The pty is passed off as a real port, to test the bookkeeping."""
    monkeypatch.setattr(devices, "source_of", lambda _: "hardware")
    bus = cleanup.enter_context(closing(PtyBus()))
    start_ecu(bus.ecu.channel)
    run = lab.run(
        example("ecu-cruise"),
        lab.rig("ecu-served", LONG_TIMEOUTS | on_bus(bus)),
        None,
        CRUISE,
        arm=True,
        require="hardware",
    )
    assert run.verdict == "pass", run.reasons
    assert (run.source, run.result["sources"]) == ("hardware", {"wheel": "emulated", "policy": "hardware"})
    assert "(hardware, against an emulated wheel)" in summarise(run.evaluation).splitlines()[0]
    assert "evidence about its controller alone" in summarise(run.evaluation)


@slow
def test_stop_reaches_a_run_that_holds_only_the_port_of_its_controller(lab, cleanup):
    rig = lab.rig("ecu-served", LONG_TIMEOUTS | on_bus(cleanup.enter_context(closing(PtyBus()))))
    live = lab.start(example("ecu-cruise"), rig, None, {"policy.wait": "0 s", "duration": "60 s"}, arm=True)
    assert "it was told to stop, and did" in stop_rig(load_rig(rig)).notes[-1]
    assert live.wait().reason_codes[0] == "operator_stop"


@slow
def test_the_controller_passes_while_observed_and_twinrig_writes_no_frame(lab, serve, cleanup, start_ecu):
    bench = serve("emulated-dbc", LONG_TIMEOUTS)
    bus = cleanup.enter_context(closing(PtyBus(bench.channel)))
    rig = lab.rig("ecu-observed", LONG_TIMEOUTS | {"links.can0.channel": bus.twinrig.channel})
    prepared = lab.prepare(example("ecu-cruise"), rig, None, CRUISE)  # first, as compiling would stall this bus
    start_ecu(bus.ecu.channel)
    wait_for(lambda: bench["motor.true_velocity"] > 15, "the motor turns")
    run = prepared.start().wait()
    assert run.verdict == "pass", run.reasons
    directions = {(frame["id"], frame["direction"]) for frame in run.frames.to_pylist()}
    assert directions == {(256, "command"), (257, "command"), *((i, "feedback") for i in (384, 385, 386))}
    doctor, stop = lab.command("doctor", rig), lab.command("stop", rig)
    assert (doctor.returncode, "its commands are received" in doctor.stdout) == (0, True), doctor.stdout
    assert (stop.returncode, "NOT CONFIRMED: it is only observed" in stop.stdout) == (5, True), stop.stdout
    assert (bus.twinrig.lines, bus.twinrig.unfinished) == (2 * LISTENING, b"")
    assert bench["motor.true_velocity"] > 15


@slow
@pytest.mark.parametrize(
    ("role", "fault", "check"),
    [
        ("served", "frozen-counter", "distrusts-it"),
        ("gateway", "frozen-counter", "distrusts-it"),
        ("served", "drive-fault", "lets-go"),
        ("gateway", "drive-fault", "lets-go"),
    ],
)
def test_the_controller_fails_with_a_flaw_and_passes_without_it(run_with_ecu, role, fault, check):
    correct = run_with_ecu(example(f"ecu-{fault}"), f"ecu-{role}", REACTION)
    assert correct.verdict == "pass", correct.reasons
    flawed = run_with_ecu(example(f"ecu-{fault}"), f"ecu-{role}", REACTION, "--flaw", f"ignores-{fault}")
    assert flawed.verdict == "fail", flawed.reasons
    (reason,) = flawed.reasons
    assert flawed.reason_codes == ["check_failed"] and check in reason
    assert reason.endswith(f"faults active: {flawed.result['faults'][0]['name']}")


@slow
@pytest.mark.parametrize("victims", [["supervisor"], ["engine"], ["engine", "supervisor"]], ids="+".join)
def test_killing_a_gateway_stops_the_motor_although_the_controller_keeps_sending(
    lab, serve, cleanup, start_ecu, victims
):
    """Unless both die, the drive has no watchdog, so only twinrig can have stopped it."""
    bench = serve("emulated-dbc", LONG_TIMEOUTS | (NO_WATCHDOG if len(victims) == 1 else {}))
    bus = cleanup.enter_context(closing(PtyBus()))
    bench.rig = lab.rig(bench.rig, {"axes.wheel.role": "gateway", "axes.wheel.ecu_link": "ecu"} | on_bus(bus))
    ecu = start_ecu(bus.ecu.channel, "--flaw", "ignores-drive-fault")
    supervisor = bench.spawn(
        "twinrig", "run", example("ecu-cruise"), "--set", "duration=60 s", "--set", "policy.wait=60 s"
    )
    folder, processes = bench.wait_until_turning()
    trips = bench["firmware.watchdog_trips"]
    for number in (SIGSTOP, SIGKILL)[len(victims) == 1 :]:  # frozen first, so that neither detects the other's death
        for victim in victims:
            os.kill(processes[victim], number)
    bench.wait_until_stopped()
    assert supervisor.wait(TIMEOUT_S) != 0
    wait_for(lambda: not any(map(is_alive, processes.values())), "no process is left")
    sent = len(bus.ecu.frames)
    wait_for(lambda: len(bus.ecu.frames) > sent + 20, "the controller has sent more")
    controls = [frame for frame in bus.ecu.frames[sent:] if frame.startswith(b"t101")]
    assert all(int(frame[5:7], 16) & 1 for frame in controls), "the controller no longer requests enable"
    assert ecu.poll() is None
    with must_stop():
        assert not bench["firmware.enabled"]
    assert bench["firmware.watchdog_trips"] - trips == len(victims) - 1
    run = open_run(folder)
    assert (run.verdict, run.result["stop"]["confirmed"]) == ("aborted", len(victims) == 1), run.reasons
