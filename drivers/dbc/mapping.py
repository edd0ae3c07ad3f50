"""The mapping under a rig's `command:` and `feedback:` keys: its fields, and the pages sent in each mode."""

from itertools import count
from typing import Annotated

from pydantic import BeforeValidator, Field

from twinrig.drivers.dbc.catalogue import SignalRef
from twinrig.drivers.dbc.codec import ERROR_BITS, Slot
from twinrig.drivers.dbc.config import Number, Values, from_name
from twinrig.drivers.dbc.layout import Layout, MuxedMessage, bit_mask
from twinrig.drivers.dbc.packing import FieldKind, Row
from twinrig.sdk import DRIVE_LIMITS, MEASURED, SETPOINT, Config, ConfigError, ErrorKind, Mode, State

_MAX_FLAGS = 19  # with the error signal and the watchdog flag, the 52 bits that a float holds
_IN_AMPERES = {"current": "torque", "current_limit": "torque_limit"}
SETPOINTS = {Slot.POSITION, Slot.VELOCITY, Slot.TORQUE, Slot.KP, Slot.KD}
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


class SwitchConfig(Config):
    signal: str = Field(description="The DBC signal, as `Message.Signal`.")
    on: Values = Field(
        default=["1"], description="The values that mean on, as raw integers or names from the value table."
    )
    off: Values = Field(default=["0"], description="The values that mean off.")


class ModeConfig(Config):
    signal: str = Field(description="The DBC signal that selects the control mode, as `Message.Signal`.")
    off: Values = Field(
        default=[], description="The values that disable the drive, as raw integers or names from the value table."
    )
    torque: Values = Field(default=[], description="The values that select torque mode.")
    velocity: Values = Field(default=[], description="The values that select velocity mode.")
    position: Values = Field(default=[], description="The values that select position mode.")
    impedance: Values = Field(default=[], description="The values that select impedance mode.")


class StateConfig(Config):
    signal: str = Field(description="The DBC signal that reports the drive's state, as `Message.Signal`.")
    enabled: Values = Field(
        default=["1"], description="The values that mean enabled, as raw integers or names from the value table."
    )
    idle: Values = Field(
        default=["0"], description="The values that mean idle; a value in neither list counts as powered and busy."
    )


class ErrorConfig(Config):
    signal: str = Field(description="The DBC signal that reports the error code, as `Message.Signal`.")
    none: Values = Field(
        default=["0"], description="The values that mean no error, as raw integers or names from the value table."
    )
    watchdog: Values = Field(
        default=[], description="The values that mean a watchdog time-out; a value in neither list is a drive fault."
    )


def _or_name(keys: type[Config]) -> BeforeValidator:
    return BeforeValidator(from_name, json_schema_input_type=keys | str)


class CommandConfig(Config):
    position: Number | None = Field(default=None, description="The signal for the position setpoint.")
    velocity: Number | None = Field(default=None, description="The signal for the velocity setpoint.")
    torque: Number | None = Field(default=None, description="The signal for the torque setpoint.")
    current: Number | None = Field(default=None, description="The signal for a current setpoint, in place of `torque`.")
    kp: Number | None = Field(default=None, description="The signal for the stiffness in impedance mode.")
    kd: Number | None = Field(default=None, description="The signal for the damping in impedance mode.")
    torque_limit: Number | None = Field(default=None, description="The signal that carries the rig's torque limit.")
    current_limit: Number | None = Field(
        default=None,
        description="The signal that carries the rig's torque limit as a current, in place of `torque_limit`.",
    )
    velocity_limit: Number | None = Field(default=None, description="The signal that carries the rig's velocity limit.")
    mode: Annotated[ModeConfig, _or_name(ModeConfig)] | None = Field(
        default=None,
        description="The signal that selects the control mode; without it, the message or multiplexed page does.",
    )
    enable: Annotated[SwitchConfig, _or_name(SwitchConfig)] | None = Field(
        default=None, description="The signal that enables the drive."
    )
    clear: Annotated[SwitchConfig, _or_name(SwitchConfig)] | None = Field(
        default=None, description="The signal that clears errors, or the name of a whole message that does."
    )

    @property
    def has_switch(self) -> bool:
        """Whether the drive can be disabled, and not only be sent a zero torque."""
        return bool(self.enable or (self.mode and self.mode.off))

    @property
    def listed_modes(self) -> dict[Mode, list[str]]:
        """The values of the mode signal, for each mode that has any."""
        listed = {mode: getattr(self.mode, mode.name.lower(), []) for mode in Mode}
        return {mode: values for mode, values in listed.items() if values}


