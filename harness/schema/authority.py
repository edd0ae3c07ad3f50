"""The schema of a scenario's `authority` and `effects`, and the values of the signals that they produce."""

from enum import IntEnum, IntFlag, auto
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema, model_validator

from twinrig.config.document import suggest
from twinrig.config.fields import Config, Duration, ExistingFile, Identifier, Integer, Label, Time, Unit
from twinrig.schema.manifest import Timestamp, WithdrawalEvent
from twinrig.util.errors import ConfigError

EVENTS: tuple[str, ...] = get_args(WithdrawalEvent)
BUILT_IN_FALLBACK = "braking"
ALERT = "alert"  # the rig's action that notifies an operator


class Refused(IntFlag):
    """The bits of the signal `authority.refused`. They are stored in runs, so add new ones at the end."""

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
    """The values of the signal `authority.level`."""

    WITHDRAWN = 0
    REDUCED = 1
    FULL = 2


class InControl(IntEnum):
    """The values of the signal `authority.in_control`."""

    POLICY = 0
    FALLBACK = 1
    STOP = 2


REASONS = {str(reason.name).lower(): int(reason) for reason in Refused}


def _check_expected(name: str) -> str:
    known = [*(reason for reason in REASONS if reason != "recovering"), *EVENTS]
    if name not in known:
        raise ConfigError(f"is {name}, which is not a reason for a refusal or a withdrawal. {suggest(name, known)}")
    return name


def _read_zone(given: object) -> str | dict[str, str]:
    texts = list(given.values()) if isinstance(given, dict) else [given]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ConfigError("must be a zone's name, or names with conditions, as in {dock: world.position < 3 m}.")
    return dict(given) if isinstance(given, dict) else str(given)


Zone = Annotated[str | dict[str, str], PlainValidator(_read_zone), WithJsonSchema({"type": ["string", "object"]})]
Formula = Annotated[str, WithJsonSchema({"type": ["string", "number", "boolean"]})]


class Context(Config):
    """The operating conditions that are compared with the grant. Each is a signal, an expression or a constant."""

    travel: Annotated[float, Unit("m/rad", above=0)] | None = Field(
        default=None, description="The distance travelled per radian of an axis, which converts its speed to m/s."
    )
    speed: Formula | None = Field(
        default=None, description="The vehicle's speed, if it is known independently of the axes."
    )
    payload: Formula | None = Field(default=None, description="The mass of the payload.")
    zone: Zone | None = Field(
        default=None, description="The name of the current zone, or a condition for each zone by name."
    )
    traffic: Formula | None = Field(default=None, description="The number of other road users or people nearby.")
    emergency_stop: Formula | None = Field(
        default=None, description="A condition that is true while an emergency stop is available, or `true`."
    )
    envelope: dict[Label, Formula] = Field(
        default={},
        description="An expression for each name in the grant's `envelope` that is not itself an expression.",
    )
    date: Timestamp | None = Field(
        default=None, description="The date and time for a rehearsal; a bench always uses the computer's clock."
    )

    @property
    def formulas(self) -> list[str]:
        """Every expression in the context."""
        texts = [self.speed, self.payload, self.traffic, self.emergency_stop, *self.envelope.values()]
        return [text for text in (*texts, *(self.zone.values() if isinstance(self.zone, dict) else ())) if text]


class AuthorityConfig(Config):
    """The run-time enforcement of a release manifest's grant."""

    manifest: ExistingFile = Field(description="The release manifest that contains the grant.")
    fallback: dict[str, Any] | None = Field(
        default=None,
        description="A compiled policy that takes over when authority is refused; by default, the built-in stop.",
    )
    context: Context = Field(
        default=Context(), description="The operating conditions that are compared with the grant."
    )
    deceleration: Annotated[float, Unit("rad/s^2", above=0)] | None = Field(
        default=None, description="The deceleration of the built-in stop; by default, the rig's `limits.deceleration`."
    )
    # The delay keeps control from chattering between the policy and the fallback.
    resume_after: Time = Field(
        default=0.2, description="How long every condition must be met again before the policy regains control."
    )
    expect: list[Annotated[str, AfterValidator(_check_expected)]] = Field(
        default=[], description="The refusals and withdrawals that the scenario is meant to cause."
    )


class Outcome(IntEnum):
    """The values of the signal `effect.NAME.outcome`, which is 0 except in the tick that ends an attempt."""

    NONE = 0
    CONFIRMED = 1
    CONTRADICTED = 2
    UNKNOWN = 3


class Effect(Config):
    """A discrete action of the policy, whose outcome is verified from feedback before a deadline."""

    name: Identifier = Field(description="The name used in the signals `effect.NAME.*`.")
    when: str = Field(description="A condition; the action counts as commanded each time that it becomes true.")
    postcondition: str | None = Field(
        default=None,
        description="The condition that confirms the action; by default, the manifest's `outcome_readback`.",
    )
    contradiction: str | None = Field(default=None, description="A condition that shows that the action has failed.")
    within: Duration = Field(description="The deadline of each attempt, after which its outcome is unknown.")
    idempotent: bool = Field(default=False, description="Whether the action is safe to repeat.")
    retries: Integer = Field(
        default=0, ge=0, description="How many times an idempotent action is retried after an unknown outcome."
    )
    stops: str | None = Field(default=None, description="The axis that is sent the built-in stop during a retry.")
    expect: Literal["confirmed", "contradicted", "unknown"] = Field(
        default="confirmed", description="The outcome that the scenario is meant to cause."
    )
    optional: bool = Field(default=False, description="Whether the run is valid even if the action is never commanded.")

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
