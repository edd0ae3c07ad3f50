"""The numbers of the text protocols, against Python's own reading and printing."""

import math
import random

import pytest

from support.blocks import BlockBench
from twinrig.drivers.decimals import print_decimal, read_decimal
from twinrig.loop.block import block
from twinrig.loop.io.frames import Message, Queue, frame_at


@block(writes=["value", "end"], memories=[Queue])
def read(_i, found, _p, _s, _c, frames):
    frame = frame_at(frames, 0)
    found.value, found.end = read_decimal(frame.data, 0, frame.length - 1)


@block(reads=["value", "decimals", "is_padded", "room"], memories=[Queue])
def overprint(given, _o, _p, _s, _c, frames):
    text = frame_at(frames, 0).data
    end = print_decimal(text, 0, int(given.room), given.value, int(given.decimals), given.is_padded != 0.0)
    text[end] = 0x7C


@pytest.fixture(scope="module")
def reading():
    bench = BlockBench(read)

    def of(text):
        bench.step(messages=[Message(0, f"{text}7".encode())])  # the last digit lies beyond the end that is given
        return bench["value"], bench["end"]

    return of


@pytest.fixture(scope="module")
def printing():
    bench = BlockBench(overprint)

    def of(value, decimals, is_padded=True, room=30):
        given = {"value": value, "decimals": decimals, "is_padded": is_padded, "room": room}
        printed, _, untouched = bench.step(given, [Message(0, b" " * 40)])[0].data.decode().partition("|")
        assert untouched.isspace()
        return printed

    return of


def test_short_texts_are_numbers_just_when_python_takes_them_for_one(reading):
    draws, numbers = random.Random(0), 0
    for _ in range(5000):
        text = "".join(draws.choices("0159.-+eEx", k=draws.randint(0, 4)))
        value, end = reading(text)
        try:
            expected = float(text)
        except ValueError:
            assert math.isnan(value) or end < len(text), text
        else:
            numbers += 1
            assert (value, end) == (pytest.approx(expected, rel=1e-15, abs=0), len(text)), text
    assert numbers > 500


@pytest.mark.parametrize(("text", "found"), [("-12.5e-1,3", (-1.25, 8)), ("1.5.2", (1.5, 3)), ("1e2.5", (100, 3))])
def test_a_number_ends_where_the_next_character_cannot_be_its_own(reading, text, found):
    assert reading(text) == found


def test_numbers_are_printed_as_python_prints_them(printing):
    draws = random.Random(0)
    for _ in range(2000):
        value, decimals = draws.uniform(-1, 1) * 10.0 ** draws.randint(-7, 6), draws.randint(0, 6)
        expected = f"{value:.{decimals}f}"
        assert printing(value, decimals) == expected
        assert printing(value, decimals, False) == (expected.rstrip("0").rstrip(".") if decimals else expected)


@pytest.mark.parametrize("room", range(9))
def test_what_has_no_room_is_left_out(printing, room):
    assert printing(-120.25, 3, room=room) == "-120.250"[:room]


def test_a_number_too_large_to_print_is_held_at_the_largest(printing):
    assert printing(-1e300, 6, False) == "-1000000000000"
