"""Finds the device on a bus whose protocol uses a CAN id."""

from twinrig.sdk import ConfigError, Message, Rig


def id_owner(rig: Rig, link: str, message: Message, *, to_drives: bool) -> str | None:
    """Return the axis or sensor on the link whose protocol uses the message's id.

    With `to_drives`, raise ConfigError if any member's protocol is unknown.
    """
    for name in rig.members_on(link):
        claim = rig.members[name].claimed_ids()
        if claim is None and to_drives:
            raise ConfigError(
                f"cannot reach {link}: the ids that {name} responds to are unknown. Serve the axis instead."
            )
        if claim and claim.matches(message):
            return name
    return None
