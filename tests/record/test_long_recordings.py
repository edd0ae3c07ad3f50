"""What a long run needs, counted in bytes and reads; and that cutting it into batches and pieces changes nothing."""

import shutil
import tracemalloc
from collections import deque

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.lab import Lab
from twinrig.analysis.exports.formats import export_run
from twinrig.analysis.judge.frame_checks import checksum_of, pair_replies, read_field
from twinrig.analysis.judge.verdict import judge
from twinrig.analysis.run import open_run
from twinrig.record import streams
from twinrig.record import streams as streams_module
from twinrig.record.plan import PlannedChecksum, PlannedEffect
from twinrig.record.reader import RunFolder, Signals
from twinrig.record.streams import Stream
from twinrig.report.run_page import write_report

FAULTS = [
    {"kind": "packet_loss", "direction": "command", "probability": "5 %"},
    {"kind": "delay", "direction": "command", "delay": "20 ms", "jitter": "10 ms", "message": "0x6D"},
]
CHECKS = [
    {"name": "turns", "eventually": "wheel.velocity > 15 rad/s", "held_for": "0.1 s"},
    {"name": "cadence", "frames": {"message": "0x6D", "period": ["0 ms", "60 ms"]}},
    {"name": "answers", "frames": {"message": "0x69", "remote": True, "reply": "0x69", "latency": "50 ms"}},
    {"name": "counted", "frames": {"message": "0x6D", "counter": "0|4@1"}},
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run in the large batches of virtual time, and a copy in small ones."""
    lab = Lab(tmp_path_factory.mktemp("long"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TWINRIG_STATE", str(lab.folder / "state"))
        whole = lab.run(lab.scenario(faults=FAULTS, checks=CHECKS)).path
    cut = shutil.copytree(whole, lab.folder / "cut" / whole.name)
    for name in (streams.SIGNALS_FILE, streams.FRAMES_FILE):
        table = pa.ipc.open_stream((whole / name).read_bytes()).read_all()
        (cut / name).write_bytes(b"".join(part.serialize() for part in (table.schema, *table.to_batches(7))))
    return whole, cut


def in_small_pieces(monkeypatch):
    monkeypatch.setattr(streams_module, "PIECE_ROWS", 60)
    monkeypatch.setattr(streams_module, "BATCHES_AT_ONCE", 5)
    monkeypatch.setattr("twinrig.analysis.judge.frame_checks.FRAMES_AT_ONCE", 50)


def test_batches_and_pieces_change_no_signal_and_no_figure(runs, monkeypatch):
    whole = open_run(runs[0])
    in_small_pieces(monkeypatch)
    record = RunFolder.read(runs[1])
    assert judge(record).to_json() | {"path": ""} == whole.result | {"path": ""}
    assert all(check["margin"] is not None for check in whole.result["checks"])
    table = whole.record.signal_table
    for name in table.column_names:
        np.testing.assert_array_equal(record.recorded[name], table[name].to_pylist())
    for row in (0, 6, 7, 499):
        np.testing.assert_equal(record.running.row(row), table.slice(row, 1).to_pylist()[0])
    with pytest.raises(IndexError):
        record.running.row(500)


@pytest.mark.parametrize(
    ("name", "frames"), [("a.csv", False), ("a.csv", True), ("a.mcap", False), ("a.log", True), ("a.parquet", True)]
)
def test_batches_and_pieces_change_no_export(runs, tmp_path, monkeypatch, name, frames):
    whole, cut = tmp_path / "whole" / name, tmp_path / "cut" / name
    rows = export_run(open_run(runs[0]), whole, frames)
    in_small_pieces(monkeypatch)
    assert export_run(open_run(runs[1]), cut, frames) == rows
    if name == "a.parquet":
        assert pyarrow.parquet.read_table(cut).equals(pyarrow.parquet.read_table(whole))
    else:
        assert cut.read_bytes() == whole.read_bytes()
    if name == "a.log":
        times_s = [float(line.split()[0].strip("()")) for line in cut.read_text().splitlines()]
        assert times_s == sorted(times_s)


def test_an_mf4_file_is_whole_when_written_in_pieces(runs, tmp_path, monkeypatch):
    from asammdf import MDF

    in_small_pieces(monkeypatch)
    export_run(run := open_run(runs[1]), tmp_path / "a.mf4")
    with MDF(tmp_path / "a.mf4") as file:
        found = file.get("wheel.velocity")
    np.testing.assert_array_equal([found.timestamps, found.samples], [run["time"], run["wheel.velocity"]])


def test_nothing_holds_all_the_batches_at_once(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(Stream, "table", property(lambda _: pytest.fail("a whole stream was made one table")))
    run = open_run(runs[1])
    assert judge(run.record).checks == run.evaluation.checks
    write_report([run], tmp_path / "a.html")
    assert export_run(run, tmp_path / "a.parquet") == 500
    assert export_run(run, tmp_path / "a.blf") > 2000


def test_a_frame_check_makes_no_object_of_each_frame(runs):
    record = RunFolder.read(runs[0])
    judge(record)
    frames = record.frame_table
    record.frame_table = pa.concat_tables([frames] * 60)
    tracemalloc.start()
    try:
        judge(record)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 80 * 60 * frames.num_rows  # it took 400 bytes a frame with a dictionary for each


def test_columns_are_read_as_often_for_many_attempts_as_for_few(monkeypatch):
    from support.traces import trace
    from twinrig.analysis.judge.effects import judge_effects
    from twinrig.schema.authority import effect_row

    reads, read = [], Signals.__getitem__
    monkeypatch.setattr(Signals, "__getitem__", lambda signals, name: reads.append(name) or read(signals, name))
    planned = {"name": "it", "signals": ["x"], "postcondition": "x > 0 m"}
    planned |= {"sensor": "x", "deadline_s": 1.0, "idempotent": False, "optional": False, "expect": "confirmed"}
    counts = []
    for attempts in (2, 50):
        columns = {
            "number": 1 + np.arange(2 * attempts) // 2,
            "attempt": [1, 1] * attempts,
            "outcome": [0, 1] * attempts,
        }
        record = trace(x=np.arange(2 * attempts), **{effect_row("it", key): rows for key, rows in columns.items()})
        record.plan.effects = [PlannedEffect(**planned)]
        reads.clear()
        assert [attempt.readback["x"] for attempt in judge_effects(record)] == list(range(1, 2 * attempts, 2))
        counts.append(len(reads))
    assert counts[0] == counts[1]


def test_a_stream_that_another_program_laid_out_reads_the_same(runs, tmp_path):
    table = open_run(runs[0]).record.signal_table
    with pa.ipc.new_stream(tmp_path / "a", table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    signals = Signals(Stream.open(tmp_path / "a", None))
    np.testing.assert_array_equal(signals["wheel.velocity"], table["wheel.velocity"].to_pylist())


@settings(max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 30)), max_size=25), st.integers(0, 8))
def test_replies_are_paired_as_a_queue_would_pair_them(frames, limit):
    requests, replies = ([(at, n) for n, (asks, at) in enumerate(frames) if asks == kind] for kind in (True, False))
    expected, waiting = [-1] * len(requests), deque()
    for frame in sorted(requests + replies):
        if frame in requests:
            waiting.append(frame)
        while waiting and frame in replies:
            oldest = waiting.popleft()
            expected[requests.index(oldest)] = replies.index(frame)
            if frame[0] - oldest[0] <= limit:
                break
    times, numbers = np.array(requests + replies, np.intp).reshape(-1, 2).T
    assert pair_replies(times / 1e3, numbers, len(requests), limit / 1e3).tolist() == expected


@pytest.mark.parametrize("kind", ["crc8", "sum", "xor"])
def test_fields_of_many_frames_are_those_of_each(kind):
    frames = np.random.default_rng(1).integers(0, 256, (20, 8))
    recipe = {"kind": kind, "polynomial": 0x31, "reflected": True, "start": 0xFF, "final_xor": 3}
    recipe = PlannedChecksum(**recipe, prefix=[7], with_id=True, order="backward")
    each, wide, own = [bytes(frame.tolist()) for frame in frames], range(5, 37), range(12, 20)
    assert read_field(frames.T, wide).tolist() == [int.from_bytes(data, "little") >> 5 & 2**32 - 1 for data in each]
    assert checksum_of(frames.T, own, recipe, b"id").tolist() == [checksum_of(d, own, recipe, b"id") for d in each]
