"""The mapping under `command:` and `feedback:`: its fields, and the pages that are sent in each mode."""

from itertools import count

from twinrig.config.fields import Config
from twinrig.loop.axis import DRIVE_LIMITS, MEASURED, SETPOINT, ErrorKind, Mode, State
from twinrig.sdk.mapped.keys import CommandConfig, ErrorConfig, FeedbackConfig, ModeConfig, StateConfig, SwitchConfig
from twinrig.sdk.mapped.ranges import range_of
from twinrig.sdk.mapped.slots import ERROR_BITS, SETPOINTS, Slot
from twinrig.sdk.messages.catalogue import SignalRef
from twinrig.sdk.messages.keys import NumberConfig
from twinrig.sdk.messages.packing import FieldKind, Purpose, Row
from twinrig.sdk.messages.pages import MuxedMessage, PageBuilder, bit_mask
from twinrig.util.errors import ConfigError, ErrorCollector

_IN_AMPERES = {"current": "torque", "current_limit": "torque_limit", "negative_current_limit": "negative_torque_limit"}
_COMMAND_UNITS = SETPOINT | DRIVE_LIMITS | {"negative_torque_limit": "N*m"} | dict.fromkeys(_IN_AMPERES, "A")
# The setpoints that each mode requires, and those that it can use.
_REQUIRED = {
    Mode.TORQUE: {Slot.TORQUE},
    Mode.VELOCITY: {Slot.VELOCITY},
    Mode.POSITION: {Slot.POSITION},
    Mode.IMPEDANCE: {Slot.POSITION, Slot.KP, Slot.KD},
}
_USABLE = {
    Mode.TORQUE: {Slot.TORQUE},
    Mode.VELOCITY: {Slot.VELOCITY, Slot.TORQUE},
    Mode.POSITION: {Slot.POSITION, Slot.VELOCITY, Slot.TORQUE},
    Mode.IMPEDANCE: SETPOINTS,
}


def _choices(
    found: SignalRef, slot: Slot, default: int, meanings: dict[str, tuple[int, list[str]]], mask: int = 0
) -> list[Row]:
    """Return the fields of an enumerated signal.

    `meanings` maps each key to its slot value and its signal values. A key's first signal value is the one sent.
    """
    rows = []
    keys: dict[float, str] = {}
    for key, (meaning, values) in meanings.items():
        for text in reversed(values):
            raw = found.masked_value(text, mask, (*found.where, key))
            if keys.setdefault(raw, key) != key:
                raise ConfigError(f"has {text}, as does `{keys[raw]}`. Give them different values.", *found.where, key)
            rows.append(found.field(FieldKind.CHOICE, slot, raw=raw, meaning=meaning, mask=mask))
    return [{"kind": FieldKind.DEFAULT, "slot": slot, "meaning": default}, *rows]


def _require_values(found: SignalRef, keys: Config, *names: str) -> None:
    for name in names:
        if not getattr(keys, name):
            raise ConfigError(
                "is empty. Give a raw value, or a name from the signal's value table.", *found.where, name
            )


def map_command(
    builder: PageBuilder, command: CommandConfig, torque_constant: float | None, errors: ErrorCollector
) -> None:
    """Add the command signals to the pages."""
    for name in (name for name in _COMMAND_UNITS if getattr(command, name)):
        with errors:
            _map_number(builder, command, name, torque_constant)
    if command.mode:
        with errors:
            _map_mode(builder, command.mode, command.listed_modes)
    for slot, switch in ((Slot.ENABLE, command.enable), (Slot.CLEAR, command.clear)):
        if switch:
            with errors:
                _map_switch(builder, slot, switch)


def _map_number(builder: PageBuilder, command: CommandConfig, name: str, torque_constant: float | None) -> None:
    keys: NumberConfig = getattr(command, name)
    found, quantity = builder.catalogue.find(keys.signal, "command", name), _IN_AMPERES.get(name, name)
    factor = found.measure(keys, _COMMAND_UNITS[name]).value
    if quantity != name and getattr(command, quantity):
        raise ConfigError(f"is given, and so is `{quantity}`. Delete one.", *found.where)
    if keys.wraps:
        raise ConfigError("applies only to feedback. Delete it.", *found.where, "wraps")
    factor *= torque_constant if torque_constant and quantity != name else 1
    row = found.number(FieldKind.NUMBER, Slot[quantity.upper()], factor, bounded=True)
    if quantity == "negative_torque_limit" and range_of(row)[0] >= 0:
        fix = f"If the drive takes its magnitude, write {{signal: {found}, unit: -1 {_COMMAND_UNITS[name]}}}."
        raise ConfigError(f"is {found}, which cannot be negative. {fix}", *found.where)
    builder.add(found, True, row)


