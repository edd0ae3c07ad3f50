"""The arithmetic of counters and checksums, against published values and cantools."""

import cantools
import numpy as np
import pytest

from support.lab import shared_data
from twinrig.analysis.judge.frame_checks import checksum_of, read_field
from twinrig.schema.frame_check import FrameCheck


def planned(**keys):
    return FrameCheck.model_validate({"message": "0x123"} | keys).planned()


@pytest.mark.parametrize(
    ("keys", "check_value"),
    [
        ({"polynomial": 0x1D, "start": 0xFF, "final_xor": 0xFF}, 0x4B),  # SAE J1850
        ({"polynomial": 0x2F, "start": 0xFF, "final_xor": 0xFF}, 0xDF),  # AUTOSAR
        ({"polynomial": 0x31, "reflected": True}, 0xA1),  # Maxim
        ({"polynomial": 0xD5}, 0xBC),  # DVB-S2
        ({"kind": "xor"}, 0x31),
        ({"kind": "sum"}, 0xDD),
    ],
)
def test_checksums_have_their_catalogued_check_values(keys, check_value):
    whole = planned(checksum={"signal": "72|8@1", "kind": "crc8"} | keys)
    assert checksum_of(b"123456789\xaa", whole.bits, whole.checksum, b"no") == check_value
    split = planned(checksum={"signal": "0|8@1", "kind": "crc8", "prefix": [0x31], "with_id": True} | keys)
    assert checksum_of(b"\xaa456789", split.bits, split.checksum, b"23") == check_value


def test_a_checksum_that_shares_a_byte_counts_its_own_bits_as_zeros():
    nibble = planned(checksum={"signal": "8|4@1", "kind": "sum"})
    assert checksum_of(b"\x03\x2f", nibble.bits, nibble.checksum, b"") == 3
    assert read_field(b"\x03", nibble.bits) is None


def divided(data, polynomial):
    """The remainder of a long division. A start value of 0xFF inverts the first byte."""
    number = (int.from_bytes(data) ^ 0xFF << 8 * (len(data) - 1)) << 8
    while number >> 8:
        number ^= (0x100 | polynomial) << number.bit_length() - 9
    return number


@pytest.mark.parametrize("name", ["TORQUE_CMD", "MOTORS_DATA"])
def test_commas_messages_are_read_as_cantools_and_their_recipe_say(name):
    path = shared_data("bus/comma_body.dbc")
    message, named = cantools.database.load_file(path).get_message_by_name(name), {"file": str(path), "message": name}
    recipe = {"signal": "CHECKSUM", "kind": "crc8", "polynomial": 0xD5, "start": 0xFF, "order": "backward"}
    counter, checksum = planned(**named, counter="COUNTER"), planned(**named, checksum=recipe)
    generator = np.random.default_rng(1)
    for data in (generator.bytes(message.length) for _ in range(50)):
        decoded = message.decode(data, scaling=False)
        assert read_field(data, counter.bits) == decoded["COUNTER"]
        assert read_field(data, checksum.bits) == decoded["CHECKSUM"]
        assert checksum_of(data, checksum.bits, checksum.checksum, b"") == divided(data[-2::-1], 0xD5)
