"""Sequences, polling, parameters, shared messages and J1939, on drives that a DBC file describes."""

import json
import math
import struct

import cantools
import pytest

from support.blocks import BlockBench
from support.lab import cruise, frames_with_id, profile, shared_data
from twinrig import FileError
from twinrig.loop.axis import Activity, State
from twinrig.schema.rig import load_rig
from twinrig.sdk import Flag, Message
from twinrig.sdk.testing import BehaviourSuite, Vector, check_vector

DBC = """VERSION ""
BU_: Host Drive
BO_ 256 Command: 8 Host
 SG_ Speed : 0|16@1- (0.01,0) [0|0] "rad/s" Drive
 SG_ Upper : 16|16@1- (0.001,0) [0|0] "Nm" Drive
 SG_ Lower : 32|16@1- (0.001,0) [0|0] "Nm" Drive
 SG_ Word : 48|8@1+ (1,0) [0|0] "" Drive
 SG_ Size : 56|8@1+ (0.01,0) [0|0] "Nm" Drive
BO_ 257 SetState: 1 Host
 SG_ State : 0|8@1+ (1,0) [0|0] "" Drive
BO_ 258 GetReport: 0 Host
BO_ 259 GetInfo: 0 Host
BO_ 260 Request: 6 Host
 SG_ Operation : 0|8@1+ (1,0) [0|0] "" Drive
 SG_ Index : 8|8@1+ (1,0) [0|0] "" Drive
 SG_ Value : 16|32@1+ (1,0) [0|0] "" Drive
BO_ 384 Report: 8 Drive
 SG_ Speed : 0|16@1- (0.01,0) [0|0] "rad/s" Host
 SG_ Torque : 16|16@1- (0.001,0) [0|0] "Nm" Host
 SG_ Angle : 32|16@1+ (0.001,0) [0|0] "rad" Host
 SG_ Word : 48|8@1+ (1,0) [0|0] "" Host
 SG_ Error : 56|8@1+ (1,0) [0|0] "" Host
BO_ 385 Info: 6 Drive
 SG_ Serial : 0|32@1+ (1,0) [0|0] "" Host
 SG_ Major : 32|8@1+ (1,0) [0|0] "" Host
 SG_ Minor : 40|8@1+ (1,0) [0|0] "" Host
BO_ 386 Answer: 5 Drive
 SG_ Index : 0|8@1+ (1,0) [0|0] "" Host
 SG_ Value : 8|32@1+ (1,0) [0|0] "" Host
VAL_ 384 Error 0 "None" 1 "Timeout" 2 "Overcurrent" ;
"""
TWIN = {"inertia": "4e-4 kg*m^2", "coulomb_friction": "0.01 N*m", "velocity_gain": "0.025 N*m*s/rad"}
TWIN |= {"velocity_integrator_gain": "0.05 N*m/rad", "viscous_friction": "2e-4 N*m*s/rad"}
AXIS = {"driver": "dbc", "link": "can0", "watchdog": "100 ms", "limits": {"velocity": "60 rad/s", "torque": "0.4 N*m"}}
AXIS |= {"twin": TWIN}


def word(command, status=None):
    return {"set": {"Command.Word": command}} | (
        {"until": {"Report.Word": {"value": status, "mask": 0x6F}}} if status else {}
    )


