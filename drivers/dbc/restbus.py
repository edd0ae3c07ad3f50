"""Rest-bus simulation: cyclic DBC messages that carry constants or signals of the run."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from twinrig.drivers.dbc.addresses import id_owner
from twinrig.drivers.dbc.config import DbcFileConfig
from twinrig.sdk import (
    NO_INDEX,
    Clock,
    Config,
    ConfigError,
    CyclicMessage,
    Duration,
    Flag,
    KeyPath,
    MessageLayout,
    Queue,
    Record,
    RestBus,
    Rig,
    Scale,
    SignalSource,
    Values,
    address_of,
    block,
    floats_at,
)
from twinrig.sdk.messages.catalogue import SignalRef, is_signal_name, parse_raw_constant, scale_of
from twinrig.sdk.messages.keys import Names
from twinrig.sdk.messages.packing import FieldKind, RollingCounters, page_at, page_count, push_page
from twinrig.sdk.messages.pages import PageBuilder, as_tables, check_protection_patterns

_SOURCE_INPUTS = tuple(f"tap_{index}" for index in range(32))


class _Parameters(Record):
    role: float  # a FrameClass


class _State(RollingCounters):
    turn: float  # the next page


@block(reads=_SOURCE_INPUTS)
def send_message(
    sources: Record,
    _: Record,
    params: _Parameters,
    state: _State,
    clock: Clock,
    frames: Queue,
    pages: Values,
    fields: Values,
) -> None:
    """Send one frame. The pages of a multiplexed message are sent in rotation."""
    page = page_at(pages, int(state.turn))
    push_page(frames, clock.now_ns, int(params.role), NO_INDEX, page, fields, floats_at(address_of(sources)), state)
    state.turn = (state.turn + 1) % page_count(pages)


class ValueConfig(Config):
    value: str = Field(description="A constant, or the name of a signal of the run.")
    unit: Scale | None = Field(
        default=None,
        description="The value of 1 in the DBC's scaled signal, such as `0.1 rpm`; by default, the DBC's unit.",
    )
    initial: str | None = Field(default=None, description="The constant to send until the run begins.")


def _from_value(given: object) -> object:
    return {"value": given} if isinstance(given, str) else given


class MessageConfig(Config):
    period: Duration | None = Field(
        default=None, description="The time between frames; by default, the DBC's cycle time."
    )
    signals: dict[
        str, Annotated[ValueConfig, BeforeValidator(_from_value, json_schema_input_type=ValueConfig | str | float)]
    ] = Field(
        default={},
        description="The values of the message's signals; one that is left out has its start value, or zero.",
    )


class DbcBus(RestBus, DbcFileConfig):
    """Cyclic messages from a DBC file."""

    nodes: Names = Field(
        default=[], description="Senders in the DBC file, of which every message that has a cycle time is sent."
    )
    messages: dict[str, MessageConfig | None] = Field(
        default={}, description="The messages to send, by their names in the DBC file."
    )

    _cyclics: list[CyclicMessage] = PrivateAttr()

    @model_validator(mode="after")
    def _build_messages(self) -> Self:
        catalogue, key_paths = self.read_catalogue(), dict[str, KeyPath]()
        check_protection_patterns(catalogue)
        for node in self.nodes:
            cyclic = [message.name for message in catalogue.sent_by(node, ("nodes",)) if message.period_s]
            if not cyclic:
                fix = "List them under `messages`, each with a `period`."
                raise ConfigError(f"names {node}, none of whose messages has a cycle time in the DBC. {fix}", "nodes")
            key_paths |= dict.fromkeys(cyclic, ("nodes",))
        key_paths |= {name: ("messages", name) for name in self.messages}
        if not key_paths:
            raise ConfigError("sends nothing. Give it `messages` or `nodes`.")
        self._cyclics = [self._cyclic(catalogue.message(name, where), where) for name, where in key_paths.items()]
        return self

    def _cyclic(self, message: MessageLayout, where: KeyPath) -> CyclicMessage:
        keys = self.messages.get(message.name) or MessageConfig()
        builder, sources = PageBuilder(self.read_catalogue(), partial=True), list[SignalSource]()
        period_s = keys.period or message.period_s
        if not period_s:
            raise ConfigError("has no cycle time in the DBC. Give it one, as in {period: 20 ms}.", *where)
        builder.use(message, True, where)
        for name, given in keys.signals.items():
            found = builder.catalogue.find(f"{message.name}.{name}", *where, "signals", name)
            if is_signal_name(found, given.value):
                factor = scale_of(found, given.unit).value
                builder.add(found, True, found.number(FieldKind.NUMBER, len(sources), factor, bounded=True))
                sources.append(_signal_source(found, given))
            elif given.initial is not None:
                raise ConfigError(
                    "applies only to a signal of the run, not to a constant. Delete it.", *found.where, "initial"
                )
            else:
                raw = parse_raw_constant(found, given.value, given.unit, *found.where)
                builder.add(found, True, found.field(FieldKind.MATCH, raw=raw))
        if len(sources) > len(_SOURCE_INPUTS):
            raise ConfigError(
                f"carries {len(sources)} signals of the run; at most {len(_SOURCE_INPUTS)} fit.", *where, "signals"
            )
        pages = [page for page in builder.pages() if page.row["is_sent"]]
        return CyclicMessage(message.name, pages[0].blank, period_s, sources, send_message, as_tables(pages), {}, where)

    @property
    def cyclic_messages(self) -> Sequence[CyclicMessage]:
        return self._cyclics

    def check(self, rig: Rig, axis: str, to_controller: bool) -> None:
        link = str(rig.axes[axis].link)
        sending_link = str(rig.axes[axis].controller_link) if to_controller else link
        for cyclic in self._cyclics:
            if cyclic.blank.flags & Flag.FD and not rig.links[sending_link].carries_fd:
                raise ConfigError(
                    f"needs CAN FD for {cyclic.name}, and {sending_link} does not support it. Leave it out.",
                    *cyclic.where,
                )
            if owner := id_owner(rig, link, cyclic.blank, to_drives=not to_controller):
                problem = (
                    f"would send {cyclic.name} with the id {cyclic.blank.id:#x}, which the protocol of {owner} uses"
                )
                raise ConfigError(f"{problem}. Leave it out, or change one of the ids.", *cyclic.where)


def _signal_source(found: SignalRef, given: ValueConfig) -> SignalSource:
    scale, initial = scale_of(found, given.unit), None
    if given.initial is not None:
        raw = parse_raw_constant(found, given.initial, given.unit, *found.where, "initial")
        initial = (raw * found.signal.scale + found.signal.offset) * scale.value
    return SignalSource(given.value, str(scale.dimension), initial, found.where)
