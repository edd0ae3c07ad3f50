"""The ASCII protocol's parsers, and the matching of replies to requests."""

import math
import random

import pytest

from support.blocks import BlockBench, FramingBench
from twinrig.drivers.odrive_ascii.driver import AsciiEmulatorConfig
from twinrig.drivers.odrive_ascii.protocol import line
from twinrig.schema.rig import load_rig

pytestmark = pytest.mark.slow

ROWS = ("position", "error", "current", "temperature")


@pytest.fixture(autouse=True)
def _check_bounds(monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")


@pytest.fixture
def axis():
    return load_rig("emulated-odrive-ascii").axes["wheel"]


def reply(text):
    return line(str(text))[:-1] + b"\r\n"


def answers(number):
    """Return one tick's replies. Each value encodes its property and its round."""
    tag = 100 + 4 * number % 900
    texts = [f"{number}.000000 0.000000", f"invalid motor {tag}", 8, 10_000 + number, 0, 20_000 + number]
    return [reply(text) for text in (*texts, 30_000 + number, f"invalid motor {tag + 1}")]


def in_pieces(data, noise):
    cuts = sorted(noise.randrange(len(data) + 1) for _ in range(3))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def damage(lines, noise):
    place = noise.randrange(len(lines))
    whole, cut = lines[place], noise.randrange(len(lines[place]))
    lines[place : place + 1] = noise.choice(
        [
            [],
            [whole[:cut]],
            [whole[:cut] + bytes([whole[cut] ^ 1 << noise.randrange(8)]) + whole[cut + 1 :]],
            [noise.randbytes(noise.randrange(200)), whole],
            [reply("777"), whole],  # a late reply to another request
            [reply("unknown command"), whole],
            [whole.partition(b"*")[0] + b"\r\n"],
        ]
    )
    return b"".join(lines)


def test_a_damaged_reply_is_discarded_and_later_replies_still_match(axis):
    port, decoder = FramingBench(axis.framing().host), BlockBench(axis.blocks().decode_feedback, axis.constants())
    noise, given_up = random.Random(1), 0

    def rounds_read(data):
        decoder.step(messages=port.receive(*in_pieces(data, noise)))
        position, *others = (decoder[row] for row in ROWS)
        return [round(position / math.tau, 6), *(value - 10_000 * n for n, value in enumerate(others, 1))]

    assert rounds_read(b"".join(answers(0))) == [0] * 4
    for number in range(1, 1500, 2):
        read = rounds_read(damage(answers(number), noise))
        assert set(read) <= {number - 1, number}
        given_up += read[1] != number
        # A truncated line also corrupts the next one.
        assert rounds_read(answers(number)[0] + b"".join(answers(number + 1))) == [number + 1] * 4
    assert given_up > 300


def test_losing_a_batch_length_of_lines_does_not_merge_two_batches(axis):
    port, decoder = FramingBench(axis.framing().host), BlockBench(axis.blocks().decode_feedback, axis.constants())
    decoder.step(messages=port.receive(b"".join(answers(1)[:4] + answers(2)[4:])))
    assert (decoder["state"], decoder["current"]) == (0, 0)


class Device:
    def __init__(self, axis):
        blocks, self._port = axis.blocks(), FramingBench(axis.framing().device)
        constants = axis.firmware_constants(AsciiEmulatorConfig()) | {"watchdog_s": 0.01}
        self.firmware = BlockBench(blocks.firmware, constants, blocks.tables)
        self.firmware.step({"booting": 1, "bus_voltage": 24})

    def exchange(self, *chunks):
        return self._port.transmit(*self.firmware.step({"booting": 0}, self._port.receive(*chunks)))


def test_the_emulator_has_the_firmwares_quirks(axis):
    device = Device(axis)
    assert device.exchange(b"r vbus_voltage\r\n") == b"24.000000\r\nunknown command\r\n"
    assert device.exchange(b"r vbus_voltage*1\n") == b""
    assert device.exchange(b"v 0 2 0.5!v 0 1e-1 ; the torque is left out\n") == b""
    assert (device.firmware["velocity"], device.firmware["torque"]) == (pytest.approx(0.1 * math.tau), 0.5)
    for _ in range(12):
        device.exchange(line("f 0"))
    device.exchange(line("sc"))
    assert device.exchange(line("r axis0.error")) == reply(0x800)  # neither line fed the watchdog
    assert device.exchange(line("u 0") + line("sc") + line("r axis0.error")) == reply(0)


def test_the_emulator_survives_noise_and_finds_the_next_line(axis):
    device, noise = Device(axis), random.Random(2)
    for number in range(500):
        junk = bytes(noise.choices(b"cvpfurw 0.-e*19\n\xff", k=noise.randrange(150)))
        device.exchange(
            *in_pieces(junk + b"\n" + line(f"c 0 {number}") + line("c 0 7.5").replace(b"7.5", b"7.6"), noise)
        )
        assert device.firmware["torque"] == number