CONTROL_WORD = {
    "command": {"velocity": "Command.Speed", "torque_limit": "Command.Upper", "negative_torque_limit": "Command.Lower"},
    "feedback": {
        "velocity": "Report.Speed",
        "torque": "Report.Torque",
        "position": {"signal": "Report.Angle", "wraps": "65.536 rad"},
        "state": {"signal": "Report.Word", "mask": 0x04, "enabled": 0x04, "idle": 0},
        "error": {"signal": "Report.Error", "watchdog": "Timeout"},
    },
    "enable_sequence": [word(0x06, 0x21), word(0x07, 0x23), word(0x0F, 0x27)],
    "disable_sequence": [word(0x07, 0x23), word(0x00)],
    "clear_sequence": [word(0x80)],
}
MESSAGES = CONTROL_WORD | {
    "enable_sequence": [{"send": "SetState", "set": {"SetState.State": 8}, "until": word(0, 0x27)["until"]}],
    "disable_sequence": [{"send": "SetState", "set": {"SetState.State": 1}}],
    "clear_sequence": [{"send": "SetState", "set": {"SetState.State": 2}}],
    "polling": [{"request": "GetReport", "reply": "Report"}],
}
REMOTE = CONTROL_WORD | {"polling": [{"reply": "Report", "every": "4 ms"}], "polling_feeds_watchdog": False}
PARAMETERS = CONTROL_WORD | {
    "parameter_access": {
        "read": {"index": "Request.Index", "set": {"Request.Operation": 1}},
        "write": {"index": "Request.Index", "value": "Request.Value", "set": {"Request.Operation": 2}},
        "reply": {"index": "Answer.Index", "value": "Answer.Value"},
    },
    "parameters": {"gain": {"index": 16, "type": "float32", "writable": True, "emulated": 0.5}, "node": 3},
    "identity": {"request": "GetInfo", "serial_number": "Info.Serial", "firmware": ["Info.Major", "Info.Minor"]},
}


def write_rig(folder, dbc=DBC, **axes):
    (folder / "drive.dbc").write_text(dbc)
    tree = {"version": 1, "name": "mapped", "links": {"can0": {"interface": "slcan", "bitrate": 1000000}}}
    tree["axes"] = {name: AXIS | {"file": "drive.dbc"} | keys for name, keys in axes.items()}
    (folder / "mapped.rig.yaml").write_text(json.dumps(tree, indent=1))
    return folder / "mapped.rig.yaml"


class TestKindsOfDrive(BehaviourSuite):
    @pytest.fixture(params=[CONTROL_WORD, MESSAGES, REMOTE], ids=["control word", "messages", "remote frames"])
    def rig_file(self, request, tmp_path):
        return write_rig(tmp_path, wheel=request.param)


def commands_of(run):
    return [struct.unpack("<hhhBB", frame["data"]) for frame in frames_with_id(run, 256)]


def test_the_control_word_goes_through_its_steps_and_the_limits_are_zero_until_the_last(lab):
    commands = commands_of(lab.run(rig=write_rig(lab.folder, wheel=CONTROL_WORD)))
    words = [now[3] for now, before in zip(commands[1:], commands, strict=False) if now[3] != before[3]]
    assert words == [0x06, 0x07, 0x0F, 0x00, 0x80, 0x00, 0x06, 0x07, 0x0F, 0x07, 0x00]  # the watchdog test, and the run
    assert {command[:3] for command in commands if command[3] != 0x0F} == {(0, 0, 0)}
    assert (2000, 400, -400, 0x0F, 0) in commands


@pytest.mark.parametrize(("state", "first_word"), [(State.ENABLED, 0x07), (State.IDLE, 0x00), (State.UNKNOWN, 0x00)])
def test_a_stop_without_set_up_skips_the_steps_that_could_enable_the_drive(lab, state, first_word):
    axis = load_rig(write_rig(lab.folder, wheel=CONTROL_WORD)).axes["wheel"]
    encoder = BlockBench(axis.blocks().encode, {"poll_every": 1, **axis.constants()}, axis.blocks().tables)
    (frame,) = encoder.step({"activity": Activity.DISABLE, "drive_state": state})
    assert frame.data[6] == first_word


def test_a_step_that_the_drive_does_not_confirm_is_named(lab):
    steps = [word(0x06, 0x21), word(0x07, 0x23) | {"within": "50 ms"}, word(0x0F, 0x27)]
    prepared = lab.prepare(rig=write_rig(lab.folder, wheel=CONTROL_WORD | {"enable_sequence": steps}))
    tables = prepared.graph.rig.axes["wheel"].enable()
    waiting = next(tables)
    assert not waiting.matches(Message(384, struct.pack("<hhHBB", 0, 0, 0, 0x21, 0)))
    with pytest.raises(Exception, match=r"step 2 of `enable_sequence`, Report.Word did not become 35"):
        tables.send(None)


