"""Which messages of DBC files a fault can meet on a bus, and which way they go."""

from dataclasses import dataclass
from typing import Any

from twinrig.drivers.dbc.addresses import Ids, claimant, claimed_ids
from twinrig.drivers.dbc.catalogue import Catalogue, hint
from twinrig.drivers.dbc.config import Guarded
from twinrig.drivers.dbc.driver import Dbc
from twinrig.drivers.dbc.layout import Layout, check_guards
from twinrig.drivers.dbc.restbus import DbcBus
from twinrig.drivers.dbc.tables import MuxedMessage
from twinrig.sdk.fault import FaultContext
from twinrig.util.errors import ConfigError

_WAYS = {"command": "toward the drive", "feedback": "toward the controller"}


@dataclass(frozen=True)
class Passing:
    message: Any  # of cantools
    keys: Guarded
    direction: str | None  # None if twinrig neither sends nor decodes it
    owner: str | None = None  # the axis whose mapping has it

    def header(self) -> MuxedMessage:
        """With its counter and checksum."""
        layout = Layout(self.keys, whole=False)
        layout.use(self.message, False, ())
        return layout.pages()[0]


class Traffic:
    """On the bus of one axis. `own` is a fault's own description, which stands in for all others."""

    def __init__(self, around: FaultContext, axis: str, own: Guarded | None) -> None:
        self._around, self._axis, self._own = around, axis, own
        rig = around.rig
        link = rig.axes[axis].link
        if not link or rig.links[link].carries != "can":
            raise ConfigError(f"needs a CAN bus, and {axis} has none here. Use a rig with one, and not --as sim.")
        self.is_real = bool(rig.links[link].channel) and rig.axes[axis].role != "served"
        self._link, self.known = link, list[Passing]()
        if own:
            check_guards(own, Catalogue(own.file))
            self._add(own, {})
            return
        for name, member in ((name, rig.members[name]) for name in rig.members_on(link)):
            if isinstance(member, Dbc):
                self._add(member, {p.name: "command" if p.row["to_drive"] else "feedback" for p in member.pages}, name)
            elif isinstance(member, Guarded):
                self._add(member, {})
        for placed in around.buses:
            if isinstance(placed.bus, DbcBus) and rig.axes[placed.axis].link == link:
                direction = "feedback" if placed.to_controller else "command"
                self._add(placed.bus, {cyclic.name: direction for cyclic in placed.bus.cyclics})
        if not self.known:
            raise ConfigError(
                f"is missing, and neither the rig nor `bus:` gives a DBC file for the bus of {axis}.", "file"
            )

    def _add(self, keys: Guarded, directions: dict[str, str], owner: str | None = None) -> None:
        for name, message in Catalogue(keys.file).messages.items():
            self.known.append(Passing(message, keys, directions.get(name), owner if name in directions else None))

    def named(self, name: str, direction: str, key: str) -> list[Passing]:
        found = [one for one in self.known if one.message.name == name]
        if not found:
            names = dict.fromkeys(one.message.name for one in self.known)
            raise ConfigError(f"names the message {name}, which no DBC file of this bus has. {hint(name, names)}", key)
        return self._going(found, name, direction, key)

    def sent_by(self, node: str, direction: str) -> list[Passing]:
        found = [one for one in self.known if node in one.message.senders]
        if not found:
            nodes = dict.fromkeys(sender for one in self.known for sender in one.message.senders)
            raise ConfigError(
                f"is {node}, which sends nothing in the DBC files of this bus. {hint(node, nodes)}", "node"
            )
        return self._going(found, node, direction, "node")

    def _going(self, found: list[Passing], name: str, direction: str, key: str) -> list[Passing]:
        """What twinrig sends or decodes is taken as described there. Anything else can only be passing through."""
        certain = {one.message.name: one.direction for one in found if one.direction}
        going = [one for one in found if one.direction == direction]
        is_relayed = self._axis in self._around.left and (
            direction == "command" or self._around.rig.axes[self._axis].role == "gateway"
        )
        if self._own or is_relayed:
            going += [one for one in found if one.message.name not in certain]
        if certain and not going:
            other = next(iter(certain.values()))
            raise ConfigError(
                f"is {direction}, but the frames of {name} go {_WAYS[other]}. Write {other}.", "direction"
            )
        if not going:
            raise ConfigError(f"names {name}, which nothing sends on this bus. Add it under `bus:`.", key)
        return going

    def check_reach(self, header: MuxedMessage, direction: str) -> None:
        """Only the rig may say what the bytes of a real drive's own commands mean."""
        if not (self.is_real and direction == "command"):
            return
        owner = claimant(self._around.rig, self._link, header.blank, to_drives=True)
        described = (one for one in self.known if one.owner and one.message.name == header.name)
        if owner and not any(one.owner == owner and one.header().row == header.row for one in described):
            fix = "Leave that message out, or name it without `file`, if the rig describes it."
            raise ConfigError(f"would touch {header.name}, whose id belongs to the real drive of {owner}. {fix}")


def ids_of_axis(around: FaultContext, axis: str) -> list[Ids]:
    """For the frames of its drive that its driver does not decode."""
    keys = around.rig.axes[axis]
    if not keys.link:
        return []
    if around.rig.links[keys.link].carries != "can":
        return [Ids(0, 0)] if around.rig.members_on(keys.link) == [axis] else []
    return (claimed_ids(keys) or ([], []))[0]
