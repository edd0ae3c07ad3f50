"""Every way out of a run goes through its shutdown, even when twinrig itself fails or is interrupted."""

import gc
import json
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from support.calibration import WHEEL_POSTERIOR
from support.lab import LOOSE_TIMING, ODRIVE
from twinrig.calibration.tracking.online import OnlineTracker
from twinrig.cli import app
from twinrig.loop.layout import Phase
from twinrig.runner import results, sequencer
from twinrig.runner.options import Options
from twinrig.runner.session import execute
from twinrig.runner.startup import Startup
from twinrig.util.errors import Blocked


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def stored_result(lab):
    return json.loads(next(lab.runs.glob("*/run.json")).read_text())


def test_a_signal_just_before_the_shutdown_does_not_skip_it(lab, monkeypatch):
    sessions, deferring_signals = [], sequencer.deferring_signals

    def interrupt_once():
        monkeypatch.setattr(sequencer, "deferring_signals", deferring_signals)
        signal.raise_signal(signal.SIGINT)

    def refuse(*_):
        monkeypatch.setattr(sequencer, "deferring_signals", interrupt_once)
        raise Blocked("a refusal after arming")

    monkeypatch.setattr(Startup, "start_scenario", refuse)
    with pytest.raises(KeyboardInterrupt):
        lab.prepare().start(on_created=sessions.append)
    assert (sessions[0].is_finished, sessions[0].instance.phase) == (True, Phase.CLOSED)
    assert stored_result(lab)["stop"]["axes"]["wheel"]["confirmed"]


def test_an_error_in_one_step_of_the_shutdown_does_not_skip_the_later_ones(lab, monkeypatch):
    live = lab.start().until(0.5)
    monkeypatch.setattr(
        type(live.session.sequencer.armings["wheel"]), "has_changed_settings", property(raising(KeyError()))
    )
    run = live.wait()
    assert (run.reason_codes, run.result["stop"]["axes"]["wheel"]["confirmed"]) == (["harness_failed"], True)


def test_a_session_that_is_dropped_is_stopped_and_aborted(lab):
    execute(lab.prepare().graph, Options(runs=lab.runs)).advance(until_s=0.5)
    gc.collect()
    result = stored_result(lab)
    assert (result["reason_codes"], result["stop"]["confirmed"]) == (["run_abandoned"], True)


def test_python_exits_with_a_virtual_run_of_user_code_unfinished(lab):
    lab.command("init", ".")
    script = (
        "from twinrig.runner.options import Options, prepare; from twinrig.runner.session import execute\n"
        "session = execute(prepare('hold.scenario.yaml', Options('sim')), Options('sim'))\n"
        "session.advance(until_s=0.1)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=lab.folder, check=True, timeout=300)
    assert stored_result(lab)["verdict"] == "aborted"


def test_an_interrupted_tracker_arms_nothing(lab, monkeypatch):
    monkeypatch.setattr(OnlineTracker, "__init__", raising(KeyboardInterrupt()))
    options = ["--scenario", lab.scenario(duration="20 s"), "--rig", ODRIVE, "--as", "lockstep", "--runs", lab.runs]
    CliRunner().invoke(app, [str(word) for word in ("track", WHEEL_POSTERIOR, *options)])
    result = stored_result(lab)
    assert (result["reason_codes"], result["stop"]["axes"]) == (["interrupted"], {})


@pytest.mark.realtime
def test_an_error_while_judging_in_the_background_reaches_the_caller(lab, monkeypatch):
    monkeypatch.setattr(results, "finish_run", raising(KeyError("the ledger")))
    with pytest.raises(KeyError):
        lab.run(lab.scenario(duration="0.2 s"), form="emulated", changes=LOOSE_TIMING)