def test_parameters_are_set_and_restored_and_the_identity_is_read(lab):
    keys = PARAMETERS | {"configure": {"gain": 0.25}, "snapshot": ["node"], "serial_number": "4711"}
    run = lab.run(rig=write_rig(lab.folder, wheel=keys))
    assert run.verdict == "pass", run.reasons
    requests = [struct.unpack("<BBf", frame["data"]) for frame in frames_with_id(run, 260)]
    writes = [value for operation, index, value in requests if (operation, index) == (2, 16)]
    assert (writes[0], writes[-1]) == (0.25, 0.5)
    device = json.loads((run.path / "identities.json").read_text())["devices"]["wheel"]
    assert (device["serial_number"], device["firmware"]) == ("4711", "1.0")
    other = lab.run(rig=write_rig(lab.folder, wheel=keys | {"emulator": {"serial_number": "9"}}))
    assert other.verdict == "blocked" and "serial number is 9" in other.reasons[0]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"disable_sequence": []}, "disable_sequence is missing"),
        ({"disable_sequence": [word(0x0F)]}, "disable_sequence undoes nothing"),
        ({"clear_sequence": [word(0x0F)]}, r"clear_sequence\[0\] sends what enables"),
        ({"enable_sequence": [word(0x0F, 0x80)]}, "the mask 0x6f could never give"),
        ({"enable_sequence": [{"send": "Command"}]}, "sent only by a sequence"),
        ({"disable_sequence": [word(7, 0x23) | {"within": "2 s"}, word(0)]}, "may take 2 s"),
        ({"command": CONTROL_WORD["command"] | {"negative_torque_limit": "Command.Size"}}, "cannot be negative"),
        ({"polling": [{"request": "Command", "reply": "Report"}]}, "must have no effect on the drive"),
        ({"polling": [{"request": "GetReport", "reply": "Report", "every": "80 ms"}]}, "readback_age is too short"),
        ({"identity": {"serial_number": "serial"}}, "neither Message.Signal nor a parameter"),
        (PARAMETERS | {"parameters": {"gain": 300}}, "index is 300, which does not fit"),
        (PARAMETERS | {"configure": {"node": 4}}, "can be read, but not set"),
        (
            PARAMETERS
            | {
                "parameter_access": PARAMETERS["parameter_access"]
                | {"read": {"index": "Request.Index", "set": {"Request.Operation": 2}}}
            },
            "cannot be told from a write",
        ),
    ],
)
def test_an_unsafe_mapping_is_refused_with_its_line(lab, keys, words):
    with pytest.raises(FileError, match=rf"mapped.rig.yaml:\d+: axes.wheel.*{words}"):
        load_rig(write_rig(lab.folder, wheel=CONTROL_WORD | keys))


def test_all_wrong_names_are_reported_at_once(lab):
    wrong = {"command": {"velocity": "Command.Sped", "torque_limit": "Comand.Upper"}, "extra": {"fan": "Report.Fan"}}
    wrong |= {"polling": [{"request": "Get", "reply": "Report"}], "clear_sequence": [word(0x180)]}
    with pytest.raises(FileError) as caught:
        load_rig(write_rig(lab.folder, wheel=CONTROL_WORD | wrong))
    keys = [line.split()[1].removeprefix("axes.wheel.") for line in str(caught.value).splitlines()]
    assert sorted(key.split(".")[0].split("[")[0] for key in keys) == [
        "clear_sequence",
        "command",
        "command",
        "extra",
        "polling",
    ]


