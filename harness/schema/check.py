"""The keys of a check, and of an expected event."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema, model_validator

from twinrig.config.document import suggest
from twinrig.config.expressions import Expression, parse_condition, quantities_in
from twinrig.config.fields import Config, Duration, Label, Time, Unit
from twinrig.config.units import Quantity, display_units_of, parse_quantity
from twinrig.record.plan import PlannedCheck
from twinrig.schema.frame_check import FrameCheck
from twinrig.util.errors import ConfigError

Event = Literal["watchdog", "reboot", "drive_fault", "silence"]
# For each kind: the keys that it needs, with what they are, and the keys that it may have.
Kinds = Mapping[str, tuple[Mapping[str, str], tuple[str, ...]]]

# The readback that a twin predicts, and the signal that is 0 when a sample of it is fresh.
FRESHNESS = {"position": "age", "velocity": "age", "torque": "torque_age"}
_KINDS: Kinds = {
    "always": ({}, ("between",)),
    "never": ({}, ("between",)),
    "eventually": ({}, ("between", "held_for")),
    "finally": ({}, ()),
    "whenever": (
        {"then": "the condition that must follow", "within": "the time allowed, such as 200 ms"},
        ("between", "held_for"),
    ),
    "follows_twin": (
        {"band": "how far readback may be from the twin, such as 2 rad/s, or `posterior`"},
        ("between", "twin", "widen"),
    ),
    "frames": ({}, ("between",)),
}
# A 95% band misses one sample in twenty, and a check allows no miss.
_USUAL_WIDENING = 3.0


def _check_window(window: tuple[float, float]) -> tuple[float, float]:
    if window[0] > window[1]:
        raise ConfigError("must be [earlier, later]. Swap them.")
    return window


def _read_band(given: Any) -> Quantity | str:
    return "posterior" if given == "posterior" else parse_quantity(given)


Band = Annotated[Quantity | str, PlainValidator(_read_band), WithJsonSchema({"type": ["number", "string"]})]
Window = Annotated[tuple[Time, Time], AfterValidator(_check_window)]


def choose_kind(keys: Mapping[str, Any], kinds: Kinds) -> str:
    """Raises Problem unless exactly one kind is among the keys, with all that it needs and nothing of another's."""
    given = [key for key, value in keys.items() if value is not None]
    chosen = [kind for kind in kinds if kind in given]
    if len(chosen) != 1:
        raise ConfigError(f"needs exactly one of {', '.join(kinds)}.")
    (kind,) = chosen
    for key in given:
        owners = [other for other, (needed, optional) in kinds.items() if key in (*needed, *optional)]
        if owners and kind not in owners:
            raise ConfigError(f"does not go with {kind}, only with {', '.join(owners)}. Delete it.", key)
    for key, meaning in kinds[kind][0].items():
        if key not in given:
            raise ConfigError(f"is missing, and {kind} needs it. Add {meaning}.", key)
    return kind


def parse_key(
    parse: Callable[[str, Mapping[str, str]], Expression], text: str, units: Mapping[str, str], key: str
) -> Expression:
    try:
        return parse(text, units)
    except ConfigError as problem:
        raise ConfigError(str(problem), key) from problem


class Check(Config):
    name: Label
    always: str | None = None
    never: str | None = None
    eventually: str | None = None
    at_end: str | None = Field(None, alias="finally")
    whenever: str | None = None
    follows_twin: str | None = None
    frames: FrameCheck | None = None
    then: str | None = None
    within: Time | None = None
    held_for: Duration | None = None
    band: Band | None = None
    widen: Annotated[float, Unit("", above=0)] | None = None  # a posterior's band
    twin: Literal["free", "ahead"] | None = None
    between: Window | None = None

    @property
    def kind(self) -> str:
        return choose_kind(self._given(), _KINDS)

    @property
    def expressions(self) -> list[str]:
        """All its text that names signals."""
        if self.frames:
            return [f"{self.frames.axis}.age"] if self.frames.axis else []  # which brings that axis into the run
        return list(self._texts().values())

    def check_signals(self, units: Mapping[str, str]) -> None:
        """Raises Problem unless its expressions parse, with these signals."""
        if self.frames:
            self.frames.check_axis([name.partition(".")[0] for name in units if name.endswith(".seen.velocity")])
            return
        if self.follows_twin is None or self.band is None:
            for key, text in self._texts().items():
                parse_key(parse_condition, text, units, key)
            return
        predicted = [name for name in units if name.partition(".")[2] in FRESHNESS and self._twin_of(name) in units]
        if self.follows_twin not in predicted:
            fix = suggest(self.follows_twin, predicted) if predicted else "Name, say, wheel.velocity of a driven axis."
            raise ConfigError(
                f"is {self.follows_twin}, which is not readback that a twin predicts. {fix}", "follows_twin"
            )
        if isinstance(self.band, Quantity):
            self.band.to(units[self.follows_twin], "band")
        elif f"{self._twin_of(self.follows_twin)}_low" not in units:
            raise ConfigError(
                f"is posterior, but the rig's twin has none that was fitted to {self.follows_twin}. Give the rig "
                "`twin: {posterior: FILE}`, or give a quantity here.",
                "band",
            )

    def planned(self) -> PlannedCheck:
        """Return the check as a run folder stores it."""
        expression = self.frames.description if self.frames else self.expressions[-1]
        fields: dict[str, Any] = {"trigger": self.whenever, "within_s": self.within, "held_for_s": self.held_for}
        if self.frames:
            fields["frames"], written = self.frames.planned(), [parse_quantity("1 ms")]
        elif self.follows_twin is not None:
            axis, _, field = self.follows_twin.partition(".")
            expression, fields["age"] = self._within_band(self.follows_twin), f"{axis}.{FRESHNESS[field]}"
            written = [self.band] if isinstance(self.band, Quantity) else []
        else:
            written = quantities_in(expression)
        fields["display_units"] = display_units_of(written) or None
        given = {key: value for key, value in fields.items() if value is not None}
        return PlannedCheck(name=self.name, kind=self.kind, expression=expression, between_s=self.between, **given)

    def _within_band(self, readback: str) -> str:
        twin = self._twin_of(readback)
        if isinstance(self.band, Quantity):
            return f"abs({readback} - {twin}) <= {self.band.value:.15g} {self.band.dimension}"
        discrepancy = f"(({twin}_low + {twin}_high) / 2 - {twin})"
        half = f"{(self.widen or _USUAL_WIDENING) / 2:.15g} * ({twin}_high - {twin}_low)"
        return f"abs({readback} - {twin} - {discrepancy}) <= {half}"

    def _given(self) -> dict[str, Any]:
        return dict(self) | {"finally": self.at_end}

    def _texts(self) -> dict[str, str]:
        return {key: text for key in (self.kind, "then") if (text := self._given()[key]) is not None}

    def _twin_of(self, readback: str) -> str:
        return readback.replace(".", ".ahead." if self.twin == "ahead" else ".twin.", 1)

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.kind == "follows_twin" and isinstance(self.band, Quantity):
            if self.band.value <= 0:
                raise ConfigError(f"is {self.band.text}; it must be more than 0.", "band")
            if self.widen:
                raise ConfigError("goes only with `band: posterior`. Delete it.", "widen")
        elif self.twin:
            raise ConfigError("does not go with `band: posterior`, which has its own horizon. Delete it.", "twin")
        return self


class Expectation(Config):
    event: Event
    axis: str | None = None
    after: Time = 0.0
    by: Duration = math.inf

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.after >= self.by:
            raise ConfigError("must be later than `after`.", "by")
        return self
