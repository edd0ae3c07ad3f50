"""Works out which modes a mapping gives, and which of its pages are sent in each."""

from twinrig.drivers.dbc.codec import Slot
from twinrig.drivers.dbc.mapping import Command
from twinrig.drivers.dbc.packing import Kind
from twinrig.drivers.dbc.tables import MuxedMessage, bit_mask
from twinrig.loop.axis import Mode
from twinrig.util.errors import ConfigError

SETPOINTS = {Slot.POSITION, Slot.VELOCITY, Slot.TORQUE, Slot.KP, Slot.KD}
# The setpoints that each mode needs, and those that it can use.
_NEEDS = {
    Mode.TORQUE: {Slot.TORQUE},
    Mode.VELOCITY: {Slot.VELOCITY},
    Mode.POSITION: {Slot.POSITION},
    Mode.IMPEDANCE: {Slot.POSITION, Slot.KP, Slot.KD},
}
_USES = {
    Mode.TORQUE: {Slot.TORQUE},
    Mode.VELOCITY: {Slot.VELOCITY, Slot.TORQUE},
    Mode.POSITION: {Slot.POSITION, Slot.VELOCITY, Slot.TORQUE},
    Mode.IMPEDANCE: SETPOINTS,
}


def neutral_mode(modes: frozenset[Mode]) -> Mode:
    """The one that comes nearest to asking for no torque."""
    return next(mode for mode in (Mode.TORQUE, Mode.IMPEDANCE, Mode.VELOCITY, Mode.POSITION) if mode in modes)


def schedule(pages: list[MuxedMessage], command: Command) -> frozenset[Mode]:
    """Give each page that goes to the drive its `modes`, in which Mode.NONE stands for being at rest."""
    sent = [page for page in pages if page.row["to_drive"] and page.row["is_sent"]]
    carriers = [page for page in sent if page.slots & SETPOINTS]
    if not carriers:
        raise ConfigError("has no setpoint. Map `torque`, `current`, `velocity` or `position`.", "command")
    modes = _by_mode_signal(carriers, command) if command.mode else _by_message(carriers)
    only_clears = command.clear.signal if command.clear else None
    for page in sent:
        if not page.slots & SETPOINTS and page.name != only_clears:
            page.row["modes"] = bit_mask(set(Mode))
    controls = {slot for page in sent if page.row.get("modes") for slot in page.slots - SETPOINTS}
    for mode in (*modes, Mode.NONE):
        carried = {slot for page in sent if page.is_sent_in(mode) for slot in page.slots}
        for slot in controls - carried:
            found = f"is in a message that is not sent in {(mode or neutral_mode(modes)).name.lower()} mode"
            raise ConfigError(f"{found}. Map the setpoints of one message only.", "command", Slot(slot).name.lower())
    return modes


def _by_mode_signal(carriers: list[MuxedMessage], command: Command) -> frozenset[Mode]:
    mapped = {slot for page in carriers for slot in page.slots}
    for mode in command.listed_modes:
        for slot in _NEEDS[mode] - mapped:
            name = mode.name.lower()
            raise ConfigError(
                f"needs `command.{slot.name.lower()}`. Map that, or delete this.", "command", "mode", name
            )
    for page in carriers:
        used_in = {mode for mode in command.listed_modes if page.slots & _USES[mode] or page.slots - SETPOINTS}
        page.row["modes"] = bit_mask({Mode.NONE, *used_in})
    return frozenset(command.listed_modes)


def _by_message(carriers: list[MuxedMessage]) -> frozenset[Mode]:
    """With no mode signal, a message's outermost setpoint chooses the mode, and its others are feed-forward."""
    implied = []
    for page in carriers:
        mode = max((mode for mode, needs in _NEEDS.items() if needs <= page.slots), default=Mode.NONE)
        if not mode or page.slots & SETPOINTS - _USES[mode]:
            raise ConfigError("needs `position`, `kp` and `kd` in one message, or a `mode` signal.", "command")
        implied.append(mode)
    modes = frozenset(implied)
    for page, mode in zip(carriers, implied, strict=True):
        page.row["modes"] = bit_mask({mode, Mode.NONE} if mode == neutral_mode(modes) else {mode})
        settings = {Slot.MODE: mode} | dict.fromkeys({Slot.VELOCITY, Slot.TORQUE} - page.slots, 0)
        page.fields += [{"kind": Kind.DEFAULT, "slot": slot, "meaning": value} for slot, value in settings.items()]
    return modes
