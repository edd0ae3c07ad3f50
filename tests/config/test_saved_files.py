"""Each kind of file gives the same values in every supported encoding. An ambiguous file is refused."""

import math
import unicodedata

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from support.lab import EXAMPLES, ROOT
from twinrig.calibration.twin_file import TwinConfig
from twinrig.config.document import Document
from twinrig.config.expressions import parse_condition
from twinrig.drivers.cia402.description import read_description
from twinrig.drivers.dbc.config import DbcFileConfig
from twinrig.logs.reading import Decoding, read_log
from twinrig.release.bundle.signing import read_public_key
from twinrig.release.requirements import read_requirements
from twinrig.schema.manifest import load_manifest
from twinrig.schema.rig import load_rig
from twinrig.schema.scenario import load_scenario
from twinrig.sdk.component import component_keys
from twinrig.sdk.messages.keys import NumberConfig
from twinrig.studies.schema import StudyConfig
from twinrig.util.documents import read_stored
from twinrig.util.errors import ConfigError, FileError

UNICODE = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "no-break spaces": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
}
PYTHON = {way: UNICODE[way] for way in ("clean", "byte-order mark", "CRLF", "CR")}
PYTHON["declared Windows-1252"] = lambda text: f"# coding: cp1252\n{text}".encode("cp1252")
WINDOWS = UNICODE | {"Windows-1252": lambda text: text.replace("\n", "\r\n").encode("cp1252")}
DBC = """VERSION ""
BU_: Drive
BO_ 256 Motion: 3 Drive
 SG_ Speed : 0|16@1- (0.5,0) [-1.5|900] "RPM" Drive
 SG_ Heat : 16|8@1+ (1,-40) [0|0] "°C" Drive
"""
EDS = """[DeviceInfo]
[6502]
ParameterName=Modes supportés
DataType=0x0007
AccessType=ro
DefaultValue = 0x380
"""
BLOCK = '''"""Tient à 20 rad/s."""
import twinrig

@twinrig.policy(parameters={"gain": "N*m"}, writes={"torque": "N*m"})
def hold(inputs, outputs, parameters, state, clock):
    outputs.torque = parameters.gain
'''
CANDUMP = "(1.000000) can0 100#0a003c\n(1.500000) can0 100#14003c\n"
ASC = "date Mon Jun 30 14:00:00.000 2025\nbase hex  timestamps absolute\ninternal events logged\n"
ASC += "Begin Triggerblock Mon Jun 30 14:00:00.000 2025\n 0.0 1 100 Rx d 3 0A 00 3C\n 0.5 1 100 Rx d 3 14 00 3C\n"
TRC = ";$FILEVERSION=1.1\n;$STARTTIME=45838.5\n 1) 0.0 Rx 0100 3 0A 00 3C\n 2) 500.0 Rx 0100 3 14 00 3C\n"
KEY = """-----BEGIN PUBLIC KEY-----
MCowBQYDK2VwAyEAAAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=
-----END PUBLIC KEY-----
"""
SCENARIO = (
    "extends: lossy-link\nname: Prüfung\nduration: 4000000µs\npolicy: {points: [[0s, 0 RPM], [1e-4 s, 60 RPM]]}\n"
)


def scenario(path):
    loaded = load_scenario(path)
    time_s, speed = loaded.components["policy",].points[1]
    return loaded.name, loaded.keys.duration, time_s, round(speed.to("rad/s") / math.pi, 9)


def bus_log(path):
    (path.parent / "bus.dbc").write_text(DBC)
    log = read_log(path, decoding=Decoding(path.parent / "bus.dbc"))
    return (log.time_s - log.time_s[0]).round(3).tolist(), log.column("Speed")[0].tolist()


def dbc(path):
    catalogue = DbcFileConfig.model_validate({"file": str(path)}).read_catalogue()
    speed, heat = (catalogue.find(f"Motion.{name}") for name in ("Speed", "Heat"))
    keys = NumberConfig(signal="any")
    return (
        speed.signal.scale,
        round(speed.measure(keys, "rad/s").value * 30 / math.pi, 9),
        heat.measure(keys, "degC").value,
    )


