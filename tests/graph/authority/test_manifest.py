"""Loading release manifests, in the forms that editors save them."""

import json

import jsonschema
import pytest
import yaml

from support.lab import EXAMPLES
from twinrig.config.registry import find_file
from twinrig.schema.json_schema import json_schema
from twinrig.schema.manifest import load_manifest
from twinrig.util.errors import FileError

EXAMPLE = (EXAMPLES / "release.json").read_text()


def test_the_example_loads_in_si_units():
    keys = load_manifest(EXAMPLES / "release.json").keys
    assert (keys.authority.valid_for, keys.evidence_window) == (90 * 86400, 36000)
    assert keys.authority.permitted_payload_kg == (0, 180)
    assert keys.policy_acceptance.maximum_violation_probability == 1e-4


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(json.loads(EXAMPLE), indent="\t").encode(),
        json.dumps(json.loads(EXAMPLE), separators=(",", ":")).encode(),
        EXAMPLE.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["tabs", "minified", "windows"],
)
def test_a_manifest_loads_the_same_in_any_formatting_and_encoding(tmp_path, content):
    (tmp_path / "release.json").write_bytes(content)
    assert load_manifest(tmp_path / "release.json").keys == load_manifest(EXAMPLES / "release.json").keys


def test_a_json_surrogate_pair_is_one_character(tmp_path):
    (tmp_path / "release.json").write_text(json.dumps({"version": 1, "asset_id": "cart \N{ROBOT FACE}"}))
    assert load_manifest(tmp_path / "release.json").keys.asset_id == "cart \N{ROBOT FACE}"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("[0, 180]", "[180, 0]", ":9: authority.permitted_payload_kg must be .lower, higher."),
        ("1.2,", "NaN,", ":11: authority.maximum_speed_mps"),
        ('"90 d"', "90", ":10: authority.valid_for is 90; it needs a unit"),
        ('"zones"', '"zone"', "Did you mean zones"),
        ('"fallback"', '"maximum_speed_mps": 9, "fallback"', "is given twice"),
        ('"fallback"', '"valid_from": "01/02/2026", "fallback"', "is not a date"),
        ('"fallback"', '"reduce_on": ["unknown_outcome"], "fallback"', "reduced_speed_mps is missing"),
    ],
)
def test_an_error_gives_its_line_and_key(tmp_path, old, new, expected):
    (tmp_path / "release.json").write_text(EXAMPLE.replace(old, new))
    with pytest.raises(FileError, match=expected):
        load_manifest(tmp_path / "release.json")


def test_the_scenario_schema_covers_authority_and_shadow():
    validator = jsonschema.Draft202012Validator(json_schema("scenario"))
    tree = yaml.safe_load(find_file("scenario", "crossing-pilot").read_text())
    tree["policy"] = tree["shadow"] = {"kind": "crossing", "approach_speed": "1 m/s", "brake_onset": "1 m"}
    assert not list(validator.iter_errors(tree))
    assert not validator.is_valid(tree | {"shadow": {"kind": "crossing", "speed": "1 m/s"}})
