"""The `dbc` driver: encoding, decoding, the kinds of drive that it can map, and its errors."""

import json
import math
import random
import re
from functools import partial

import cantools
import pytest

from support.blocks import BlockBench
from support.lab import ROOT, profile, shared_data
from twinrig import FileError
from twinrig.config.document import Document
from twinrig.loop.axis import Activity, ErrorKind, Mode, State
from twinrig.loop.io.frames import Flag, Message
from twinrig.schema.rig import load_rig

RIG = "emulated-dbc"
DBC = ROOT / "rigs" / "example-drive.dbc"
DATABASE = cantools.database.load_file(DBC)
EXAMPLE = Document.read(ROOT / "rigs" / f"{RIG}.rig.yaml").tree
LIMITS = {"torque_limit": 0.4, "velocity_limit": 60}
MOTION = {"position": "Motion.Position", "velocity": "Motion.Velocity", "current": "Status.Current"}
STATE = {"signal": "Status.State", "idle": ["Standby", "Tripped"]}


def rig(lab, **keys):
    """Write a copy of the shipped rig with some axis keys replaced. A value of None deletes the key."""
    axis = EXAMPLE["axes"]["wheel"] | {"file": str(DBC)} | keys
    tree = EXAMPLE | {"axes": {"wheel": {key: value for key, value in axis.items() if value is not None}}}
    return lab.write("mapped.rig.yaml", json.dumps(tree, indent=1))


def edited(key, **changes):
    return {key: {name: value for name, value in (EXAMPLE["axes"]["wheel"][key] | changes).items() if value}}


def bench(name, path=RIG):
    axis = load_rig(path).axes["wheel"]
    blocks = axis.blocks()
    return BlockBench(getattr(blocks, name), {"watchdog_s": 0.1, "poll_every": 1, **axis.constants()}, blocks.tables)


def with_crc(name, **values):
    """Encode a message with cantools, and append its CRC-8/SAE-J1850, computed independently by long division."""
    message = DATABASE.get_message_by_name(name)
    body = message.encode({"Crc": 0, **values})[:-1]
    remainder = (int.from_bytes(body) ^ 0xFF << 8 * (len(body) - 1)) << 8
    while remainder > 0xFF:
        remainder ^= 0x11D << (remainder.bit_length() - 9)
    return Message(message.frame_id, body + bytes([remainder ^ 0xFF]))


def signals(messages, database=DATABASE):
    return {name: value for m in messages for name, value in database.decode_message(m.id, m.data).items()}


def test_commands_match_cantools_and_control_messages_are_sent_only_when_due():
    encoder = bench("encode")
    inputs = {"activity": Activity.COMMAND, "mode": Mode.VELOCITY, "velocity": -math.tau, "torque": 0.05, **LIMITS}
    control = {"Enable": 1, "ClearError": 0, "Mode": "Velocity", "VelocityLimit": 573}
    setpoints = [with_crc("Setpoints", Position=0, Velocity=-60, Torque=0.05, Counter=count) for count in range(3)]
    assert encoder.step(inputs) == [setpoints[0], with_crc("Control", CurrentLimit=10, Counter=0, **control)]
    assert encoder.step() == [setpoints[1]]
    assert encoder.step({"torque_limit": 0.2}) == [
        setpoints[2],
        with_crc("Control", CurrentLimit=5, Counter=1, **control),
    ]


@pytest.mark.parametrize(
    ("state", "enable"), [(State.UNKNOWN, None), (State.IDLE, 0), (State.BUSY, 0), (State.ENABLED, 1)]
)
def test_braking_sets_enable_only_if_the_drive_is_enabled(state, enable):
    inputs = {"activity": Activity.BRAKE, "drive_state": state, "drive_position": math.nan, "velocity": 9, **LIMITS}
    sent = signals(bench("encode").step(inputs))
    assert (sent.get("Enable"), sent.get("Velocity", 0)) == (enable, 0)


def test_an_unmapped_signal_is_sent_as_its_start_value_or_a_physical_zero(lab):
    text = DBC.read_text().replace("40|12@1- (0.001,0)", "40|12@1+ (0.001,-2)")
    text += 'BA_DEF_ SG_ "GenSigStartValue" INT 0 65535;\nBA_ "GenSigStartValue" SG_ 257 VelocityLimit 500;\n'
    command = {"velocity": "Setpoints.Velocity", "enable": "Control.Enable"}
    path = rig(lab, file=str(lab.write("offset.dbc", text)), command=command, fixed={"Control.Mode": "Velocity"})
    sent = signals(bench("encode", path).step({"activity": Activity.ZERO_TORQUE}), cantools.database.load_string(text))
    assert (sent["Torque"], sent["VelocityLimit"], sent["Mode"]) == (0, 50, "Velocity")


