"""The compiled DBC codec against cantools, on third-party files and on a file of unusual layouts."""

import math
import random

import can
import cantools
import pytest

from support.blocks import BlockBench
from support.lab import shared_data
from twinrig.drivers.dbc.config import DbcDeviceConfig
from twinrig.loop.block import block
from twinrig.loop.io.frames import Flag, Message, Queue, frame_at
from twinrig.loop.jit.primitives import address_of, floats_at
from twinrig.loop.layout import Values
from twinrig.sdk.messages import packing
from twinrig.sdk.messages.pages import PageBuilder, as_tables

pytestmark = pytest.mark.slow

SLOTS = [f"slot_{index}" for index in range(32)]
AWKWARD = """VERSION ""
BO_ 2147488308 Wide: 32 X
 SG_ Double : 0|64@1- (1,0) [0|0] "" X
 SG_ Unsigned : 67|64@1+ (1,0) [0|0] "" X
 SG_ Signed : 141|64@0- (1,0) [0|0] "" X
 SG_ Single : 223|32@0- (0.5,3) [0|0] "" X
BO_ 2 Odd: 5 X
 SG_ A : 2|13@0- (-0.25,7) [0|0] "" X
 SG_ B : 3|1@1- (1,0) [0|0] "" X
 SG_ C : 27|11@1+ (3,-500) [0|0] "" X
BO_ 3 Nested: 4 X
 SG_ Outer M : 0|2@1+ (1,0) [0|0] "" X
 SG_ Always : 2|6@1- (1,0) [0|0] "" X
 SG_ Shared m0 : 8|16@1+ (1,0) [0|0] "" X
 SG_ Inner m1M : 15|4@0+ (1,0) [0|0] "" X
 SG_ First m2 : 23|16@0- (0.1,0) [0|0] "" X
 SG_ Second m5 : 16|12@1+ (1,0) [0|0] "" X
BO_ 5 Summed: 4 X
 SG_ Data : 0|24@1+ (1,0) [0|0] "" X
 SG_ Count : 24|4@1+ (1,0) [0|2] "" X
 SG_ Nibble : 28|4@1+ (1,0) [0|0] "" X
BO_ 6 Digits: 7 X
 SG_ Check : 0|8@1+ (1,0) [0|0] "" X
 SG_ Data : 15|48@0+ (1,0) [0|0] "" X
SIG_VALTYPE_ 2147488308 Double : 2;
SIG_VALTYPE_ 2147488308 Single : 1;
SG_MUL_VAL_ 3 Shared Outer 0-0, 2-3;
SG_MUL_VAL_ 3 Inner Outer 1-1;
SG_MUL_VAL_ 3 First Inner 2-2;
SG_MUL_VAL_ 3 Second Inner 5-6;
"""


@block(writes=[*SLOTS, "page"], state=packing.COUNTERS, memories=[Queue, Values, Values])
def unpack_one(_i, outputs, _p, state, _c, frames, pages, fields):
    outputs.page = packing.find_page(frame_at(frames, 0), pages, fields, False, state)
    if outputs.page >= 0:
        page = packing.page_at(pages, int(outputs.page))
        packing.unpack(frame_at(frames, 0), page, fields, floats_at(address_of(outputs)))


@block(reads=[*SLOTS, "page"], state=packing.COUNTERS, memories=[Queue, Values, Values])
def pack_one(inputs, _o, _p, state, _c, frames, pages, fields):
    page = packing.page_at(pages, int(inputs.page))
    packing.push_page(frames, 0, 0, 0.0, page, fields, floats_at(address_of(inputs)), state)


class Codec:
    """A packer and unpacker for some messages. Each signal gets a slot, except multiplexers and those in `without`."""

    def __init__(self, path, messages, without=(), **keys):
        keys = DbcDeviceConfig.model_validate({"file": str(path), **keys})
        layout, self.slots = PageBuilder(keys.read_catalogue()), {}
        for message in messages:
            names = [s.name for s in message.signals if not s.is_multiplexer and s.name not in without]
            self.slots[message.name] = dict(zip(names, SLOTS[: len(names)], strict=True))
            layout.use(layout.catalogue.messages[message.name], False, ())
            for slot, name in enumerate(names):
                found = layout.catalogue.find(f"{message.name}.{name}")
                layout.add(found, False, found.number(packing.FieldKind.NUMBER, slot, 1))
        layout.fix(keys.fixed, "fixed")
        self.pages = layout.pages()
        self.unpacker, self.packer = (BlockBench(b, tables=as_tables(self.pages)) for b in (unpack_one, pack_one))

    def unpack(self, message):
        self.unpacker.step(messages=[message])
        if self.unpacker["page"] < 0:
            return None
        page = self.pages[int(self.unpacker["page"])]
        present = {SLOTS[slot] for slot in page.slots}
        return {name: self.unpacker[slot] for name, slot in self.slots[page.name].items() if slot in present}

    def pack(self, values, page=0):
        slots = self.slots[self.pages[page].name]
        return self.packer.step({"page": page} | {slots[name]: value for name, value in values.items()})[0]


