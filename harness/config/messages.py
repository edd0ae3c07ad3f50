"""Error messages for invalid keys and values in a file."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from twinrig.util.errors import ConfigError, ConfigErrors, KeyPath

_EXPECTED_TYPES = {
    "dict_type": "keys and values",
    "model_type": "keys and values",
    "list_type": "a list, such as [a, b]",
    "tuple_type": "a list, such as [a, b]",
    "string_type": "one piece of text",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
}


def suggest(wrong: str, known: Iterable[str]) -> str:
    """Return a sentence that proposes the closest known name, or lists them all if none is close."""
    choices = sorted(known)
    if close := difflib.get_close_matches(wrong, choices, 1, 0.7):
        return f"Did you mean {close[0]}?"
    return f"Known: {', '.join(choices) or 'none'}."


def dotted(path: KeyPath) -> str:
    """Format a key path, as in `faults[0].probability`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")


def describe_validation_errors(model: type[BaseModel], detail: ErrorDetails) -> list[tuple[KeyPath, str]]:
    """Like `describe_validation_error`, for a validator that may have collected several errors."""
    if isinstance(collected := detail.get("ctx", {}).get("error"), ConfigErrors):
        return [((*detail["loc"], *error.where), str(error)) for error in collected.errors]
    return [describe_validation_error(model, detail)]


def describe_validation_error(model: type[BaseModel], detail: ErrorDetails) -> tuple[KeyPath, str]:
    """Translate a pydantic error into a key path, and the message that follows the key's name."""
    where = tuple(part for part in detail["loc"] if part != "[key]")
    kind, given, context = detail["type"], detail["input"], detail.get("ctx", {})
    if isinstance(error := context.get("error"), ConfigError):
        return (*where, *error.where), str(error)
    if kind == "extra_forbidden":
        return where, f"is not a known key. {suggest(str(where[-1]), _keys_at(model, where[:-1]))}"
    if kind == "missing":
        field = _model_at(model, where[:-1]).model_fields.get(str(where[-1]))
        if field and get_origin(field.annotation) is Literal:
            return where, f"is missing. Add it, as {' or '.join(map(str, get_args(field.annotation)))}."
        return where, "is missing. Add it."
    if given is None:
        return where, "is empty. Give it a value, or delete the key."
    if kind in _EXPECTED_TYPES:
        found = f"is {given}" if isinstance(given, str) else "has the wrong type"
        return where, f"{found}; it must be {_EXPECTED_TYPES[kind]}."
    if kind == "literal_error":
        return where, f"is {given}; it must be {context['expected']}."
    if kind == "too_long":
        return where, f"has {len(given)} items, and may have at most {context['max_length']}."
    rule = re.sub(r"^(Input|List|Tuple|Dictionary|String) should", "it must", detail["msg"])
    return where, f"is {given}; {rule}." if isinstance(given, str) else f"is invalid; {rule}."


def _model_at(model: type[BaseModel], path: KeyPath) -> type[BaseModel]:
    for part in path:
        if isinstance(part, str) and part in model.model_fields:
            model = next(_models_in(model.model_fields[part].annotation), model)
    return model


def _keys_at(model: type[BaseModel], path: KeyPath) -> list[str]:
    """Return the keys that the schema allows under a key path."""
    return [field.alias or name for name, field in _model_at(model, path).model_fields.items()]


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from _models_in(inner)
