"""The blocks of the `dbc` and `lines` sensors."""

import math
import pickle
import random

import cantools
import pytest
from pydantic import ValidationError

from support.blocks import BlockBench, FramingBench
from support.lab import ROOT
from twinrig.drivers.dbc.sensor import DbcSensor
from twinrig.drivers.lines.sensor import LineSensor
from twinrig.loop.io.frames import NO_INDEX, Flag, FrameClass, Message
from twinrig.sdk import signal_inputs

DBC = ROOT / "rigs" / "example-drive.dbc"
CRC = {"signal": "Crc", "kind": "crc8", "polynomial": "0x1D", "start": "0xFF", "final_xor": "0xFF"}
COLUMNS = [{"name": "position", "unit": "deg"}, {"name": "torque", "unit": "-0.5 N*m"}]


@pytest.fixture(autouse=True)
def _bounds_checks(monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")


def on_can(signals=None, **keys):
    signals = signals or {"position": "Shaft.Angle", "velocity": "Shaft.Speed"}
    return DbcSensor.model_validate({"kind": "dbc", "link": "can0", "file": str(DBC), "signals": signals, **keys})


def on_serial(columns=COLUMNS, **keys):
    return LineSensor.model_validate({"kind": "lines", "link": "uart", "columns": columns, **keys})


def benches(sensor):
    sensor = pickle.loads(pickle.dumps(sensor))
    blocks = sensor.blocks()
    decoder, emulator = (BlockBench(b, sensor.constants(), blocks.tables) for b in (blocks.decode, blocks.emulate))
    for name in (*blocks.signals, "sample_time"):
        decoder[name] = math.nan
    return decoder, emulator


@pytest.mark.parametrize(
    "sensor",
    [
        lambda: on_can(counter="Counter", checksum=CRC),
        lambda: on_serial([{"name": "velocity", "unit": "rpm", "prefix": "n="}, {}, COLUMNS[0]], separator="\t"),
    ],
    ids=["dbc", "lines"],
)
def test_a_sensor_decodes_its_emulators_frames_and_assigns_them_to_no_axis(sensor):
    decoder, emulator = benches(sensor := sensor())
    inputs = dict(zip(sensor.signal_units, signal_inputs(2), strict=True))
    for position, velocity in [(1.5, -20.0), (-700.0, 0.0), (0.0004, 99.0)]:
        decoder.step(messages=emulator.step({inputs["position"]: position, inputs["velocity"]: velocity}))
        assert decoder["position"] == pytest.approx(position, abs=1e-4)
        assert decoder["velocity"] == pytest.approx(velocity, abs=0.006)
        assert {(frame["axis"], frame["role"]) for frame in decoder.frames()} == {(NO_INDEX, FrameClass.OTHER)}
    assert decoder["sample_time"] >= 0.002


def test_an_absolute_encoders_lines_are_unwrapped():
    decoder, emulator = benches(on_serial([{"name": "position", "unit": "deg", "wraps": "1 turn"}]))
    for position in (5.0, 7.0, 10.0, 13.0, 10.5, 8.0, 5.0, 2.0, -1.0):
        (line,) = emulator.step({"signal[0]": position})
        assert 0 <= float(line.data) < 360
        decoder.step(messages=[line])
        assert decoder["position"] == pytest.approx(position, abs=1e-4)


def test_a_dbc_sensor_converts_to_si_and_completes_a_sample_once_every_signal_is_received():
    sensor = on_can({"velocity": "Shaft.Speed", "supply": "Health.BusVoltage"})
    assert sensor.blocks().signals == {"velocity": "rad/s", "supply": "V"}
    decoder, _ = benches(sensor)
    shaft = cantools.database.load_file(DBC).encode_message("Shaft", {"Angle": 0, "Speed": -60, "Counter": 0, "Crc": 0})
    decoder.step(messages=[Message(512, shaft), Message(386, bytes([0, 9, 9, 0]))])
    assert decoder["velocity"] == pytest.approx(-math.tau)
    assert math.isnan(decoder["sample_time"])
    decoder.step(messages=[Message(386, bytes([1, 0x60, 0x09, 0]))])
    assert decoder["supply"] == pytest.approx(24)
    sampled_s = decoder["sample_time"]
    decoder.step(messages=[Message(512, shaft)])
    assert decoder["sample_time"] == sampled_s


def test_a_corrupt_or_repeated_frame_is_rejected():
    decoder, emulator = benches(on_can(counter="Counter", checksum=CRC))
    (first,), (second,) = (emulator.step({"signal[0]": position}) for position in (1, 2))
    decoder.step(messages=[first])
    sampled_s = decoder["sample_time"]
    flipped = [Message(512, (int.from_bytes(second.data) ^ 1 << bit).to_bytes(8)) for bit in range(64)]
    others = [Message(512, second.data[:7]), Message(512, second.data, Flag.EXTENDED), Message(513, second.data)]
    decoder.step(messages=[first, *flipped, *others])
    assert (decoder["position"], decoder["sample_time"]) == (pytest.approx(1, abs=1e-3), sampled_s)
    decoder.step(messages=[second])
    assert decoder["position"] == pytest.approx(2, abs=1e-3)


def test_a_wrapping_angle_is_unwrapped_over_many_turns():
    decoder, emulator = benches(
        on_can({"position": {"signal": "Shaft.Angle", "wraps": "1 turn"}, "velocity": "Shaft.Speed"})
    )
    for position in [*range(0, 20, 2), *range(20, -20, -2)]:
        (frame,) = emulator.step({"signal[0]": position})
        assert abs(int.from_bytes(frame.data[:4], "little", signed=True)) <= 18000
        decoder.step(messages=[frame])
        assert decoder["position"] == pytest.approx(position, abs=1e-3)


class LineReceiver:
    def __init__(self, sensor):
        self.port, (self.decoder, _) = FramingBench(sensor.framing().host), benches(sensor)

    def readings(self, *chunks):
        found = []
        for line in self.port.receive(*chunks):
            self.decoder["sample_time"] = -1
            before = repr((self.decoder["position"], self.decoder["torque"]))
            self.decoder.step(messages=[line])
            reading = (self.decoder["position"], self.decoder["torque"])
            if self.decoder["sample_time"] >= 0:
                found.append((round(math.degrees(reading[0]), 9), round(-2 * reading[1], 9)))
            else:
                assert repr(reading) == before
        return found


def test_the_partial_first_line_is_dropped():
    assert LineReceiver(on_serial()).readings(b"5,6\r\n125,", b"6", b"\r\n") == [(125, 6)]


def test_only_well_formed_numbers_are_accepted():
    listener = LineReceiver(on_serial())
    assert listener.readings(b"\n +1.5 ,\t-2e-3 \n.5,1E2\r007,-0\n") == [(1.5, -0.002), (0.5, 100), (7, 0)]
    bad = ["1", "1,", ",2", "1,2,3", "1,2,", "1.2.3,4", "1,-", "1,2e", "1,2.", "nan,1", "1,inf", "1,ovf", "1 2,3"]
    bad += ["1,1e999", "1,--2", "1,0x10", "1;2", "1,2\x00", "\xff1,2", "1,2" + "0" * 200, "9" * 5000 + "1,2"]
    bad += ["1.e5,2", "1,12.E4", "1,1.e-5"]
    for line in bad:
        assert listener.readings(line.encode("latin-1"), b"\n3,4\n") == [(3, 4)], line


def test_prefixes_suffixes_and_blanks_must_match_the_rig():
    listener = LineReceiver(
        on_serial([COLUMNS[0] | {"prefix": "angle:"}, COLUMNS[1] | {"suffix": " Nm"}], separator=" ")
    )
    lines = b"\nangle: 1   2 Nm\nangle:3\t4Nm\nangle:1.0-2 Nm\nngle:1 2 Nm\nangle:1 2 N\n"
    assert listener.readings(lines) == [(1, 2), (3, 4)]


def test_only_intact_lines_are_decoded_from_a_fragmented_noisy_stream():
    rng, stream, expected = random.Random(4), b"\n", []
    for _ in range(400):
        pair = (round(rng.uniform(-900, 900), 3), round(rng.uniform(-9, 9), 3))
        line = f"{pair[0]:.3f},{pair[1]:.3f}".encode()
        cut = rng.randrange(1, len(line))
        match rng.randrange(5):
            case 0:
                line = line[:cut] + bytes(rng.choices(range(128, 256), k=rng.choice([1, 200]))) + line[cut:]
            case 1:
                line = line[: line.index(b",") + rng.randrange(2)]
            case 2:
                line += line
            case _:
                expected.append(pair)
        stream += line + rng.choice([b"\n", b"\r\n"])
    cuts = sorted(rng.sample(range(len(stream)), 900))
    chunks = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert LineReceiver(on_serial()).readings(*chunks) == expected


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: on_can({"velocity": "Shaft.Sped"}), "Did you mean Speed"),
        (lambda: on_can({"velocity": "Shaft.Angle"}), "does not convert to rad/s"),
        (lambda: on_serial([{"name": "torque"}]), "is missing"),
        (lambda: on_serial([{"name": "velocity", "unit": "Hz"}]), "does not convert to rad/s"),
        (lambda: on_serial([{"name": "a"}, {"name": "a"}]), "already in use"),
        (lambda: on_serial([{}]), "nothing would be read"),
        (lambda: on_serial(separator="."), "cannot separate"),
    ],
)
def test_invalid_keys_are_reported(make, words):
    with pytest.raises(ValidationError, match=words):
        make()
