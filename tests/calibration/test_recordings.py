"""A run, its export, a CAN log and an irregular CSV file all give the same fit."""

import can
import numpy as np
import pytest

from support import known_twins
from support.calibration import WHEEL_TWIN, recordings
from support.cli import twinrig
from support.lab import ODRIVE
from support.links import write_can_log
from twinrig import FileError
from twinrig.calibration.fit.least_squares import prefer_free_run, search
from twinrig.calibration.twin_file import load_twin_file

TRUE_VALUES = {"inertia": 5e-4, "viscous_friction": 6e-4, "coulomb_friction": 0.008, "delay": 0.006}
HEADER = "time [s],torque [N*m],speed [rad/s]"
DBC = """VERSION ""
BU_: drive
BO_ 256 command: 4 drive
 SG_ torque : 0|32@1- (1e-7,0) [0|0] "Nm" drive
BO_ 257 motion: 4 drive
 SG_ speed : 0|32@1- (0.001,0) [0|0] "rpm" drive
"""


def best_fit(twin, data):
    model = load_twin_file(twin).model
    fit = prefer_free_run(search(model, recordings(twin, data), 0.1))
    return dict(zip(model.names, fit.values, strict=True))


def save(path, table):
    np.savetxt(path, table, "%.9g", ",", header=HEADER, comments="")
    return path


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    torque = known_twins.steps_of_torque(rng)
    speed = known_twins.speeds(torque, **TRUE_VALUES) + rng.normal(0, 0.05, len(torque))
    return np.column_stack([np.arange(len(torque)) * known_twins.PERIOD_S, torque, speed])


@pytest.fixture
def twin(lab):
    return lab.write("known.twin.yaml", known_twins.twin_text())


def test_gaps_are_left_out(lab, twin, table):
    log = save(lab.folder / "gaps.csv", np.delete(table, np.r_[500:800, 1500:1650], axis=0))
    (recording,) = recordings(twin, log)
    assert (recording.rows, recording.segment_starts.tolist()) == (2050, [0, 500, 1200])
    assert "2 gaps" in " ".join(recording.notes)
    assert best_fit(twin, log) == pytest.approx(TRUE_VALUES, rel=0.03)


def test_logs_with_the_same_file_name_get_distinct_names(lab, twin, table):
    for day in ("monday", "tuesday"):
        (lab.folder / day).mkdir()
    logs = [save(lab.folder / "monday" / "log.csv", table[:100]), save(lab.folder / "tuesday" / "log.csv", table[100:])]
    assert [recording.name for recording in recordings(twin, *logs)] == ["log.csv", str(logs[1])]


def test_timestamp_jitter_and_repeated_or_lost_rows_barely_change_the_fit(lab, twin, table):
    rng = np.random.default_rng(1)
    uneven = table.copy()
    uneven[:, 0] += rng.uniform(-0.3, 0.3, len(table)) * known_twins.PERIOD_S
    uneven[:, 2] = np.interp(uneven[:, 0], table[:, 0], table[:, 2])
    log = save(lab.folder / "uneven.csv", np.repeat(uneven, rng.choice([0, 1, 2], len(table), p=[0.05, 0.9, 0.05]), 0))
    estimates = best_fit(twin, log)
    assert estimates.pop("delay") == pytest.approx(TRUE_VALUES["delay"], abs=0.001)
    assert estimates == pytest.approx({name: TRUE_VALUES[name] for name in estimates}, rel=0.03)


def test_a_can_log_is_decoded_by_a_dbc(lab, table):
    def frame(identifier, time_s, count):
        data = round(count).to_bytes(4, "little", signed=True)
        return can.Message(timestamp=1.7e9 + time_s, arbitration_id=identifier, is_extended_id=False, data=data)

    pairs = [(frame(256, t, torque * 1e7), frame(257, t + 2e-4, speed * 6e4 / np.pi / 2)) for t, torque, speed in table]
    log = write_can_log(lab.folder / "bus.log", [message for pair in pairs for message in pair])
    with pytest.raises(FileError, match=r"is a CAN log.*`decode: \{dbc: FILE\}`"):
        recordings(lab.write("plain.twin.yaml", known_twins.twin_text()), log)
    lab.write("drive.dbc", DBC)
    twin = lab.write("bus.twin.yaml", known_twins.twin_text(more="decode: {dbc: drive.dbc}\n"))
    assert best_fit(twin, log) == pytest.approx(TRUE_VALUES, rel=0.05)
    assert recordings(twin, log)[0].date.startswith("2023-11-14")


@pytest.mark.slow
def test_a_runs_export_and_its_frames_give_the_runs_fit(lab):
    run = lab.run("identify")
    assert twinrig("export", run.path, "--to", lab.folder / "run.csv").exit_code == 0
    frames = [
        can.Message(
            timestamp=1.7e9 + frame["rig_time"],
            arbitration_id=frame["id"],
            is_extended_id=frame["extended"],
            is_remote_frame=frame["remote"],
            data=frame["data"],
        )
        for frame in run.frames.to_pylist()
    ]
    twin = lab.write("wheel.twin.yaml", WHEEL_TWIN.read_text() + f"decode: {{rig: {ODRIVE}}}\n")
    paths = [run.path, lab.folder / "run.csv", write_can_log(lab.folder / "run.log", frames)]
    direct, exported, decoded = (best_fit(twin, path) for path in paths)
    assert exported == pytest.approx(direct, rel=0.005)
    assert decoded == pytest.approx(direct, rel=0.05)
    original, *copies = (recordings(twin, path)[0] for path in paths)
    assert [copy.shares_samples_with(original.info) for copy in copies] == [True, True]
    assert [copy.source for copy in copies] == ["emulated", "imported"]


@pytest.mark.parametrize(
    ("header", "rows", "pattern"),
    [
        (HEADER, 20, "fewer than 40 samples"),
        ("time [s],torque [N*m],sped [rad/s]", 200, "columns.velocity.*Did you mean sped"),
        ("time [s],torque [N*m],speed", 200, "columns.velocity needs a `unit`"),
        ("time [s],torque [A],speed [rad/s]", 200, r"columns.effort is in A, and a rotary model needs N\*m"),
        ("time,torque [N*m],speed [rad/s]", 200, "columns.time.unit"),
    ],
)
def test_an_unusable_log_is_refused(lab, twin, table, header, rows, pattern):
    log = save(lab.folder / "log.csv", table[:rows])
    log.write_text(log.read_text().replace(HEADER, header))
    with pytest.raises(FileError, match=f"log.csv.*{pattern}"):
        recordings(twin, log)
