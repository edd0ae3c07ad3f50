"""Frames that a test sends, and waits for, by hand."""

import pytest

from support.lab import frames_with_id
from support.roles import ESTIMATES, EXTERNAL, GATEWAY, HEARTBEAT, NODE, SERVED, SET_VELOCITY, Controller
from twinrig import LiveRun, RunNotPassed
from twinrig.api import ExpectedVerdict
from twinrig.loop.io.frames import Message
from twinrig.schema.rig import load_rig

SETPOINT, BEAT, ESTIMATE = (NODE << 5 | command for command in (SET_VELOCITY, HEARTBEAT, ESTIMATES))


def public(live):
    return LiveRun(live.session, ExpectedVerdict())


def test_a_frame_is_sent_past_the_faults_and_a_wait_is_the_runs_check(lab):
    faults = [{"kind": "blackout", "direction": "command", "duration": "40 ms"}]
    live = public(lab.start(lab.scenario(checks=None, faults=faults)))
    sent = live.send_frame(0x321, [1, 2])
    beat = live.wait_for_frame(BEAT, timeout_s=0.2)
    again = live.wait_for_frame(BEAT, timeout_s=0.2)
    moving = live.wait_for_frame(ESTIMATE, where=lambda frame: frame.data[4:] != bytes(4))
    live.wait_until(0.3)
    run = live.finish()
    assert again.time_s - beat.time_s == pytest.approx(0.1)
    assert [wait["time_s"] for wait in run.result["waits"]] == [beat.time_s, again.time_s, moving.time_s]
    (frame,) = frames_with_id(run, 0x321)
    assert (frame["data"], frame["direction"], frame["fate"]) == (b"\x01\x02", "command", "delivered")
    assert frame["time"] == sent.time_s < 0.04


def test_a_wait_that_runs_out_fails_the_run_and_our_own_frames_do_not_meet_it(lab):
    live = public(lab.start(lab.scenario(checks=None)))
    with pytest.raises(RunNotPassed, match=r"a frame 0x6d on can0` timed out at 0\.05 s") as raised:
        live.wait_for_frame(SETPOINT, timeout_s=0.05)
    assert raised.value.run.verdict == "fail"


@pytest.mark.parametrize("role", [SERVED, GATEWAY], ids=["served", "gateway"])
def test_frames_go_to_a_controller_outside_and_an_early_reply_is_not_missed(lab, role):
    controller = Controller(lab, role)
    live = public(controller.live)
    asked = live.send_frame(ESTIMATE, b"\x22")
    controller.send(0x7E8, b"\x7f")
    controller.send(0x7E8, b"\x62\x01")
    controller.hold(0, 0.05)
    assert (ESTIMATE, b"\x22") in controller.received
    reply = live.wait_for_frame(0x7E8, b"\x62", after=asked, timeout_s=0)
    assert (reply.data, reply.time_s > asked.time_s) == (b"\x62\x01", True)
    with pytest.raises(ValueError, match="no link on the drive's side" if role is SERVED else "would bypass"):
        live.send_frame(SETPOINT, bytes(8), side="drive")


def test_nothing_is_sent_once_the_stop_has_begun(lab):
    started = lab.start()
    started.session.instance.request_stop()  # which the tick learns of as it takes the frame
    for _ in range(2):
        with pytest.raises(RuntimeError, match="was not sent: the run is not running"):
            public(started).send_frame(0x321)
    assert not frames_with_id(started.wait(), 0x321)


def test_nothing_is_sent_on_an_observed_bus(lab):
    started = lab.start(lab.scenario(policy=EXTERNAL), changes={"axes.wheel.role": "observed"})
    with pytest.raises(ValueError, match="only listens on can0"):
        public(started).send_frame(0x321)
    assert public(started).wait_for_frame(BEAT, timeout_s=0.3).link == "can0"
    assert started.wait().result["links"]["can0"]["sent"] == 0


def test_bad_frames_are_refused_and_the_run_goes_on(lab):
    live = public(lab.start())
    for arguments, keys, said in [
        ((SETPOINT, bytes(8)), {}, "belongs to the protocol of wheel.*manual policy"),
        ((2**29,), {}, "whole number from 0"),
        ((0x800,), {"extended": False}, "does not fit a standard frame"),
        ((0x321, bytes(9)), {}, "9 bytes do not fit"),
        ((0x321, bytes(12)), {"fd": True}, "classic CAN only"),
        ((0x321, 5), {}, "must be bytes"),
        ((0x321,), {"axis": "whel"}, "Did you mean wheel"),
    ]:
        with pytest.raises((ValueError, TypeError), match=said):
            live.send_frame(*arguments, **keys)
    assert not frames_with_id(live.wait(), 0x321)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["odrive", "odrive-0.5", "moteus", "vesc-can", "cia402", "dbc"])
def test_every_id_that_drives_an_axis_is_out_of_a_tests_reach(lab, name):
    axis = load_rig(f"emulated-{name}").axes["wheel"]
    frames = lab.run(lab.scenario(duration="0.1 s"), f"emulated-{name}").frames.to_pylist()
    sent = {Message(frame["id"], flags=frame["extended"]) for frame in frames if frame["direction"] == "command"}
    assert sent
    assert all(axis.owns_frame(message) for message in sent)
    assert not axis.owns_frame(Message(0x355))
