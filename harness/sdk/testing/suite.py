"""The requirements on every driver, checked against its emulator in lockstep."""

import inspect
import math
import os
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest

from twinrig.analysis.run import Run
from twinrig.loop.axis import Mode
from twinrig.record.events import AxisArmed
from twinrig.sdk.driver import SetpointField
from twinrig.sdk.testing.bench import EmulatedRun, EmulatorBench
from twinrig.sdk.testing.vectors import Vector, check_vector
from twinrig.util.errors import FileError

# Some drives send no feedback in a blackout: their polls are dropped too, since those would feed the watchdog.
_PATIENT = {"limits.readback_age": "3 s"}
_START_RAD = 0.3  # where the emulated shaft is found


def _blackout(bench: EmulatorBench) -> tuple[list[dict[str, str]], float]:
    """Return a fault that outlasts the watchdog, and a time by which the trip has been reported."""
    duration_s = max(4 * (bench.axis.watchdog or 0.0), 0.4)
    fault = {"kind": "packet_loss", "direction": "command", "probability": "100 %", "start": "0.5 s"}
    return [fault | {"duration": f"{duration_s} s"}], 0.8 + duration_s


def _assert_cruising(bench: EmulatorBench, live: EmulatedRun) -> None:
    assert live.emulator("motor.true_velocity") == pytest.approx(
        bench.speed, rel=0.2 if bench.mode == Mode.POSITION else 0.05
    )


def _assert_stopped(bench: EmulatorBench, live: EmulatedRun, run: Run) -> None:
    assert run.result["stop"]["confirmed"], run.reasons
    assert not live.emulator("firmware.enabled")
    assert abs(live.emulator("motor.true_velocity")) < 2 * bench.axis.stop.rest_velocity
    assert live.emulator("firmware.forbidden_frames") == 0


