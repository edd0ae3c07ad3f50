"""The rest of the bus: cyclic messages of a DBC file, with constants or the run's signals in them."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PrivateAttr, model_validator

from twinrig.config.fields import Config, Duration
from twinrig.drivers.dbc.addresses import claimant
from twinrig.drivers.dbc.catalogue import Catalogue, Found, measure_of, names_a_signal, raw_constant
from twinrig.drivers.dbc.config import Guarded, Names
from twinrig.drivers.dbc.layout import Layout, check_guards
from twinrig.drivers.dbc.packing import COUNTERS, Kind, page_at, page_count, push_page
from twinrig.drivers.dbc.tables import as_tables
from twinrig.drivers.setup import Measure
from twinrig.loop.block import block
from twinrig.loop.io.frames import NOBODY, Flag, Queue
from twinrig.loop.jit.primitives import Struct, address_of, floats_at
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Values
from twinrig.schema.rig import Rig
from twinrig.sdk.restbus import CyclicMessage, RestBus, SignalSource
from twinrig.util.errors import ConfigError, KeyPath

_TAPS = tuple(f"tap_{index}" for index in range(32))


@block(reads=_TAPS, parameters=["role"], state=COUNTERS | {"turn": 0.0}, memories=[Queue, Values, Values])
def send_message(
    taps: Struct, _: Record, own: Struct, state: Struct, clock: Clock, frames: Queue, pages: Struct, fields: Struct
) -> None:
    """The pages of a multiplexed message take turns."""
    page = page_at(pages, int(state.turn))
    push_page(frames, clock.now_ns, int(own.role), NOBODY, page, fields, floats_at(address_of(taps)), state)
    state.turn = (state.turn + 1) % page_count(pages)


class ValueConfig(Config):
    value: str  # a constant, or a signal of the run
    unit: Measure | None = None  # what 1 of the DBC's scaled value is worth
    initial: str | None = None  # until the run begins


def _from_value(given: Any) -> Any:
    return {"value": given} if isinstance(given, str) else given


class MessageConfig(Config):
    period: Duration | None = None
    signals: dict[
        str, Annotated[ValueConfig, BeforeValidator(_from_value, json_schema_input_type=ValueConfig | str | float)]
    ] = {}


class DbcBus(RestBus, Guarded):
    """Cyclic messages from a DBC file."""

    nodes: Names = []  # all that the file gives a cycle time
    messages: dict[str, MessageConfig | None] = {}

    _cyclics: list[CyclicMessage] = PrivateAttr()

    @model_validator(mode="after")
    def _lay_out(self) -> Self:
        catalogue, places = Catalogue(self.file), dict[str, KeyPath]()
        check_guards(self, catalogue)
        for node in self.nodes:
            cyclic = [message.name for message in catalogue.sent_by(node, ("nodes",)) if message.cycle_time]
            if not cyclic:
                fix = "List them under `messages`, each with a `period`."
                raise ConfigError(f"names {node}, none of whose messages has a cycle time in the DBC. {fix}", "nodes")
            places |= dict.fromkeys(cyclic, ("nodes",))
        places |= {name: ("messages", name) for name in self.messages}
        if not places:
            raise ConfigError("sends nothing. Give it `messages` or `nodes`.")
        self._cyclics = [self._cyclic(catalogue.message(name, where), where) for name, where in places.items()]
        return self

    def _cyclic(self, message: Any, where: KeyPath) -> CyclicMessage:
        keys, layout, taps = (
            self.messages.get(message.name) or MessageConfig(),
            Layout(self, whole=False),
            list[SignalSource](),
        )
        if not (keys.period or message.cycle_time):
            raise ConfigError("has no cycle time in the DBC. Give it one, as in {period: 20 ms}.", *where)
        layout.use(message, True, where)
        for name, given in keys.signals.items():
            found = layout.catalogue.find(f"{message.name}.{name}", *where, "signals", name)
            if names_a_signal(found, given.value):
                factor = measure_of(found, given.unit).value
                layout.add(found, True, found.number(Kind.NUMBER, len(taps), factor, bounded=True))
                taps.append(_tap(found, given))
            elif given.initial is not None:
                raise ConfigError(
                    "goes only with a signal of the run, not a constant. Delete it.", *found.where, "initial"
                )
            else:
                raw = raw_constant(found, given.value, given.unit, *found.where)
                layout.add(found, True, found.field(Kind.MATCH, raw=raw))
        if len(taps) > len(_TAPS):
            raise ConfigError(f"follows {len(taps)} signals of the run; at most {len(_TAPS)} fit.", *where, "signals")
        pages = [page for page in layout.pages() if page.row["is_sent"]]
        period_s = keys.period or message.cycle_time / 1000
        return CyclicMessage(message.name, pages[0].blank, period_s, taps, send_message, as_tables(pages), {}, where)

    @property
    def cyclics(self) -> Sequence[CyclicMessage]:
        return self._cyclics

    def check(self, rig: Rig, axis: str, to_controller: bool) -> None:
        link = str(rig.axes[axis].link)
        carrier = str(rig.axes[axis].controller_link) if to_controller else link
        for cyclic in self._cyclics:
            if cyclic.blank.flags & Flag.FD and not rig.links[carrier].carries_fd:
                raise ConfigError(
                    f"needs CAN FD for {cyclic.name}, and {carrier} carries none. Leave it out.", *cyclic.where
                )
            if owner := claimant(rig, link, cyclic.blank, to_drives=not to_controller):
                found = f"would send {cyclic.name} with the id {cyclic.blank.id:#x}, which the protocol of {owner} uses"
                raise ConfigError(f"{found}. Leave it out, or move one of them.", *cyclic.where)


def _tap(found: Found, given: ValueConfig) -> SignalSource:
    measure, initial = measure_of(found, given.unit), None
    if given.initial is not None:
        raw = raw_constant(found, given.initial, given.unit, *found.where, "initial")
        initial = (raw * found.signal.scale + found.signal.offset) * measure.value
    return SignalSource(given.value, str(measure.dimension), initial, found.where)
