"""Parsing and format_decimal of decimals for the text protocols, against Python's `float` and formatting."""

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
def overprint(inputs, _o, _p, _s, _c, frames):
    text = frame_at(frames, 0).data
    end = print_decimal(text, 0, int(inputs.room), inputs.value, int(inputs.decimals), inputs.is_padded != 0.0)
    text[end] = 0x7C


@pytest.fixture(scope="module")
def parse():
    bench = BlockBench(read)

    def of(text):
        bench.step(messages=[Message(0, f"{text}7".encode())])  # the last digit is beyond the given end
        return bench["value"], bench["end"]

    return of


@pytest.fixture(scope="module")
def format_decimal():
    bench = BlockBench(overprint)

    def of(value, decimals, is_padded=True, room=30):
        inputs = {"value": value, "decimals": decimals, "is_padded": is_padded, "room": room}
        printed, _, untouched = bench.step(inputs, [Message(0, b" " * 40)])[0].data.decode().partition("|")
        assert untouched.isspace()
        return printed

    return of


def test_short_strings_parse_exactly_when_python_parses_them(parse):
    rng, numbers = random.Random(0), 0
    for _ in range(5000):
        text = "".join(rng.choices("0159.-+eEx", k=rng.randint(0, 4)))
        value, end = parse(text)
        try:
            expected = float(text)
        except ValueError:
            assert math.isnan(value) or end < len(text), text
        else:
            numbers += 1
            assert (value, end) == (pytest.approx(expected, rel=1e-15, abs=0), len(text)), text
    assert numbers > 500


@pytest.mark.parametrize(("text", "found"), [("-12.5e-1,3", (-1.25, 8)), ("1.5.2", (1.5, 3)), ("1e2.5", (100, 3))])
def test_parsing_stops_at_the_first_character_that_is_not_part_of_the_number(parse, text, found):
    assert parse(text) == found


def test_numbers_are_printed_as_python_prints_them(format_decimal):
    rng = random.Random(0)
    for _ in range(2000):
        value, decimals = rng.uniform(-1, 1) * 10.0 ** rng.randint(-7, 6), rng.randint(0, 6)
        expected = f"{value:.{decimals}f}"
        assert format_decimal(value, decimals) == expected
        assert format_decimal(value, decimals, False) == (expected.rstrip("0").rstrip(".") if decimals else expected)


@pytest.mark.parametrize("room", range(9))
def test_output_is_truncated_at_the_end_of_the_buffer(format_decimal, room):
    assert format_decimal(-120.25, 3, room=room) == "-120.250"[:room]


def test_a_number_too_large_to_print_saturates(format_decimal):
    assert format_decimal(-1e300, 6, False) == "-1000000000000"
