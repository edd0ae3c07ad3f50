"""The reference tables are generated from the docstrings and key descriptions of faults and models."""

from importlib.metadata import entry_points

import pytest

from twinrig.sdk.component import keys_of

PLUGINS = [
    entry for group in ("faults", "policies", "worlds", "twins") for entry in entry_points(group=f"twinrig.{group}")
]


@pytest.mark.parametrize("entry", PLUGINS, ids=lambda entry: entry.name)
def test_each_fault_and_model_describes_itself_and_its_keys(entry):
    keys = keys_of(entry.load())
    assert keys.__doc__
    assert [name for name, field in keys.model_fields.items() if not field.description] == []