@pytest.mark.slow
def test_corrupt_short_and_repeated_frames_are_rejected_and_the_next_valid_one_is_decoded(monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    decoder, rng, rejected = bench("decode_feedback"), random.Random(3), 0
    for step in range(1, 300):
        good = with_crc("Motion", Position=step, Velocity=step, Counter=step % 16)
        decoder.step(messages=[good])
        received_s = decoder["motion_time"]
        other = with_crc("Motion", Position=-5, Velocity=-5, Counter=(step + 1) % 16).data
        burst = (int.from_bytes(other) ^ rng.randrange(1, 256) << rng.randrange(57)).to_bytes(8)
        frozen = with_crc("Motion", Position=-5, Velocity=-5, Counter=step % 16)
        bad = [Message(good.id, burst), Message(good.id, other[: rng.randrange(8)]), frozen]
        foreign = [Message(good.id, other, Flag.EXTENDED), Message(good.id, flags=Flag.REMOTE)]
        decoder.step(messages=[*bad, *foreign, Message(rng.randrange(256), rng.randbytes(rng.randrange(65)))])
        rejected += len(bad)
        assert (decoder["motion_time"], decoder["rejected_frames"]) == (received_s, rejected)
        assert decoder["position"] == pytest.approx(math.radians(step))
        assert decoder["velocity"] == pytest.approx(step * math.tau / 60)


@pytest.mark.parametrize(
    ("error", "cause", "words"),
    [
        (1, ErrorKind.WATCHDOG, "CommandTimeout (0x1)"),
        (3, ErrorKind.FAULT, "Overcurrent (0x3)"),
        (9, ErrorKind.FAULT, "unnamed error (0x9)"),
    ],
)
def test_errors_have_the_names_in_the_value_table(error, cause, words):
    decoder = bench("decode_feedback")
    decoder.step(messages=[with_crc("Status", Current=2, State="Tripped", Error=error, Counter=0)])
    assert (decoder["state"], decoder["cause"], decoder["torque"]) == (State.IDLE, cause, pytest.approx(0.08))
    assert load_rig(RIG).axes["wheel"].describe_error(int(decoder["error"])).endswith(words)


def test_an_extra_signal_is_recorded_in_si_and_can_be_checked(lab):
    path = rig(
        lab, extra={"supply": {"signal": "Health.BusVoltage", "unit": "0.5 V"}}, **edited("feedback", bus_voltage=None)
    )
    checks = [
        {"name": "supply", "always": "wheel.supply < 1 V"},
        {"name": "clean", "always": "wheel.rejected_frames == 0"},
    ]
    run = lab.run(lab.scenario(checks=checks), path)
    # The emulator models no such supply, so that check has no data.
    assert (run.reason_codes, [check["passed"] for check in run.result["checks"]]) == (["data_missing"], [False, True])
    decoder = bench("decode_feedback", path)
    decoder.step(messages=[with_crc("Health", Page=1, Counter=0, BusVoltage=24)])
    assert decoder["supply"] == pytest.approx(12)


VELOCITY_ONLY = {"velocity": "Setpoints.Velocity", "current_limit": "Control.CurrentLimit", "enable": "Control.Enable"}
VARIANTS = {
    "velocity only": {"command": VELOCITY_ONLY},
    "off is a mode": edited(
        "command", enable=None, mode={"signal": "Control.Mode", "off": 0, "torque": 1, "velocity": 2}
    ),
    "times out with no error code": edited("feedback", error="Status.Error"),
    "has no error signal, and no clear": {"command": VELOCITY_ONLY, "feedback": MOTION | {"state": STATE}},
    "cleared by a whole message": {
        "command": {"velocity": "Setpoints.Velocity", "enable": "Setpoints.Torque", "clear": "Control"}
    },
    "watchdog clears itself": {"watchdog_self_clears": True},
    "with an id offset": {"id_offset": "0x20"},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_kinds_of_drive_pass_the_watchdog_test_run_and_stop(lab, variant):
    live = lab.start(rig=rig(lab, **VARIANTS[variant])).until(0.9)
    assert live.emulator("motor.true_velocity") == pytest.approx(20, abs=1)
    assert live.emulator("firmware.watchdog_trips") == 1
    run = live.wait()
    assert (run.verdict, run.result["stop"]["confirmed"]) == ("pass", True), run.reasons
    assert not live.emulator("firmware.enabled")
    assert all(frame["data"] for frame in run.frames.to_pylist())  # the request to clear errors is never sent


def test_a_real_file_with_no_units_no_position_and_no_enable_can_be_mapped(lab):
    """The file gives no scale for the torque, so the one used here is arbitrary."""
    path = rig(
        lab,
        file=str(shared_data("bus/comma_body.dbc")),
        command={"torque": {"signal": "TORQUE_CMD.TORQUE_L", "unit": "0.001 N*m"}},
        feedback={"velocity": {"signal": "MOTORS_DATA.SPEED_L", "unit": "rpm"}, "error": "VAR_VALUES.MOTOR_ERR_L"},
        extra=None,
        counter="COUNTER",
        checksum={"signal": "CHECKSUM", "kind": "crc8", "polynomial": "0xD5", "start": "0xFF", "order": "backward"},
        watchdog_waiver="it reports no time-out",
    )
    with pytest.raises(FileError, match="velocity mode"):
        lab.prepare(rig=path)
    live = lab.start(lab.scenario(policy=profile("torque", ("0 s", "0.025 N*m"))), path).until(0.9)
    assert live.emulator("motor.torque") == pytest.approx(0.025, abs=0.001)
    assert live.read("wheel.position") == pytest.approx(live.emulator("motor.true_position"), abs=0.5)
    assert live.emulator("motor.true_position") > 5
    run = live.wait()
    assert (run.verdict, run.result["stop"]["confirmed"]) == ("pass", True), run.reasons


def test_a_real_file_with_floats_and_error_flags_can_be_mapped(lab):
    flags = ["Left_Status.ErrorFlagHWOvercurrent", "Left_Status.ErrorFlagConfigRead"]
    mapped = partial(
        rig,
        lab,
        file=str(shared_data("bus/wavesculptor_20.dbc")),
        command={
            "velocity": {"signal": "Left_DriveCommand.MotorVelocity", "unit": "4 rad/s"},
            "current_limit": {"signal": "Left_DriveCommand.MotorCurrent", "unit": "100 A"},
        },
        feedback={
            "velocity": "Left_VelocityMeasurement.MotorVelocity",
            "current": "Left_MotorCurrentVectorMeasurement.Iq",
            "temperature": "Left_SinkMotorTempMeasurement.MotorTemp",
            "error_flags": flags,
        },
        **dict.fromkeys(["extra", "counter", "checksum"]),
        watchdog_waiver="it reports no state",
    )
    with pytest.raises(FileError, match=r"status_period is too short.* Write 200 ms"):
        load_rig(mapped(**edited("limits", readback_age="600 ms")))
    with pytest.raises(FileError, match=r"limits.readback_age is too short.* Write 600 ms"):
        load_rig(mapped(status_period="200 ms"))
    path = mapped(status_period="200 ms", **edited("limits", readback_age="600 ms"))
    live = lab.start(lab.scenario(duration="2 s"), path).until(0.9)
    assert live.emulator("motor.true_velocity") == pytest.approx(20, abs=1)
    live.override("injected_fault", 1)
    assert "faulted: ErrorFlagHWOvercurrent" in live.wait().reasons[0]
    assert live.emulator("asked.torque_limit") == 0


def test_with_no_mode_signal_the_message_chooses_the_mode(lab):
    path = shared_data("bus/odrive-cansimple.dbc")
    velocity = {"signal": "Axis0_Set_Input_Vel.Input_Vel", "unit": "turn/s"}  # the vendor's file says "rev"
    command = {"torque": "Axis0_Set_Input_Torque.Input_Torque", "velocity": velocity}
    keys = {"feedback": {"velocity": "Axis0_Get_Encoder_Estimates.Vel_Estimate"}, "watchdog_waiver": "no state"}
    mapped = rig(lab, file=str(path), command=command, **keys, **dict.fromkeys(["extra", "counter", "checksum"]))
    encoder, database = bench("encode", mapped), cantools.database.load_file(path)
    inputs = {"activity": Activity.COMMAND, "velocity": math.tau, "torque": 0.25}
    assert signals(encoder.step(inputs | {"mode": Mode.TORQUE}), database) == {"Input_Torque": 0.25}
    assert signals(encoder.step({"mode": Mode.VELOCITY}), database) == {"Input_Vel": 1, "Input_Torque_FF": 0}
    assert signals(encoder.step({"activity": Activity.DISABLE}), database) == {"Input_Torque": 0}


def test_the_survey_diagnoses_problems_from_received_frames():
    axis = load_rig(RIG).axes["wheel"]
    status = [with_crc("Status", Current=0, State=0, Error=0, Counter=count) for count in range(4)]
    motion = [with_crc("Motion", Position=0, Velocity=0, Counter=count) for count in range(4)]

    def problems(received):
        return "; ".join(finding.found for finding in axis.scan_bus(status + received) if finding.level == "problem")

    assert problems(motion) == ""
    assert re.fullmatch(r"Motion \(0x180\) .*not received.*: 0x181", problems([]))
    assert re.fullmatch(r"[^;]*counter of Motion is frozen", problems([motion[0]] * 4))
    assert re.fullmatch(r"1 of 1 [^;]*Motion[^;]*checksum", problems([Message(384, bytes(8))]))
    assert re.fullmatch(r"Motion has 6 bytes, but 8 [^;]*", problems([Message(384, bytes(6))]))
    assert re.fullmatch(r"[^;]*sending Setpoints", problems([*motion, Message(256, bytes(8))]))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (edited("command", torque="Setpoint.Torque"), r"command.torque names the message Setpoint.*mean Setpoints\?"),
        (edited("command", torque="Setpoints.Tork"), r"command.torque is Setpoints.Tork.*mean Torque\?"),
        (edited("command", torque="Torque"), r"command.torque is Torque; write it as .*mean Setpoints.Torque\?"),
        (edited("command", torque="Status.Current"), r"command.torque .*'A', does not convert to N\*m.*unit: "),
        (edited("command", torque={"signal": "Setpoints.Torque", "unit": "V"}), r"command.torque.unit is 1 V"),
        (edited("command", torque=None), r"command.mode.torque needs `command.torque`"),
        (edited("command", current="Control.CurrentLimit"), r"command.current is given, and so is `torque`"),
        (edited("command", mode="Control.Mode"), r"command.mode names no modes"),
        (edited("command", clear="Control.Enable"), r"command.clear .*shares bits with Control.Enable"),
        (edited("command", enable={"signal": "Control.Enable", "on": 2}), r"enable.on is 2, which does not fit"),
        (edited("command", enable=None), r"feedback.state is mapped.*idle"),
        (
            {"command": {"velocity": "Setpoints.Velocity"}, "feedback": MOTION, "watchdog_waiver": "no state"},
            r"command.enable is missing, so the torque",
        ),
        ({"command": {"enable": "Control.Enable"}}, r"command has no setpoint"),
        (edited("feedback", velocity="Setpoints.Velocity"), r"feedback.velocity is in Setpoints.*command and feedback"),
        (edited("feedback", position=None), r"feedback.position is missing"),
        (edited("feedback", state=None), r"feedback.state is missing.*watchdog_waiver"),
        (edited("feedback", state=STATE | {"enabled": "Runing"}), r"state.enabled is Runing.*mean Running\?"),
        (edited("feedback", state=STATE | {"enabled": "2"}), r"state.idle has Tripped, as does `enabled`"),
        (edited("checksum", polynomial=None), r"checksum.polynomial is missing"),
        (edited("checksum", signal="Counter"), r"checksum.kind is crc8, but .* has 4 bits"),
        ({"counter": "Count"}, r"counter names Count.*mean Counter\?"),
        ({"extra": {"age": "Health.FanSpeed"}}, r"extra.age .*every axis"),
        ({"fixed": {"Health.Page": 1}}, r"feedback.temperature .*excludes"),
        ({"id_offset": "0x700"}, r"Setpoints, whose id 0x800 is out of range.*id_offset"),
        ({"torque_constant": None}, r"torque_constant is missing"),
        ({"file": "mapped.rig.yaml"}, r"file is not a DBC file"),
    ],
)
def test_a_mistake_in_the_mapping_names_its_line_key_and_fix(lab, keys, words):
    with pytest.raises(FileError, match=rf"mapped.rig.yaml:\d+: axes.wheel.*{words}"):
        load_rig(rig(lab, **keys))
