"""The words for a mistake in a file's keys."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from pydantic import BaseModel

from twinrig.util.errors import ConfigError, KeyPath

_SHAPES = {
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
    choices = sorted(known)
    if close := difflib.get_close_matches(wrong, choices, 1, 0.7):
        return f"Did you mean {close[0]}?"
    return f"Known: {', '.join(choices) or 'none'}."


def dotted(path: KeyPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")


def word_mistake(model: type[BaseModel], detail: Any) -> tuple[KeyPath, str]:
    """One of pydantic's errors, as the key's path and the words that follow its name."""
    where = tuple(part for part in detail["loc"] if part != "[key]")
    kind, given, context = detail["type"], detail["input"], detail.get("ctx", {})
    if isinstance(problem := context.get("error"), ConfigError):
        return (*where, *problem.where), str(problem)
    if kind == "extra_forbidden":
        return where, f"is not a known key. {suggest(str(where[-1]), _keys_at(model, where[:-1]))}"
    if kind == "missing":
        return where, "is missing. Add it."
    if given is None:
        return where, "is empty. Give it a value, or delete the key."
    if kind in _SHAPES:
        return where, (f"is {given}; it" if isinstance(given, str) else "has the wrong shape; it") + (
            f" must be {_SHAPES[kind]}."
        )
    if kind == "literal_error":
        return where, f"is {given}; it must be {context['expected']}."
    if kind == "too_long":
        return where, f"has {len(given)} items, and may have at most {context['max_length']}."
    wanted = re.sub(r"^(Input|List|Tuple|Dictionary|String) should", "it must", detail["msg"])
    return where, f"is {given}; {wanted}." if isinstance(given, str) else f"is wrong; {wanted}."


def _keys_at(model: type[BaseModel], path: KeyPath) -> list[str]:
    for part in path:
        if isinstance(part, str) and part in model.model_fields:
            model = next(_models_in(model.model_fields[part].annotation), model)
    return [about.alias or name for name, about in model.model_fields.items()]


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from _models_in(inner)
