import json

import numpy as np
import pytest
from typer.testing import CliRunner

from support.lab import shared_data
from twinrig.cli import app
from twinrig.logs.reading import read_log
from twinrig.util.errors import ConfigError, FileError

NAN = np.nan
ROWS = "0,10\n0.5,-2.25\n1,1500\n"


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, **options):
        (tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(tmp_path / "a.csv", **options)

    return write_and_read


def import_log(*arguments):
    result = CliRunner().invoke(app, ["import", *map(str, arguments), "--json"])
    return result.exit_code, json.loads(result.stdout)


SAVED = {
    "clean": "time [s],speed [rpm]\n" + ROWS,
    "suffixes": "time_s,speed_rpm\n" + ROWS,
    "row-of-units": "Time,Speed\ns,1/min\n" + ROWS,
    "units-twice": "TIME [S],SPEED [RPM]\ns,-\n" + ROWS,
    "numpy": "# time_s speed_rpm\n0.0e+00 1.0e+01\n5.0e-01 -2.25e+00\n1.0e+00 1.5e+03\n",
    "aligned": "time [s]   speed [rpm]\n  0     10\n  0.5   -2.25\n  1   1500\n",
    "settings-first": "Logger 3\nRate,2\nDate,2025-06-30\n1,2\n\nTime (ms),Speed (RPM)\n0,10\n500,-2.25\n1000,1500",
    "german-excel": "Prüfstand;;\r\nZeit [s];Speed [U/min];\r\n0;10;\r\n0,5;-2,25;\r\n1;1.500,0;\r\n;;\r\n".encode(
        "cp1252"
    ),
    "sep": "sep=|\ntime/ms|speed in rpm\n0|10\n500|-2.25\n1000|1500\n",
    "utf-16": ("t [s]\tspeed [rpm]\n" + ROWS.replace(",", "\t").replace("-", "\N{MINUS SIGN}")).encode("utf-16"),
    "all-quoted": '"t [s]","speed [rpm]"\n"0","10"\n"0,5","-2,25"\n"1","1500"\n',
    "remarks": 'note,t [s],speed [rpm]\n"a, ""b""\nc",0,10\n,0.5,-2.25\nx,1,"1,500.0"\n',
    "blanks-and-commas": "time_s speed_rpm\n0 10,0\n0,5 -2,25\n1 1500,0\n",
    "spaced-title": "Motor: EC 45 flat 70 W\ntime\tspeed [rpm]\n14:00:00\t10\n14:00:00,5\t-2,25\n14:00:01\t1500\n",
    "utf-8-minus": "t [s],speed [rpm]\n" + ROWS.replace("-", "\N{MINUS SIGN}"),
    "footer": "t [s],speed [rpm]\n" + ROWS + "\nMean,502.6\nEnd of log\n",
    "cut-off": "t [s],speed [rpm]\n" + ROWS + "1.",
    "lost-power": "t [s],speed [rpm]\n" + ROWS + "\0" * 40,
    "header-again": "t [s],speed [rpm]\n0,10\nt [s],speed [rpm]\n# paused\n0.5,-2.25\n1,1500\n",
    "newest-first": "t [s],speed [rpm]\n1,1500\n0.5,-2.25\n0,10\n",
    "row-twice": "t [s],speed [rpm]\n0,10\n0.5,-2.25\n0.5,-2.25\n1,1500\n",
    "midnight": "time;speed [rpm]\n23:59:59,5;10\n00:00:00,0;-2,25\n00:00:00,5;1500\n",
    "excel-minutes": "time,speed [rpm]\n59:59.5,10\n00:00.0,-2.25\n00:00.5,1500\n",
    "noon": "time,speed [rpm]\n12:59:59.5 PM,10\n1:00:00 PM,-2.25\n1:00:00.5 PM,1500\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_each_way_of_saving_a_log_gives_the_same_values(read, name):
    log = read(SAVED[name])
    values, unit = log.column("speed")
    assert (list(log.time_s), list(values), unit, log.source) == ([0, 0.5, 1], [10, -2.25, 1500], "rpm", "imported")


@pytest.mark.parametrize(
    ("header", "stamps", "started"),
    [
        ("stamp", ["2025-10-26T02:59:59.5+02:00", "2025-10-26T02:00:00+01:00"], "2025-10-26T02:59:59+02:00"),
        ("date,time", ["30.06.2025,23:59:59.5", "01.07.2025,00:00:00"], "2025-06-30T23:59:59"),
        ("when", ["1/2/2025 23:59:59.5", "1/3/2025 0:00:00"], "2025-01-02T23:59:59"),
        ("when", ["1/2/2025 10:00:00", "1/2/2025 10:00:00.5"], None),
        ("time_ms", ["1751292000123", "1751292000623"], "2025-06-30T14:00:00+00:00"),
    ],
)
def test_dates_give_the_start(read, header, stamps, started):
    log = read(f"{header},x\n" + "".join(f"{stamp},1\n" for stamp in stamps))
    assert (list(log.time_s), log.started) == ([0, 0.5], started)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no row with two numbers"),
        (b"PK\x03\x04....", "workbook"),
        ("a,b\n1,2\n3,4\n", "no column that looks like the time"),
        ("time,b\n1,2\n3,4\n", "unit of its time column"),
        ("host_time_s,drive_time_s,x\n1,2,3\n3,4,5\n", "several columns"),
        ("t [s],x\n0,1\n1,1\n2,1\n0,1\n1,1\n", "line 5 .* reset"),
        ("t [s],x\n0,1\noops,1\n2,1\n", "'oops' for t at line 3"),
        ("t [s],x\n0,1\n1,2,5\n2,1\n", "more cells at line 3"),
        ("t [ms];x\n1,000;1\n2,000;1\n", "thousands or a decimal"),
        ('t [s],x\n0,1\n1,"2\n2,1\n3,1\n', "quote at line 3"),
        ("time,x,y\n30 Jun 2025 14:00:00,1,2\n30 Jun 2025 14:00:01,1,2\n", "30 Jun 2025"),
        ("t [s],x\n1,1\n1,2\n", "same t in every row"),
        ("time,x\n30.06.2025 14:03,1\n30.06.2025 14:04,2\n", "no seconds"),
        ("time,x\n1/2/2025 10:00:00,1\n2/1/2025 10:00:00,2\n", "day or its month first"),
        ("t [s],node,x\n" + "".join(f"{n // 2},{n % 2},{n}\n" for n in range(10)), "a row for each node"),
    ],
)
def test_an_invalid_or_ambiguous_log_is_refused_with_the_cause(read, content, message):
    with pytest.raises(FileError, match=rf"a\.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(("claimed", "source"), [("hardware", "imported"), ("emulated", "emulated")])
def test_a_log_cannot_claim_hardware_as_its_source(read, claimed, source):
    assert read(f"time [s],x,source\n0,1,{claimed}\n1,2,{claimed}\n").source == source


def test_time_options_apply_unless_they_contradict_the_header(read):
    assert list(read("x,ticks\n5,0\n6,140\n", time_column="Ticks", time_unit="ms").time_s) == [0, 0.14]
    with pytest.raises(FileError, match="by its header"):
        read("t [s],x\n0,1\n1,1\n", time_unit="ms")


def test_names_and_units(read):
    log = read(
        "time_s,speed_deg_s,Torque (Nm),omega_m,Temp [°C],x (raw),w [rpm],w [rad/s]\n"
        + "0,1,2,3,4,5,6,7\n1,1,2,3,4,5,6,7\n"
    )
    names = ["SPEED", "speed_deg_s", "torque (nm)", "omega_m", "temp", "x (raw)", "w [rad/s]"]
    found = [(log.column(name)[0][0], log.column(name)[1]) for name in names]
    assert found == [(1, "deg/s"), (1, "deg/s"), (2, "Nm"), (3, None), (4, "degC"), (5, None), (7, "rad/s")]
    assert [log.column(name)[0][0] for name in log.names] == [1, 2, 3, 4, 5, 6, 7]
    for name, message in (("Torqe", "Did you mean Torque"), ("w", "has 2"), ("speed [rpm]", "lacks")):
        with pytest.raises(ConfigError, match=message):
            log.column(name)


def test_a_bad_cell_affects_only_its_column_and_an_empty_cell_is_nan(read):
    log = read("t [s],good,bad\n0,1,1\n1,,#DIV/0!\n2,N/A,3\n3,TRUE,4\n")
    np.testing.assert_array_equal(log.column("good")[0], [1, NAN, NAN, 1])
    with pytest.raises(ConfigError, match=r"#DIV/0!.*a\.csv:3"):
        log.column("bad")


def test_rows_with_different_columns_at_the_same_time_are_merged(read):
    log = read("t [s],a,b\n0,1,\n0,,2\n1,3,\n1,,4\n2,5,\n")
    np.testing.assert_array_equal([log.column("a")[0], log.column("b")[0]], [[1, 3, 5], [2, 4, NAN]])
    assert "merged" in log.notes[0]


def test_a_coarse_clock_loses_no_sample(read):
    log = read("t [s],x\n" + "".join(f"{n // 4},{n}\n" for n in range(2, 19)))
    assert list(log.time_s) == list(log.column("x")[0] / 4) == [n / 4 for n in range(2, 19)]


def test_gaps_and_unevenness_are_kept_and_noted(read):
    times = [0, 1, 2.5, 3, 5, 4, 6, 7, 8, 9, 10, 50, 51]
    log = read("t [s],x\n" + "".join(f"{time},{time}\n" for time in times))
    assert list(log.time_s) == list(log.column("x")[0]) == sorted(times)
    assert all(keyword in note for keyword, note in zip(("sorted", "gap of 40 s", "uneven"), log.notes, strict=True))


def test_a_truncated_last_number_is_left_out(read):
    rows = "t [s],x\n" + "".join(f"{n},12.345\n" for n in range(12))
    assert len(read(rows[:-1]).time_s) == 12
    assert list(read(rows[:-6]).column("x")[0]) == [12.345] * 11


def test_an_imported_file_reads_back_unchanged(read, tmp_path):
    log = read("stamp;=A1 [V];note;n\n2025-06-30 14:00:00,1;0,1234567890123456;a;\n2025-06-30 14:00:00,35;1e-300;b;7\n")
    code, found = import_log(log.path, "--out", tmp_path / "b.csv")
    clean = read_log(tmp_path / "b.csv")
    assert (code, clean.names, clean.started, clean.source) == (0, ["=A1", "n"], log.started, "imported")
    assert "note is left out" in found["notes"][0]
    assert ",'=A1 [V]," in clean.path.read_text()
    for name in clean.names:
        np.testing.assert_equal((clean.time_s, clean.column(name)), (log.time_s, log.column(name)))
    before = log.path.read_bytes()
    assert (import_log(log.path, "--out", log.path)[0], log.path.read_bytes()) == (2, before)


@pytest.mark.parametrize(
    ("name", "units"), [("emps/estimation.csv", ["m", "m", "V", "V"]), ("undcmotor/prbs.csv", ["V", "deg/s"])]
)
def test_real_recordings_read_as_numpy_reads_them(name, units):
    log = read_log(shared_data(name))
    columns, found = zip(*map(log.column, log.names), strict=True)
    np.testing.assert_array_equal([log.time_s, *columns], np.loadtxt(log.path, delimiter=",", skiprows=1).T)
    assert (list(found), log.notes) == (units, [])
