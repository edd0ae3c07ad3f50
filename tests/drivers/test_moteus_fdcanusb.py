"""The fdcanusb's lines, at both ends."""

import os
import random
import threading
import tty

import pytest

from support.blocks import FramingBench
from twinrig.drivers.links.can.fdcanusb import Fdcanusb
from twinrig.loop.io.frames import Flag, Message

FAST_FD = Flag.FD | Flag.BIT_RATE_SWITCH
QUERY = Message(0x8001, b"\x11\x00", FAST_FD | Flag.EXTENDED)


def both_ends(checksum=False):
    ends = Fdcanusb(interface="fdcanusb", checksum=checksum).ends(None)
    adapter = FramingBench(ends.device, ends.device_state)
    adapter.transmitter.port["framing"][0] = checksum
    return FramingBench(ends.host, ends.host_state), adapter


def answer(adapter, line):
    frames, port = adapter.receive(line), adapter.receiver.port
    output = bytes(port["outgoing"][: port["outgoing_count"]])
    port["outgoing_count"] = 0
    return frames, output


def random_message(noise):
    identifier = noise.getrandbits(noise.choice([11, 29]))
    data = noise.randbytes(noise.choice([12, 16, 24, 48, 64]))
    return Message(identifier, data, FAST_FD | Flag.EXTENDED * (identifier >= 0x800))


def in_pieces(data, noise):
    cuts = sorted(noise.randrange(len(data) + 1) for _ in range(3))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@pytest.mark.parametrize(
    "message", [QUERY, Message(5, b"\x01"), Message(5, b"\x01", Flag.EXTENDED), Message(0x69, b"", Flag.REMOTE)]
)
def test_each_kind_of_frame_is_carried_in_both_directions(message):
    host, adapter = both_ends()
    assert answer(adapter, host.transmit(message)) == ([message], b"OK\r\n")
    assert host.receive(adapter.transmit(message)) == [message]


def test_the_host_ignores_unknown_flags_and_counts_refusals():
    host, _ = both_ends()
    found = host.receive(b"OK\r\nrcv 100 2100 e B F r t123456 f-1\r\nERR bad\r\nrcv 0100  e b f r\r\n")
    assert found == [Message(0x100, b"\x21\x00", FAST_FD), Message(0x100)]
    assert (host.receiver.port["refused"], host.receiver.port["garbled"]) == (1, 0)


@pytest.mark.parametrize(
    "line", [b"can send 1", b"can send 1 123", b"can send 1 0G", b"can send 1 00 B F", b"can std 800 00", b"hello"]
)
def test_the_adapter_refuses_a_bad_line(line):
    frames, output = answer(both_ends()[1], line + b"\n")
    assert (frames, output[:3]) == ([], b"ERR")


def test_a_uart_requires_checksums_once_it_has_received_one():
    (plain, _), (checked, adapter) = both_ends(), both_ends(checksum=True)
    assert answer(adapter, plain.transmit(QUERY)) == ([QUERY], b"OK\r\n")
    assert answer(adapter, checked.transmit(QUERY)) == ([QUERY], b"OK *BD\r\n")
    frames, output = answer(adapter, plain.transmit(QUERY))
    assert (frames, output[:14]) == ([], b"ERR checksum *")
    assert checked.receive(b"rcv 00000100 210000\r\n") == []


@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.slow
def test_fuzzed_lines_do_not_affect_their_neighbours(monkeypatch, checksum):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    (host, adapter), noise = both_ends(checksum), random.Random(4)
    for _ in range(500):
        corrupted, *expected = (random_message(noise) for _ in range(3))
        for writer, reader, separator in ((adapter, host, b""), (host, adapter, b"\n")):
            line = bytearray(writer.transmit(corrupted))
            place = noise.randrange(1, len(line) - 2 - 13 * (not checksum))
            cut, flipped = line[:place], line[:place] + bytes([line[place] ^ 1]) + line[place + 1 :]
            junk = [b"\xff" + noise.randbytes(noise.choice([0, 5, 300, 5000])), line[:place] + b"\xff" + line[place:]]
            junk += [cut + b"?", *([flipped] if checksum else [])]
            stream = writer.transmit(expected[0]) + noise.choice(junk) + separator + writer.transmit(expected[1])
            found = reader.receive(*in_pieces(stream, noise))
            assert [(frame.id, frame.data) for frame in found] == [(frame.id, frame.data) for frame in expected]
            reader.receiver.port["outgoing_count"] = 0
    assert host.receiver.port["garbled"] >= 500


@pytest.mark.parametrize(
    ("reply", "burst_frames", "levels"),
    [(b"0\r\n", 10, ["problem"]), (b"0\r\n", 5, ["warning"]), (b"rcv 100 00\r\n1\r\n", 10, []), (b"", 10, [])],
)
def test_an_adapter_that_does_not_retransmit_is_detected(reply, burst_frames, levels):
    adapter, host = os.openpty()
    tty.setraw(host)

    def answer_the_query():
        received = b""
        while b"conf get can.automatic_retransmission\n" not in received:
            received += os.read(adapter, 4096)
        os.write(adapter, reply)

    threading.Thread(target=answer_the_query, daemon=True).start()
    findings = list(Fdcanusb(interface="fdcanusb", channel=os.ttyname(host)).examine_adapter(burst_frames))
    os.close(adapter)
    os.close(host)
    assert [finding.level for finding in findings] == levels
