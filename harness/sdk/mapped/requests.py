"""The messages that ask a mapped drive for something: polls, its identity, and its parameters."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from twinrig.loop.io.frames import Flag
from twinrig.sdk.mapped.keys import DriveMapping, ParameterAccess, ParameterConfig, ParameterMessage
from twinrig.sdk.mapped.slots import FIRST_IDENTITY, PARAMETER_INDEX, PARAMETER_VALUE
from twinrig.sdk.messages.bits import Coding
from twinrig.sdk.messages.catalogue import Catalogue, SignalRef, hint
from twinrig.sdk.messages.packing import FieldKind, Purpose
from twinrig.sdk.messages.pages import MAX_MASK_BITS, MuxedMessage, PageBuilder, bit_mask
from twinrig.sdk.registers import Register
from twinrig.util.errors import ConfigError, ErrorCollector, KeyPath

_FORMATS = {"uint8": "<B", "uint16": "<H", "uint32": "<I", "int8": "<b", "int16": "<h", "int32": "<i", "float32": "<f"}
_PURPOSES = {"read": Purpose.READ_PARAMETER, "write": Purpose.WRITE_PARAMETER, "reply": Purpose.PARAMETER_REPLY}


def identity_sources(mapping: DriveMapping) -> Iterator[tuple[int, str, KeyPath]]:
    """Yield the number, the signal or parameter, and the key of each part. The serial number is number 0."""
    if mapping.identity.serial_number:
        yield 0, mapping.identity.serial_number, ("identity", "serial_number")
    for index, name in enumerate(mapping.identity.firmware):
        yield 1 + index, name, ("identity", "firmware", index)


def add_requests(builder: PageBuilder, mapping: DriveMapping, errors: ErrorCollector) -> None:
    """Register the polls and the identity. Call this after the commands and the feedback."""
    catalogue = builder.catalogue
    requests = {("polling", index, "request"): poll.request for index, poll in enumerate(mapping.polling)}
    where: KeyPath
    for where, name in [*requests.items(), (("identity", "request"), mapping.identity.request)]:
        with errors:
            if name and builder.has(name):
                cause = "A request must have no effect on the drive, since it is also sent when the rig is not armed"
                raise ConfigError(f"is {name}, which is already in use. {cause}.", *where)
            if name:
                builder.use(catalogue.message(name, where), True, where)
    for index, poll in enumerate(mapping.polling):
        for name in poll.reply:
            with errors:
                builder.use(catalogue.message(name, ("polling", index, "reply")), False, ("polling", index, "reply"))
        if not poll.request and not (catalogue.is_can and len(poll.reply) == 1):
            errors.add(
                "is missing. Only a single CAN message can be polled with a remote frame.", "polling", index, "request"
            )
    for number, name, where in identity_sources(mapping):
        with errors:
            if "." in name:
                found = catalogue.find(name, *where)
                builder.add(found, False, found.field(FieldKind.WRITE_ONLY, FIRST_IDENTITY + number))
            elif name not in mapping.parameters:
                raise ConfigError(
                    f"is {name}, which is neither Message.Signal nor a parameter. {hint(name, mapping.parameters)}",
                    *where,
                )


def link_requests(pages: list[MuxedMessage], mapping: DriveMapping) -> None:
    """Give each request its replies, and its period, where 0 is the axis's. A remote frame gets a page of its own."""
    cyclic = {name for poll in mapping.polling for name in poll.reply}
    identifying = {name.partition(".")[0] for _, name, _ in identity_sources(mapping) if "." in name}
    polls = [(poll.request, poll.reply, poll.every or 0.0) for poll in mapping.polling]
    polls += [(mapping.identity.request, list(identifying), math.inf)] * bool(mapping.identity.request)
    for request, names, period_s in polls:
        replies = {index for index, page in enumerate(pages) if page.name in names and not page.row["to_drive"]}
        if max(replies, default=0) >= MAX_MASK_BITS:
            raise ConfigError(f"needs a mapping of at most {MAX_MASK_BITS} messages and multiplexed pages.", "polling")
        for page in (pages[index] for index in replies):
            if math.isfinite(period_s) or not (page.slots or page.name in cyclic):
                page.row |= {"purpose": Purpose.REPLY, "period_s": period_s}
        if not request:
            first = pages[min(replies)]
            remote = {key: first.row[key] for key in ("id", "id_mask")} | {"flags": first.blank.flags | Flag.REMOTE}
            pages.append(MuxedMessage(first.name, remote | {"length": 0, "to_drive": True, "is_sent": True}, []))
        page = next(page for page in pages if page.name == request and page.row["is_sent"]) if request else pages[-1]
        answered_by = bit_mask({index for index in replies if pages[index].row["is_sent"]})
        page.row |= {"purpose": Purpose.REQUEST, "period_s": period_s, "replies": answered_by}


def parameter_messages(mapping: DriveMapping) -> set[str]:
    """Return the names of the messages under `parameter_access`."""
    return {keys.index.partition(".")[0] for keys in _messages_of(mapping.parameter_access).values()}


def _messages_of(access: ParameterAccess | None) -> dict[str, ParameterMessage]:
    return {key: keys for key in _PURPOSES if (keys := getattr(access, key, None))}


