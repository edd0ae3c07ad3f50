"""The schema of a scenario's `checks` and `expect`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema, model_validator

from twinrig.config.document import suggest
from twinrig.config.expressions import Expression, is_one_constant, parse_condition, quantities_in
from twinrig.config.fields import Config, Duration, Label, Time, Unit
from twinrig.config.units import Quantity, display_units_of, parse_quantity
from twinrig.record.plan import PlannedCheck
from twinrig.schema.frame_check import FrameCheck
from twinrig.util.errors import ConfigError

Event = Literal["watchdog", "reboot", "drive_fault", "silence"]
# For each kind: its required keys, each with a description for error messages, and its optional keys.
Kinds = Mapping[str, tuple[Mapping[str, str], tuple[str, ...]]]

# Each feedback signal that a twin predicts, and its age signal, which is 0 in a tick with a new sample.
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
        {"band": "the allowed difference from the twin, such as 2 rad/s, or `posterior`"},
        ("between", "twin", "widen"),
    ),
    "frames": ({}, ("between",)),
}
# One sample in twenty lies outside a 95% band, but a check allows none outside.
_DEFAULT_WIDENING = 3.0


def _check_window(window: tuple[float, float]) -> tuple[float, float]:
    if window[0] > window[1]:
        raise ConfigError("must be [earlier, later]. Swap them.")
    return window


def _read_band(given: object) -> Quantity | str:
    return "posterior" if given == "posterior" else parse_quantity(given)


Band = Annotated[Quantity | str, PlainValidator(_read_band), WithJsonSchema({"type": ["number", "string"]})]
Window = Annotated[tuple[Time, Time], AfterValidator(_check_window)]
DURING = "The step or group in each pass of which it applies. Its times then count from the start of that pass."


def choose_kind(keys: Mapping[str, object], kinds: Kinds) -> str:
    """Return the one kind that the keys select. Raises ConfigError if a key is missing or is of another kind."""
    given = [key for key, value in keys.items() if value is not None]
    chosen = [kind for kind in kinds if kind in given]
    if len(chosen) != 1:
        raise ConfigError(f"needs exactly one of {', '.join(kinds)}.")
    (kind,) = chosen
    for key in given:
        owners = [other for other, (required, optional) in kinds.items() if key in (*required, *optional)]
        if owners and kind not in owners:
            raise ConfigError(f"cannot be used with {kind}, only with {', '.join(owners)}. Delete it.", key)
    for key, description in kinds[kind][0].items():
        if key not in given:
            raise ConfigError(f"is missing, and {kind} needs it. Add {description}.", key)
    return kind


def parse_key(
    parse: Callable[[str, Mapping[str, str]], Expression], text: str, units: Mapping[str, str], key: str
) -> Expression:
    """Parse the expression of a key. A ConfigError names that key."""
    try:
        return parse(text, units)
    except ConfigError as error:
        raise ConfigError(str(error), key) from error


class Check(Config):
    """A pass/fail criterion on the recorded signals or frames."""

    name: Label = Field(description="The check's name in results and reports.")
    always: str | None = Field(default=None, description="A condition that must be true in every tick.")
    never: str | None = Field(default=None, description="A condition that must be false in every tick.")
    eventually: str | None = Field(default=None, description="A condition that must be true in at least one tick.")
    at_end: str | None = Field(
        default=None, alias="finally", description="A condition that must be true in the last tick before the stop."
    )
    whenever: str | None = Field(
        default=None, description="A trigger condition; each time that it becomes true, `then` must follow."
    )
    follows_twin: str | None = Field(
        default=None, description="An axis's position, velocity or torque that must stay within `band` of the twin's."
    )
    frames: FrameCheck | None = Field(
        default=None, description="A rule on the timing or content of one message on the bus."
    )
    then: str | None = Field(default=None, description="With `whenever`: the condition that must follow each trigger.")
    within: Time | None = Field(
        default=None, description="With `whenever`: the time allowed for `then` to become true."
    )
    held_for: Duration | None = Field(
        default=None, description="With `eventually` or `whenever`: how long the condition must stay true."
    )
    band: Band | None = Field(
        default=None, description="With `follows_twin`: the allowed difference, or `posterior` for the calibrated band."
    )
    widen: Annotated[float, Unit("", above=0)] | None = Field(
        default=None, description="With `band: posterior`: the factor by which the 95% band is widened; 3 by default."
    )
    twin: Literal["free", "ahead"] | None = Field(
        default=None,
        description="With `follows_twin`: `free` (the default), or `ahead` to restart the twin from feedback.",
    )
    between: Window | None = Field(
        default=None,
        description="The time window `[FROM, TO]` that is checked, both ends included; by default the whole run.",
    )
    during: str | None = Field(default=None, description=DURING)

    @property
    def latest_time(self) -> tuple[float, str]:
        """The latest time that its keys give, and the key that gives it."""
        return self.between[1] if self.between else 0.0, "between"

    @property
    def kind(self) -> str:
        return choose_kind(self._values_by_key(), _KINDS)

    @property
    def expressions(self) -> list[str]:
        """Every expression of the check."""
        if self.frames:
            return [f"{self.frames.axis}.age"] if self.frames.axis else []  # so that the run opens that axis
        return list(self._expressions_by_key().values())

    def check_signals(self, units: Mapping[str, str]) -> None:
        """Check the expressions against the run's signals, given as units by name. Raises ConfigError."""
        if self.frames:
            self.frames.check_axis([name.partition(".")[0] for name in units if name.endswith(".seen.velocity")])
            return
        if self.follows_twin is None or self.band is None:
            for key, text in self._expressions_by_key().items():
                parse_key(parse_condition, text, units, key)
            return
        predicted = [name for name in units if name.partition(".")[2] in FRESHNESS and self.twin_signal(name) in units]
        if self.follows_twin not in predicted:
            example = "Name a signal of a driven axis, such as wheel.velocity."
            fix = suggest(self.follows_twin, predicted) if predicted else example
            raise ConfigError(
                f"is {self.follows_twin}, which is not feedback that a twin predicts. {fix}", "follows_twin"
            )
        if isinstance(self.band, Quantity):
            self.band.to(units[self.follows_twin], "band")
        elif f"{self.twin_signal(self.follows_twin)}_low" not in units:
            raise ConfigError(
                f"is posterior, but the rig's twin has no posterior fitted to {self.follows_twin}. Give the rig "
                "`twin: {posterior: FILE}`, or give a quantity here.",
                "band",
            )

    def planned(self, other_quantities: Sequence[Quantity] = ()) -> PlannedCheck:
        """Return the check as a run folder stores it. `other_quantities` give the units that it does not use itself."""
        expression = self.frames.description if self.frames else self.expressions[-1]
        fields: dict[str, Any] = {"trigger": self.whenever, "within_s": self.within, "held_for_s": self.held_for}
        fields["during"] = self.during
        if self.frames:
            fields["frames"], written = self.frames.planned(), [parse_quantity("1 ms")]
        elif self.follows_twin is not None:
            axis, _, field = self.follows_twin.partition(".")
            expression, fields["age"] = self._band_condition(self.follows_twin), f"{axis}.{FRESHNESS[field]}"
            written = [self.band] if isinstance(self.band, Quantity) else []
        else:
            written = quantities_in(expression)
        fields["display_units"] = display_units_of([*written, *other_quantities]) or None
        given = {key: value for key, value in fields.items() if value is not None}
        return PlannedCheck(name=self.name, kind=self.kind, expression=expression, between_s=self.between, **given)

    def _band_condition(self, feedback: str) -> str:
        twin = self.twin_signal(feedback)
        if isinstance(self.band, Quantity):
            # An expression accepts fewer spellings of a unit than a key does.
            band = (
                self.band.text if is_one_constant(self.band.text) else f"{self.band.value:.15g} {self.band.dimension}"
            )
            return f"abs({feedback} - {twin}) <= {band}"
        discrepancy = f"(({twin}_low + {twin}_high) / 2 - {twin})"
        half_width = f"{(self.widen or _DEFAULT_WIDENING) / 2:.15g} * ({twin}_high - {twin}_low)"
        return f"abs({feedback} - {twin} - {discrepancy}) <= {half_width}"

    def _values_by_key(self) -> dict[str, Any]:
        return dict(self) | {"finally": self.at_end}

    def _expressions_by_key(self) -> dict[str, str]:
        return {key: text for key in (self.kind, "then") if (text := self._values_by_key()[key]) is not None}

    def twin_signal(self, feedback: str) -> str:
        return feedback.replace(".", ".ahead." if self.twin == "ahead" else ".twin.", 1)

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.frames and self.during:
            raise ConfigError("cannot be used with `frames`. Give the times as `between`.", "during")
        if self.kind == "follows_twin" and isinstance(self.band, Quantity):
            if self.band.value <= 0:
                raise ConfigError(f"is {self.band.text}; it must be more than 0.", "band")
            if self.widen:
                raise ConfigError("can be used only with `band: posterior`. Delete it.", "widen")
        elif self.twin:
            raise ConfigError("cannot be used with `band: posterior`, which has its own horizon. Delete it.", "twin")
        return self


class Expectation(Config):
    """A drive event that the scenario is meant to cause. It must occur, and does not abort the run."""

    event: Event = Field(description="The kind of event, which may occur once for each entry.")
    axis: str | None = Field(
        default=None, description="The axis on which it occurs, needed only if the scenario drives several."
    )
    after: Time = Field(default=0.0, description="The earliest time at which it may occur.")
    by: Duration = Field(
        default=math.inf, description="The latest time at which it may occur; by default, the end of the run."
    )

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.after >= self.by:
            raise ConfigError("must be later than `after`.", "by")
        return self