DUAL = """VERSION ""
BO_ 256 Command: 8 Host
 SG_ left_speed : 0|16@1- (0.01,0) [0|0] "rad/s" Drive
 SG_ right_speed : 16|16@1- (0.01,0) [0|0] "rad/s" Drive
 SG_ left_limit : 32|8@1+ (0.01,0) [0|0] "Nm" Drive
 SG_ right_limit : 40|8@1+ (0.01,0) [0|0] "Nm" Drive
 SG_ left_off : 48|1@1+ (1,0) [0|0] "" Drive
 SG_ right_off : 49|1@1+ (1,0) [0|0] "" Drive
 SG_ Count : 52|4@1+ (1,0) [0|0] "" Drive
 SG_ Sum : 56|8@1+ (1,0) [0|0] "" Drive
BO_ 384 Report: 6 Drive
 SG_ left_speed : 0|16@1- (0.01,0) [0|0] "rad/s" Host
 SG_ right_speed : 16|16@1- (0.01,0) [0|0] "rad/s" Host
 SG_ left_on : 32|1@1+ (1,0) [0|0] "" Host
 SG_ right_on : 33|1@1+ (1,0) [0|0] "" Host
 SG_ Count : 36|4@1+ (1,0) [0|0] "" Host
 SG_ Sum : 40|8@1+ (1,0) [0|0] "" Host
"""
TWO_SPEEDS = """import twinrig

@twinrig.policy(
    writes={"a": "rad/s", "b": "rad/s"}, connect={"a": "left.command.velocity", "b": "right.command.velocity"}
)
def both(inputs, outputs, parameters, state, clock):
    outputs.a, outputs.b = 20.0, -10.0
"""


def side(name, **keys):
    command = {"velocity": f"Command.{name}_speed", "torque_limit": f"Command.{name}_limit"}
    command["enable"] = {"signal": f"Command.{name}_off", "on": 0, "off": 1}
    feedback = {"velocity": f"Report.{name}_speed", "state": f"Report.{name}_on"}
    return {
        "command": command,
        "feedback": feedback,
        "counter": "Count",
        "checksum": {"signal": "Sum", "kind": "sum"},
    } | keys


def test_two_axes_share_one_frame_with_one_counter(lab):
    lab.write("both.py", TWO_SPEEDS)
    scenario = lab.scenario(
        policy={"kind": "./both.py:both"},
        checks=[{"name": "sane", "always": "left.velocity > right.velocity - 1 rad/s"}],
    )
    live = lab.start(scenario, write_rig(lab.folder, DUAL, left=side("left"), right=side("right"))).until(0.9)
    assert [live.emulator("motor.true_velocity", axis) for axis in ("left", "right")] == pytest.approx([20, -10], abs=1)
    assert [live.emulator("firmware.watchdog_trips", axis) for axis in ("left", "right")] == [1, 1]
    run = live.wait()
    assert (run.verdict, run.result["stop"]["confirmed"], run.result["clamps"]) == ("pass", True, {}), run.reasons
    frames = frames_with_id(run, 256)
    assert len({frame["time"] for frame in frames}) == len(frames)
    assert [frame["data"][6] >> 4 for frame in frames] == [count % 16 for count in range(len(frames))]
    assert all(sum(frame["data"][:7]) % 256 == frame["data"][7] for frame in frames)


def test_a_fault_on_a_shared_frame_reaches_the_whole_group(lab):
    lab.write("both.py", TWO_SPEEDS)
    fault = {"kind": "delay", "axis": "both", "direction": "command", "delay": "4 ms"}
    checks = [{"name": "sane", "always": "right.velocity < 5 rad/s"}]
    scenario = lab.scenario(policy={"kind": "./both.py:both"}, faults=[fault], checks=checks)
    rig = write_rig(lab.folder, DUAL, left=side("left"), right=side("right"))
    result = lab.run(scenario, rig, changes={"groups.both": ["left", "right"]}).evaluation
    assert (result.reason_codes, result.faults[0].effect) == ([], "observed")


def test_an_unused_axis_in_a_shared_frame_is_sent_its_idle_values(lab):
    scenario = lab.scenario(
        policy=cruise() | {"axis": "right"}, checks=[{"name": "sane", "always": "right.age >= 0 s"}]
    )
    run = lab.run(scenario, write_rig(lab.folder, DUAL, left=side("left"), right=side("right")))
    assert run.verdict == "pass", run.reasons
    assert all(frame["data"][:2] == bytes(2) and frame["data"][6] & 1 for frame in frames_with_id(run, 256))


@pytest.mark.parametrize(
    ("right", "words"),
    [(side("left"), "sends the same part of Command"), (side("right", watchdog="50 ms"), "watchdog differs")],
)
def test_axes_that_would_disturb_each_other_are_refused(lab, right, words):
    with pytest.raises(FileError, match=rf"axes.right.*{words}"):
        load_rig(write_rig(lab.folder, DUAL, left=side("left"), right=right))


