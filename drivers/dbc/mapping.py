"""Which of a DBC's signals mean what to a drive: the keys under `command:` and `feedback:`."""

from itertools import count
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from twinrig.config.fields import Config
from twinrig.drivers.dbc.catalogue import Found, Row
from twinrig.drivers.dbc.codec import ERROR_BITS, Slot
from twinrig.drivers.dbc.config import Number, Values, from_name
from twinrig.drivers.dbc.layout import Layout
from twinrig.drivers.dbc.packing import Kind
from twinrig.loop.axis import DRIVE_LIMITS, MEASURED, SETPOINT, ErrorKind, Mode, State
from twinrig.util.errors import ConfigError

_MAX_FLAGS = 19  # with the error signal and the watchdog's flag, all that a float holds
_IN_AMPERES = {"current": "torque", "current_limit": "torque_limit"}


class SwitchConfig(Config):
    signal: str
    on: Values = ["1"]
    off: Values = ["0"]


class ModeConfig(Config):
    signal: str
    off: Values = []
    torque: Values = []
    velocity: Values = []
    position: Values = []
    impedance: Values = []


class StateConfig(Config):
    signal: str
    enabled: Values = ["1"]
    idle: Values = ["0"]


class ErrorConfig(Config):
    signal: str
    none: Values = ["0"]
    watchdog: Values = []


def _or_name(keys: Any) -> BeforeValidator:
    return BeforeValidator(from_name, json_schema_input_type=keys | str)


class Command(Config):
    position: Number | None = None
    velocity: Number | None = None
    torque: Number | None = None
    current: Number | None = None
    kp: Number | None = None
    kd: Number | None = None
    torque_limit: Number | None = None
    current_limit: Number | None = None
    velocity_limit: Number | None = None
    mode: Annotated[ModeConfig, _or_name(ModeConfig)] | None = None
    enable: Annotated[SwitchConfig, _or_name(SwitchConfig)] | None = None
    clear: Annotated[SwitchConfig, _or_name(SwitchConfig)] | None = None  # or the name of a whole message

    @property
    def has_switch(self) -> bool:
        """Whether the drive can be told to make no torque, other than by asking it for none."""
        return bool(self.enable or (self.mode and self.mode.off))

    @property
    def listed_modes(self) -> dict[Mode, list[str]]:
        listed = {mode: getattr(self.mode, mode.name.lower(), []) for mode in Mode}
        return {mode: values for mode, values in listed.items() if values}


class Feedback(Config):
    velocity: Number
    position: Number | None = None
    torque: Number | None = None
    current: Number | None = None
    temperature: Number | None = None
    bus_voltage: Number | None = None
    state: Annotated[StateConfig, _or_name(StateConfig)] | None = None
    error: Annotated[ErrorConfig, _or_name(ErrorConfig)] | None = None
    error_flags: Annotated[list[str], Field(max_length=_MAX_FLAGS)] = []
    watchdog_flag: str | None = None


def _choices(found: Found, slot: Slot, otherwise: int, meanings: dict[str, tuple[int, list[str]]]) -> list[Row]:
    """`meanings` gives, for each key, what it means and its values. A key's first value is the one that is sent."""
    rows = []
    keys: dict[float, str] = {}
    for key, (meaning, values) in meanings.items():
        for text in reversed(values):
            raw = found.raw_value(text, (*found.where, key))
            if keys.setdefault(raw, key) != key:
                raise ConfigError(f"has {text}, as does `{keys[raw]}`. Give each its own values.", *found.where, key)
            rows.append(found.field(Kind.CHOICE, slot, raw=raw, meaning=meaning))
    return [{"kind": Kind.DEFAULT, "slot": slot, "meaning": otherwise}, *rows]


def _need_values(found: Found, keys: Config, *names: str) -> None:
    for name in names:
        if not getattr(keys, name):
            raise ConfigError("is empty. Give a value, or its name in the DBC.", *found.where, name)


def map_command(layout: Layout, command: Command, torque_constant: float | None) -> None:
    find = layout.catalogue.find
    for name, unit in (SETPOINT | DRIVE_LIMITS | dict.fromkeys(_IN_AMPERES, "A")).items():
        if not (keys := getattr(command, name)):
            continue
        found, meant = find(keys.signal, "command", name), _IN_AMPERES.get(name, name)
        factor = found.measure(keys, unit).value
        if meant != name and getattr(command, meant):
            raise ConfigError(f"is given, and so is `{meant}`. Delete one.", *found.where)
        if keys.wraps:
            raise ConfigError("applies only to feedback. Delete it.", *found.where, "wraps")
        factor *= torque_constant if torque_constant and meant != name else 1
        layout.add(found, True, found.number(Kind.NUMBER, Slot[meant.upper()], factor, bounded=True))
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
            use.always.append({"kind": Kind.DEFAULT, "slot": slot, "meaning": 1})
        elif switch:
            found = find(switch.signal, *where)
            _need_values(found, switch, "on", "off")
            layout.add(found, True, *_choices(found, slot, 0, {"on": (1, switch.on), "off": (0, switch.off)}))


def map_feedback(layout: Layout, feedback: Feedback) -> dict[int, str]:
    """Returns the names of error codes."""
    find, names = layout.catalogue.find, {}
    for name, unit in MEASURED.items():
        if keys := getattr(feedback, name):
            found, slot = find(keys.signal, "feedback", name), Slot[f"MEASURED_{name.upper()}"]
            layout.add(found, False, found.number(Kind.NUMBER, slot, found.measure(keys, unit).value, keys.wraps))
    if state := feedback.state:
        found = find(state.signal, "feedback", "state")
        _need_values(found, state, "enabled", "idle")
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
        layout.add(found, False, found.field(Kind.FLAG, Slot.FLAGS, meaning=bit))
        names[1 << (ERROR_BITS + bit)] = found.signal.name
    return names


def _error_fields(found: Found, error: ErrorConfig) -> list[Row]:
    if found.signal.is_float or found.signal.length > ERROR_BITS:
        raise ConfigError(f"is {found}; it must be an integer of up to {ERROR_BITS} bits.", *found.where)
    _need_values(found, error, "none")
    meanings = {"none": (int(ErrorKind.NONE), error.none), "watchdog": (int(ErrorKind.WATCHDOG), error.watchdog)}
    rows = _choices(found, Slot.CAUSE, ErrorKind.FAULT, meanings)
    if not error.watchdog:  # the emulator then times out with no error; in unpacking, the later row for `none` wins
        rows.insert(1, rows[-1] | {"meaning": ErrorKind.WATCHDOG})
    # Any other code is a fault. One of them is listed, for the emulator to report.
    taken = {row.get("raw") for row in rows}
    named = next((raw for raw in found.names if raw not in taken), None)
    fault = next(raw for raw in count() if raw not in taken) if named is None else named
    rows.append(found.field(Kind.CHOICE, Slot.CAUSE, raw=fault, meaning=ErrorKind.FAULT))
    return [*rows, found.field(Kind.READ_ONLY, Slot.ERROR)]
