"""What the first release wrote beside its runs still opens, and today's exports hold all that its own did."""

import csv
import json
import zipfile

import pyarrow.parquet
import pytest

from support.bundles import twinrig
from support.lab import SAMPLES
from twinrig.analysis.exports.formats import export_run
from twinrig.analysis.run import open_run
from twinrig.ledger.cross_checks import HEADS_FILE, noted_heads
from twinrig.ledger.store import Ledger
from twinrig.util.documents import read_stored


def csv_content(path):
    rows = list(csv.DictReader(path.read_text().splitlines()))[:20]
    return {heading: [row[heading] for row in rows] for heading in rows[0]}


def parquet_content(path):
    table = pyarrow.parquet.read_table(path)
    columns = {field.name: (field.metadata, repr(table[field.name].to_pylist())) for field in table.schema}
    return columns | {key: table.schema.metadata[key] for key in (b"format", b"source", b"verdict")}


def mcap_content(path):
    with path.open("rb") as file:
        messages = pytest.importorskip("mcap.reader").make_reader(file).iter_messages()
        return {
            (channel.topic, message.log_time, field): (value, channel.metadata[f"unit.{field}"])
            for _, channel, message in messages
            for field, value in json.loads(message.data).items()
        }


def mf4_content(path):
    with pytest.importorskip("asammdf").MDF(path) as file:
        return {channel.name: (channel.unit, channel.samples.tobytes()) for channel in file.iter_channels()}


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("signals.csv", csv_content),
        ("frames.csv", csv_content),
        ("signals.parquet", parquet_content),
        ("frames.parquet", parquet_content),
        ("signals.mcap", mcap_content),
        ("signals.mf4", mf4_content),
    ],
)
def test_an_export_keeps_the_names_units_and_values_of_format_1(tmp_path, name, read):
    then = read(SAMPLES / "exports-1" / name)
    export_run(open_run(SAMPLES / "format-1"), tmp_path / name, frames=name.startswith("frames"))
    now = read(tmp_path / name)
    assert len(then) > 10
    assert {key: now.get(key) for key in then} == then


def test_a_stored_comparison_opens_and_todays_has_its_keys(lab):
    then = read_stored(SAMPLES / "comparison-1.json", "comparison")
    (figure,) = then["figures"]
    assert (then["verdict"], figure["name"], round(figure["change"], 2)) == ("changed", "overspeed", -10.16)
    for side in "ab":
        (lab.folder / side).mkdir()
        for path in (SAMPLES / "format-1").iterdir():
            (lab.folder / side / path.name).write_bytes(path.read_bytes())
    now = json.loads(twinrig("compare", lab.folder / "a", lab.folder / "b", "--tolerance", "5%", "--json").stdout)
    assert then.keys() <= now.keys()
    assert figure.keys() <= now["figures"][0].keys()


def test_a_stored_run_vouches_for_its_ledger(tmp_path):
    with zipfile.ZipFile(SAMPLES / "bundle-format-1.zip") as bundle:
        bundle.extractall(tmp_path)
    (heads,) = tmp_path.rglob(HEADS_FILE)
    with Ledger(heads.parents[1] / "ledger.sqlite") as ledger:
        (entry,) = ledger.entries("run")
    assert noted_heads(heads.parent) == [(2, entry.hash)]
    assert entry.hash.startswith("a3e6f01b")