def _map_mode(builder: PageBuilder, keys: ModeConfig, listed: dict[Mode, list[str]]) -> None:
    found = builder.catalogue.find(keys.signal, "command", "mode")
    if not listed:
        example = f"{{signal: {found}, torque: 1, velocity: 2}}"
        raise ConfigError(f"names no modes. Give the value for each, as in {example}.", *found.where)
    meanings = {mode.name.lower(): (int(mode), values) for mode, values in listed.items()}
    builder.add(found, True, *_choices(found, Slot.MODE, Mode.NONE, meanings | {"off": (0, keys.off)}))


def _map_switch(builder: PageBuilder, slot: Slot, switch: SwitchConfig) -> None:
    where = ("command", slot.name.lower())
    if slot == Slot.CLEAR and "." not in switch.signal:
        use = builder.use(builder.catalogue.message(switch.signal, where), True, where)
        if use.signals:
            raise ConfigError(f"is {switch.signal}, which carries commands too. Name one of its signals.", *where)
        use.always.append({"kind": FieldKind.DEFAULT, "slot": slot, "meaning": 1})
        return
    found = builder.catalogue.find(switch.signal, *where)
    _require_values(found, switch, "on", "off")
    builder.add(found, True, *_choices(found, slot, 0, {"on": (1, switch.on), "off": (0, switch.off)}))


def map_feedback(builder: PageBuilder, feedback: FeedbackConfig, errors: ErrorCollector) -> dict[int, str]:
    """Add the feedback signals to the pages, and return the names of the error codes."""
    find, names = builder.catalogue.find, {}
    for name, unit in MEASURED.items():
        if keys := getattr(feedback, name):
            with errors:
                found, slot = find(keys.signal, "feedback", name), Slot[f"MEASURED_{name.upper()}"]
                builder.add(
                    found, False, found.number(FieldKind.NUMBER, slot, found.measure(keys, unit).value, keys.wraps)
                )
    if feedback.state:
        with errors:
            _map_state(builder, feedback.state)
    if feedback.error:
        with errors:
            found = find(feedback.error.signal, "feedback", "error")
            builder.add(found, False, *_error_fields(found, feedback.error))
            names = {raw % 2**ERROR_BITS: name for raw, name in found.signal.names.items()}
    for bit, flag in enumerate([feedback.watchdog_flag, *feedback.error_flags]):
        if flag:
            with errors:
                found = find(flag, "feedback", *(("error_flags", bit - 1) if bit else ("watchdog_flag",)))
                if bit and flag == feedback.watchdog_flag:
                    raise ConfigError("is also `watchdog_flag`. Delete it here.", *found.where)
                builder.add(found, False, found.field(FieldKind.FLAG, Slot.FLAGS, meaning=bit))
                names[1 << (ERROR_BITS + bit)] = found.name
    return names


def _map_state(builder: PageBuilder, state: StateConfig) -> None:
    found = builder.catalogue.find(state.signal, "feedback", "state")
    _require_values(found, state, "enabled", "idle")
    meanings = {"enabled": (int(State.ENABLED), state.enabled), "idle": (int(State.IDLE), state.idle)}
    builder.add(found, False, *_choices(found, Slot.STATE, State.BUSY, meanings, state.mask))


