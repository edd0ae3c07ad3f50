import csv
import json
import sys
from collections import defaultdict
from datetime import datetime

import can
import numpy as np
import pyarrow.parquet
import pytest

from support.lab import SAMPLES
from twinrig.analysis.exports.formats import export_run
from twinrig.analysis.run import open_run
from twinrig.logs.reading import Decoding, read_log
from twinrig.util.errors import FileError

LOSS = {"kind": "packet_loss", "name": "=SUM(A1)", "direction": "command", "probability": "20 %"}


@pytest.fixture
def run():
    return open_run(SAMPLES / "format-1")


def read_csv(path):
    rows = list(csv.DictReader(path.read_text().splitlines()))
    names = {heading: heading[:-1].split(" [") for heading in rows[0] if "[" in heading}
    values = {name: [float(row[heading] or "nan") for row in rows] for heading, (name, _) in names.items()}
    return values, {name: unit.strip("-") for name, unit in names.values()}, {row["source"] for row in rows}


def read_parquet(path):
    table = pyarrow.parquet.read_table(path)
    units = {field.name: field.metadata[b"unit"].decode() for field in table.schema if field.name != "source"}
    sources = {*table["source"].to_pylist(), table.schema.metadata[b"source"].decode()}
    return {name: table[name].to_pylist() for name in units}, units, sources


def read_mcap(path):
    from mcap.reader import make_reader

    values, units, sources = defaultdict(list), {}, set()
    with path.open("rb") as file:
        reader = make_reader(file, validate_crcs=True)
        for schema, channel, message in reader.iter_messages():
            sources.add(channel.metadata["source"])
            fields = json.loads(message.data, parse_constant=pytest.fail)
            for field in json.loads(schema.data)["properties"]:
                name = f"{channel.topic[1:].replace('/', '.')}.{field}".removeprefix("run.")
                values[name].append(fields.get(field, np.nan))
                units[name] = channel.metadata[f"unit.{field}"]
        sources |= {record.metadata["source"] for record in reader.iter_metadata()}
    return values, units, sources


def read_mf4(path):
    from asammdf import MDF

    with MDF(path) as file:
        channels = {channel.name: channel for channel in file.iter_channels()}
        values = {name: channel.samples for name, channel in channels.items()} | {"time": file.get_master(0)}
        units = {name: channel.unit for name, channel in channels.items()} | {"time": file.get("time").unit}
        remarks = {file.header.description.splitlines()[0], *(channel.comment for channel in channels.values())}
    return values, units, {remark.removeprefix("source: ") for remark in remarks}


READERS = {".csv": read_csv, ".parquet": read_parquet, ".mcap": read_mcap, ".mf4": read_mf4}


@pytest.mark.parametrize("suffix", READERS)
def test_signals_are_read_back_equal_with_units_and_source(run, tmp_path, suffix):
    table = run.record.signal_table
    odd = pyarrow.array(np.resize([np.nan, np.inf, -np.inf, 1 / 3], table.num_rows))
    run.record.signal_table = table.set_column(8, table.schema.field(8), odd)
    assert export_run(run, tmp_path / f"a{suffix}") == 20
    values, units, sources = READERS[suffix](tmp_path / f"a{suffix}")
    assert (units, sources) == (run.signals.units, {"emulated"})
    for name in run.signals:
        np.testing.assert_array_equal(values[name], run[name], name)
    assert [path.name for path in tmp_path.iterdir()] == [f"a{suffix}"]


def test_an_exported_csv_is_a_log_that_keeps_its_source(run, tmp_path):
    export_run(run, tmp_path / "a.csv")
    log = read_log(tmp_path / "a.csv")
    assert (log.source, log.started) == ("emulated", run.record.plan.started)
    for name in run.signals:
        np.testing.assert_equal(log.column(name), (run[name], run.signals.units[name]))


@pytest.mark.parametrize("suffix", [".blf", ".asc", ".log"])
@pytest.mark.parametrize("rig", ["emulated-odrive", pytest.param("emulated-moteus", marks=pytest.mark.slow)])
def test_a_bus_log_has_the_frames_that_were_on_the_wire(lab, rig, suffix):
    run, path = lab.run(lab.scenario(duration="0.1 s", faults=[LOSS]), rig), lab.folder / f"a{suffix}"
    on_wire = [frame for frame in run.frames.to_pylist() if frame["fate"] != "dropped"]
    on_wire.sort(key=lambda frame: frame["rig_time"])
    assert export_run(run, path) == len(on_wire) < run.frames.num_rows
    with can.LogReader(path, relative_timestamp=False) as reader:
        messages = list(reader)
    keys = ("id", "data", "extended", "remote", "fd", "bit_rate_switch")
    assert [
        (m.arbitration_id, m.data, m.is_extended_id, m.is_remote_frame, m.is_fd, m.bitrate_switch, m.is_rx)
        for m in messages
    ] == [(*(frame[key] for key in keys), frame["direction"] == "feedback") for frame in on_wire]
    started_s = datetime.fromisoformat(run.record.plan.started).timestamp()
    assert [m.timestamp - started_s for m in messages] == pytest.approx([f["rig_time"] for f in on_wire], abs=2e-6)
    assert read_log(path, decoding=Decoding(rig=rig)).source == "emulated"


def test_the_frame_log_as_a_table_keeps_names_as_text(lab):
    run = lab.run(lab.scenario(duration="0.1 s", faults=[LOSS]))
    for name in ("a.csv", "a.parquet"):
        export_run(run, lab.folder / name, frames=True)
    rows = list(csv.DictReader((lab.folder / "a.csv").read_text().splitlines()))
    assert {(row["fault"], row["source"]) for row in rows} == {("", "emulated"), ("'=SUM(A1)", "emulated")}
    assert [bytes.fromhex(row["data"][2:]) for row in rows] == run.frames["data"].to_pylist()
    assert pyarrow.parquet.read_table(lab.folder / "a.parquet").drop(["source"]).equals(run.frames)


@pytest.mark.parametrize(
    ("name", "frames", "words"),
    [
        ("a.xlsx", False, r"\.parquet"),
        ("a.mf4", True, "signals only"),
        ("a.mf4", False, r"pip install 'twinrig\[mf4\]'"),
        ("a.mcap", False, r"pip install 'twinrig\[mcap\]'"),
    ],
)
def test_what_cannot_be_exported_says_the_fix(run, tmp_path, monkeypatch, name, frames, words):
    for module in ("asammdf", "mcap"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(FileError, match=words):
        export_run(run, tmp_path / name, frames)


@pytest.mark.parametrize("rig", ["sim", pytest.param("emulated-odrive-ascii", marks=pytest.mark.slow)])
def test_a_run_without_can_makes_no_bus_log_and_spoils_no_file(lab, rig):
    run, kept = lab.run(lab.scenario(duration="0.1 s"), rig), lab.write("a.blf", "kept")
    with pytest.raises(FileError, match="no CAN frames"):
        export_run(run, kept)
    assert (kept.read_text(), list(lab.folder.glob(".*"))) == ("kept", [])
