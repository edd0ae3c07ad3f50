"""A read-only sensor that prints lines of numbers on a serial link, such as a torque cell or an Arduino."""

import dataclasses
import re
from functools import cache
from typing import Annotated, Self

from pydantic import Field, model_validator

from twinrig.drivers.lines import codec
from twinrig.sdk import (
    MAX_FRAME_BYTES,
    SHAFT,
    Block,
    Config,
    ConfigError,
    FramingPair,
    Identifier,
    Link,
    Message,
    Scale,
    Sensor,
    SensorBlocks,
    Traffic,
    Unit,
    signal_inputs,
)

_TYPICAL_NUMBER_BYTES = 9


class Column(Config):
    """One number in a line."""

    name: Identifier | None = Field(
        default=None, description="The signal's name; without one, the number is parsed and discarded."
    )
    unit: Scale | None = Field(default=None, description="The value of 1 in this column, such as `deg` or `0.001 N*m`.")
    wraps: Annotated[float, Unit("rad", above=0)] | None = Field(
        default=None, description="The angle at which the value wraps around, such as `1 turn`."
    )
    prefix: str = Field(default="", description="The text before the number, such as `T=`.")
    suffix: str = Field(default="", description="The text after the number.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name in SHAFT:
            if not self.unit:
                raise ConfigError(f"is missing. Give the column's unit, such as {SHAFT[self.name]}.", "unit")
            self.unit.to(SHAFT[self.name], "unit")
        if self.wraps:
            if not self.unit:
                raise ConfigError("is missing. An angle that wraps needs one, such as deg.", "unit")
            self.unit.to("rad", "unit")
        for key, text in (("prefix", self.prefix), ("suffix", self.suffix)):
            if not (text.isascii() and text.isprintable()):
                raise ConfigError("must be printable ASCII.", key)
        if re.match(r"\s*[\d.eE]", self.suffix):
            raise ConfigError(f"is {self.suffix}, which would be read as part of the number. Delete it.", "suffix")
        return self


@cache
def _decoder(signals: tuple[str, ...]) -> Block:
    return dataclasses.replace(codec.decode, writes=(*signals, *codec.decode.writes))


@cache
def _emulator(count: int) -> Block:
    return dataclasses.replace(codec.emulate, reads=signal_inputs(count))


class LineSensor(Sensor):
    """An instrument that prints one line of numbers for each sample."""

    columns: Annotated[list[Column], Field(min_length=1)] = Field(description="The numbers in each line, in order.")
    separator: str = Field(
        default=",", description="The text between columns, where a space stands for any run of spaces and tabs."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not re.fullmatch(r"[\t -~]+", self.separator) or re.search(r"[-+.\deE]", self.separator):
            fix = 'Use, for example, "," or ";", or " " for any whitespace.'
            raise ConfigError(f"is {self.separator!r}, which cannot separate numbers. {fix}", "separator")
        taken = list(codec.decode.writes)
        for index, column in enumerate(self.columns):
            if column.name in taken:
                raise ConfigError(f"is {column.name}, which is already in use. Rename it.", "columns", index, "name")
            taken += [column.name] if column.name else []
        if not self._signals:
            raise ConfigError("has no column with a `name`, so nothing would be read. Name one.", "columns")
        if len(self._pattern()) >= MAX_FRAME_BYTES:
            raise ConfigError(f"make a line of over {MAX_FRAME_BYTES - 1} characters. Use fewer columns.", "columns")
        return self

    @property
    def _signals(self) -> dict[str, str]:
        return {
            column.name: str(column.unit.dimension) if column.unit else "" for column in self.columns if column.name
        }

    def _pattern(self) -> list[tuple[float, float, float, float]]:
        """Return the pattern table. Blanks are allowed outside numbers, so only a blank separator needs a row."""
        rows: list[tuple[float, float, float, float]] = []
        for index, column in enumerate(self.columns):
            before = "".join(self.separator.split()) or self.separator[0] if index else ""
            rows += [(ord(character), 0, 1, 0) for character in before + column.prefix.replace(" ", "")]
            if column.name:
                slot = list(self._signals).index(column.name)
                rows.append((codec.Token.NUMBER, slot, column.unit.value if column.unit else 1, column.wraps or 0))
            else:
                rows.append((codec.Token.UNUSED_NUMBER, 0, 1, 0))
            rows += [(ord(character), 0, 1, 0) for character in column.suffix.replace(" ", "")]
        return rows

    def check_link(self, link: Link) -> None:
        if link.carries != "bytes":
            raise ConfigError(
                f"is a {link.interface} link, but a {self.kind} sensor needs `interface: serial`.", "link"
            )

    def framing(self) -> FramingPair:
        return FramingPair(codec.LINES, codec.LINES)

    def blocks(self) -> SensorBlocks:
        names = tuple(self._signals)
        return SensorBlocks(_decoder(names), _emulator(len(names)), self._signals, [self._pattern()])

    def traffic(self) -> list[Traffic]:
        length = min(len(self._pattern()) + (_TYPICAL_NUMBER_BYTES - 1) * len(self.columns) + 1, MAX_FRAME_BYTES)
        return [Traffic(Message(0, bytes(length)), 1 / self.period, from_drive=True)]
