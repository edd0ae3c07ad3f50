"""The CiA 402 blocks in isolation: malformed frames, frame order, and stopping without set-up."""

import math
import random
import struct

import pytest

from support.blocks import BlockBench
from twinrig.drivers.cia402.config import Cia402EmulatorConfig
from twinrig.loop.axis import Activity, ErrorKind, Mode, State
from twinrig.loop.io.frames import Flag, Message
from twinrig.schema.rig import load_rig

AXIS = load_rig("emulated-cia402").axes["wheel"]
BLOCKS = AXIS.blocks()
HARNESS = {"watchdog_s": 0.1, "poll_every": 1}
RAD_PER_COUNT = math.tau / 16384
STARTED = {"sent_mode": Mode.TORQUE}


def host(block):
    return BlockBench(block, HARNESS | AXIS.constants(), BLOCKS.tables)


def booted_drive():
    drive = BlockBench(
        BLOCKS.firmware,
        HARNESS | AXIS.firmware_constants(Cia402EmulatorConfig()),
        AXIS.firmware_tables(Cia402EmulatorConfig()),
    )
    drive.step({"booting": 1, "bus_voltage": 24})
    drive.step({"booting": 0})
    return drive


def status(word, position=0):
    return Message(0x181, struct.pack("<Hih", word, position, 0))


def emcy(code):
    return Message(0x81, struct.pack("<H6x", code))


def write(index, subindex, form, value):
    size = struct.calcsize(form)
    return Message(0x601, struct.pack(f"<BHB{form}", 0x23 | 4 - size << 2, index, subindex, value).ljust(8, b"\0"))


