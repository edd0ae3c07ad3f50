"""What a campaign asks of a child process."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from twinrig.bench.options import Options

BEGUN_SUFFIX = ".begun"  # of a file beside the answer, once a pytest test is past its start-up


@dataclass(frozen=True)
class Errand:
    kind: Literal["collect", "check", "scenario", "pytest", "stop"]
    options: Options
    targets: list[str]
    answer: Path  # where it leaves one JSON document, which outlasts the campaign's own death
    case: str | None = None
    cool_below_degc: float | None = None
