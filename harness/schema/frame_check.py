"""The schema of a check on frames. Names are resolved to ids and bits, so a run is judged without the DBC file."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, PrivateAttr, WithJsonSchema, model_validator

from twinrig.config.document import suggest
from twinrig.config.fields import Config, Duration, ExistingFile, Integer, Time
from twinrig.config.units import show
from twinrig.formats.dbc import read_dbc
from twinrig.record.plan import PlannedFrameCheck
from twinrig.sdk.checksum import Checksum
from twinrig.util.errors import ConfigError

if TYPE_CHECKING:
    from cantools.database import Message, Signal

MAX_ID = 2**29 - 1
Side = Literal["controller", "drive"]
_KEYS_BY_RULE = {
    "period": (),
    "jitter": (),
    "latency": ("reply",),
    "counter": ("modulus", "tolerate"),
    "checksum": ("tolerate",),
}
_DBC_BITS = re.compile(r"(\d+)\|(\d+)@([01])\+?")
_MAX_FIELD_BITS, _MAX_FRAME_BITS = 32, 512


def _read_message(given: object) -> int | str:
    text = str(given)
    if re.fullmatch(r"0[xX][0-9a-fA-F]+|0|[1-9]\d*", text) and int(text, 0) <= MAX_ID:
        return int(text, 0)
    if not isinstance(given, str) or not re.fullmatch(r"[A-Za-z_]\w*", text):
        raise ConfigError(f"is {text}; it must be an id up to {MAX_ID:#x}, such as 0x6D, or a message's name in a DBC.")
    return text


MessageName = Annotated[int | str, PlainValidator(_read_message), WithJsonSchema({"type": ["integer", "string"]})]


def _bit_positions(start: int, length: int, is_little_endian: bool) -> list[int]:
    """Return a signal's bits from the least significant up, each as 8 * byte + bit."""
    if is_little_endian:
        return list(range(start, start + length))
    return [((start ^ 7) + index) ^ 7 for index in reversed(range(length))]