@pytest.mark.slow
def test_malformed_frames_are_ignored_and_the_next_valid_frame_is_decoded(monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    decoder, noise = host(BLOCKS.decode_feedback), random.Random(1)
    decoder["position"] = decoder["velocity"] = math.nan
    for _ in range(1500):
        can_id, length = noise.choice([(0x181, 8), (0x281, 7), (0x581, 8), (0x81, 8), (0x701, 1)])
        malformed = [
            Message(can_id, noise.randbytes(noise.randrange(length))),
            Message(can_id, noise.randbytes(length), noise.choice(list(Flag))),
            Message(can_id + noise.randrange(1, 100), noise.randbytes(length)),
            Message(0x581, bytes([noise.choice([0x80, 0x41, 0x60, 0x00, 0x4F, 0x4B])]) + b"\x64\x60\0\1\2\3\4"),
        ]
        decoder.step(STARTED, malformed)
    assert math.isnan(decoder["position"]) and math.isnan(decoder["velocity"])
    assert (decoder["state"], decoder["reboots"], decoder["error"]) == (State.UNKNOWN, 0, 0)
    decoder.step(
        STARTED, [status(0x27, -100), Message(0x281, struct.pack("<ibhx", 50, 10, 0))]
    )  # the second is too long
    assert (decoder["position"], decoder["velocity"]) == pytest.approx((-100 * RAD_PER_COUNT, 50 * RAD_PER_COUNT))


@pytest.mark.slow
def test_random_frames_do_not_crash_the_emulator_or_the_decoders(monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    drive, decoders, noise = (
        booted_drive(),
        [host(BLOCKS.decode_commands), host(BLOCKS.decode_feedback)],
        random.Random(2),
    )
    keys = AXIS.firmware_tables(Cia402EmulatorConfig())[0][::6]
    for _ in range(1500):
        key, can_id = noise.choice(keys), noise.choice([0, 0x80, 0x181, 0x201, 0x301, 0x401, 0x581, 0x601, 0x77F])
        value = noise.choice([0, 1, 2, 9, 255, 1 << 31, 0x201, noise.choice(keys) << 8 | 16, noise.getrandbits(32)])
        command = noise.choice([0x22, 0x22, 0x40, noise.getrandbits(8)])
        frames = [Message(0x601, struct.pack("<BHBI", command, key >> 8, key & 0xFF, value)), Message(0, b"\1\1")]
        frames += [Message(can_id, noise.randbytes(noise.randrange(9))), Message(0x80)]
        replies = drive.step(messages=frames)
        assert all(len(message.data) <= 8 for message in replies)
        for decoder in decoders:
            decoder.step(STARTED if decoder is decoders[1] else {}, frames + replies)
    assert Message(0x581, b"\x43\0\x10\0\x92\x01\x02\0") in drive.step(
        messages=[Message(0x601, b"\x40\0\x10" + bytes(5))]
    )


def test_tpdos_are_ignored_until_the_node_has_been_started():
    decoder = host(BLOCKS.decode_feedback)
    decoder.step({}, [status(0x40, 5)])
    assert (decoder["state"], decoder["position"]) == (State.UNKNOWN, 0)


@pytest.mark.parametrize(
    ("ticks", "error", "cause"),
    [
        ([[status(0x08)], [emcy(0x8130)]], 0x8130, ErrorKind.WATCHDOG),  # the code may come second
        ([[emcy(0x8130), status(0x08)], [emcy(0)]], 0x8130, ErrorKind.WATCHDOG),
        ([[emcy(0x2310), status(0x08)], [emcy(0x8130)]], 0x2310, ErrorKind.FAULT),
        ([[emcy(0x8130), status(0x08)], [emcy(0x2310)]], 0x2310, ErrorKind.FAULT),
        ([[emcy(0x2310), status(0x08)], [status(0x40)]], 0, ErrorKind.NONE),
        ([[emcy(0x8110)], *[[status(0x27)]] * 60], 0, ErrorKind.NONE),  # only a warning
        ([[emcy(0x8110)], *[[status(0x27)]] * 60, *[[status(0x08)]] * 60], 0x1000, ErrorKind.FAULT),
    ],
)
def test_a_fault_has_the_right_code_for_any_order_of_frames(ticks, error, cause):
    decoder, causes = host(BLOCKS.decode_feedback), set()
    for frames in [[status(0x27)], *ticks]:
        decoder.step(STARTED, frames)
        causes.add(decoder["cause"])
    assert (decoder["error"], decoder["cause"]) == (error, cause)
    assert cause != ErrorKind.WATCHDOG or ErrorKind.FAULT not in causes


def test_the_emulator_aborts_remapping_steps_in_the_wrong_order():
    drive = booted_drive()

    def abort_of(message):
        (reply,) = (sent.data for sent in drive.step(messages=[message]) if sent.id == 0x581)
        return int.from_bytes(reply[4:], "little")

    assert abort_of(write(0x1600, 0, "B", 0)) == 0x06010000  # the PDO is still enabled
    assert abort_of(write(0x1400, 1, "I", 0x80000201)) == 0
    assert abort_of(write(0x1600, 1, "I", 0x60710010)) == 0x06010000  # the entry count is not 0
    assert abort_of(write(0x1600, 0, "B", 0)) == 0
    assert abort_of(write(0x1600, 1, "I", 0x60410010)) == 0x06040041
    assert [abort_of(write(0x1600, number, "I", 0x607A0020)) for number in (1, 2, 3)] == [0, 0, 0]
    assert abort_of(write(0x1600, 0, "B", 3)) == 0x06040042


@pytest.mark.parametrize("activity", [Activity.POLL, Activity.KEEPALIVE, Activity.BRAKE, Activity.DISABLE])
def test_without_set_up_the_encoder_sends_no_pdo_sync_or_enable(activity):
    encode = host(BLOCKS.encode)
    sent = [message for _ in range(100) for message in encode.step({"activity": activity})]
    assert {message.id for message in sent} <= {0x000, 0x601, 0x77F}
    words = {message.data[4] for message in sent if message.data[:3] == b"\x2b\x40\x60"}
    assert words == {Activity.BRAKE: {0x02}, Activity.DISABLE: {0x00}}.get(activity, set())


def test_a_drive_that_missed_the_disable_gets_no_heartbeat():
    encode = host(BLOCKS.encode)
    encode.step({"activity": Activity.ZERO_TORQUE, "drive_state": State.ENABLED})
    assert 0x77F not in [message.id for _ in range(50) for message in encode.step({"activity": Activity.DISABLE})]
    assert 0x77F in [message.id for message in encode.step({"drive_state": State.IDLE})]
