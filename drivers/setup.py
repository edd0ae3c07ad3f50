"""Helpers that drivers share for identifying a device."""

import re

from twinrig.sdk.link import OTHER_COMMANDER, Finding


def other_commander(found: str) -> Finding:
    """Return the finding that something other than twinrig is commanding the drive."""
    return Finding("problem", OTHER_COMMANDER, found, "Stop that program or unplug that controller.")


def emulated_serial_number(own: str | None, of_rig: str | None, pattern: str, default: int) -> int:
    """Return the emulator's configured serial number, else the rig's if it matches `pattern`, else the default."""
    given = own or (of_rig if re.fullmatch(pattern, of_rig or "") else None)
    return int(given, 16) if given else default
