"""The keys of a check on frames. They are resolved to ids and bits, so that a run is judged with no DBC file."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, PrivateAttr, WithJsonSchema, model_validator

from twinrig.config.document import suggest
from twinrig.config.fields import Config, Duration, ExistingFile, Integer, Time
from twinrig.config.units import show
from twinrig.formats.dbc import read_dbc
from twinrig.record.plan import PlannedFrameCheck
from twinrig.sdk.checksum import Checksum
from twinrig.util.errors import ConfigError

MAX_ID = 2**29 - 1
Side = Literal["controller", "drive"]
_RULES = {
    "period": (),
    "jitter": (),
    "latency": ("reply",),
    "counter": ("modulus", "tolerate"),
    "checksum": ("tolerate",),
}
_BITS = re.compile(r"(\d+)\|(\d+)@([01])\+?")
_MAX_FIELD_BITS, _MAX_FRAME_BITS = 32, 512


def _read_message(given: Any) -> int | str:
    text = str(given)
    if re.fullmatch(r"0[xX][0-9a-fA-F]+|0|[1-9]\d*", text) and int(text, 0) <= MAX_ID:
        return int(text, 0)
    if not isinstance(given, str) or not re.fullmatch(r"[A-Za-z_]\w*", text):
        raise ConfigError(f"is {text}; it must be an id up to {MAX_ID:#x}, such as 0x6D, or a message's name in a DBC.")
    return text


MessageName = Annotated[int | str, PlainValidator(_read_message), WithJsonSchema({"type": ["integer", "string"]})]


def _places(start: int, length: int, is_little_endian: bool) -> list[int]:
    """A signal's bits from the least significant up, each as 8 * byte + bit."""
    if is_little_endian:
        return list(range(start, start + length))
    return [((start ^ 7) + index) ^ 7 for index in reversed(range(length))]