def parameter_pages(catalogue: Catalogue, mapping: DriveMapping, others: Sequence[MuxedMessage]) -> list[MuxedMessage]:
    """Return the pages that read and write a parameter, and that answer. Their values are unsigned raw bits."""
    errors, pages = ErrorCollector(), list[MuxedMessage]()
    counters = {page.name: int(page.row["counter_slot"]) for page in others if page.row.get("counter_bits")}
    for key, keys in _messages_of(mapping.parameter_access).items():
        with errors:
            where, builder = ("parameter_access", key), PageBuilder(catalogue, partial=True)
            index = catalogue.find(keys.index, *where, "index")
            name = index.message.name
            if any(page.name == name for page in others):
                raise ConfigError(
                    f"is in {name}, which is already in use. Parameters need their own messages.", *index.where
                )
            builder.add(index, key != "reply", index.field(FieldKind.NUMBER, PARAMETER_INDEX))
            if key != "read":
                value = _value_signal(catalogue, keys, where)
                bits = {"coding": Coding.UNSIGNED, "low": 0, "high": 2**value.signal.length - 1}
                builder.add(value, key != "reply", value.field(FieldKind.NUMBER, PARAMETER_VALUE, **bits))
            builder.fix(keys.set, *where, "set")
            builder.fix(
                {signal: text for signal, text in mapping.fixed.items() if signal.startswith(f"{name}.")}, "fixed"
            )
            page = builder.pages(counters.setdefault(name, len(counters)))[0]
            pages.append(dataclasses.replace(page, row=page.row | {"purpose": _PURPOSES[key]}))
    if mapping.parameters and not mapping.parameter_access:
        errors.add("is missing, and `parameters` needs it. Name the messages that read them.", "parameter_access")
    errors.raise_all()
    _check_read_is_no_write(pages)
    return pages


def _check_read_is_no_write(pages: Sequence[MuxedMessage]) -> None:
    def marks(page: MuxedMessage) -> tuple[object, ...]:
        return page.name, [row for row in page.fields if row["kind"] == FieldKind.MATCH]

    if len(pages) == len(_PURPOSES) and marks(pages[0]) == marks(pages[1]):
        fix = "Give each the value of its operation under `set`."
        raise ConfigError(f"cannot be told from a write, and could write 0. {fix}", "parameter_access", "read")


def _value_signal(catalogue: Catalogue, keys: ParameterMessage, where: KeyPath) -> SignalRef:
    if not keys.value:
        raise ConfigError("is missing. Name the signal that carries the parameter's value.", *where, "value")
    value = catalogue.find(keys.value, *where, "value")
    if value.message.name != keys.index.partition(".")[0] or value.signal.length not in (8, 16, 32):
        raise ConfigError(f"is {value}; it must have 8, 16 or 32 bits, and be in the message of `index`.", *value.where)
    return value


def registers_of(catalogue: Catalogue, mapping: DriveMapping) -> Mapping[str, Register]:
    """Return the mapping's parameters as registers. Raises ConfigError."""
    if not (access := mapping.parameter_access):
        return {}
    errors, registers = ErrorCollector(), {}
    for name, keys in mapping.parameters.items():
        with errors:
            registers[name] = _register_of(catalogue, access, keys, ("parameters", name))
    for name in [name for name, keys in mapping.parameters.items() if keys.watchdog_unit][1:]:
        errors.add("is also given for another parameter. Keep one.", "parameters", name, "watchdog_unit")
    errors.raise_all()
    return registers


def _register_of(catalogue: Catalogue, access: ParameterAccess, keys: ParameterConfig, where: KeyPath) -> Register:
    signal = _value_signal(catalogue, access.reply, ("parameter_access", "reply")).signal
    own_type = {Coding.UNSIGNED: "uint", Coding.SIGNED: "int", Coding.FLOAT: "float"}[signal.coding] + str(
        signal.length
    )
    register = Register(keys.index, _FORMATS[keys.type or own_type], keys.writable and not keys.watchdog_unit)
    for message in _messages_of(access).values():  # a larger index would be cut to that of another parameter
        catalogue.find(message.index).raw_value(str(keys.index), (*where, "index"))
        if message.value and 8 * register.size > catalogue.find(message.value).signal.length:
            raise ConfigError(
                f"is {keys.type or own_type}, which does not fit {message.value}. Correct it.", *where, "type"
            )
    if keys.writable and not access.write:
        raise ConfigError("needs `parameter_access.write`. Add that, or delete this.", *where, "writable")
    try:
        register.pack(keys.emulated)
    except ValueError:
        raise ConfigError(f"is {keys.emulated}, which does not fit its type.", *where, "emulated") from None
    return register


def watchdog_count(register: Register, unit_s: float, watchdog_s: float) -> float:
    """Return the value of the watchdog's parameter for that time-out. Raises ConfigError if it has none."""
    count = watchdog_s / unit_s if register.format == _FORMATS["float32"] else int(watchdog_s / unit_s + 1e-9)
    with contextlib.suppress(ValueError):
        if register.pack(str(count)) and (count or not watchdog_s):
            return count
    raise ConfigError(
        "does not fit the watchdog's parameter. Correct it, or that parameter's type or unit.", "watchdog"
    )