class FrameCheck(Config):
    """A rule on the period, jitter, reply latency, rolling counter or checksum of one message."""

    message: MessageName = Field(description="The message to check: an id such as `0x6D`, or a name in `file`.")
    file: ExistingFile | None = Field(
        default=None, description="The DBC file that defines the names of messages and signals."
    )
    period: tuple[Time, Duration] | None = Field(
        default=None, description="The `[SHORTEST, LONGEST]` interval allowed between two frames."
    )
    jitter: Duration | None = Field(default=None, description="How far each interval may be from the mean interval.")
    latency: Duration | None = Field(
        default=None, description="The time within which each frame must be followed by a `reply`."
    )
    counter: str | None = Field(
        default=None, description="The rolling counter, as a signal's name or as bits in DBC notation such as `52|4@1`."
    )
    checksum: Checksum | None = Field(default=None, description="The checksum that must be correct in each frame.")
    reply: MessageName | None = Field(
        default=None, description="With `latency`: the reply's id, or its name in `file`."
    )
    modulus: Annotated[Integer, Field(ge=2)] | None = Field(
        default=None,
        description="With `counter`: the value at which it wraps to 0; by default, from the DBC or its bits.",
    )
    tolerate: Annotated[Integer, Field(ge=0)] | None = Field(
        default=None, description="With `counter` or `checksum`: how many frames may be wrong; 0 by default."
    )
    axis: str | None = Field(
        default=None, description="The axis whose bus carries the message, needed only if the scenario uses several."
    )
    side: Side | None = Field(
        default=None, description="The link to check; `controller` is the default for a served or gateway axis."
    )
    direction: Literal["command", "feedback"] | None = Field(
        default=None, description="The frames' direction, needed only if the id is used in both."
    )
    extended: bool | None = Field(
        default=None, description="Whether the id has 29 bits, needed only if it is used in both formats."
    )
    remote: bool = Field(
        default=False, description="Whether the message is a remote frame; otherwise remote frames are ignored."
    )

    _planned: PlannedFrameCheck = PrivateAttr()

    @property
    def rule(self) -> str:
        chosen = [rule for rule in _KEYS_BY_RULE if getattr(self, rule) is not None]
        if len(chosen) != 1:
            raise ConfigError(f"needs exactly one of {', '.join(_KEYS_BY_RULE)}. Write a check for each.")
        return chosen[0]

    @property
    def description(self) -> str:
        message, reply = self._planned.message.label, self._planned.reply
        if self.period:
            return f"{message} is sent every {' to '.join(map(in_ms, self.period))}"
        if self.jitter:
            return f"{message} stays within {in_ms(self.jitter)} of its mean period"
        if self.latency and reply:
            return f"{message} is answered by {reply.label} within {in_ms(self.latency)}"
        return f"{message} has a correct {self.rule}"

    def planned(self) -> PlannedFrameCheck:
        """Return the check as a run folder stores it."""
        return self._planned

    def check_axis(self, axes: list[str]) -> None:
        """Raise ConfigError unless the check identifies one axis, whose bus carries the message."""
        if self.axis is None and len(axes) != 1:
            fix = f"Name one of {', '.join(axes)}." if axes else "Name the axis whose bus carries the message."
            raise ConfigError(f"is missing, and the scenario uses {len(axes)} axes. {fix}", "frames", "axis")
        if self.axis is not None and self.axis not in axes:
            raise ConfigError(f"is {self.axis}, which is not an axis. {suggest(self.axis, axes)}", "frames", "axis")

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        rule = self.rule
        for key in ("reply", "modulus", "tolerate"):
            if getattr(self, key) is not None and key not in _KEYS_BY_RULE[rule]:
                raise ConfigError(f"cannot be used with {rule}. Delete it.", key)
        if self.period and self.period[0] >= self.period[1]:
            raise ConfigError("must be [shortest, longest], such as [9 ms, 11 ms].", "period")
        messages = read_dbc(self.file).messages if self.file else []
        message, definition = self._resolve_message("message", messages)
        planned: dict[str, Any] = {"rule": rule, "message": message | {"remote": self.remote}}
        planned |= {"axis": self.axis, "side": self.side, "direction": self.direction}
        if self.latency:
            if self.reply is None:
                raise ConfigError("is missing, and latency needs it. Add the reply's id or name.", "reply")
            planned["reply"] = self._resolve_message("reply", messages)[0] | {"remote": False}
            if planned["reply"]["id"] == message["id"] and not self.remote:
                planned["direction"] = self.direction or "command"  # request and reply differ only in direction
        if self.counter is not None:
            planned |= self._plan_counter(self.counter, definition)
        elif self.checksum:
            planned |= self._plan_checksum(self.checksum, definition)
        else:
            planned["limits_s"] = self.period or (0.0, self.jitter or self.latency)
        self._planned = PlannedFrameCheck.of(**planned)
        return self

    def _resolve_message(self, key: str, messages: list["Message"]) -> tuple[dict[str, object], "Message | None"]:
        """Return the fields that identify the message which a key names, and its DBC definition if there is one."""
        given = getattr(self, key)
        found = next((message for message in messages if given in (message.name, message.frame_id)), None)
        if isinstance(given, int):
            return {"id": given, "extended": self.extended, "label": f"{given:#x}"}, found
        if not self.file:
            raise ConfigError(f"is {given}, a name. Add `file:` with its DBC, or give an id such as 0x6D.", key)
        if not found:
            names = [message.name for message in messages]
            raise ConfigError(f"is {given}, which is not in {self.file.name}. {suggest(given, names)}", key)
        label = f"{given} ({found.frame_id:#x})"
        return {"id": found.frame_id, "extended": found.is_extended_frame, "label": label}, found

    def _resolve_bits(self, text: str, message: "Message | None", *where: str) -> tuple[list[int], "Signal | None"]:
        """Return the bits of a signal given by name or as `52|4@1`, and its DBC definition if it has one."""
        signal = None
        if match := _DBC_BITS.fullmatch(text):
            start, length, is_little_endian = int(match[1]), int(match[2]), match[3] == "1"
        elif message is None:
            fix = "Add a `file:` that has it, or write its bits as a DBC does, such as 52|4@1."
            raise ConfigError(f"is {text}, but no DBC describes the message. {fix}", *where)
        else:
            signals = {signal.name: signal for signal in message.signals}
            if not (signal := signals.get(text.removeprefix(f"{message.name}."))):
                raise ConfigError(f"is {text}, but {message.name} has no such signal. {suggest(text, signals)}", *where)
            if signal.multiplexer_ids:
                raise ConfigError(f"is {text}, which is multiplexed. Name a signal that is in every frame.", *where)
            start, length, is_little_endian = signal.start, signal.length, signal.byte_order == "little_endian"
        bits = _bit_positions(start, length, is_little_endian) if 1 <= length <= _MAX_FIELD_BITS else []
        if not bits or max(bits) >= _MAX_FRAME_BITS:
            raise ConfigError(f"is {text}; it must have 1 to {_MAX_FIELD_BITS} bits, all inside a frame.", *where)
        return bits, signal

    def _plan_counter(self, text: str, message: "Message | None") -> dict[str, object]:
        bits, signal = self._resolve_bits(text, message, "counter")
        modulus = 2 ** len(bits)
        if (self.modulus or 0) > modulus:
            raise ConfigError(
                f"is {self.modulus}, but {len(bits)} bits have only {modulus} values. Lower it.", "modulus"
            )
        if signal and signal.maximum and (signal.scale, signal.offset) == (1, 0):
            modulus = min(modulus, int(signal.maximum) + 1)
        return {"bits": bits, "modulus": self.modulus or modulus, "tolerate": self.tolerate or 0}

    def _plan_checksum(self, checksum: Checksum, message: "Message | None") -> dict[str, object]:
        bits, _ = self._resolve_bits(checksum.signal, message, "checksum", "signal")
        if checksum.kind == "crc8" and checksum.polynomial is None:
            raise ConfigError(
                "is missing. A DBC does not give it, so see the device's manual.", "checksum", "polynomial"
            )
        if checksum.kind != "crc8" and (checksum.polynomial is not None or checksum.reflected):
            fix = "which takes no `polynomial` or `reflected`. Delete them."
            raise ConfigError(f"is {checksum.kind}, {fix}", "checksum", "kind")
        if checksum.kind == "crc8" and len(bits) != 8:
            raise ConfigError(f"is crc8, but {checksum.signal} has {len(bits)} bits. Correct one.", "checksum", "kind")
        return {"bits": bits, "checksum": checksum.model_dump(exclude={"signal"}), "tolerate": self.tolerate or 0}


def in_ms(time_s: float) -> str:
    return show(1e3 * time_s, "ms")
