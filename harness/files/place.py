"""A rig's `labgrid` key: the place that stands for its bench."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator, WithJsonSchema

from twinrig.files.errors import Problem
from twinrig.files.keys import Keys, Unit

_USUAL_PORT = 20408


def _read_name(given: Any) -> str:
    if not isinstance(given, str) or not re.fullmatch(r"\w[\w.:@/+-]*", given):
        raise Problem("must be the name of one place, such as bench-3. `labgrid-client places` lists them.")
    return str(given)


def read_address(given: Any) -> str:
    found = isinstance(given, str) and re.fullmatch(r"(\w[\w.-]*|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?", given)
    if not found or not 0 < (port := int(found[2] or _USUAL_PORT)) < 2**16:
        raise Problem(f"is {given!r}; write HOST:PORT, such as labgrid.example.org:{_USUAL_PORT}.")
    return f"{found[1]}:{port}"


def _read_program(given: Any) -> str:
    """It need not exist yet: a stop, or a run with `--as`, does without it."""
    if not isinstance(given, str) or not given.strip() or not given.isprintable():
        raise Problem("must be the path of labgrid-client.")
    if "/" not in given:
        return str(given)
    return str(Path(getattr(given, "folder", "."), os.path.expanduser(given)).absolute())


_TEXT = WithJsonSchema({"type": "string"})


class Place(Keys):
    place: Annotated[str, PlainValidator(_read_name), _TEXT]
    coordinator: Annotated[str, PlainValidator(read_address), _TEXT] | None = None
    client: Annotated[str, PlainValidator(_read_program), _TEXT] | None = None
    max_silence: Annotated[float, Unit("s", at_least=5, at_most=600)] = 20.0
