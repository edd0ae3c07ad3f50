"""Writes a scenario that a study has made, with the files that it names."""

from pathlib import Path

from twinrig.files.document import Document
from twinrig.files.scalar import Scalar
from twinrig.files.scenario import scenario_from
from twinrig.files.stored import file_stem, write_file


def write_scenario(scenario: Document, folder: Path, **keys: str) -> str:
    """`keys` replace its own, and include its `name`. Returns the name of its file."""
    scenario.tree |= {key: Scalar(text) for key, text in keys.items()}
    scenario_from(scenario)  # which notes the files that it names
    stem = file_stem(keys["name"]) + ".scenario"
    for file, content in scenario.packed(stem).items():
        write_file(folder / file, content)
    return f"{stem}.yaml"
