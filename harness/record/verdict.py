"""The five verdicts, and the reasons for them."""

from enum import StrEnum
from typing import NamedTuple

USAGE_EXIT_CODE = 2
# Raised whenever the same records could get another verdict or gate decision. Results without it have version 1.
RULES_VERSION = 2
RULES_WITH_DEFINITIONS = 2  # the first version whose runs record their test's definition


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    INVALID = "invalid"
    BLOCKED = "blocked"
    ABORTED = "aborted"

    def __bool__(self) -> bool:
        """Only a pass is true, so that `assert run.verdict` cannot accept another verdict."""
        return self is Verdict.PASS

    @property
    def exit_code(self) -> int:
        """The exit code. Where several verdicts apply, in one run or over several, the highest code counts."""
        return {"pass": 0, "fail": 1, "invalid": 3, "blocked": 4, "aborted": 5}[self.value]


class Reason(NamedTuple):
    verdict: Verdict
    code: str  # a ReasonCode
    message: str