class FeedbackConfig(Config):
    velocity: Number = Field(description="The signal for the measured velocity.")
    position: Number | None = Field(
        default=None, description="The signal for the measured position; without it, velocity is integrated."
    )
    torque: Number | None = Field(default=None, description="The signal for the measured torque.")
    current: Number | None = Field(default=None, description="The signal for the measured motor current.")
    temperature: Number | None = Field(default=None, description="The signal for the temperature.")
    bus_voltage: Number | None = Field(default=None, description="The signal for the DC bus voltage.")
    state: Annotated[StateConfig, _or_name(StateConfig)] | None = Field(
        default=None,
        description="The signal that shows whether the drive is enabled, without which the watchdog cannot be tested.",
    )
    error: Annotated[ErrorConfig, _or_name(ErrorConfig)] | None = Field(
        default=None, description="The signal for the error code."
    )
    error_flags: Annotated[list[str], Field(max_length=_MAX_FLAGS)] = Field(
        default=[], description="The error signals of a drive that has one flag for each error."
    )
    watchdog_flag: str | None = Field(default=None, description="The flag signal that reports a watchdog time-out.")


def _choices(found: SignalRef, slot: Slot, default: int, meanings: dict[str, tuple[int, list[str]]]) -> list[Row]:
    """Return the fields of an enumerated signal.

    `meanings` maps each key to its slot value and its signal values. A key's first signal value is the one sent.
    """
    rows = []
    keys: dict[float, str] = {}
    for key, (meaning, values) in meanings.items():
        for text in reversed(values):
            raw = found.raw_value(text, (*found.where, key))
            if keys.setdefault(raw, key) != key:
                raise ConfigError(f"has {text}, as does `{keys[raw]}`. Give them different values.", *found.where, key)
            rows.append(found.field(FieldKind.CHOICE, slot, raw=raw, meaning=meaning))
    return [{"kind": FieldKind.DEFAULT, "slot": slot, "meaning": default}, *rows]


def _require_values(found: SignalRef, keys: Config, *names: str) -> None:
    for name in names:
        if not getattr(keys, name):
            raise ConfigError("is empty. Give a raw value, or a name from the DBC's value table.", *found.where, name)


def map_command(layout: Layout, command: CommandConfig, torque_constant: float | None) -> None:
    """Add the command signals to the layout."""
    find = layout.catalogue.find
    for name, unit in (SETPOINT | DRIVE_LIMITS | dict.fromkeys(_IN_AMPERES, "A")).items():
        if not (keys := getattr(command, name)):
            continue
        found, quantity = find(keys.signal, "command", name), _IN_AMPERES.get(name, name)
        factor = found.measure(keys, unit).value
        if quantity != name and getattr(command, quantity):
            raise ConfigError(f"is given, and so is `{quantity}`. Delete one.", *found.where)
        if keys.wraps:
            raise ConfigError("applies only to feedback. Delete it.", *found.where, "wraps")
        factor *= torque_constant if torque_constant and quantity != name else 1
        layout.add(found, True, found.number(FieldKind.NUMBER, Slot[quantity.upper()], factor, bounded=True))
    if command.mode:
        found = find(command.mode.signal, "command", "mode")
        if not command.listed_modes:
            example = f"{{signal: {found}, torque: 1, velocity: 2}}"
            raise ConfigError(f"names no modes. Give the value for each, as in {example}.", *found.where)
        meanings = {mode.name.lower(): (int(mode), values) for mode, values in command.listed_modes.items()}
        layout.add(found, True, *_choices(found, Slot.MODE, Mode.NONE, meanings | {"off": (0, command.mode.off)}))
    for slot, switch in ((Slot.ENABLE, command.enable), (Slot.CLEAR, command.clear)):
        where = ("command", slot.name.lower())
        if switch and slot == Slot.CLEAR and "." not in switch.signal:
            use = layout.use(layout.catalogue.message(switch.signal, where), True, where)
            if use.signals:
                raise ConfigError(f"is {switch.signal}, which carries commands too. Name one of its signals.", *where)
            use.always.append({"kind": FieldKind.DEFAULT, "slot": slot, "meaning": 1})
        elif switch:
            found = find(switch.signal, *where)
            _require_values(found, switch, "on", "off")
            layout.add(found, True, *_choices(found, slot, 0, {"on": (1, switch.on), "off": (0, switch.off)}))