def _error_fields(found: SignalRef, error: ErrorConfig) -> list[Row]:
    if found.signal.is_float or found.signal.length > ERROR_BITS:
        raise ConfigError(f"is {found}; it must be an integer of up to {ERROR_BITS} bits.", *found.where)
    _require_values(found, error, "none")
    meanings = {"none": (int(ErrorKind.NONE), error.none), "watchdog": (int(ErrorKind.WATCHDOG), error.watchdog)}
    rows = _choices(found, Slot.CAUSE, ErrorKind.FAULT, meanings)
    if not error.watchdog:  # the emulator then reports a timeout as no error; on unpacking, the `none` row wins
        rows.insert(1, rows[-1] | {"meaning": ErrorKind.WATCHDOG})
    # Any other code is a fault. One such code is added for the emulator to report.
    taken = {row.get("raw") for row in rows}
    named = next((raw for raw in found.signal.names if raw not in taken), None)
    fault = next(raw for raw in count() if raw not in taken) if named is None else named
    rows.append(found.field(FieldKind.CHOICE, Slot.CAUSE, raw=fault, meaning=ErrorKind.FAULT))
    return [*rows, found.field(FieldKind.READ_ONLY, Slot.ERROR)]


def neutral_mode(modes: frozenset[Mode]) -> Mode:
    """Return the mode that comes closest to commanding zero torque."""
    return next(mode for mode in (Mode.TORQUE, Mode.IMPEDANCE, Mode.VELOCITY, Mode.POSITION) if mode in modes)


def assign_modes(pages: list[MuxedMessage], command: CommandConfig) -> frozenset[Mode]:
    """Set the `modes` in which each command page is sent, and return the modes that the mapping supports.

    In a page's `modes`, Mode.NONE means that the page is sent while there is no command.
    """
    sent = [page for page in pages if page.row["to_drive"] and page.row["is_sent"] and page.purpose == Purpose.CYCLIC]
    setpoint_pages = [page for page in sent if page.slots & SETPOINTS]
    if not setpoint_pages:
        raise ConfigError("has no setpoint. Map `torque`, `current`, `velocity` or `position`.", "command")
    modes = _modes_by_signal(setpoint_pages, command) if command.mode else _modes_by_message(setpoint_pages)
    for page in sent:
        if not page.slots & SETPOINTS:
            page.row["modes"] = bit_mask(set(Mode))
    controls = {slot for page in sent if page.row.get("modes") for slot in page.slots - SETPOINTS}
    for mode in (*modes, Mode.NONE):
        carried = {slot for page in sent if page.is_sent_in(mode) for slot in page.slots}
        for slot in controls - carried:
            problem = f"is in a message that is not sent in {(mode or neutral_mode(modes)).name.lower()} mode"
            where = ("command", Slot(slot).name.lower()) if slot < Slot.CONTROL else ("enable_sequence",)
            raise ConfigError(f"{problem}. Map the setpoints of one message only.", *where)
    return modes


def _modes_by_signal(setpoint_pages: list[MuxedMessage], command: CommandConfig) -> frozenset[Mode]:
    mapped = {slot for page in setpoint_pages for slot in page.slots}
    for mode in command.listed_modes:
        for slot in _REQUIRED[mode] - mapped:
            name = mode.name.lower()
            raise ConfigError(
                f"needs `command.{slot.name.lower()}`. Map that, or delete this.", "command", "mode", name
            )
    for page in setpoint_pages:
        used_in = {mode for mode in command.listed_modes if page.slots & _USABLE[mode] or page.slots - SETPOINTS}
        page.row["modes"] = bit_mask({Mode.NONE, *used_in})
    return frozenset(command.listed_modes)


def _modes_by_message(setpoint_pages: list[MuxedMessage]) -> frozenset[Mode]:
    """Infer each page's mode from its outermost setpoint. Its other setpoints are feed-forward."""
    implied = []
    for page in setpoint_pages:
        mode = max((mode for mode, required in _REQUIRED.items() if required <= page.slots), default=Mode.NONE)
        if not mode or page.slots & SETPOINTS - _USABLE[mode]:
            raise ConfigError("needs `position`, `kp` and `kd` in one message, or a `mode` signal.", "command")
        implied.append(mode)
    modes = frozenset(implied)
    for page, mode in zip(setpoint_pages, implied, strict=True):
        page.row["modes"] = bit_mask({mode, Mode.NONE} if mode == neutral_mode(modes) else {mode})
        settings = {Slot.MODE: mode} | dict.fromkeys({Slot.VELOCITY, Slot.TORQUE} - page.slots, 0)
        page.fields += [{"kind": FieldKind.DEFAULT, "slot": slot, "meaning": value} for slot, value in settings.items()]
    return modes
