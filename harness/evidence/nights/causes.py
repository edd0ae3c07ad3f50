"""Groups a night's red tests by what went wrong, with the figures that differ from run to run left out."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

# A hexadecimal error code tells causes apart, and so does a digit within a name, such as can0 or bench-2.
_FIGURE = re.compile(r"(?<![\w.-])[-+]?(?!0x)\d+(\.\d+)?(e[-+]?\d+)?(?![\w-]|\.\d)|(?<=at )0x[0-9a-f]{8,}")
_RUN = re.compile(r"\S*\d{8}-\d{6}\.\d{3}-\S+")
_BROKEN_CHECK = re.compile(r"the check .*? broke(?= at )")
_LONGEST = 200


def cause_of(outcome: str, reason: str) -> tuple[str, str]:
    """A short id that stays the same from night to night, and its words."""
    line = reason.strip().partition("\n")[0]
    words = found[0] if (found := _BROKEN_CHECK.match(line)) else _FIGURE.sub("…", _RUN.sub("…", line))[:_LONGEST]
    return hashlib.sha256(f"{outcome} {words}".encode(errors="replace")).hexdigest()[:7], words


def group_by_cause(tests: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """In the order of the first test of each."""
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for test in (test for test in tests if test["cause"]):
        groups.setdefault(test["cause"], []).append(test)
    causes = []
    for name, members in groups.items():
        outcome, lines = members[0]["outcome"], {test["reasons"][0].strip().partition("\n")[0] for test in members}
        words = cause_of(outcome, members[0]["reasons"][0])[1]
        causes.append(
            {
                "id": name,
                "outcome": outcome,
                "words": lines.pop() if len(lines) == 1 and not _BROKEN_CHECK.match(f"{words} at ") else words,
                "tests": [test["job"] for test in members],
                "rigs": list(dict.fromkeys(test["rig"] for test in members)),
            }
        )
    return causes
