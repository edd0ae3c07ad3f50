"""Events that a test means to cause, and the rig actions that cause them."""

import socket
import sys
import threading

import pytest

from support.served import is_alive
from support.waiting import wait_for
from twinrig import FileError

FORMS = pytest.mark.parametrize("form", ["sim", "lockstep"])
EFFECTS = {f"actions.{effect}": {"emulate": effect} for effect in ("drive_fault", "clear_fault", "mute", "unmute")}
CAUSES = {"reboot": ["power_cycle"], "drive_fault": ["drive_fault", "clear_fault"], "silence": ["mute", "unmute"]}


def provoke(lab, form, event, expect, rearm=True):
    actions = [{"at": f"{0.5 + 0.3 * n} s", "do": name} for n, name in enumerate(CAUSES[event])]
    actions += [{"at": "1.3 s", "do": "rearm"}] if rearm else []
    checks = [{"name": "back", "finally": f"wheel.velocity {'>' if rearm else '<'} 10 rad/s"}]
    scenario = lab.scenario(duration="2.5 s", actions=actions, expect=expect, checks=checks)
    return lab.run(scenario, lab.rig(changes=EFFECTS), form)


@FORMS
@pytest.mark.parametrize("event", CAUSES)
@pytest.mark.parametrize("rearm", [True, False])
def test_an_expected_event_lets_the_run_go_on_and_only_rearm_restarts_it(lab, form, event, rearm):
    run = provoke(lab, form, event, [{"event": event, "by": "1.2 s"}], rearm)
    assert run.reasons == []
    assert 0.5 <= run.result["expect"][0]["at_s"] <= 1.2
    assert run.result["actions"][0]["time_s"] == 0.5


@FORMS
@pytest.mark.parametrize("event", CAUSES)
def test_an_unexpected_event_aborts(lab, form, event):
    assert provoke(lab, form, event, []).verdict == "aborted"


@FORMS
def test_an_event_before_its_time_aborts_and_one_after_it_fails(lab, form):
    assert provoke(lab, form, "drive_fault", [{"event": "drive_fault", "after": "2 s"}]).verdict == "aborted"
    late = provoke(lab, form, "drive_fault", [{"event": "drive_fault", "by": "0.4 s"}])
    assert (late.verdict, "was due by 0.4 s" in late.reasons[0]) == ("fail", True)


@FORMS
@pytest.mark.parametrize("event", ["watchdog", *CAUSES])
def test_an_expected_event_that_never_comes_fails(lab, form, event):
    run = lab.run(lab.scenario(expect=[{"event": event}]), form=form)
    assert (run.verdict, run.reason_codes[0]) == ("fail", "expected_event_missing")


def test_no_check_passes_on_the_readback_of_a_silent_drive(lab):
    actions = [{"at": "0.4 s", "do": "mute"}, {"at": "0.8 s", "do": "unmute"}]
    checks = [{"name": "slow", "always": "wheel.velocity < 30 rad/s"}]
    run = lab.run(lab.scenario(actions=actions, expect=[{"event": "silence"}], checks=checks), lab.rig(changes=EFFECTS))
    assert (run.verdict, run.result["checks"][0]["passed"]) == ("invalid", False)


def virtual_rig(lab, action):
    return lab.rig(changes={"clock": "virtual", "actions.supply": action})


def test_a_command_runs_beside_the_rig_file_with_no_shell(lab):
    words = [sys.executable, "-c", "import sys, os; print(os.getcwd(), sys.argv[1])", "$HOME; `x`"]
    run = lab.run(
        lab.scenario(actions=[{"at": "0.2 s", "do": "supply"}]),
        virtual_rig(lab, {"command": words, "public": True}),
        None,
        arm=True,
    )
    assert run.result["actions"] == [
        {"name": "supply", "time_s": 0.2, "worked": True, "output": f"{lab.folder} $HOME; `x`"}
    ]


@pytest.mark.parametrize(
    "action", [{"command": "false"}, {"command": "./absent"}, {"command": "sleep 9", "timeout": "50 ms"}]
)
def test_an_action_that_fails_aborts(lab, action):
    run = lab.run(lab.scenario(actions=[{"at": "0.2 s", "do": "supply"}]), virtual_rig(lab, action), None, arm=True)
    assert (run.verdict, "supply failed" in run.reasons[0]) == ("aborted", True)


def test_scpi_lines_are_sent_and_queries_answered(lab):
    heard = []

    def instrument(server):
        with server.accept()[0] as client, client.makefile("rwb", 0) as stream:
            for line in stream:
                heard.append(line)
                stream.write(b"0.00\r\n" if b"?" in line else b"")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=instrument, args=(server,), daemon=True).start()
        scpi = {"port": f"socket://127.0.0.1:{server.getsockname()[1]}", "lines": ["OUTP OFF", "MEAS:VOLT?"]}
        assert lab.start(rig=virtual_rig(lab, {"scpi": scpi}), form=None, arm=True).action("supply") == "0.00"
    assert heard == [b"OUTP OFF\n", b"MEAS:VOLT?\n"]


def test_a_substituted_rig_never_runs_the_benchs_commands(lab):
    scenario = lab.scenario(actions=[{"at": "0.2 s", "do": "supply"}])
    with pytest.raises(FileError, match=r"actions\.supply\.emulate"):
        lab.run(scenario, virtual_rig(lab, {"command": "touch ran"}), "sim")
    assert lab.run(scenario, virtual_rig(lab, {"command": "touch ran", "emulate": "nothing"}), "sim").verdict == "pass"
    assert not (lab.folder / "ran").exists()


def test_an_action_that_is_never_reached_invalidates(lab):
    assert lab.run(lab.scenario(actions=[{"at": "5 s", "do": "power_cycle"}])).verdict == "invalid"


def test_no_real_action_without_arm(lab):
    scenario = lab.scenario(actions=[{"at": "0.2 s", "do": "supply"}])
    assert "--arm" in lab.run(scenario, virtual_rig(lab, {"command": "touch ran"}), None).reasons[0]
    assert lab.run(scenario, virtual_rig(lab, {"command": "touch ran", "emulate": "nothing"}), None).verdict == "pass"
    assert not (lab.folder / "ran").exists()


def test_an_action_that_times_out_takes_its_children_with_it(lab):
    action = {"command": ["sh", "-c", "sleep 30 & echo $! > child; wait"], "timeout": "1 s"}
    lab.run(lab.scenario(actions=[{"at": "0.2 s", "do": "supply"}]), virtual_rig(lab, action), None, arm=True)
    wait_for(lambda: not is_alive(int((lab.folder / "child").read_text())), "the child is gone", 5)


@pytest.mark.parametrize("condition", ["wheel.state == enabled", "wheel.error == 0", "wheel.bus_voltage > 20 V"])
def test_a_silent_drives_last_words_do_not_count(lab, condition):
    actions = [{"at": "0.2 s", "do": "mute"}, {"at": "0.8 s", "do": "unmute"}]
    checks = [{"name": "x", "always": condition, "between": ["0.5 s", "0.7 s"]}]
    run = lab.run(lab.scenario(actions=actions, expect=[{"event": "silence"}], checks=checks), lab.rig(changes=EFFECTS))
    assert run.verdict == "invalid"


def test_a_silence_is_not_taken_for_a_reboot_where_the_drive_would_announce_one(lab):
    assert provoke(lab, "sim", "silence", [{"event": "reboot"}], rearm=False).verdict == "fail"
    assert any(
        "is inferred" in note for note in provoke(lab, "lockstep", "reboot", [{"event": "reboot"}]).result["notes"]
    )
