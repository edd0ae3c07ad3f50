"""A gateway blocks and records frames that could defeat the rig's limits, unless the rig allows their kind."""

import math
import struct

import pytest

from support.blocks import BlockBench
from support.roles import GATEWAY, NODE, SET_LIMITS, SET_VELOCITY, Controller
from twinrig.drivers.vesc import protocol
from twinrig.loop.io.frames import Flag, Hazard, Message
from twinrig.schema.rig import load_rig


def odrive(command, layout="", *values, node=NODE):
    return Message(node << 5 | command, struct.pack(f"<{layout}", *values))


def vesc(packet, data, node=10):
    return Message(packet << 8 | node, data, Flag.EXTENDED)


def sdo(index, subindex, value, size=4):
    return Message(0x601, struct.pack("<BHBI", 0x23 | 4 - size << 2, index, subindex, value))


def moteus(text, node=1):
    return Message(node, bytes.fromhex(text), Flag.FD)


FRAMES = {
    "emulated-odrive": [
        (odrive(SET_VELOCITY, "ff", 1, 0), ""),
        (odrive(SET_VELOCITY, "ff", 1, 0, node=63), "broadcast"),
        (odrive(SET_VELOCITY, "f", 99), "unknown"),
        (odrive(0x02, node=63), ""),
        (odrive(0x07, "I", 1, node=63), ""),
        (odrive(0x07, "I", 3), "unknown"),
        (odrive(0x0B, "II", 2, 2), ""),
        (odrive(0x0B, "II", 3, 7), "unknown"),
        (odrive(SET_LIMITS, "ff", 60 / math.tau, 10), ""),
        (odrive(SET_LIMITS, "ff", 10, 10), "raised_limit"),
        (odrive(SET_LIMITS, "ff", 1, math.nan), "raised_limit"),
        (odrive(0x16, "B", 0), "reboot"),
        (odrive(0x16, "B", 1), "save reboot"),
        (odrive(0x06, "B6x", 5), "readdress"),
        (odrive(0x04, "BHB", 0, 5, 0), ""),
        (odrive(0x04, "BHBf", 1, 5, 0, 1), "configure unknown"),
        (odrive(0x16, "B", 1, node=9), ""),
    ],
    "emulated-odrive-0.5": [(odrive(0x06), "readdress"), (odrive(0x04), ""), (odrive(0x16, "B", 1, node=63), "")],
    "emulated-vesc-can": [
        (vesc(3, bytes(4)), ""),
        (vesc(3, bytes(4), 255), "broadcast"),
        (vesc(0, bytes(4)), "unknown"),
        (vesc(2, struct.pack(">i", 10000)), ""),
        (vesc(2, struct.pack(">i", 60000)), "raised_limit"),
        (vesc(1, bytes(6)), "unknown"),
        (vesc(21, struct.pack(">ii", -10000, 10000)), ""),
        (vesc(21, struct.pack(">ii", -90000, 10000)), "raised_limit"),
        (vesc(22, bytes(8)), "raised_limit save"),
        (vesc(63, bytes(4), 77), "save readdress"),
        (vesc(8, bytes([1, 0, 29])), "reboot"),
        (vesc(8, bytes([1, 0, 8, 0, 9, 9, 9])), "unknown"),
        (vesc(8, bytes([1, 0, 4])), ""),
    ],
    "emulated-vesc": [
        (protocol.wrap(bytes([8, 0, 0, 0, 9])), ""),
        (protocol.wrap(bytes([5, 0, 0, 0, 9])), "unknown"),
        (protocol.wrap(bytes([29])), "reboot"),
        (protocol.wrap(bytes([48, 1, 0, 0, 0]) + struct.pack(">ff", 0.1, 1)), "raised_limit save configure"),
        (Message(protocol.LONG_PIECE + 13, bytes(96)), "raised_limit save"),
    ],
    "emulated-moteus": [
        (moteus("01000a"), ""),
        (moteus("01000a", 0x7F), "broadcast"),
        (moteus("010000", 0x7F), ""),
        (moteus("010009"), "unknown"),
        (moteus("0d21" + struct.pack("<f", 50).hex()), "unknown"),
        (moteus("01000a 0d2a" + struct.pack("<f", 24).hex()), "unknown"),
        (moteus("01000a 0d2a" + struct.pack("<f", math.nan).hex()), ""),
        (moteus("01000a 0127ff"), "configure"),
        (moteus("40010b" + b"conf write\n".hex()), "configure unknown"),
    ],
    "emulated-cia402": [
        (sdo(0x6040, 0, 15, 2), ""),
        (sdo(0x6060, 0, 3, 1), "unknown"),
        (sdo(0x6072, 0, 3000, 2), "raised_limit"),
        (sdo(0x6080, 0, 6000), "raised_limit"),
        (sdo(0x1010, 1, int.from_bytes(b"save", "little")), "save"),
        (sdo(0x1016, 1, 0), "configure"),
        (sdo(0x6080, 0, 0), "raised_limit"),
        (sdo(0x1600, 1, 0x60FF0020), "configure unknown"),
        (sdo(0x6091, 1, 100), "configure unknown"),
        (Message(0, b"\x81\0"), "reboot"),
        (Message(0, b"\x01\0"), ""),
        (Message(0x7E5, bytes(8)), "readdress"),
        (Message(0x501, bytes(8)), "unknown"),
    ],
}


