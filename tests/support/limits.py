"""For each limit on input, a function that builds input of a given size and reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from support.sized_inputs import (
    DBC,
    archive_of,
    assemble,
    describe_fmu,
    first_case,
    listed,
    load_scenario,
    padded,
    read_yaml,
    unpack,
    written,
)
from twinrig.campaign import schedule
from twinrig.campaign import schema as campaign_schema
from twinrig.config import document, expressions, units, vectors, yaml_tree
from twinrig.formats import csv_layout, dbc
from twinrig.graph.faults import windows
from twinrig.logs.reading import read_log
from twinrig.loop import arrays
from twinrig.models.foreign import fmu_description
from twinrig.models.onnx import model_file, terms
from twinrig.release.bundle import archive
from twinrig.runner.options import Options
from twinrig.schema import inheritance, scenario
from twinrig.schema.manifest import load_manifest
from twinrig.sdk import restbus
from twinrig.studies import schema as study_schema
from twinrig.util import archives, documents, text
from twinrig.util.text import show_size

WIRING = "reads: {a: rad/s}, writes: {b: N*m}"


@dataclass(frozen=True)
class Limit:
    row: str  # of the table in docs/files.md
    module: object
    constant: str
    message: str  # part of the error message
    attempt: Callable[[Path, int], object]
    shown: Callable[[int], str]
    lowered: tuple = ()  # modules in which the at-limit test lowers the constant, since the real size would be slow
    next_error: str | None = None  # the error that the synthetic input causes once it is within the limit

    @property
    def maximum(self):
        return getattr(self.module, self.constant)


LIMITS = {}


def limit(row, module, constant, message, shown=None, **rest):
    def add(attempt):
        usual = show_size if constant.endswith("BYTES") else "{:,}".format
        LIMITS[attempt.__name__] = Limit(row, module, constant, message, attempt, shown or usual, **rest)
        return attempt

    return add


@limit("A YAML file or a manifest", document, "MAX_FILE_BYTES", "is larger than 1 MB")
def yaml_bytes(folder, size):
    read_yaml(folder, "a: 1\n#".ljust(size))


@limit("A YAML file or a manifest", document, "MAX_FILE_BYTES", "is larger than 1 MB")
def manifest_bytes(folder, size):
    load_manifest(written(folder, '{"version": 1}'.ljust(size)))


@limit("Nesting in such a file, in levels", yaml_tree, "MAX_NESTING", "file:1: nests over")
def nesting(folder, size):
    read_yaml(folder, "a: " + "[" * size + "]" * size)


@limit("Nesting in such a file, in levels", yaml_tree, "MAX_NESTING", "file:2: nests over")
def nesting_through_an_alias(folder, size):
    read_yaml(folder, "a: &a [[1]]\nb: " + "[" * (size - 3) + "*a" + "]" * (size - 3))


@limit("Nesting in such a file, in levels", yaml_tree, "MAX_NESTING", "nests over")
def nesting_by_set(folder, size):
    read_yaml(folder, "b: 1").override(".".join("a" * size) + "=1")


@limit("Values in such a file, with aliases expanded", yaml_tree, "MAX_VALUES", "values once its aliases are expanded")
def values(folder, size):
    copies, rest = divmod(size - 1002, 1000)
    read_yaml(folder, f"a: &a [{'x, ' * 999}]\nb: [{'*a, ' * copies}{'x, ' * rest}]")


@limit(
    "Characters in such a file, with aliases expanded",
    yaml_tree,
    "MAX_EXPANDED_CHARACTERS",
    "characters once its aliases",
)
def expanded_characters(folder, size):
    copies, rest = divmod(size - 10_002, 10_000)
    read_yaml(folder, f"a: &a {'x' * 10_000}\nb: [{'*a, ' * copies}{'x' * rest}]")


@limit("A unit, in characters", units, "MAX_UNIT_CHARACTERS", "has a unit of over")
def unit_characters(_folder, size):
    units.parse_unit("N" + "m".rjust(size - 1))


@limit("An expression, in characters", expressions, "MAX_CHARACTERS", "is longer than")
def expression_characters(_folder, size):
    expressions.parse_condition(("a < " + "a+" * 900 + "1").ljust(size), {"a": ""})


@limit(
    "An expression with its vectors written out, in characters", expressions, "MAX_EXPANDED_CHARACTERS", "written out"
)
def expanded_expression(_folder, size):
    copies, rest = divmod(size, 100)
    members = ["a" * 92] * (copies - 1) + ["a" * (92 + rest)]
    vectors.Vectors({"g": members}).condition("g.age > 1")


@limit("An expression, in levels", expressions, "MAX_NESTING", "nests more than")
def expression_nesting(_folder, size):
    expressions.parse_condition("(" * size + "a < 1" + ")" * size, {"a": ""})


@limit(
    "`rate`",
    scenario,
    "MAX_RATE_HZ",
    "file:3: rate is 50001 Hz; it must be at most 50000 Hz",
    lambda hz: f"{hz / 1e3:g} kHz",
)
def rate(folder, size):
    load_scenario(folder, f"rate: {size} Hz")


@limit(
    "`duration`",
    scenario,
    "MAX_DURATION_S",
    "file:3: duration is 604801 s; it must be at most 604800 s",
    lambda s: f"{s / 86400:g} days",
)
def duration(folder, size):
    load_scenario(folder, f"duration: {size} s")


@limit("`faults`", scenario, "MAX_FAULTS", "file:3: faults has 101 items")
def faults(folder, size):
    load_scenario(folder, listed("faults", size, "- {name: f#, kind: clock_skew, skew: 1 %}"))


@limit("`effects`", scenario, "MAX_EFFECTS", "file:3: effects has 101 items")
def effects(folder, size):
    load_scenario(folder, listed("effects", size, "- {name: e#, when: a > 0, postcondition: a > 1, within: 1 s}"))


@limit("Signals in a condition of a fault, an effect or an authority", windows, "MAX_SIGNALS", "more than 128 signals")
def signals_in_the_tick(folder, size):
    when = " + ".join(f"inputs.i{number}" for number in range(size))
    inputs = listed("inputs", size, "i#: {step: {to: 1}}")
    assemble(folder, f"{inputs}faults: [{{kind: policy_stall, when: {when} > 0}}]")


@limit("Messages that `bus` sends", restbus, "MAX_MESSAGES", "makes 65 messages")
def bus_messages(folder, size):
    written(folder, DBC + "".join(f"BO_ {number} M{number}: 1 D\n" for number in range(size)), "bus.dbc")
    assemble(folder, "bus:\n- file: bus.dbc\n  " + listed("messages", size, "  M#: {period: 1 s}"))


@limit("Cases of a `matrix`", inheritance, "MAX_CASES", "file:1: matrix has 1001 cases")
def cases(folder, size):
    first_case(folder, f"matrix: {{seed: {list(range(size))}}}")


@limit(
    "Cases of a `matrix`, times the values in the file",
    inheritance,
    "MAX_MATRIX_VALUES",
    "has 1000 cases of 10001 values each",
)
def matrix_values(folder, size):
    others = -(-size // 1000) - 1003
    first_case(folder, f"matrix: {{seed: {list(range(1000))}}}\na: {[0] * others}")


@limit("A study's `variables`", study_schema, "MAX_VARIABLES", "file:1: variables has 41 items")
def variables(folder, size):
    read_yaml(folder, listed("variables", size, "v#: [0, 1]")).validate(study_schema.EnvelopeConfig)


@limit(
    "A campaign's tests, times their rigs and seeds", campaign_schema, "MAX_TESTS", "file:4: tests come to more than"
)
def campaign_tests(folder, size):
    campaign = f"version: 1\nname: large\nrigs: [sim]\ntests: [lossy-link]\nseeds: {list(range(size))}"
    with mock.patch.multiple(schedule, compile_rig=mock.DEFAULT, compile_run=mock.DEFAULT):  # for speed
        schedule.make_schedule(campaign_schema.load_campaign(written(folder, campaign)), Options())


@limit("Any other file that is read, such as a log", text, "MAX_INPUT_BYTES", "is larger than 1 GB", next_error="BLF")
def input_bytes(folder, size):
    read_log(padded(folder, "LOGG", size))


@limit("Cells in a row of a CSV file", csv_layout, "MAX_COLUMNS", "cells at line 2", lowered=(csv_layout,))
def cells(folder, size):
    read_log(written(folder, f"t [s],x\n0,1{',' * (size - 2)}\n1,2\n"))


@limit("Cells in a row of a CSV file", csv_layout, "MAX_COLUMNS", "cells at line 1502", lowered=(csv_layout,))
def cells_far_down(folder, size):
    read_log(written(folder, "t [s],x\n" + "".join(f"{n},1\n" for n in range(1500)) + f"1500,1{',' * (size - 2)}\n"))


@limit("In a DBC file, a message's bytes, or a signal's start bit or length", dbc, "MAX_LENGTH", "line 3 has a length")
def message_length(folder, size):
    dbc.read_dbc(written(folder, DBC.replace("Motion: 2", f"Motion: {size}")))


@limit("In a DBC file, a message's bytes, or a signal's start bit or length", dbc, "MAX_LENGTH", "line 4 has a length")
def signal_length(folder, size):
    dbc.read_dbc(written(folder, DBC.replace("0|16", f"0|{size}")))


@limit("An ONNX model", model_file, "MAX_MODEL_BYTES", "larger than 2 GB", lowered=(model_file,), next_error="(?i)onnx")
def onnx_bytes(folder, size):
    policy = f"policy: {{kind: onnx, model: {padded(folder, '', size, 'model').name}, rate: 10 Hz, {WIRING}}}"
    load_scenario(folder, policy).components["policy",].block_spec()


@limit("Values in an ONNX policy's observation, with its history", terms, "MAX_OBSERVATION", "an observation of over")
def observation_values(_folder, size):
    copies, rest = divmod(size, 10_000)
    observation = {(n,): terms.Term(values=[0], history=h) for n, h in enumerate([10_000] * copies + [1] * rest)}
    terms.lay_out(observation, terms.Action(signal="wheel.command.torque"), vectors.Vectors(), ("action",))


@limit("Elements of an array port", arrays, "MAX_ELEMENTS", "a size up to")
def array_elements(folder, size):
    written(folder, "def hold(inputs, time_s): ...", "hold.py")
    wiring = f"reads: {{a: [rad, {size}]}}, writes: {{b: N*m}}"
    load_scenario(folder, f"policy: {{kind: python, function: ./hold.py:hold, rate: 10 Hz, {wiring}}}")


@limit("A posterior, a map or another stored analysis", documents, "MAX_BYTES", "is larger than 64 MB")
def stored_bytes(folder, size):
    documents.read_stored(written(folder, '{"format": 1, "kind": "map"}'.ljust(size)), "map")


@limit(
    "Members of a bundle or an FMU",
    archives,
    "MAX_MEMBERS",
    "it has 100001 members",
    lowered=(archive,),
    next_error="was dropped",
)
def bundle_members(folder, size):
    unpack(archive_of(folder, {"a": ("", 0)}, size - 1))


@limit("Members of a bundle or an FMU", archives, "MAX_MEMBERS", "it has 100001 members", lowered=(fmu_description,))
def fmu_members(folder, size):
    describe_fmu(folder, members=size)


@limit("A name in a bundle, in bytes", archive, "MAX_NAME_BYTES", "has a name", "{:,}".format, next_error="dropped")
def bundle_name_bytes(folder, size):
    unpack(archive_of(folder, {"a" * size: ("", 0)}))


@limit("A name in a bundle, in levels", archive, "MAX_NAME_LEVELS", "has a name", next_error="was dropped")
def bundle_name_levels(folder, size):
    unpack(archive_of(folder, {"/".join("a" * size): ("", 0)}))


@limit("A bundle or an FMU, expanded", archives, "MAX_EXPANDED_BYTES", "would expand", next_error="was dropped")
def bundle_expanded(folder, size):
    unpack(archive_of(folder, {"a": ("", size)}, archive_bytes=2**30))


@limit("A bundle or an FMU, expanded", archives, "MAX_EXPANDED_BYTES", "would expand to over 16 GB")
def fmu_expanded(folder, size):
    describe_fmu(folder, total_bytes=size)


@limit("A bundle, expanded, in times its size", archives, "MAX_EXPANSION", "would expand", next_error="dropped")
def bundle_expansion(folder, size):
    unpack(archive_of(folder, {"a": ("", size * 2**20)}, archive_bytes=2**20))


@limit("A small bundle, expanded", archives, "ALWAYS_ALLOWED_BYTES", "would expand", next_error="dropped")
def small_bundle_expanded(folder, size):
    unpack(archive_of(folder, {"a": ("", size)}))


@limit("A bundle's `hashes.json`", archive, "MAX_LIST_BYTES", "it is too large", next_error="hashes.sig was dropped")
def bundle_list(folder, size):
    unpack(archive_of(folder, {"hashes.json": ("{}", size)}, archive_bytes=2**20))


@limit("An FMU's `modelDescription.xml`", fmu_description, "MAX_DESCRIPTION_BYTES", "xml is larger than 512 MB")
def fmu_description_bytes(folder, size):
    describe_fmu(folder, description_bytes=size)
