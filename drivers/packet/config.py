"""The keys that describe a binary serial protocol: the packet around every message, and each message's fields."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from twinrig.sdk import (
    MAX_FRAME_BYTES,
    Coding,
    Config,
    ConfigError,
    Duration,
    ErrorCollector,
    Identifier,
    Integer,
    Signal,
    Unit,
    parse_scale,
    respell,
)

Byte = Annotated[Integer, Field(ge=0, le=0xFF)]
HeaderPart = Literal["address", "length", "id"]
Part = Literal["sync", "address", "length", "id", "data", "checksum", "end"]
ByteOrder = Literal["little", "big"]
_TYPE = re.compile(r"(uint|int)([1-9]\d?)|(float)(32|64)")
_CODINGS = {"uint": Coding.UNSIGNED, "int": Coding.SIGNED, "float": Coding.FLOAT}


def _as_list(given: object) -> object:
    if isinstance(given, str) and re.fullmatch(r"0x([0-9a-fA-F]{2}){2,4}", given):
        each = ", ".join(f"0x{byte:02X}" for byte in bytes.fromhex(given[2:]))
        raise ConfigError(f"is {given}. List each byte in the order of the wire, as in [{each}].")
    return given if isinstance(given, list) else [given]


Bytes = Annotated[
    list[Byte], Field(max_length=4), BeforeValidator(_as_list, json_schema_input_type=list[int | str] | int | str)
]


class ChecksumConfig(Config):
    kind: Literal["crc8", "crc16", "crc32", "sum8", "sum16", "xor8"] = Field(description="The algorithm, and its bits.")
    covers: list[Part] = Field(min_length=1, description="The adjacent parts of the packet that it is computed over.")
    polynomial: Integer | None = Field(
        default=None, gt=0, description="A CRC's polynomial in its normal form, such as 0x1021."
    )
    start: Integer = Field(default=0, ge=0, description="The initial value.")
    reflected: bool = Field(default=False, description="Whether a CRC takes the least significant bit first.")
    final_xor: Integer = Field(default=0, ge=0, description="The value that the result is XORed with.")
    negated: bool = Field(default=False, description="Whether a sum is sent as its two's complement.")
    byte_order: ByteOrder | None = Field(default=None, description="The order of its bytes; by default, the packet's.")

    @property
    def bits(self) -> int:
        return int(self.kind[3:])

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        errors, is_crc = ErrorCollector(), self.kind.startswith("crc")
        if is_crc and self.polynomial is None:
            errors.add("is missing. See the device's manual.", "polynomial")
        for key in self.model_fields_set & ({"negated"} if is_crc else {"polynomial", "reflected"}):
            errors.add(f"does not apply to {self.kind}. Delete it.", key)
        for key in (key for key in ("polynomial", "start", "final_xor") if (getattr(self, key) or 0) >> self.bits):
            errors.add(f"has more than {self.bits} bits. Leave out a polynomial's highest term.", key)
        errors.raise_all()
        return self


class PacketConfig(Config):
    """A packet is its sync bytes, its header, a message's data, the checksum, and any end bytes."""

    sync: Bytes = Field(description="The one to four bytes that begin a packet.")
    reply_sync: Bytes | None = Field(default=None, description="The same for the drive's packets, if they differ.")
    header: list[HeaderPart] = Field(description="The numbers between the sync bytes and the data, in their order.")
    length_bytes: Integer = Field(default=1, ge=1, le=2, description="The size of the length.")
    id_bytes: Integer = Field(default=1, ge=1, le=2, description="The size of the message id.")
    length_counts: list[Part] = Field(default=["data"], description="The parts whose bytes the length counts.")
    checksum: ChecksumConfig = Field(description="The checksum that follows the data.")
    end: Bytes = Field(default=[], description="The bytes that follow the checksum.")
    byte_order: ByteOrder = Field(default="little", description="The byte order of all numbers.")
    half_duplex: bool = Field(
        default=False, description="Whether both directions share one pair of wires, as on RS-485."
    )

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each part in bytes, in their order. The data counts as 0."""
        header = {"address": 1, "length": self.length_bytes, "id": self.id_bytes}
        trailer = {"data": 0, "checksum": self.checksum.bits // 8, "end": len(self.end)}
        return {"sync": len(self.sync), **{part: header[part] for part in self.header}, **trailer}

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        errors, parts, covered = ErrorCollector(), list(self.sizes), list[str](self.checksum.covers)
        if not self.sync:
            errors.add(
                "is empty. Without sync bytes, the start of a packet could not be found again after noise.", "sync"
            )
        if self.reply_sync is not None and len(self.reply_sync) != len(self.sync):
            errors.add("must have as many bytes as `sync`.", "reply_sync")
        if len(set(self.header)) < len(self.header):
            errors.add("names a part twice. Keep one.", "header")
        if "data" not in self.length_counts or not set(self.length_counts) <= set(parts):
            errors.add(f"must include data, and may name only {', '.join(parts)}.", "length_counts")
        if covered != parts[: parts.index("data") + 1][-len(covered) :]:
            example = ", ".join(parts[1 : parts.index("data") + 1])
            errors.add(
                f"must list adjacent parts in their order, ending with data, as in [{example}].", "checksum", "covers"
            )
        errors.raise_all()
        return self


class FieldConfig(Config):
    type: str = Field(
        description="`uint` or `int` with any number of bits, as in `int16` or `uint1`, or `float32` or `float64`."
    )
    unit: str = Field(default="", description="The value of one count, such as `0.001 N*m` or `rpm`.")
    offset: Annotated[float, Unit("")] = Field(
        default=0.0, description="The number of counts that is added to the raw value."
    )
    values: dict[Identifier, Integer] = Field(
        default={}, description="Names for raw values, such as `{Idle: 0, Running: 1}`."
    )
    default: Integer | None = Field(default=None, description="The raw value to send if nothing is mapped to it.")

    @field_validator("values", mode="before")
    @classmethod
    def _check_names_come_first(cls, given: object) -> object:
        if isinstance(given, dict) and given and all(str(name)[:1].isdigit() for name in given):
            raise ConfigError("has each number before its name. Swap them, as in {Idle: 0, Running: 1}.")
        return given

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if not (found := _TYPE.fullmatch(self.type)) or int(found[2] or found[4]) > 64:
            raise ConfigError(f"is {self.type}. Write, for example, uint8, int16, uint1 or float32.", "type")
        try:
            parse_scale(respell(self.unit) or 1)
        except ConfigError as error:
            raise ConfigError(str(error), "unit") from None
        return self

    def as_signal(self, start: int, is_big_endian: bool) -> Signal:
        kind = self.type.rstrip("0123456789")
        names = {raw: name for name, raw in self.values.items()}
        return Signal(
            start,
            int(self.type[len(kind) :]),
            self.unit,
            _CODINGS[kind],
            is_big_endian,
            offset=self.offset,
            names=names,
            initial=self.default,
        )


def _from_type(given: object) -> object:
    return {"type": given} if isinstance(given, str) else given


class MessageConfig(Config):
    id: Integer = Field(default=0, ge=0, le=0xFFFF, description="The number in the packet's header.")
    period: Duration | None = Field(
        default=None, description="The time between the drive's packets, if it sends them by itself."
    )
    fields: dict[
        Identifier, Annotated[FieldConfig, BeforeValidator(_from_type, json_schema_input_type=FieldConfig | str)]
    ] = Field(default={}, description="The signals in its data, in their order and with no gaps.")

    def signals(self, is_big_endian: bool) -> Iterator[tuple[str, Signal]]:
        start = 0
        for name, keys in self.fields.items():
            signal = keys.as_signal(start, is_big_endian)
            start += signal.length
            yield name, signal

    @property
    def bits(self) -> int:
        return sum(signal.length for _, signal in self.signals(False))

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.bits % 8:
            raise ConfigError(
                f"have {self.bits} bits. Fill the last byte with a field such as `Spare: uint{-self.bits % 8}`.",
                "fields",
            )
        if self.bits > 8 * MAX_FRAME_BYTES:
            raise ConfigError(f"have {self.bits // 8} bytes, and a message may have {MAX_FRAME_BYTES}.", "fields")
        return self