def map_feedback(layout: Layout, feedback: FeedbackConfig) -> dict[int, str]:
    """Add the feedback signals to the layout, and return the names of the error codes."""
    find, names = layout.catalogue.find, {}
    for name, unit in MEASURED.items():
        if keys := getattr(feedback, name):
            found, slot = find(keys.signal, "feedback", name), Slot[f"MEASURED_{name.upper()}"]
            layout.add(found, False, found.number(FieldKind.NUMBER, slot, found.measure(keys, unit).value, keys.wraps))
    if state := feedback.state:
        found = find(state.signal, "feedback", "state")
        _require_values(found, state, "enabled", "idle")
        meanings = {"enabled": (int(State.ENABLED), state.enabled), "idle": (int(State.IDLE), state.idle)}
        layout.add(found, False, *_choices(found, Slot.STATE, State.BUSY, meanings))
    if feedback.error:
        found = find(feedback.error.signal, "feedback", "error")
        layout.add(found, False, *_error_fields(found, feedback.error))
        names = {raw % 2**ERROR_BITS: name for raw, name in found.names.items()}
    flags = [find(name, "feedback", "error_flags", index) for index, name in enumerate(feedback.error_flags)]
    watchdog = [(0, find(feedback.watchdog_flag, "feedback", "watchdog_flag"))] if feedback.watchdog_flag else []
    for bit, found in (*watchdog, *enumerate(flags, 1)):
        if bit and str(found) == feedback.watchdog_flag:
            raise ConfigError("is also `watchdog_flag`. Delete it here.", *found.where)
        layout.add(found, False, found.field(FieldKind.FLAG, Slot.FLAGS, meaning=bit))
        names[1 << (ERROR_BITS + bit)] = found.signal.name
    return names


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
    named = next((raw for raw in found.names if raw not in taken), None)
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
    sent = [page for page in pages if page.row["to_drive"] and page.row["is_sent"]]
    setpoint_pages = [page for page in sent if page.slots & SETPOINTS]
    if not setpoint_pages:
        raise ConfigError("has no setpoint. Map `torque`, `current`, `velocity` or `position`.", "command")
    modes = _modes_by_signal(setpoint_pages, command) if command.mode else _modes_by_message(setpoint_pages)
    clear_message = command.clear.signal if command.clear else None
    for page in sent:
        if not page.slots & SETPOINTS and page.name != clear_message:
            page.row["modes"] = bit_mask(set(Mode))
    controls = {slot for page in sent if page.row.get("modes") for slot in page.slots - SETPOINTS}
    for mode in (*modes, Mode.NONE):
        carried = {slot for page in sent if page.is_sent_in(mode) for slot in page.slots}
        for slot in controls - carried:
            problem = f"is in a message that is not sent in {(mode or neutral_mode(modes)).name.lower()} mode"
            raise ConfigError(f"{problem}. Map the setpoints of one message only.", "command", Slot(slot).name.lower())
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