class FrameCheck(Config):
    message: MessageName
    file: ExistingFile | None = None
    period: tuple[Time, Duration] | None = None
    jitter: Duration | None = None
    latency: Duration | None = None
    counter: str | None = None
    checksum: Checksum | None = None
    reply: MessageName | None = None
    modulus: Annotated[Integer, Field(ge=2)] | None = None
    tolerate: Annotated[Integer, Field(ge=0)] | None = None  # how many frames may be wrong
    axis: str | None = None
    side: Side | None = None
    direction: Literal["command", "feedback"] | None = None
    extended: bool | None = None
    remote: bool = False

    _planned: PlannedFrameCheck = PrivateAttr()

    @property
    def rule(self) -> str:
        chosen = [rule for rule in _RULES if getattr(self, rule) is not None]
        if len(chosen) != 1:
            raise ConfigError(f"needs exactly one of {', '.join(_RULES)}. Write a check for each.")
        return chosen[0]

    @property
    def description(self) -> str:
        message, reply = self._planned.message.label, self._planned.reply
        if self.period:
            return f"{message} comes every {' to '.join(map(in_ms, self.period))}"
        if self.jitter:
            return f"{message} keeps within {in_ms(self.jitter)} of its mean period"
        if self.latency and reply:
            return f"{message} is answered by {reply.label} within {in_ms(self.latency)}"
        return f"{message} has the right {self.rule}"

    def planned(self) -> PlannedFrameCheck:
        return self._planned

    def check_axis(self, axes: list[str]) -> None:
        """Raises Problem unless it is clear whose bus is meant."""
        if self.axis is None and len(axes) != 1:
            fix = f"Name one of {', '.join(axes)}." if axes else "Name the axis whose bus carries the message."
            raise ConfigError(f"is missing, and the scenario uses {len(axes)} axes. {fix}", "frames", "axis")
        if self.axis is not None and self.axis not in axes:
            raise ConfigError(f"is {self.axis}, which is not an axis. {suggest(self.axis, axes)}", "frames", "axis")

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        rule = self.rule
        for key in ("reply", "modulus", "tolerate"):
            if getattr(self, key) is not None and key not in _RULES[rule]:
                raise ConfigError(f"does not go with {rule}. Delete it.", key)
        if self.period and self.period[0] >= self.period[1]:
            raise ConfigError("must be [shortest, longest], such as [9 ms, 11 ms].", "period")
        messages = read_dbc(self.file).messages if self.file else []
        message, described = self._find("message", messages)
        planned: dict[str, Any] = {"rule": rule, "message": message | {"remote": self.remote}}
        planned |= {"axis": self.axis, "side": self.side, "direction": self.direction}
        if self.latency:
            if self.reply is None:
                raise ConfigError("is missing, and latency needs it. Add the message that answers.", "reply")
            planned["reply"] = self._find("reply", messages)[0] | {"remote": False}
            if planned["reply"]["id"] == message["id"] and not self.remote:
                planned["direction"] = self.direction or "command"  # nothing else tells the two apart
        if self.counter is not None:
            planned |= self._plan_counter(self.counter, described)
        elif self.checksum:
            planned |= self._plan_checksum(self.checksum, described)
        else:
            planned["limits_s"] = self.period or (0.0, self.jitter or self.latency)
        self._planned = PlannedFrameCheck.of(**planned)
        return self

    def _find(self, key: str, messages: list[Any]) -> tuple[dict[str, Any], Any]:
        """What tells its frames from others, and its entry in the DBC if there is one."""
        given = getattr(self, key)
        found = next((message for message in messages if given in (message.name, message.frame_id)), None)
        if isinstance(given, int):
            return {"id": given, "extended": self.extended, "label": f"{given:#x}"}, found
        if not self.file:
            raise ConfigError(f"is {given}, a name. Add `file:` with its DBC, or give an id such as 0x6D.", key)
        if not found:
            names = [message.name for message in messages]
            raise ConfigError(f"is {given}, which {self.file.name} lacks. {suggest(given, names)}", key)
        label = f"{given} ({found.frame_id:#x})"
        return {"id": found.frame_id, "extended": found.is_extended_frame, "label": label}, found

    def _field(self, text: str, message: Any, *where: str) -> tuple[list[int], Any]:
        signal = None
        if written := _BITS.fullmatch(text):
            start, length, is_little_endian = int(written[1]), int(written[2]), written[3] == "1"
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
        if not 1 <= length <= _MAX_FIELD_BITS or max(_places(start, length, is_little_endian)) >= _MAX_FRAME_BITS:
            raise ConfigError(f"is {text}; it must have 1 to {_MAX_FIELD_BITS} bits, all inside a frame.", *where)
        return _places(start, length, is_little_endian), signal

    def _plan_counter(self, text: str, message: Any) -> dict[str, Any]:
        bits, signal = self._field(text, message, "counter")
        modulus = 2 ** len(bits)
        if (self.modulus or 0) > modulus:
            raise ConfigError(
                f"is {self.modulus}, but {len(bits)} bits have only {modulus} values. Lower it.", "modulus"
            )
        if signal and signal.maximum and (signal.scale, signal.offset) == (1, 0):
            modulus = min(modulus, int(signal.maximum) + 1)
        return {"bits": bits, "modulus": self.modulus or modulus, "tolerate": self.tolerate or 0}

    def _plan_checksum(self, keys: Checksum, message: Any) -> dict[str, Any]:
        bits, _ = self._field(keys.signal, message, "checksum", "signal")
        if keys.kind == "crc8" and keys.polynomial is None:
            raise ConfigError("is missing. A DBC does not say it: see the device's manual.", "checksum", "polynomial")
        if keys.kind != "crc8" and (keys.polynomial is not None or keys.reflected):
            fix = "which takes no `polynomial` or `reflected`. Delete them."
            raise ConfigError(f"is {keys.kind}, {fix}", "checksum", "kind")
        if keys.kind == "crc8" and len(bits) != 8:
            raise ConfigError(f"is crc8, but {keys.signal} has {len(bits)} bits. Correct one.", "checksum", "kind")
        return {"bits": bits, "checksum": keys.model_dump(exclude={"signal"}), "tolerate": self.tolerate or 0}


def in_ms(time_s: float) -> str:
    return show(1e3 * time_s, "ms")
