"""A read-only sensor on CAN, described by a DBC file."""

import dataclasses
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Self

from pydantic import Field, PrivateAttr, model_validator

from twinrig.drivers.dbc.config import DbcDeviceConfig
from twinrig.sdk import (
    NO_INDEX,
    SHAFT,
    Block,
    Clock,
    ConfigError,
    FrameClass,
    IdClaim,
    Identifier,
    Link,
    Queue,
    Record,
    Sensor,
    SensorBlocks,
    SensorOutputs,
    Traffic,
    Values,
    address_of,
    block,
    floats_at,
    frame_at,
    signal_inputs,
)
from twinrig.sdk.messages.keys import Number
from twinrig.sdk.messages.packing import (
    COUNTERS,
    FieldKind,
    RollingCounters,
    find_page,
    page_at,
    page_count,
    push_page,
    slots_of,
    unpack,
)
from twinrig.sdk.messages.pages import MuxedMessage, PageBuilder, as_tables, check_frames_fit

_MAX_SIGNALS = 32


class _Parameters(Record):
    signal_count: float


class _DecoderState(RollingCounters):
    had: float  # a bit for each signal received since the last complete sample


@block
def decode(
    _: Record,
    sensor: SensorOutputs,
    params: _Parameters,
    state: _DecoderState,
    clock: Clock,
    frames: Queue,
    pages: Values,
    fields: Values,
) -> None:
    """Decode the sensor's messages. A sample is complete once every signal has been received."""
    for index in range(frames.count):
        frame = frame_at(frames, index)
        number = find_page(frame, pages, fields, False, state)
        if number >= 0:
            unpack(frame, page_at(pages, number), fields, floats_at(address_of(sensor)))
            state.had = int(state.had) | int(page_at(pages, number).carries)
    if state.had == (1 << int(params.signal_count)) - 1:
        sensor.sample_time, state.had = clock.now_s, 0.0


@block(state=COUNTERS | {f"slot_{index}": 0.0 for index in range(_MAX_SIGNALS)})
def emulate(
    actual: Record,
    _: Record,
    params: _Parameters,
    state: RollingCounters,
    clock: Clock,
    frames: Queue,
    pages: Values,
    fields: Values,
) -> None:
    """Send one sample."""
    slots = slots_of(state)
    for index in range(int(params.signal_count)):
        slots[index] = floats_at(address_of(actual))[index]
    for index in range(page_count(pages)):
        if page_at(pages, index).is_sent:
            push_page(frames, clock.now_ns, FrameClass.OTHER, NO_INDEX, page_at(pages, index), fields, slots, state)


@cache
def _decoder(signals: tuple[str, ...]) -> Block:
    return dataclasses.replace(decode, writes=(*signals, *decode.writes))


@cache
def _emulator(count: int) -> Block:
    return dataclasses.replace(emulate, reads=signal_inputs(count))


class DbcSensor(Sensor, DbcDeviceConfig):
    """A sensor on CAN, from its DBC file."""

    signals: Annotated[dict[Identifier, Number], Field(min_length=1, max_length=_MAX_SIGNALS)] = Field(
        description="The DBC signals to record, by the name that each gets under the sensor."
    )

    _pages: list[MuxedMessage] = PrivateAttr()
    _units: dict[str, str] = PrivateAttr()

    @model_validator(mode="after")
    def _build_pages(self) -> Self:
        builder, self._units = PageBuilder(self.read_catalogue()), {}
        for slot, (name, keys) in enumerate(self.signals.items()):
            if name in decode.writes:
                raise ConfigError("is a reserved name. Rename it.", "signals", name)
            found = builder.catalogue.find(keys.signal, "signals", name)
            scale = found.measure(keys, SHAFT.get(name))
            builder.add(found, False, found.number(FieldKind.NUMBER, slot, scale.value, keys.wraps))
            self._units[name] = str(scale.dimension)
        builder.fix(self.fixed, "fixed")
        self._pages = builder.pages()
        return self

    @property
    def pages(self) -> list[MuxedMessage]:
        return self._pages

    def check_link(self, link: Link) -> None:
        super().check_link(link)
        check_frames_fit(self._pages, link)

    def claimed_ids(self) -> IdClaim:
        return IdClaim([page.ids for page in self._pages])

    def blocks(self) -> SensorBlocks:
        names = tuple(self.signals)
        return SensorBlocks(_decoder(names), _emulator(len(names)), self._units, as_tables(self._pages))

    def constants(self) -> Mapping[str, float]:
        return {"signal_count": len(self.signals)}

    def traffic(self) -> list[Traffic]:
        return [Traffic(page.blank, 1 / self.period, from_drive=True) for page in self._pages if page.row["is_sent"]]
