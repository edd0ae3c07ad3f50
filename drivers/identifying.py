"""What drivers share in telling which device is on a link."""

import re

from twinrig.files.link import OTHER_COMMANDER, Finding


def other_commander(found: str) -> Finding:
    return Finding("problem", OTHER_COMMANDER, found, "Stop that program or unplug that controller.")


def emulated_serial_number(own: str | None, of_rig: str | None, pattern: str, default: int) -> int:
    """The emulator's own; or else the one that the rig expects, if such a device could have it."""
    given = own or (of_rig if re.fullmatch(pattern, of_rig or "") else None)
    return int(given, 16) if given else default
