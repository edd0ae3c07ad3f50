"""Loading scenarios and rigs. An error names the file, the line, the key and the fix."""

import jsonschema
import pytest
import yaml

from support.lab import EXAMPLES
from twinrig import FileError
from twinrig.config.registry import shipped
from twinrig.runner.options import Options, prepare
from twinrig.schema.json_schema import json_schema
from twinrig.schema.scenario import load_scenario

SCENARIO = (EXAMPLES / "lossy-link.scenario.yaml").read_text()
RIG = (EXAMPLES / "emulated.rig.yaml").read_text()


def refusal(lab, scenario=SCENARIO, rig=RIG, overrides=()):
    with pytest.raises(FileError) as caught:
        prepare(lab.write("s.yaml", scenario), Options(lab.write("r.yaml", rig), overrides=overrides))
    return str(caught.value).replace(f"{lab.folder}/", "")


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        (
            "probability: 20 %",
            "probability: 15",
            "17: faults[0].probability is 15; it must be from 0 to 1. Write 15 % or 0.15.",
        ),
        ("probability: 20 %", "probability: 0,2", "17: faults[0].probability seems to have a decimal comma"),
        ("probability:", "probabilty:", "17: faults[0].probabilty is not a known key. Did you mean probability?"),
        (
            "kind: clock_skew",
            "kind: clock_sque",
            "19: faults[2].kind is clock_sque, which is not among the installed faults",
        ),
        ("duration: 4 s", "duration: 4", "6: duration is 4; it needs a unit"),
        ("duration: 4 s", "duration:", "6: duration is empty"),
        ("seed: 7", "seed: 7\nseed: 8", "8: seed is given twice (first at s.yaml:7)"),
        ("seed: 7", "seed: 010", "7: seed is 010, which some tools read as octal"),
        ("version: 1", "version: 2", "2: version is 2"),
        ("rate: 500 Hz", "rate: 15 Hz", "5: rate is too low to feed"),
        (
            "  axis: wheel\n",
            "  axis: whee\n",
            "11: policy.axis is whee, which the rig emulated-odrive lacks. Did you mean wheel?",
        ),
        ("  axis: wheel\n", "\taxis: wheel\n", "11: contains a tab"),
        ("[1 s, 30 rad/s]", "[1 s, 30 Hz]", "14: policy.points[1][1] is 30 Hz"),
        ("<= 36 rad/s", "<= 36", "23: checks[0].always compares rad/s and a bare number"),
        ("name: stopped", "name: overspeed", "26: checks[3] is called overspeed, like checks[0]"),
        ("[DRV-12]", "[DRV-12", "5: is not valid YAML"),
    ],
)
def test_an_error_in_a_scenario_names_its_line_and_key(lab, right, wrong, message):
    assert refusal(lab, SCENARIO.replace(right, wrong)).startswith(f"s.yaml:{message}")


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("node: 3", "node: 63", "14: axes.wheel.node is 63,"),
        ("link: can0", "link: can1", "13: axes.wheel.link is can1"),
        ("    watchdog: 100 ms\n", "", "10: axes.wheel.watchdog is missing"),
        ("{velocity: 60 rad/s, ", "{", "17: axes.wheel.limits.velocity is missing"),
        ("bitrate: 1000000", "bitrate: 123", "7: links.can0.bitrate is 123"),
        ("inertia: 4.6e-4", "inertial: 4.6e-4", "26: axes.wheel.emulator.inertial is not a known key"),
    ],
)
def test_an_error_in_a_rig_names_its_line_and_key(lab, right, wrong, message):
    assert refusal(lab, rig=RIG.replace(right, wrong)).startswith(f"r.yaml:{message}")


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("faults[9].age=1 s", "has 4 items"),
        ("faults[1].age=1", "needs a unit"),
        ("ratee=1 Hz", "Did you mean rate"),
        ("rate", "KEY=VALUE"),
    ],
)
def test_an_error_in_an_override_names_the_override(lab, assignment, words):
    message = refusal(lab, overrides=[assignment])
    assert message.startswith(f"--set {assignment}:")
    assert words in message


def test_set_takes_an_index_or_a_name():
    changes = ["faults[1].age=1 s", "faults.clock_skew.skew=5 %", "checks[0].between=[1 s, 2 s]"]
    scenario = load_scenario("lossy-link", changes)
    assert (scenario.faults[1].age, scenario.faults[2].skew, scenario.keys.checks[0].between) == (1, 0.05, (1, 2))


def test_a_document_marker_changes_nothing(lab):
    marked = load_scenario(lab.write("s.yaml", f"---\n{SCENARIO}"))
    assert marked.keys == load_scenario(EXAMPLES / "lossy-link.scenario.yaml").keys


def test_text_is_not_converted_to_yaml_booleans_or_numbers(lab):
    assert load_scenario("lossy-link", ["name=no", "requirements=[1.10, on]"]).keys.requirements == ["1.10", "on"]


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12)),
        "a: &a [*a]",
        "a: " + "[" * 5000,
        "#" * 2**21,
        "",
        "- 1",
    ],
    ids=["alias-bomb", "alias-loop", "deep", "huge", "empty", "list"],
)
def test_an_oversized_or_malformed_document_is_refused(lab, text):
    assert refusal(lab, text).startswith("s.yaml")


@pytest.mark.parametrize("kind", ["scenario", "rig"])
def test_the_json_schema_accepts_the_shipped_files_and_rejects_an_unknown_key(kind):
    validator = jsonschema.Draft202012Validator(json_schema(kind))
    for path in shipped(kind).values():
        tree = yaml.safe_load(path.read_text())
        validator.validate(tree)
        part = tree.get("policy", tree) if kind == "scenario" else next(iter(tree["axes"].values()))
        is_own_code = ".py:" in part.get("kind", "")  # the schema cannot know its keys
        (tree if is_own_code else part)["nonsense"] = 1
        assert not validator.is_valid(tree)
