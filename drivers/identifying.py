"""What drivers share in telling which device is on a link."""

import re
from collections.abc import Iterable

from twinrig.files.link import Finding
from twinrig.loop.procedure import Refusal


def other_commander(found: str) -> Finding:
    return Finding("problem", "other commander", found, "Stop that program or unplug that controller.")


def refuse_problems(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.level == "problem":
            raise Refusal(f"{finding.found}. {finding.fix}")


def emulated_serial_number(own: str | None, of_rig: str | None, pattern: str, default: int) -> int:
    """The emulator's own; or else the one that the rig expects, if such a device could have it."""
    given = own or (of_rig if re.fullmatch(pattern, of_rig or "") else None)
    return int(given, 16) if given else default