def eds(path):
    entry = read_description(path, 1)[0x650200]
    return entry.name, entry.format, entry.value


def block(path):
    return component_keys(f"{path}:hold", "policy")(gain="20 mNm").block_spec().parameters


def csv_log(path):
    values, unit = (log := read_log(path)).column("Température")
    return log.time_s.tolist(), values.tolist(), unit


# For each kind: its text, the ways to save it, its reader, and the expected result.
KINDS = {
    "scenario": (SCENARIO, UNICODE, scenario, ("Prüfung", 4, 1e-4, 2)),
    "rig": (
        (ROOT / "rigs" / "sim.rig.yaml").read_text().replace("0.4 N*m", "0.4Nm"),
        UNICODE,
        lambda path: load_rig(path).axes["wheel"].limits.torque,
        0.4,
    ),
    "twin": (
        (ROOT / "scenarios" / "wheel.twin.yaml").read_text(),
        UNICODE,
        lambda path: Document.read(path).validate(TwinConfig).priors["delay"].high.value,
        0.02,
    ),
    "study": (
        (ROOT / "scenarios" / "braking-lab.study.yaml").read_text(),
        UNICODE,
        lambda path: Document.read(path).validate(StudyConfig).accept.violation_probability,
        1e-4,
    ),
    "manifest": (
        (EXAMPLES / "release.json").read_text(),
        UNICODE | {"tabs": lambda text: text.replace("  ", "\t").encode()},
        lambda path: load_manifest(path).keys.authority.valid_for,
        90 * 86400,
    ),
    "requirements": (
        "id;text;hardware runs\nDRV-1;Größe < 3 µm;2\n",
        WINDOWS,
        lambda path: [(one.id, one.text, one.hardware_runs) for one in read_requirements(path)],
        [("DRV-1", "Größe < 3 µm", 2)],
    ),
    "DBC": (DBC, WINDOWS | {"tabs": lambda text: text.replace(" ", "\t").encode()}, dbc, (0.5, 1, 1)),
    "EDS": (
        EDS,
        WINDOWS
        | {"keys in another case": lambda text: text.replace("DefaultValue", "defaultvalue").encode()}
        | {"an indented key": lambda text: text.replace("DefaultValue", "  DefaultValue").encode()},
        eds,
        ("Modes supportés", "I", 0x380),
    ),
    "CSV": ("t [µs],Température [°C]\n0,1e-4\n500,2\n", WINDOWS, csv_log, ([0, 0.0005], [1e-4, 2], "degC")),
    "candump": (CANDUMP, UNICODE, bus_log, ([0, 0.5], [5, 10])),
    "ASC": (ASC, UNICODE, bus_log, ([0, 0.5], [5, 10])),
    "TRC": (TRC, UNICODE, bus_log, ([0, 0.5], [5, 10])),
    "key": (
        KEY,
        UNICODE,
        lambda path: read_public_key(path).public_bytes(Encoding.Raw, PublicFormat.Raw),
        bytes(range(32)),
    ),
    "block": (BLOCK, PYTHON, block, {"gain": 0.02}),
    "stored": (
        '{\n "format": 1, "kind": "map",\n "x": 1e-4}\n',
        UNICODE,
        lambda path: read_stored(path, "map")["x"],
        1e-4,
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, kind):
    text, ways, read, expected = KINDS[kind]
    (folder := tmp_path / unicodedata.normalize("NFD", "Prüfstand 2 (été)")).mkdir()
    found = {}
    for way, save in ways.items():
        (path := folder / f"é {way}{'.py' * (kind == 'block')}").write_bytes(save(text))
        found[way] = read(path)
    assert found == dict.fromkeys(ways, expected)


def test_a_file_may_name_others_with_accents_and_spaces(lab):
    (lab.folder / "mes données").mkdir()
    lab.write("mes données/tient à 20.py", BLOCK)
    lab.write("mes données/la base.yaml", "extends: lossy-link\npolicy: {kind: ./tient à 20.py:hold, gain: 1 Nm}\n")
    loaded = load_scenario(lab.write("s.yaml", "extends: mes données/la base.yaml\nname: x\n"))
    assert loaded.components["policy",].block_spec().parameters == {"gain": 1}


def test_an_error_in_a_block_saved_on_windows_has_its_line_number(tmp_path):
    source = BLOCK.replace("outputs.torque", "outputs.torq").replace("\n", "\r\n")
    (tmp_path / "b.py").write_bytes(source.encode("utf-8-sig"))
    with pytest.raises(ConfigError, match=r"b\.py:6: outputs\.torq is not declared"):
        block(tmp_path / "b.py")


def test_special_spaces_in_python_source_are_kept(tmp_path):
    (tmp_path / "b.py").write_text(BLOCK + "assert ord('\N{NO-BREAK SPACE}') == 0xA0\n")
    assert block(tmp_path / "b.py") == {"gain": 0.02}


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (Document.read, b"a:\n\tb: 1", "f.py:2: contains a tab"),
        (Document.read, b"a:\t1", "f.py:1: contains a tab"),
        (Document.read, b"a: 1\nb: 5 \xb5s", "f.py:2: is not UTF-8 text"),
        (Document.read, b"values: [0,5, 0,7]", "f.py:1: values seems to have a decimal comma, in 0,5"),
        (Document.read, b"a: [[0 s, 1], [-1,5 s, 2]]", r"a\[1\] seems to have a decimal comma, in -1,5 s"),
        (load_manifest, b'{"version": 1,\n"authority": {"maximum_speed_mps": 1,2}}', "f.py:2: .* decimal comma"),
        (
            load_manifest,
            b'{"version": 1,\n"authority": {"permitted_payload_kg": [0, 1,5]}}',
            "f.py:2: .* decimal comma",
        ),
        (dbc, DBC.replace("0.5", "0,5").encode(), "line 4 has a decimal comma"),
        (dbc, DBC.replace("1.5", "1,5").encode(), "line 4 has a decimal comma"),
        (read_requirements, b"PK\x03\x04", "is a workbook"),
        (block, BLOCK.encode("utf-16"), r"f\.py.* Save it as UTF-8"),
        (block, BLOCK.encode("cp1252"), r"f\.py.* Save it as UTF-8"),
        (block, b"if 1:\n        a = 1\n\tb = 2\n", r"inconsistent use of tabs .*f\.py, line 3"),
    ],
)
def test_an_invalid_or_ambiguous_file_is_refused_with_the_cause(tmp_path, read, content, message):
    (tmp_path / "f.py").write_bytes(content)
    with pytest.raises((FileError, ConfigError), match=message):
        read(tmp_path / "f.py")


@pytest.mark.parametrize("text", ["[1,2,3,4]", "[1,2,3, 4]", "[1,2,\n  3,4]", "['1','2', 3, 4]", "[1, 2, 3, 4]"])
def test_commas_that_cannot_be_decimal_separate_values(lab, text):
    assert Document.read(lab.write("f.yaml", f"a: {text}")).tree == {"a": ["1", "2", "3", "4"]}


@pytest.mark.parametrize("text", ["max(a, 0,5) < 1", "min(0,5, abs(a)) < 1", "a < 0,5"])
def test_a_decimal_comma_in_an_expression_is_refused(text):
    with pytest.raises(ConfigError, match="decimal"):
        parse_condition(text, {"a": ""})


@pytest.mark.parametrize("text", ["max(0,5*a) < min(a, 1)", "max(a,0,5) < 1", "max(a, 0.5,1) < 1"])
def test_other_commas_in_an_expression_separate_arguments(text):
    assert parse_condition(text, {"a": ""}).signals == ("a",)
