"""The kernel's time stamps, and frame checks that use them."""

import time
from pathlib import Path

import can
import numpy as np
import pyarrow as pa
import pytest

from support.blocks import FramingBench
from support.lab import LOOSE_TIMING, shared_data
from support.traces import plan_with
from twinrig import LiveRun
from twinrig.analysis.judge.checks import judge_check
from twinrig.api import ExpectedVerdict
from twinrig.drivers.links.bridge.can_relay import to_record
from twinrig.drivers.links.can.socketcan import RECORDS
from twinrig.loop.io.frames import Direction, Frame, ask_for_stamps, stamps_s
from twinrig.loop.layout import TIMING_COLUMNS, Phase
from twinrig.record import streams
from twinrig.record.reader import RunFolder
from twinrig.schema.check import Check

TICK_S = 0.01
RECORD = to_record(can.Message(arbitration_id=0x123, is_extended_id=False))


@pytest.mark.realtime
@pytest.mark.parametrize("has_stamps", [True, False])
def test_frames_that_are_read_in_one_tick_keep_their_own_times(has_stamps):
    bench, spans = FramingBench(RECORDS, datagrams=True), []
    if has_stamps:
        ask_for_stamps(bench.near.fileno())
    bench.receiver.step()
    for _ in range(2):
        before_s = time.monotonic()
        bench.far.send(RECORD)
        spans.append((before_s, time.monotonic()))
        time.sleep(0.02)
    assert len(bench.receiver.step()) == 2
    frames = bench.receiver.frames()
    assert list(frames["time_ns"]) == list(frames["due_ns"]) == [1_000_000] * 2
    interval_s = np.diff(stamps_s(frames))[0]
    assert (
        spans[1][0] - spans[0][1] - 1e-5 < interval_s < spans[1][1] - spans[0][0] + 1e-5
        if has_stamps
        else np.isnan(interval_s)
    )


@pytest.mark.slow
@pytest.mark.realtime
def test_a_run_on_a_can_socket_is_judged_by_the_kernels_stamps(lab):
    poll = {"message": 0x69, "remote": True, "reply": 0x69, "latency": "500 ms"}
    checks = [{"name": "beat", "frames": {"message": 0x61, "period": ["0 s", "500 ms"]}}]
    scenario = lab.scenario(rate="100 Hz", duration="60 s", checks=[*checks, {"name": "poll", "frames": poll}])
    started = lab.start(scenario, "emulated-odrive-socketcan", "emulated", LOOSE_TIMING)
    live = LiveRun(started.session, ExpectedVerdict())
    sent = live.send_frame(0x321, b"\x01")
    heartbeat = live.wait_for_frame(0x61, after=sent, timeout_s=2)
    live.wait_until(1.0)
    run = live.finish()
    assert (sent.stamps, heartbeat.stamps, sent.time_s < heartbeat.time_s) == ("kernel", "kernel", True)
    assert {(check["stamps"], check["resolution_s"]) for check in run.result["checks"]} == {("kernel", 1e-5)}
    frames = [frame for frame in run.frames.to_pylist() if frame["time"] > 0]
    early_s = np.array([f["rig_time"] - f["stamp"] for f in frames if f["direction"] == "feedback" and f["stamp"]])
    assert len(set(np.round(early_s, 6))) > 10
    assert np.abs(early_s).max() < 0.5


def received(times_s, duration_s, *, is_stamped, late_at_s=None):
    """Return a run folder with frames of id 0x81, received at these times."""
    bus = {"axes": ["wheel"], "side": "drive", "heard": ["feedback"], "may_stamp": is_stamped}
    names = {"link_names": ["can0"], "axis_names": ["wheel"]}
    wheel = {"driver": "dbc", "mode": None, "is_twin": False, "max_ages_s": {}}
    plan = plan_with(period_s=TICK_S, duration_s=duration_s, axes={"wheel": wheel}, buses={"can0": bus}, **names)
    record = RunFolder(Path(), plan, [])
    rows = np.zeros((round(duration_s / TICK_S), len(TIMING_COLUMNS)))
    rows[:, 0] = rows[:, 1] = np.arange(len(rows)) * TICK_S
    rows[:, 2] = Phase.RUNNING
    rows[:, 3] = 0.05 * np.isclose(rows[:, 0], late_at_s or -1)
    record.signal_table = pa.Table.from_batches([streams.signal_batch(streams.signal_schema(TIMING_COLUMNS), rows)])
    frames = np.zeros(len(times_s), Frame.dtype)
    frames["id"], frames["direction"], frames["fault"] = 0x81, Direction.FEEDBACK, -1
    frames["time_ns"] = frames["due_ns"] = np.ceil(times_s / TICK_S).astype(int) * round(TICK_S * 1e9)
    frames["stamp_after_s"] = times_s - frames["time_ns"] / 1e9 + 1e-12
    record.frame_table = pa.Table.from_batches([streams.frame_batch(record.plan, frames)])
    return record


def judge(record, **keys):
    return judge_check(record, Check.model_validate({"name": "it", "frames": {"message": "0x81", **keys}}).planned())


def test_a_late_tick_does_not_fail_the_sender():
    times_s = np.array([0.095, 0.195, 0.345, 0.395, 0.495])
    limits = ["80 ms", "120 ms"]
    assert judge(received(times_s, 0.55, is_stamped=False), period=limits).failed
    assert judge(received(times_s, 0.55, is_stamped=True, late_at_s=0.35), period=limits).failed
    inconclusive = judge(received(times_s, 0.55, is_stamped=False, late_at_s=0.35), period=limits)
    assert (inconclusive.passed, inconclusive.failed) == (False, False)
    assert "0.35 s" in inconclusive.missing


def test_a_real_inverters_log_gives_its_published_figures():
    with can.CanutilsLogReader(shared_data("bus/wavesculptor_20.log")) as log:
        times_s = np.array([message.timestamp for message in log if message.arbitration_id == 0x81])
    times_s += 0.1 - times_s[0]
    stamped, ticked = (received(times_s, round(times_s[-1], 1) + 0.1, is_stamped=known) for known in (True, False))
    # The published period is 200.07 ms on average, and ranges from 155 to 247 ms.
    assert judge(stamped, period=["150 ms", "300 ms"]).margin == pytest.approx(0.005, abs=0.0006)
    assert judge(stamped, period=["100 ms", "240 ms"]).margin == pytest.approx(-0.007, abs=0.0006)
    assert judge(stamped, jitter="50 ms").margin == pytest.approx(0.05 - 0.04693, abs=0.0006)
    coarse = judge(ticked, jitter="80 ms")
    assert (coarse.stamps, coarse.margin) == ("tick", pytest.approx(0.08 - 0.04693, abs=TICK_S))