class BehaviourSuite:
    """Set `rig` to a rig file, relative to the test's file. Its first axis is tested, and needs a `twin`."""

    rig: ClassVar[str]

    @pytest.fixture
    def rig_file(self) -> str | Path:
        beside = Path(inspect.getfile(type(self))).parent / self.rig
        return beside if beside.is_file() else self.rig

    @pytest.fixture
    def drive(self, rig_file: str | Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[EmulatorBench]:
        """The emulated drive, with a state folder of its own, so that no real rig's locks are touched."""
        monkeypatch.setenv("TWINRIG_STATE", str(tmp_path / "state"))
        bench = EmulatorBench(rig_file, tmp_path)
        yield bench
        bench.close()

    def test_the_drive_is_identified_armed_and_stopped(self, drive: EmulatorBench) -> None:
        live, is_tested = drive.start().until(0.85), not drive.axis.watchdog_waiver
        _assert_cruising(drive, live)
        assert live.emulator("firmware.watchdog_trips") == is_tested
        run = live.wait()
        assert (run.verdict, run.source) == ("pass", "emulated"), run.reasons
        assert run.record.events_of(AxisArmed)[0].watchdog_verified == is_tested
        _assert_stopped(drive, live, run)

    @pytest.mark.parametrize("is_geared", [False, True], ids=["direct", "geared"])
    @pytest.mark.parametrize("mode", [Mode.TORQUE, Mode.VELOCITY, Mode.POSITION], ids=lambda mode: mode.name.lower())
    def test_each_mode_reaches_the_shaft_in_si_units(self, drive: EmulatorBench, mode: Mode, is_geared: bool) -> None:
        limits, ratio = drive.axis.limits, drive.axis.gear_ratio * (2 if is_geared else 1)
        top_speed = limits.velocity / 2 if is_geared else limits.velocity  # so that the drive's own stays in its range
        reach_rad = drive.axis.setpoint_fields(Mode.POSITION).get("position", SetpointField()).high / ratio
        targets = {
            Mode.TORQUE: -min(0.075 * limits.torque, drive.inertia * top_speed / 2 + drive.friction_nm),
            Mode.VELOCITY: -top_speed / 4,
            Mode.POSITION: min(top_speed / 7.5, 0.4 * reach_rad),
        }
        target, changes = (
            targets[mode],
            {"emulator.position": f"{_START_RAD} rad", "limits.velocity": f"{top_speed} rad/s"},
        )
        changes |= {"gear_ratio": str(ratio), "direction": "reverse"} if is_geared else {}
        policy = drive.profile(mode, (0, 0), (0.5, target))
        if mode not in drive.axis.modes:
            with pytest.raises(FileError, match=f"{mode.name.lower()} mode"):
                drive.start(1.3, changes, policy=policy)
            return
        live = drive.start(1.3, changes, policy=policy).until(1.2)
        position, velocity, torque = (
            live.emulator(f"motor.{row}") for row in ("true_position", "true_velocity", "torque")
        )
        position -= _START_RAD * drive.axis.zeroes_position
        reached = {Mode.TORQUE: torque, Mode.VELOCITY: velocity, Mode.POSITION: position}[mode]
        assert reached == pytest.approx(
            target, rel={Mode.TORQUE: 0.1, Mode.VELOCITY: 0.067}.get(mode, 0.0125), abs=0.01 * (mode == Mode.POSITION)
        )
        assert live.read(f"{drive.name}.velocity") == pytest.approx(velocity, abs=0.025 * limits.velocity)
        assert live.read(f"{drive.name}.position") == pytest.approx(position, abs=limits.velocity / 120)
        if not math.isnan(reported := live.read(f"{drive.name}.torque")):
            assert reported == pytest.approx(torque, abs=0.0375 * limits.torque)
        run = live.wait()
        assert run.verdict == "pass", run.reasons

    def test_lost_and_late_frames_change_no_setting(self, drive: EmulatorBench) -> None:
        kinds = [{"kind": "packet_loss", "probability": "20 %"}, {"kind": "delay", "delay": "8 ms"}]
        faults = [
            kind | {"direction": way, "name": f"{kind['kind']}_{way}"}
            for kind in kinds
            for way in ("command", "feedback")
        ]
        reads_seen = [
            {"name": "seen", "always": f"abs({drive.name}.seen.velocity) < {drive.axis.limits.velocity} rad/s"}
        ]
        live = drive.start(faults=faults, checks=reads_seen, changes=_PATIENT)
        run = live.wait()
        assert run.verdict == "pass", run.reasons
        _assert_stopped(drive, live, run)

    def test_overspeed_aborts_and_stops(self, drive: EmulatorBench) -> None:
        live = drive.start().until(0.5)
        live.override(
            "asked.load_torque", 1.5 * drive.axis.limits.torque + drive.inertia * drive.axis.limits.velocity / 0.05
        )
        live.session.advance()
        live.override("asked.load_torque", 0)
        run = live.wait()
        assert (run.verdict, run.reason_codes[0]) == ("aborted", "axis_tripped")
        _assert_stopped(drive, live, run)

    def test_a_drive_with_no_watchdog_is_refused_before_it_moves(self, drive: EmulatorBench) -> None:
        if drive.axis.watchdog_waiver:
            with pytest.raises(FileError, match="watchdog"):
                drive.start(changes={"watchdog_waiver": "null", "watchdog": "null"})
            return
        live = drive.start(changes={"emulator.watchdog": "0 s"})
        run = live.wait()
        assert run.verdict == "blocked"
        assert "watchdog" in run.reasons[0]
        assert abs(live.emulator("motor.true_position")) < 0.01
        _assert_stopped(drive, live, run)

    def test_a_watchdog_trip_under_a_fault_is_a_result_and_stays_latched(self, drive: EmulatorBench) -> None:
        faults, reported_s = _blackout(drive)
        end_s = reported_s + 0.8
        check = {
            "name": "keeps-going",
            "always": f"{drive.name}.velocity > {0.75 * drive.speed} rad/s",
            "between": ["0.4 s", f"{end_s} s"],
        }
        live = drive.start(end_s, _PATIENT, faults=faults, checks=[check]).until(end_s - 0.1)
        is_enabled, speed = live.emulator("firmware.enabled"), abs(live.emulator("motor.true_velocity"))
        run = live.wait()
        assert run.verdict == "fail", run.reasons
        assert [event["event"] for event in run.result["events"]] == ["watchdog"] * bool(drive.axis.watchdog)
        for event in run.result["events"]:
            assert not is_enabled and speed < drive.speed / 20
            assert all(
                frame["role"] != "setpoint" for frame in run.frames.to_pylist() if frame["time"] > event["time_s"]
            )

    def test_the_drive_can_be_rearmed_after_an_expected_trip(self, drive: EmulatorBench) -> None:
        """The trip is the watchdog's, or a fault if the drive has none."""
        faults, reported_s = _blackout(drive)
        keys: dict[str, Any] = (
            {"faults": faults, "expect": [{"event": "watchdog"}]}
            if drive.axis.watchdog
            else {"expect": [{"event": "drive_fault"}]}
        )
        live = drive.start(reported_s + 1.5, _PATIENT, actions=[{"at": f"{reported_s} s", "do": "rearm"}], **keys)
        if not drive.axis.watchdog:
            live.until(0.5).override("injected_fault", 1)
            live.until(0.6).override("injected_fault", 0)
        _assert_cruising(drive, live.until(reported_s + 1.3))
        assert live.wait().reasons == []

    def test_a_reboot_aborts_and_the_drive_is_not_armed_again(self, drive: EmulatorBench) -> None:
        live = drive.start(3, _PATIENT | {"emulator.boot_time": "20 ms"})
        live.until(0.5).override("powered", 0)
        live.until(0.52).override("powered", 1)
        run = live.wait()
        assert run.verdict == "aborted"
        assert [event["event"] for event in run.result["events"]] == ["reboot"]
        assert run["time"][-1] < 0.9
        _assert_stopped(drive, live, run)

    def test_rearming_after_a_reboot_works_unless_the_position_matters(self, drive: EmulatorBench) -> None:
        live = drive.start(2.6, expect=[{"event": "reboot", "by": "1.5 s"}], actions=[{"at": "1.2 s", "do": "rearm"}])
        live.until(0.5).override("powered", 0)
        live.until(0.52).override("powered", 1)
        assert not live.until(1.19).emulator("firmware.enabled")
        if drive.mode == Mode.POSITION or not drive.axis.zeroes_position:
            assert live.wait().reason_codes[0] == "action_failed"
            return
        _assert_cruising(drive, live.until(2.5))
        assert live.wait().reasons == []

    def test_a_drive_fault_aborts_the_run_and_is_named(self, drive: EmulatorBench) -> None:
        live = drive.start().until(0.5)
        live.override("injected_fault", 1)
        run = live.wait()
        assert run.verdict == "aborted"
        assert "the drive faulted: " in run.reasons[0]
        assert run.reasons[0].split("faulted: ")[1][0].isalpha()
        _assert_stopped(drive, live, run)

    def test_a_persistent_drive_fault_makes_rearming_fail(self, drive: EmulatorBench) -> None:
        live = drive.start(9, expect=[{"event": "drive_fault"}], actions=[{"at": "1.2 s", "do": "rearm"}]).until(0.5)
        live.override("injected_fault", 1)
        run = live.wait()
        assert (run.verdict, run.reason_codes[0]) == ("aborted", "action_failed")
        _assert_stopped(drive, live, run)

    def test_a_faulted_drive_is_refused(self, drive: EmulatorBench) -> None:
        live = drive.start(overrides={"injected_fault": 1})
        assert live.wait().verdict == "blocked"
        assert live.emulator("motor.true_position") == 0

    def test_lost_feedback_aborts_and_the_stop_is_sent_but_unconfirmed(self, drive: EmulatorBench) -> None:
        live = drive.start().until(0.5)
        live.override("muted", 1)
        run = live.wait()
        assert run.verdict == "aborted"
        assert [event["event"] for event in run.result["events"]] == ["silence"]
        assert not run.result["stop"]["confirmed"]
        assert not live.emulator("firmware.enabled")
        assert live.emulator("firmware.watchdog_trips") == (not drive.axis.watchdog_waiver)  # the stop disabled it

    @pytest.mark.parametrize("override", ["deaf", "muted"])
    def test_a_drive_that_does_not_receive_or_transmit_is_refused(self, drive: EmulatorBench, override: str) -> None:
        live = drive.start(overrides={override: 1})
        run = live.wait()
        assert run.verdict == "blocked", run.reasons
        assert not live.emulator("firmware.enabled")

    def test_a_turning_shaft_is_refused(self, drive: EmulatorBench) -> None:
        limits = drive.axis.limits
        heavy = {
            "emulator.velocity": f"{0.8 * limits.velocity} rad/s",
            "emulator.inertia": f"{5 * drive.inertia} kg*m^2",
        }
        run = drive.run(changes=heavy)
        assert run.verdict == "blocked"
        assert "turning" in run.reasons[0]

    def test_garbage_on_the_line_is_counted_and_never_decoded(self, drive: EmulatorBench) -> None:
        live, noise = drive.start(1.5), random.Random(1)
        for time_s in np.arange(0.5, 1.4, 0.05):
            live.until(float(time_s))
            os.write(live.far_end, b"\xff" + noise.randbytes(noise.choice([0, 2, 9, 40])))
        run = live.wait()
        assert run.verdict == "pass", run.reasons
        speeds = run[f"{drive.name}.velocity"][(run["time"] > 0.5) & (run["time"] < 1.4)]
        assert np.abs(speeds - drive.speed).max() < drive.axis.limits.velocity / 30
        assert next(iter(run.result["links"].values()))["garbled"] >= 10

    def test_nan_feedback_never_passes(self, drive: EmulatorBench) -> None:
        """If the protocol cannot carry NaN, the emulator must report an error instead."""
        live = drive.start().until(0.5)
        live.override("nan_feedback", 1)
        assert live.wait().verdict == "aborted"
        assert not live.emulator("firmware.enabled")

    def test_lockstep_repeats_bit_for_bit(self, drive: EmulatorBench) -> None:
        loss = [{"kind": "packet_loss", "direction": "command", "probability": "20 %"}]
        first, second = (drive.run(faults=loss) for _ in range(2))
        for name in ("signals.arrows", "frames.arrows"):
            assert (first.path / name).read_bytes() == (second.path / name).read_bytes()


class ConformanceSuite(BehaviourSuite):
    """The whole suite. Also set `vectors`, with at least one command and one report of the motion."""

    vectors: ClassVar[Sequence[Vector]] = ()

    def test_there_are_vectors_for_commands_and_feedback(self) -> None:
        signals = {signal for vector in self.vectors for signal, value in vector.signals.items() if value}
        assert signals & {"sent.position", "sent.velocity", "sent.torque"}, "add a vector with a setpoint other than 0"
        assert "velocity" in signals, "add a vector with a reported velocity other than 0"

    def test_the_vectors_are_decoded(self, rig_file: str | Path) -> None:
        for vector in self.vectors:
            check_vector(rig_file, vector)
