"""The CAN ids that each protocol reserves. No other message on the same bus may use them."""

from typing import Any, NamedTuple

from twinrig.loop.io.frames import Flag, Message
from twinrig.schema.rig import Rig
from twinrig.util.errors import ConfigError

_ALL_BITS = 2**29 - 1
_CANOPEN_SHARED = (0x000, 0x080, 0x100, 0x7E4, 0x7E5)  # NMT, SYNC, TIME, and LSS


class IdFilter(NamedTuple):
    """An acceptance filter. It matches the ids for which `id & mask == value`."""

    mask: int
    value: int
    extended: int = -1  # 1 or 0, or -1 for either

    @classmethod
    def of(cls, message: Message) -> "IdFilter":
        return cls(_ALL_BITS, message.id, message.flags & Flag.EXTENDED)

    def matches(self, message: Message) -> bool:
        return message.id & self.mask == self.value and self.extended in (-1, message.flags & Flag.EXTENDED)


def claimed_ids(member: Any) -> tuple[list[IdFilter], list[IdFilter]] | None:
    """Return the ids of an axis or a sensor, and the ids that it shares, or None if its protocol is unknown."""
    match getattr(member, "driver", None) or member.kind:
        case "dbc":
            return [IdFilter.of(page.blank) for page in member.pages], []
        case "odrive":  # it can be configured to use extended ids
            return [IdFilter(_ALL_BITS & ~0x1F, member.node << 5)], [IdFilter(_ALL_BITS & ~0x1F, 63 << 5)]
        case "cia402":
            own = [IdFilter(0x7F, member.node, 0), *(IdFilter(_ALL_BITS, pdo.can_id, 0) for pdo in member.layout)]
            heartbeat = 0x700 + member.heartbeat_node
            return own, [IdFilter(_ALL_BITS, shared, 0) for shared in (*_CANOPEN_SHARED, heartbeat)]
        case "moteus":
            prefix, to_node = member.prefix << 16, _ALL_BITS & ~0xFF00
            own = [
                IdFilter(to_node, prefix | member.node),
                IdFilter(_ALL_BITS & ~0x8000, prefix | member.node << 8 | member.host_node),
            ]
            return own, [IdFilter(to_node, prefix | 0x7F)]
        case "vesc" if member.node is not None:
            return [IdFilter(0xFF, member.node, 1), IdFilter(0xFF, member.client.host_id, 1)], [IdFilter(0xFF, 0xFF, 1)]
    return None


def id_owner(rig: Rig, link: str, message: Message, *, to_drives: bool) -> str | None:
    """Return the axis or sensor on the link whose protocol uses the message's id.

    With `to_drives`, raise ConfigError if any member's protocol is unknown.
    """
    for name in rig.members_on(link):
        claimed = claimed_ids(rig.members[name])
        if claimed is None and to_drives:
            raise ConfigError(
                f"cannot reach {link}: the ids that {name} responds to are unknown. Serve the axis instead."
            )
        if claimed and any(ids.matches(message) for ids in (*claimed[0], *claimed[1])):
            return name
    return None
