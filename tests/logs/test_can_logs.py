import math
import struct

import can
import numpy as np
import pytest
from typer.testing import CliRunner

from support.lab import ODRIVE, shared_data
from support.links import write_can_log
from twinrig.analysis.exports.formats import export_run
from twinrig.cli import app
from twinrig.logs.reading import Decoding, read_log
from twinrig.util.errors import FileError

DBC = """VERSION ""
BU_: DRIVE
BO_ 256 Motion: 3 DRIVE
 SG_ Speed : 0|16@1- (0.5,0) [0|0] "1/min" DRIVE
 SG_ Heat : 16|8@1+ (1,-40) [0|0] "°C" DRIVE
"""
START_S = 1751292000.0


@pytest.fixture
def dbc(tmp_path):
    (tmp_path / "drive.dbc").write_bytes(DBC.encode("cp1252"))
    return Decoding(dbc=tmp_path / "drive.dbc")


def frame(time_s, identifier, data):
    return can.Message(
        timestamp=START_S + time_s, arbitration_id=identifier, data=data, is_extended_id=False, channel=0
    )


def samples(log, name):
    values = log.column(name)[0]
    return log.time_s[~np.isnan(values)], values[~np.isnan(values)]


@pytest.mark.parametrize("suffix", [".log", ".asc", ".blf", ".trc"])
def test_each_format_is_decoded_by_a_dbc_whatever_its_name(tmp_path, dbc, suffix):
    motion = [frame(n / 4, 256, struct.pack("<hB", -3 * n, 60)) for n in range(4)]
    written = write_can_log(tmp_path / f"a{suffix}", [*motion, frame(1, 256, b"\1"), frame(1, 0x7F, b"\1")])
    log = read_log(written.rename(tmp_path / "a.txt"), decoding=dbc)
    np.testing.assert_array_equal(samples(log, "speed"), [[0, 0.25, 0.5, 0.75], [0, -1.5, -3, -4.5]])
    assert [log.column(name)[1] for name in ("Motion.Speed", "Motion.Heat")] == ["rpm", "degC"]
    assert (log.source, log.started) == ("imported", "2025-06-30T14:00:00+00:00")
    assert "too short" in log.notes[0] and "0x7f" in log.notes[1]


def test_a_damaged_line_of_a_trace_is_refused(tmp_path, dbc):
    path = write_can_log(tmp_path / "a.trc", [frame(n, 256, bytes(3)) for n in range(4)])
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:-2], lines[-2].partition(" Rx")[0], lines[-1], ""]))
    with pytest.raises(FileError, match=rf"a\.trc:{len(lines) - 1}: .* is not a frame"):
        read_log(path, decoding=dbc)


def test_status_lines_of_a_trace_are_skipped(lab, dbc):
    text = ";$FILEVERSION=1.1\n;$STARTTIME=45838.5\n 1) 0.0 Rx 0100 3 0A 00 3C\n"
    text += " 2) 1.0 Warng FFFFFFFF 4 00 00 00 08 BUSHEAVY\n 3) 500.0 Rx 0100 3 14 00 3C\n"
    assert list(read_log(lab.write("a.trc", text), decoding=dbc).column("Speed")[0]) == [5, 10]


def test_an_asc_date_in_an_unknown_language_loses_only_the_date(lab, dbc):
    text = "date lun. juin 30 14:00:00.000 2025\nbase hex  timestamps absolute\ninternal events logged\n"
    text += " 0.0 1 100 Rx d 3 0A 00 3C\n 0.5 1 100 Rx d 3 14 00 3C\n"
    log = read_log(lab.write("a.asc", text), decoding=dbc)
    assert (list(log.time_s), log.started) == ([0, 0.5], None)


def test_a_can_log_cannot_claim_hardware_as_its_source(lab, dbc):
    path = lab.write("a.log", "(1.0) hardware0 100#00003C\n(2.0) hardware0 100#00003C\n")
    assert read_log(path, decoding=dbc).source == "imported"


def test_truncated_candump_screen_output_with_two_channels(lab, dbc):
    lines = [f" ({n:03}.000000)  can{n % 2}  100   [3]  0{n} 00 3C\n" for n in range(4)]
    log = read_log(lab.write("a.log", "".join(lines) + " (004.000000)  can0  100   [3]  01"), decoding=dbc)
    np.testing.assert_array_equal(samples(log, "can1.Motion.Speed"), [[1, 3], [0.5, 1.5]])
    assert (len(log.time_s), "last line" in log.notes[0]) == (4, True)


