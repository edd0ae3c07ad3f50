"""The CAN ids that each protocol claims, which no other message on its bus may have."""

from typing import Any, NamedTuple

from twinrig.loop.io.frames import Flag, Message
from twinrig.schema.rig import Rig
from twinrig.util.errors import ConfigError

_WHOLE = 2**29 - 1
_CANOPEN_SHARED = (0x000, 0x080, 0x100, 0x7E4, 0x7E5)  # NMT, SYNC, TIME, and LSS, which re-addresses


class Ids(NamedTuple):
    """Those whose bits under the mask have that value."""

    mask: int
    value: int
    extended: int = -1  # 1 or 0, or -1 for either

    @classmethod
    def of(cls, message: Message) -> "Ids":
        return cls(_WHOLE, message.id, message.flags & Flag.EXTENDED)

    def has(self, message: Message) -> bool:
        return message.id & self.mask == self.value and self.extended in (-1, message.flags & Flag.EXTENDED)


def claimed_ids(member: Any) -> tuple[list[Ids], list[Ids]] | None:
    """Of an axis or a sensor: its own, and those that it shares with others. None if its protocol is not known."""
    match getattr(member, "driver", None) or member.kind:
        case "dbc":
            return [Ids.of(page.blank) for page in member.pages], []
        case "odrive":  # it can be set to use extended ids
            return [Ids(_WHOLE & ~0x1F, member.node << 5)], [Ids(_WHOLE & ~0x1F, 63 << 5)]
        case "cia402":
            own = [Ids(0x7F, member.node, 0), *(Ids(_WHOLE, pdo.can_id, 0) for pdo in member.layout)]
            heartbeat = 0x700 + member.heartbeat_node
            return own, [Ids(_WHOLE, shared, 0) for shared in (*_CANOPEN_SHARED, heartbeat)]
        case "moteus":
            prefix, to_node = member.prefix << 16, _WHOLE & ~0xFF00
            own = [
                Ids(to_node, prefix | member.node),
                Ids(_WHOLE & ~0x8000, prefix | member.node << 8 | member.host_node),
            ]
            return own, [Ids(to_node, prefix | 0x7F)]
        case "vesc" if member.node is not None:
            return [Ids(0xFF, member.node, 1), Ids(0xFF, member.dialogue.host_id, 1)], [Ids(0xFF, 0xFF, 1)]
    return None


def claimant(rig: Rig, link: str, message: Message, *, to_drives: bool) -> str | None:
    """The axis or sensor on that link whose protocol has the id. Toward drives, an unknown protocol raises Problem."""
    for name in rig.members_on(link):
        claimed = claimed_ids(rig.members[name])
        if claimed is None and to_drives:
            raise ConfigError(f"cannot reach {link}: the ids that {name} obeys are not known. Serve the axis instead.")
        if claimed and any(ids.has(message) for ids in (*claimed[0], *claimed[1])):
            return name
    return None