@pytest.fixture(autouse=True)
def _bounds_checks(monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")


@pytest.fixture
def awkward(tmp_path):
    (tmp_path / "awkward.dbc").write_text(AWKWARD)
    return tmp_path / "awkward.dbc"


def same(values):
    return pytest.approx(values, rel=1e-14, abs=1e-12, nan_ok=True)


def without_overlaps(message):
    """Split a message with overlapping signals into one per signal, since cantools cannot decode it whole."""

    def with_signals(signals):
        header = (message.frame_id, message.name, message.length)
        return cantools.database.Message(*header, signals, is_extended_frame=message.is_extended_frame)

    try:
        with_signals(message.signals)
    except cantools.database.Error:
        return [with_signals([signal]) for signal in message.signals]
    return [message]


def assert_agrees(codec, message, rng, rounds, is_whole):
    flags, compared = Flag.EXTENDED * message.is_extended_frame, 0
    for _ in range(rounds):
        data = rng.randbytes(message.length)
        try:
            expected = message.decode(data, decode_choices=False)
        except cantools.database.DecodeError:  # an undefined multiplexer value
            continue
        values = {name: value for name, value in expected.items() if name in codec.slots[message.name]}
        assert codec.unpack(Message(message.frame_id, data, flags)) == same(values), (message.name, data.hex())
        if not all(map(math.isfinite, values.values())):
            continue
        packed = codec.pack(values, int(codec.unpacker["page"]))
        assert (packed.id, packed.flags & Flag.EXTENDED) == (message.frame_id, flags)
        assert message.decode(packed.data, decode_choices=False) == same(expected), (message.name, values)
        if message.name != "Wide" and is_whole:  # its 64-bit values are rounded
            raw = message.decode(data, decode_choices=False, scaling=False)
            assert packed.data == message.encode(raw, scaling=False, strict=False), (message.name, values)
        compared += 1
    assert compared, message.name


def assert_agrees_with_cantools(path, rounds):
    messages, rng = cantools.database.load_file(path, strict=False).messages, random.Random(path.name)
    parts = {message.name: without_overlaps(message) for message in messages}
    whole = [message for message in messages if parts[message.name] == [message]]
    codec = Codec(path, whole)
    for message in messages:
        for part in parts[message.name]:
            assert_agrees(codec if part is message else Codec(path, [part]), part, rng, rounds, part is message)
    return len(messages)


def test_every_message_of_every_real_file_agrees_with_cantools_in_both_directions():
    assert sum(assert_agrees_with_cantools(path, 10) for path in sorted(shared_data("bus").glob("*.dbc"))) > 0


def test_wide_unaligned_and_multiplexed_signals_agree_with_cantools(awkward):
    assert_agrees_with_cantools(awkward, 400)


def test_a_real_log_decodes_as_in_cantools():
    path = shared_data("bus/wavesculptor_20.dbc")
    database = cantools.database.load_file(path)
    codec = Codec(path, database.messages)
    with can.LogReader(shared_data("bus/wavesculptor_20.log")) as log:
        frames = [Message(frame.arbitration_id, bytes(frame.data)) for frame in log]
    assert frames
    for frame in frames:
        assert codec.unpack(frame) == same(database.decode_message(frame.id, frame.data, decode_choices=False))


def codec_for(path, name, without, **keys):
    return Codec(path, [cantools.database.load_file(path, strict=False).get_message_by_name(name)], without, **keys)


def test_a_value_that_does_not_fit_saturates(awkward):
    codec = codec_for(awkward, "Odd", ())
    assert codec.unpack(codec.pack({"A": 1e30, "B": 5, "C": -math.inf})) == {"A": 1031, "B": 0, "C": -500}


@pytest.mark.parametrize(
    ("keys", "check"),
    [
        ({"polynomial": "0x07"}, 0xF4),  # SMBUS
        ({"polynomial": "0x1D", "start": "0xFF", "final_xor": "0xFF"}, 0x4B),  # SAE-J1850
        ({"polynomial": "0x2F", "start": "0xFF", "final_xor": "0xFF"}, 0xDF),  # AUTOSAR
        ({"polynomial": "0x31", "reflected": True}, 0xA1),  # MAXIM-DOW
        ({"polynomial": "0x07", "start": "0xFF", "reflected": True}, 0xD0),  # ROHC
        ({"kind": "xor"}, 0x31),
        ({"kind": "sum"}, sum(b"123456789") % 256),
    ],
)
def test_checksums_give_their_published_check_values(awkward, keys, check):
    """A published check value is the checksum of the text 123456789."""
    checksum = {"signal": "Check", "kind": "crc8", "prefix": list(b"123"), **keys}
    codec = codec_for(awkward, "Digits", ["Check"], checksum=checksum)
    assert codec.pack({"Data": int.from_bytes(b"456789")}).data == bytes([check]) + b"456789"


def test_a_checksum_can_share_a_byte_and_cover_the_id_and_a_counter_can_wrap_early(awkward):
    checksum = {"signal": "Nib*", "kind": "sum", "with_id": True}
    codec = codec_for(awkward, "Summed", ["Count", "Nibble"], checksum=checksum, counter="Summed.Count")
    for count in (0, 1, 2, 0):
        frame = codec.pack({"Data": 0x030201})
        assert frame.data == bytes([1, 2, 3, (5 + 1 + 2 + 3 + count) << 4 | count])
        assert codec.unpack(frame) == {"Data": 0x030201}
        assert codec.unpack(frame) is None


def test_the_comma_body_checksum_is_a_crc_of_the_reversed_bytes():
    checksum = {"signal": "CHECKSUM", "kind": "crc8", "polynomial": "0xD5", "start": "0xFF", "order": "backward"}
    path, rng = shared_data("bus/comma_body.dbc"), random.Random(2)
    codec = codec_for(path, "TORQUE_CMD", ["COUNTER", "CHECKSUM"], checksum=checksum, counter="COUNTER")
    for count in range(40):
        frame = codec.pack({"TORQUE_L": rng.randint(-999, 999), "TORQUE_R": rng.randint(-999, 999)})
        remainder = (int.from_bytes(frame.data[:5], "little") ^ 0xFF << 32) << 8
        while remainder > 0xFF:
            remainder ^= 0x1D5 << (remainder.bit_length() - 9)
        assert (frame.data[4], frame.data[5]) == (count % 16, remainder)
