"""Look-up of the DBC messages on a bus that a fault can act on, and of their directions."""

from dataclasses import dataclass

from twinrig.drivers.dbc.addresses import id_owner
from twinrig.drivers.dbc.config import DbcFileConfig
from twinrig.drivers.dbc.restbus import DbcBus
from twinrig.sdk import ConfigError, FaultContext, IdFilter, MappedDriver, MessageLayout
from twinrig.sdk.messages.catalogue import Catalogue, hint
from twinrig.sdk.messages.pages import MuxedMessage, PageBuilder, check_protection_patterns

_DIRECTIONS = {"command": "toward the drive", "feedback": "toward the controller"}


@dataclass(frozen=True)
class BusMessage:
    message: MessageLayout
    catalogue: Catalogue
    direction: str | None  # None if twinrig neither sends nor decodes it
    owner: str | None = None  # the axis whose mapping has it

    def header(self) -> MuxedMessage:
        """Return a page with the message's id, counter and checksum, and no signals."""
        builder = PageBuilder(self.catalogue, partial=True)
        builder.use(self.message, self.direction == "command", ())
        return builder.pages()[0]


class BusDescription:
    """The DBC messages known on one axis's bus. A fault's own `file` replaces all other descriptions."""

    def __init__(self, context: FaultContext, axis: str, fault_keys: DbcFileConfig | None) -> None:
        self._context, self._axis, self._fault_keys = context, axis, fault_keys
        rig = context.rig
        link = rig.axes[axis].link
        if not link or not (rig.links[link].carries == "can" or isinstance(rig.axes[axis], MappedDriver)):
            raise ConfigError(f"needs a CAN bus, and {axis} has none here. Use a rig that has one, without --as sim.")
        self.is_real = bool(rig.links[link].channel) and rig.axes[axis].role != "served"
        self._link, self.known = link, list[BusMessage]()
        if fault_keys:
            check_protection_patterns(fault_keys.read_catalogue())
            self._add(fault_keys.read_catalogue(), {})
            return
        for name, member in ((name, rig.members[name]) for name in rig.members_on(link)):
            if isinstance(member, MappedDriver):
                directions = {
                    page.name: "command" if page.row["to_drive"] else "feedback" for page in member.pages[::-1]
                }
                self._add(member.catalogue, directions, name)
            elif isinstance(member, DbcFileConfig):
                self._add(member.read_catalogue(), {})
        for placed in context.buses:
            if isinstance(placed.bus, DbcBus) and rig.axes[placed.axis].link == link:
                direction = "feedback" if placed.to_controller else "command"
                self._add(
                    placed.bus.read_catalogue(), {cyclic.name: direction for cyclic in placed.bus.cyclic_messages}
                )
        if not self.known:
            raise ConfigError(
                f"is missing, and neither the rig nor `bus:` gives a DBC file for the bus of {axis}.", "file"
            )

    def _add(self, catalogue: Catalogue, directions: dict[str, str], owner: str | None = None) -> None:
        for name, message in catalogue.messages.items():
            self.known.append(
                BusMessage(message, catalogue, directions.get(name), owner if name in directions else None)
            )

    def named(self, name: str, direction: str, key: str) -> list[BusMessage]:
        """Return the messages with this name that travel in this direction."""
        entries = [entry for entry in self.known if entry.message.name == name]
        if not entries:
            names = dict.fromkeys(entry.message.name for entry in self.known)
            raise ConfigError(
                f"names the message {name}, which is in no DBC file of this bus. {hint(name, names)}", key
            )
        return self._in_direction(entries, name, direction, key)

    def sent_by(self, node: str, direction: str) -> list[BusMessage]:
        """Return the messages of this DBC node that travel in this direction."""
        entries = [entry for entry in self.known if node in entry.message.senders]
        if not entries:
            nodes = dict.fromkeys(sender for entry in self.known for sender in entry.message.senders)
            raise ConfigError(
                f"is {node}, which sends nothing in the DBC files of this bus. {hint(node, nodes)}", "node"
            )
        return self._in_direction(entries, node, direction, "node")

    def _in_direction(self, entries: list[BusMessage], name: str, direction: str, key: str) -> list[BusMessage]:
        """Filter messages by direction.

        The direction is known for a message that twinrig sends or decodes. Any other is selected only if the fault
        describes it, or if twinrig relays an external controller's frames in that direction.
        """
        directions = {entry.message.name: entry.direction for entry in entries if entry.direction}
        selected = [entry for entry in entries if entry.direction == direction]
        is_relayed = self._axis in self._context.external_axes and (
            direction == "command" or self._context.rig.axes[self._axis].role == "gateway"
        )
        if self._fault_keys or is_relayed:
            selected += [entry for entry in entries if entry.message.name not in directions]
        if directions and not selected:
            actual = next(iter(directions.values()))
            raise ConfigError(
                f"is {direction}, but the frames of {name} go {_DIRECTIONS[actual]}. Write {actual}.", "direction"
            )
        if not selected:
            raise ConfigError(f"names {name}, which nothing sends on this bus. Add it under `bus:`.", key)
        return selected

    def check_safe_to_modify(self, header: MuxedMessage, direction: str) -> None:
        """Refuse to modify a real drive's command, unless the rig describes that message in the same way."""
        if not (self.is_real and direction == "command"):
            return
        owner = id_owner(self._context.rig, self._link, header.blank, to_drives=True)
        described = (entry for entry in self.known if entry.owner and entry.message.name == header.name)
        if owner and not any(entry.owner == owner and entry.header().row == header.row for entry in described):
            fix = "Leave that message out or, if the rig describes it, name it without `file`."
            raise ConfigError(f"would modify {header.name}, whose id belongs to the real drive of {owner}. {fix}")


def ids_of_axis(context: FaultContext, axis: str) -> list[IdFilter]:
    """Return filters for all frames of an axis's drive, including those that its driver does not decode."""
    keys = context.rig.axes[axis]
    if not keys.link:
        return []
    if context.rig.links[keys.link].carries != "can":
        return [IdFilter(0, 0)] if context.rig.members_on(keys.link) == [axis] else []
    return list(claim.own) if (claim := keys.claimed_ids()) else []
