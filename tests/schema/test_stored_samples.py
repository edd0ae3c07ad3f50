"""Each kind of stored document has a sample under some tests/**/stored, so that later releases must open it."""

import ast
import importlib
import json
import re
import zipfile

from support.lab import ROOT
from twinrig.util.documents import FORMAT
from twinrig.util.stored import StoredDocument

SAMPLES = sorted({path for folder in (ROOT / "tests").rglob("stored") for path in folder.rglob("*") if path.is_file()})
KIND_ARGUMENT = {"stamped": 0, "append_entry": 1, "read_stored": 1}


def contents():
    for path in SAMPLES:
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                yield from ((f"{path}/{name}", archive.read(name)) for name in archive.namelist())
        else:
            yield str(path), path.read_bytes()


def kinds_of_subclasses(base):
    for model in base.__subclasses__():
        if hasattr(model, "KIND"):
            yield model.KIND
        yield from kinds_of_subclasses(model)


def kinds_in_the_code():
    sources = {path: path.read_text() for path in (ROOT / "harness").rglob("*.py")}
    for path in (path for path, text in sources.items() if "    KIND" in text):
        importlib.import_module(".".join(["twinrig", *path.relative_to(ROOT / "harness").with_suffix("").parts]))
    yield from kinds_of_subclasses(StoredDocument)
    texts = sources.values()
    for text in (text for text in texts if any(f"{name}(" in text for name in KIND_ARGUMENT)):
        for call in (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)):
            index = KIND_ARGUMENT.get(getattr(call.func, "id", None) or getattr(call.func, "attr", None))
            if index is not None and isinstance(call.args[index], ast.Constant):
                yield call.args[index].value


def kinds_with_a_sample():
    for name, content in contents():
        texts = content.splitlines() if name.endswith(".jsonl") else [content] if name.endswith(".json") else []
        yield from (found.get("kind") for found in map(json.loads, texts) if found.get("format") == FORMAT)


def test_each_kind_has_a_sample_in_the_current_format():
    kinds = set(kinds_in_the_code())
    assert {"tuning", "gate", "note"} <= kinds  # one for each way in which the code declares a kind
    assert sorted(kinds - set(kinds_with_a_sample())) == []


def test_no_sample_names_the_computer_that_made_it():
    host_details = re.compile(rb'/(?:tmp|home|root|work|Users|var)/[\w./-]*|"host": ?"(?!bench")[^"]*"')
    assert {name: found[0] for name, content in contents() if (found := host_details.search(content))} == {}