@pytest.mark.parametrize("rig", FRAMES)
def test_each_driver_classifies_hazardous_frames(rig):
    axis = load_rig(rig).axes["wheel"]
    bench = BlockBench(
        axis.blocks().mark_hazards,
        axis.constants() | {"max_torque_nm": 0.4, "max_velocity_rad_s": 60},
        axis.blocks().tables,
    )
    bench.step(messages=[message for message, _ in FRAMES[rig]])
    found = [" ".join(one.name.lower() for one in Hazard if one & frame["hazards"]) for frame in bench.frames()]
    assert list(zip((message for message, _ in FRAMES[rig]), found, strict=True)) == FRAMES[rig]


def test_an_unknown_moteus_gain_cannot_be_scaled_up():
    bench = BlockBench(
        load_rig("emulated-moteus").axes["wheel"].blocks().mark_hazards, {"node": 1, "prefix": 0, "kp": 0}
    )
    bench.step(messages=[moteus("01000a 0d23" + struct.pack("<f", scale).hex()) for scale in (1, 2)])
    assert list(bench.frames()["hazards"]) == [Hazard.NONE, Hazard.RAISED_LIMIT]


def test_a_dbc_message_that_the_rig_does_not_map_is_unknown(lab):
    rig = lab.rig("emulated-dbc", GATEWAY)
    dbc = lab.folder / "example-drive.dbc"
    text = dbc.read_text()
    drive = next(line.split()[-1] for line in text.splitlines() if line.startswith("BO_ 384"))
    added = f'BO_ 1900 Save: 1 Host\n SG_ Now : 0|8@1+ (1,0) [0|1] "" {drive}\n\n'
    added += 'BO_ 1901 Lamp: 1 Host\n SG_ On : 0|8@1+ (1,0) [0|1] "" Body\n\n'
    dbc.write_text(text.replace("BO_ 384", added + "BO_ 384", 1))
    axis = load_rig(rig).axes["wheel"]
    bench = BlockBench(axis.blocks().mark_hazards, axis.constants(), axis.blocks().tables)
    bench.step(messages=[Message(1900, b"\1"), Message(1901, b"\1")])
    assert list(bench.frames()["hazards"]) == [Hazard.UNKNOWN, Hazard.NONE]


def relay(lab, message, allows=()):
    controller = Controller(lab, GATEWAY | {"axes.wheel.gateway_allows": list(allows)}, duration="0.4 s")
    controller.enable()
    controller.hold(5, 0.1)
    controller.send(message.id, message.data)
    controller.hold(5, 1)
    run = controller.live.wait()
    copies = [frame for frame in run.frames.to_pylist() if (frame["id"], frame["data"]) == (message.id, message.data)]
    return run, {frame["link"]: frame["fate"] for frame in copies}


@pytest.mark.parametrize(
    ("message", "kind"),
    [(odrive(SET_VELOCITY, "ff", 1, 0, node=63), "broadcast"), (odrive(SET_LIMITS, "ff", 90, 20), "raised_limit")],
)
def test_a_frame_is_blocked_and_recorded_unless_its_kind_is_allowed(lab, message, kind):
    run, dispositions = relay(lab, message)
    assert (run.reason_codes, run.result["blocked_frames"], dispositions) == (
        ["frames_blocked"],
        {"wheel": {kind: 1}},
        {"ecu": "blocked"},
    )
    run, dispositions = relay(lab, message, [kind])
    assert (run.reasons, dispositions) == ([], {"ecu": "delivered", "can0": "delivered"})


def test_an_allowed_broadcast_is_still_checked_against_the_limits(lab):
    run, dispositions = relay(lab, odrive(SET_VELOCITY, "ff", 30, 0, node=63), ["broadcast"])
    assert ("188.5 rad/s" in run.reasons[0], list(dispositions)) == (True, ["ecu"])


def test_a_vesc_on_can_runs_and_is_braked_though_its_controller_never_polls(lab):
    changes = GATEWAY | {"links.ecu": {"interface": "slcan", "bitrate": 1000000}}
    controller = Controller(lab, changes, "emulated-vesc-can", duration="0.5 s")
    session, node = controller.live.session, controller.live.session.graph.rig.axes["wheel"].node
    while session.is_running:
        controller.write(f"T{3 << 8 | node:08X}4{2000:08X}\r".encode())
        session.advance(until_s=session.time_s + 0.01)
        controller.listen()
    run = controller.live.wait()
    assert (run.reasons, run["wheel.velocity"][-1]) == ([], pytest.approx(29.9, abs=1))
    assert run.result["stop"]["axes"]["wheel"]["took_s"] < 0.35