def test_both_wheels_of_a_real_file_share_its_torque_message(lab):
    path = shared_data("bus/comma_body.dbc")

    def wheel(letter):
        return {
            "command": {"torque": {"signal": f"TORQUE_CMD.TORQUE_{letter}", "unit": "0.001 N*m"}},
            "feedback": {"velocity": {"signal": f"MOTORS_DATA.SPEED_{letter}", "unit": "rpm"}},
            "counter": "COUNTER",
            "checksum": {
                "signal": "CHECKSUM",
                "kind": "crc8",
                "polynomial": "0xD5",
                "start": "0xFF",
                "order": "backward",
            },
            "watchdog_waiver": "it reports no time-out",
            "file": str(path),
        }

    lab.write(
        "both.py",
        TWO_SPEEDS.replace("rad/s", "N*m").replace("velocity", "torque").replace("20.0, -10.0", "0.02, -0.03"),
    )
    scenario = lab.scenario(
        policy={"kind": "./both.py:both"},
        checks=[{"name": "apart", "finally": "left.velocity > 0 rad/s and right.velocity < 0 rad/s"}],
    )
    run = lab.run(scenario, write_rig(lab.folder, left=wheel("L"), right=wheel("R")))
    assert run.verdict == "pass", run.reasons
    message = cantools.database.load_file(path, strict=False).get_message_by_name("TORQUE_CMD")
    sent = [
        message.decode(frame["data"]) for frame in frames_with_id(run, message.frame_id) if frame["role"] == "setpoint"
    ]
    assert {(one["TORQUE_L"], one["TORQUE_R"]) for one in sent} == {(20, -30)}


# Proprietary A (PGN 0xEF00), which is addressed, and Proprietary B 0xFF10, both with the file's own addresses.
J1939 = f"""VERSION ""
BO_ {0x8CEF0011} Command: 8 Host
 SG_ Speed : 0|16@1+ (0.125,-4000) [0|0] "rpm" Drive
 SG_ Limit : 16|8@1+ (0.01,0) [0|0] "Nm" Drive
 SG_ Run : 24|2@1+ (1,0) [0|0] "" Drive
 SG_ Other : 32|8@1+ (1,0) [0|0] "" Drive
BO_ {0x98FF10FE} Report: 8 Drive
 SG_ Speed : 0|16@1+ (0.125,-4000) [0|0] "rpm" Host
 SG_ Running : 16|2@1+ (1,0) [0|0] "" Host
"""
J1939_AXIS = {
    "j1939": {"address": 0x80, "host_address": 0x27},
    "command": {"velocity": "Command.Speed", "torque_limit": "Command.Limit", "enable": "Command.Run"},
    "feedback": {"velocity": "Report.Speed", "state": "Report.Running"},
}


def test_j1939_commands_are_addressed_and_unused_signals_are_not_available(lab):
    run = lab.run(
        lab.scenario(policy=profile("velocity", ("0 s", "100 rpm"))), write_rig(lab.folder, J1939, wheel=J1939_AXIS)
    )
    assert run.verdict == "pass", run.reasons
    setpoints = {(frame["id"], frame["data"].hex()) for frame in run.frames.to_pylist() if frame["role"] == "setpoint"}
    assert setpoints == {(0x0CEF8027, "208028fdffffffff")}


@pytest.mark.parametrize(
    ("can_id", "speed", "rpm"),
    [
        (0x18FF1080, "2080", 100),
        (0x0CFF1080, "2080", 100),
        (0x18FF1081, "2080", math.nan),
        (0x18FF1080, "ffff", math.nan),
    ],
    ids=["as in the file", "another priority", "another source", "not available"],
)
def test_j1939_feedback_is_matched_by_its_pgn_and_source(lab, can_id, speed, rpm):
    report = Message(can_id, bytes.fromhex(f"{speed}fdffffffffff"), Flag.EXTENDED)
    vector = Vector("J1939-21 and -71", {"velocity": rpm * math.tau / 60}, received=[report])
    check_vector(write_rig(lab.folder, J1939, wheel=J1939_AXIS), vector)
