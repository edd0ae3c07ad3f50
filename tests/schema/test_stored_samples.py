"""Each kind of stored document has a sample under some tests/**/stored, so that later releases must open it."""

import ast
import json
import re
import zipfile

from support.lab import ROOT
from twinrig.util.documents import FORMAT

SAMPLES = sorted({path for folder in (ROOT / "tests").rglob("stored") for path in folder.rglob("*") if path.is_file()})
KIND_ARGUMENT = {"stamped": 0, "append_entry": 1, "read_stored": 1}


def contents():
    for path in SAMPLES:
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                yield from ((f"{path}/{name}", archive.read(name)) for name in archive.namelist())
        else:
            yield str(path), path.read_bytes()


def kinds_in_the_code():
    # An event has a KIND too, but is not a document.
    texts = [path.read_text() for path in (ROOT / "harness").rglob("*.py") if path.name != "events.py"]
    yield from re.findall(r'^    KIND(?:: .+)? = "(.+)"$', "\n".join(texts), re.MULTILINE)  # of each StoredDocument
    for text in (text for text in texts if any(f"{name}(" in text for name in KIND_ARGUMENT)):
        for call in (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)):
            place = KIND_ARGUMENT.get(getattr(call.func, "id", None) or getattr(call.func, "attr", None))
            if place is not None and isinstance(call.args[place], ast.Constant):
                yield call.args[place].value


def kinds_with_a_sample():
    for name, content in contents():
        texts = content.splitlines() if name.endswith(".jsonl") else [content] if name.endswith(".json") else []
        yield from (found.get("kind") for found in map(json.loads, texts) if found.get("format") == FORMAT)


def test_each_kind_has_a_sample_in_the_present_format():
    kinds = set(kinds_in_the_code())
    assert {"posterior", "gate", "note"} <= kinds  # one for each way in which a kind is named
    assert sorted(kinds - set(kinds_with_a_sample())) == []


def test_no_sample_names_the_computer_that_made_it():
    telling = re.compile(rb'/(?:tmp|home|root|work|Users|var)/[\w./-]*|"host": ?"(?!bench")[^"]*"')
    assert {name: found[0] for name, content in contents() if (found := telling.search(content))} == {}
