"""A scenario's `authority` key, and the words for what the kernel finds.

The keys of an effect: a discrete action, and how its outcome is read back.
"""

from enum import IntEnum, IntFlag, auto
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema, model_validator

from twinrig.config.document import suggest
from twinrig.config.fields import Config, Duration, ExistingFile, Identifier, Integer, Label, Time, Unit
from twinrig.schema.manifest import Moment, WithdrawalEvent
from twinrig.util.errors import ConfigError

EVENTS: tuple[str, ...] = get_args(WithdrawalEvent)
BUILT_IN_FALLBACK = "braking"
ALERT = "alert"  # the rig's action that tells a person


class Refused(IntFlag):
    """The bits of `authority.refused`. Runs store them, so new ones go at the end."""

    ASSET = auto()
    POLICY_VERSION = auto()
    ENVELOPE = auto()
    ZONE = auto()
    PAYLOAD = auto()
    HOURS = auto()
    TRAFFIC = auto()
    COMMAND_SCHEMA = auto()
    COMMANDED_SPEED = auto()
    SPEED = auto()
    EMERGENCY_STOP = auto()
    EXPIRED = auto()
    WITHDRAWN = auto()
    RECOVERING = auto()  # `resume_after` has not passed, or the axis is not where the policy left it


class Level(IntEnum):
    WITHDRAWN = 0
    REDUCED = 1
    FULL = 2


class InControl(IntEnum):
    POLICY = 0
    FALLBACK = 1
    STOP = 2


REASONS = {str(reason.name).lower(): int(reason) for reason in Refused}


def _check_expected(name: str) -> str:
    known = [*(reason for reason in REASONS if reason != "recovering"), *EVENTS]
    if name not in known:
        raise ConfigError(f"is {name}, which is no reason for a refusal or a withdrawal. {suggest(name, known)}")
    return name


def _read_zone(given: Any) -> str | dict[str, str]:
    texts = list(given.values()) if isinstance(given, dict) else [given]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ConfigError("must be a zone's name, or names with conditions, as in {dock: world.position < 3 m}.")
    return dict(given) if isinstance(given, dict) else str(given)


Zone = Annotated[str | dict[str, str], PlainValidator(_read_zone), WithJsonSchema({"type": ["string", "object"]})]
Formula = Annotated[str, WithJsonSchema({"type": ["string", "number", "boolean"]})]


class Context(Config):
    """What the kernel is told of the world. A formula is a signal, an expression or a constant."""

    travel: Annotated[float, Unit("m/rad", above=0)] | None = None  # from an axis's speed to the ceiling's
    speed: Formula | None = None
    payload: Formula | None = None
    zone: Zone | None = None
    traffic: Formula | None = None
    emergency_stop: Formula | None = None  # whether one is available
    envelope: dict[Label, Formula] = {}
    date: Moment | None = None  # for rehearsals; a bench goes by the computer's clock

    @property
    def formulas(self) -> list[str]:
        named = [self.speed, self.payload, self.traffic, self.emergency_stop, *self.envelope.values()]
        return [text for text in (*named, *(self.zone.values() if isinstance(self.zone, dict) else ())) if text]


class AuthorityConfig(Config):
    manifest: ExistingFile
    fallback: dict[str, Any] | None = None
    context: Context = Context()
    deceleration: Annotated[float, Unit("rad/s^2", above=0)] | None = None  # of the built-in stop
    resume_after: Time = 0.2  # so that control does not flit between policy and fallback
    expect: list[Annotated[str, AfterValidator(_check_expected)]] = []


class Outcome(IntEnum):
    """The values of `effect.NAME.outcome`, which is not 0 only in the tick that ends an attempt."""

    NONE = 0
    CONFIRMED = 1
    CONTRADICTED = 2
    UNKNOWN = 3


class Effect(Config):
    name: Identifier
    when: str  # the action is commanded each time that this becomes true
    postcondition: str | None = None  # by default, the manifest's `outcome_readback`
    contradiction: str | None = None
    within: Duration
    idempotent: bool = False
    retries: Annotated[Integer, Field(ge=0)] = 0
    stops: str | None = None  # the axis that a retry tells to stop
    expect: Literal["confirmed", "contradicted", "unknown"] = "confirmed"
    optional: bool = False  # whether a run is valid though the action was never commanded

    @model_validator(mode="after")
    def _check_retries(self) -> Self:
        if self.retries and not self.idempotent:
            raise ConfigError(
                "is given, but only an action that is safe to repeat is retried. Delete it, or add idempotent: true.",
                "retries",
            )
        return self


def effect_row(effect: str, name: str) -> str:
    return f"effect.{effect}.{name}"
