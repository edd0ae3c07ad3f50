"""Every decoded sample reaches the limits and the checks, and none lies unread or is lost without a trace."""

import math
import os
import struct

import pytest

from support.roles import ESTIMATES, NODE, Controller

UNDER_30 = {"name": "overspeed", "always": "wheel.velocity < 30 rad/s"}
OTHER_NODES_FRAME = Controller.line(0x7E0, bytes(8))


def run_with_spike(lab, speed_rad_s, **keys):
    """The drive reports that speed once, and its usual one after it, both within one tick."""
    live = lab.start(lab.scenario(rate="50 Hz", **keys)).until(0.6)
    position = live.emulator("motor.position") / math.tau
    lines = (
        Controller.line(NODE << 5 | ESTIMATES, struct.pack("<ff", position, v / math.tau)) for v in (speed_rad_s, 20)
    )
    os.write(live.far_end, b"".join(lines))
    return live.wait()


def test_a_sample_between_two_ticks_breaks_a_check(lab):
    run = run_with_spike(lab, 45, checks=[UNDER_30])
    assert run["wheel.velocity"].max() < 30
    (check,) = run.result["checks"]
    assert (run.verdict, check["margin"]) == ("fail", pytest.approx(-15))
    assert check["values_at_worst"] == {"wheel.velocity": pytest.approx(45)}


def test_a_sample_between_two_ticks_is_a_measurements_extreme(lab):
    run = run_with_spike(lab, 45, measurements=[{"name": "top", "highest": "wheel.velocity"}])
    assert run.result["measurements"][0]["value"] == pytest.approx(45)


def test_a_sample_between_two_ticks_trips_the_rigs_limit(lab):
    run = run_with_spike(lab, 90)
    assert (run.verdict, run.reason_codes) == ("aborted", ["axis_tripped"])


def flood(lab, frames_per_tick):
    live = lab.start(lab.scenario(rate="50 Hz"), changes={"links.can0.transfer_time": False}).until(0.4)
    unsent = b""
    for tick in range(21, 36):
        unsent += OTHER_NODES_FRAME * frames_per_tick
        unsent = unsent[os.write(live.far_end, unsent) :]
        live.session.advance(until_s=0.02 * tick)
    return live.wait()


def test_a_busy_link_is_read_until_it_is_empty(lab):
    run = flood(lab, 150)
    assert (run.verdict, run.result["links"]["can0"]["backlog_s"]) == ("pass", 0)
    assert sum(frame == 0x7E0 for frame in run.frames["id"].to_pylist()) == 15 * 150


def test_a_backlog_is_measured_and_ages_the_readback(lab):
    run = flood(lab, 400)
    assert run.verdict != "pass"
    assert run.result["links"]["can0"]["backlog_s"] >= 0.04 and run.record.recorded["wheel.age"].max() >= 0.04