@pytest.mark.parametrize(("end", "rows"), [("100#00003C", 3), ("100#00003", 2), ("100#00", 2), ("10", 2)])
def test_a_last_line_without_a_line_end_is_read_only_if_it_is_complete(lab, dbc, end, rows):
    log = read_log(lab.write("a.log", f"(1.0) can0 100#00003C\n(2.0) can0 100#00003C\n(3.0) can0 {end}"), decoding=dbc)
    assert (list(log.column("heat")[0]), len(log.notes)) == ([20] * rows, 3 - rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(1.0) can0 100#00003C\n(2.0) can0 100#00zz\n", r"a\.log:2"),
        ("  can0  100   [3]  00 00 3C\n", "candump -l"),
        ("(1.0) can0 101#00\n(2.0) can0 101#00\n", "no frame that .* 0x101"),
        ("(9.0) can0 100#00003C\n(2.0) can0 100#00003C\n", "goes back"),
        ("base hex timestamps relative\nno internal events logged\n 0.1 1 100 Rx d 3 00 00 3C\n", "absolute"),
    ],
)
def test_an_invalid_can_log_is_refused(lab, dbc, text, message):
    with pytest.raises(FileError, match=message):
        read_log(lab.write("a.log", text), decoding=dbc)


@pytest.mark.parametrize(
    ("decoding", "message"),
    [
        (Decoding(), "--dbc FILE or --rig"),
        (Decoding(rig=ODRIVE, axis="whel"), "Did you mean wheel"),
        (Decoding(rig="emulated-odrive-ascii"), "CAN link"),
        (Decoding(rig=ODRIVE), "no feedback from wheel"),
    ],
)
def test_an_unsuitable_decoding_is_refused(lab, decoding, message):
    with pytest.raises(FileError, match=message):
        read_log(lab.write("a.log", "(1.0) can0 700#00\n(2.0) can0 700#00\n"), decoding=decoding)


def test_a_driver_gives_si_at_the_output_shaft_and_omits_commands_sent_before_the_log(lab):
    changes = {"node": 2, "gear_ratio": 4, "direction": "reverse", "origin": "drive"}
    rig = lab.rig(changes={f"axes.wheel.{key}": value for key, value in changes.items()})
    count, node = 9000, 2 << 5  # more frames than are played at once
    messages = [
        frame(0, node | 0x01, struct.pack("<IBBBB", 0, 8, 0, 0, 0)),
        frame(0, node | 0x0E, struct.pack("<ff", 0.5, 0)),
    ]
    messages += [frame(n / 1000, node | 0x09, struct.pack("<ff", n, 8)) for n in range(count)]
    log = read_log(write_can_log(lab.folder / "a.log", messages), decoding=Decoding(rig=rig))
    assert log.column("wheel.position") == (pytest.approx(-np.arange(count) * math.tau / 4), "rad")
    assert set(log.column("wheel.velocity")[0]) == {-2 * math.tau}
    assert set(log.column("wheel.sent.torque")[0]) == {-2.0}
    assert "wheel.sent.enabled" not in log.names and "wheel.sent.enabled" in log.notes[0]


SLOW_RIGS = ["emulated-cia402", "emulated-dbc", "emulated-moteus", "emulated-odrive-0.5", "emulated-vesc-can"]


@pytest.mark.parametrize("rig", [ODRIVE, *(pytest.param(rig, marks=pytest.mark.slow) for rig in SLOW_RIGS)])
def test_a_runs_own_frames_decode_to_its_signals(lab, rig):
    run = lab.run(lab.scenario(duration="0.5 s"), rig)
    export_run(run, lab.folder / "a.blf")
    log = read_log(lab.folder / "a.blf", decoding=Decoding(rig=rig))
    assert log.source == "emulated"
    first_s = run.frames["time"].to_numpy().min()
    for field in ("position", "velocity", "torque", "state", "sent.velocity", "sent.torque", "sent.enabled"):
        time_s, values = samples(log, f"wheel.{field}")
        resampled = values[np.searchsorted(time_s + first_s, run["time"] + 1e-5) - 1]
        origin = (
            resampled[0] - run["wheel.position"][0] if field == "position" else 0.0
        )  # a log keeps the drive's origin
        assert resampled - origin == pytest.approx(run[f"wheel.{field}"], abs=1e-9), field
        assert abs(origin) < 1e-3
        assert log.column(f"wheel.{field}")[1] == run.signals.units[f"wheel.{field}"]
    assert run["wheel.velocity"].max() > 10


def test_a_real_inverters_log_is_imported_and_reads_back_equal(tmp_path):
    path, dbc = shared_data("bus/wavesculptor_20.log"), shared_data("bus/wavesculptor_20.dbc")
    log = read_log(path, decoding=Decoding(dbc))
    assert set(samples(log, "SerialNumber")[1]) == {2172}
    assert np.diff(samples(log, "LimitFlagVelocity")[0]).mean() == pytest.approx(0.20007, abs=1e-5)
    assert (
        CliRunner().invoke(app, ["import", str(path), "--dbc", str(dbc), "--out", str(tmp_path / "a.csv")]).exit_code
        == 0
    )
    clean = read_log(tmp_path / "a.csv")
    assert (clean.names, clean.started) == (log.names, "2019-01-09T22:42:07+00:00")
    for name in log.names:
        np.testing.assert_equal((clean.time_s, clean.column(name)), (log.time_s, log.column(name)))
