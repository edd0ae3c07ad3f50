"""Settings that a run changes are restored after any crash, or the rig stays locked out."""

import json
import os
import signal
from pathlib import Path

import pytest

from support.served import is_alive
from support.waiting import wait_for
from twinrig.loop.procedure import DeviceError, Remember, Wait
from twinrig.runner.parameters import SettingsJournal
from twinrig.schema.rig import load_rig
from twinrig.tools.stop import stop_rig

CHANGED = {
    "emulated-odrive-ascii": ("axis0.controller.config.vel_gain", "0.25"),
    "emulated-moteus": ("servo.max_voltage", "40"),
    "emulated-vesc-can": ("l_watt_max", "500"),
    "emulated-cia402": ("0x6065", "5000"),
}


def journals():
    return sorted(Path(os.environ["TWINRIG_STATE"]).glob("*.settings"))


def crash(bench, name, value, roles):
    bench.spawn(
        "twinrig", "run", bench.lab.scenario(duration="60 s"), f"--set=axes.wheel.configure={json.dumps({name: value})}"
    )
    _, processes = bench.wait_until_turning()
    for role in roles:
        os.kill(processes[role], signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, processes.values())), "the run's processes have ended")
    bench.wait_until_stopped()


def reading(bench, name):
    run = bench.run(changes={"axes.wheel.snapshot": [name]})
    return run, run.result["parameters"].get("wheel", {}).get(name)


@pytest.mark.realtime
@pytest.mark.parametrize("rig", CHANGED)
@pytest.mark.parametrize("restorer", ["run", "stop"])
def test_what_a_killed_run_changed_is_restored(serve, rig, restorer):
    (name, value), bench = CHANGED[rig], serve(rig, {"axes.wheel.snapshot": [CHANGED[rig][0]]})
    _, before = reading(bench, name)
    assert before != value and not journals()
    crash(bench, name, value, ["supervisor"] if restorer == "run" else ["engine", "supervisor"])
    assert journals()
    if restorer == "stop":
        report = stop_rig(load_rig(bench.rig))
        assert report.confirmed and name in report.notes[-1] and not journals()
    run, after = reading(bench, name)
    assert (after, journals()) == (before, [])
    assert any("after an earlier crash" in note for note in run.result["notes"]) == (restorer == "run")


@pytest.mark.realtime
def test_a_rig_whose_settings_cannot_be_restored_stays_locked_out(serve):
    bench = serve()  # without `endpoints`, no parameter of this drive can be written
    journal = SettingsJournal.of(load_rig(bench.rig), "wheel")
    journal.serial_number = "E00000000001"
    journal.add("axis0.controller.config.vel_gain", "0.1")
    for _ in range(2):
        run = bench.run()
        assert (run.verdict, "cannot be restored" in run.reasons[0]) == ("blocked", True)
        assert str(journals()[0]) in run.reasons[0]


def test_the_original_is_on_disk_before_the_setting_is_written(tmp_path):
    def change_twice():
        for value in ("1", "2"):
            yield Remember("gain", value)
            yield Wait(0.0)

    steps = SettingsJournal([tmp_path / "j"]).recording(change_twice())
    assert next(steps) == Wait(0.0)
    assert json.loads((tmp_path / "j").read_text())["originals"] == {"gain": "1"}
    next(steps)
    assert json.loads((tmp_path / "j").read_text())["originals"] == {"gain": "1"}


def test_nothing_is_changed_if_the_journal_cannot_be_written(tmp_path):
    with pytest.raises(DeviceError, match="gain was not changed"):
        SettingsJournal([tmp_path / "no" / "folder"]).add("gain", "1")


@pytest.mark.parametrize("text", ["", "{", '{"format": 2}', "[]"])
def test_a_journal_that_cannot_be_read_locks_the_rig_out(tmp_path, text):
    (tmp_path / "j").write_text(text)
    with pytest.raises(DeviceError, match="cannot be read"):
        SettingsJournal([tmp_path / "j"]).load()


@pytest.fixture
def journal(lab, monkeypatch):
    """Lockstep runs keep their journal on disk, as a bench does."""
    monkeypatch.setattr(SettingsJournal, "of", lambda *_: SettingsJournal([lab.folder / "journal"]))
    return SettingsJournal([lab.folder / "journal"])


def test_another_drives_journal_is_kept_and_locks_the_rig_out(lab, journal):
    journal.serial_number = "AB12"
    journal.add("axis0.controller.config.vel_gain", "1")
    run = lab.run(rig="emulated-odrive-ascii")
    assert (run.verdict, "another drive here, AB12" in run.reasons[0]) == ("blocked", True)
    assert "AB12" in (lab.folder / "journal").read_text()


@pytest.mark.parametrize(("found_a", "left_a"), [(10, 60), (12, 12)])
def test_a_limit_that_someone_lowered_after_the_crash_is_not_raised(lab, journal, found_a, left_a):
    journal.serial_number = "E00000000001"
    journal.add("axis0.motor.config.current_lim", "60", "10.0")
    live = lab.start(rig="emulated-odrive-ascii", changes={"axes.wheel.emulator.current_limit": f"{found_a} A"})
    run = live.wait()
    assert (run.reasons, live.emulator("firmware.torque_limit") / 0.04) == ([], pytest.approx(left_a))
    assert any("has since been set to 12" in note for note in run.result["notes"]) == (found_a == 12)


def test_a_write_that_the_drive_refused_needs_no_restoring(lab, journal):
    assert lab.run(rig="emulated-cia402", changes={"axes.wheel.configure": {"0x6502": "5"}}).verdict == "blocked"
    assert lab.run(rig="emulated-cia402").reasons == []


def test_a_journal_of_format_1_opens(tmp_path):
    (tmp_path / "j").write_text(
        '{"format": 1, "serial_number": null, "originals": {"0x6072:0": "3000"}, "written": {}}'
    )
    journal = SettingsJournal([tmp_path / "j"])
    journal.load()
    assert journal.originals == {"0x6072:0": "3000"}
