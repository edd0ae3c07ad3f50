"""The schema and loader of a scenario file, which describes a test: its policy, world, faults and checks."""

import dataclasses
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from twinrig.config.document import Document
from twinrig.config.fields import Config, FileVersion, Identifier, Integer, Label, Time, Unit
from twinrig.config.registry import find_file, load_plugin
from twinrig.schema.authority import AuthorityConfig, Effect
from twinrig.schema.check import Check, Expectation
from twinrig.schema.inheritance import Matrix, read_extended
from twinrig.schema.manifest import Manifest, load_manifest
from twinrig.schema.measurement import Measurement
from twinrig.schema.overrides import TestDefinition, apply_overrides, written_digest
from twinrig.schema.record import RecordConfig, check_judged_in_segments
from twinrig.schema.start import Start
from twinrig.schema.steps import Procedure, Step, load_procedure
from twinrig.sdk.component import Component, load_component
from twinrig.sdk.fault import Fault, InjectionPoint
from twinrig.sdk.restbus import RestBus
from twinrig.util.errors import ConfigError, KeyPath

MAX_RATE_HZ = 50_000
MAX_DURATION_S = 7 * 24 * 3600
MAX_FAULTS = 100
MAX_EFFECTS = 100
REARM = "rearm"
FALLBACK = ("authority", "fallback")


class TimedAction(Config):
    """An action to run at a given time."""

    at: Time = Field(description="The time at which the action starts.")
    do: str = Field(description="One of the rig's actions, or `rearm` to clear an axis's errors and enable it again.")
    axis: str | None = Field(default=None, description="With `rearm`: the axis to re-arm.")


class ScenarioConfig(Config):
    """A scenario file. The keys of each policy, world, fault and bus are validated by its plugin."""

    version: FileVersion = Field(description="The version of the file format, which is 1.")
    name: Label = Field(description="The scenario's name in results and reports.")
    description: str = Field(default="", description="Free text, which `twinrig list` shows.")
    requirements: list[Label] = Field(
        default=[], description="The ids of the requirements that it tests, which are stored in the run and in JUnit."
    )
    rate: Annotated[float, Unit("Hz", at_least=1, at_most=MAX_RATE_HZ)] = Field(
        description="The tick rate, from 1 Hz to 50 kHz."
    )
    duration: Annotated[float, Unit("s", above=0, at_most=MAX_DURATION_S)] = Field(
        default=0.0,
        description="The length of the run, up to 7 days, unless the world ends it sooner. `steps` do not need it.",
    )
    seed: Integer = Field(default=0, ge=0, description="The seed of every random draw.")
    episode: Integer = Field(
        default=0,
        ge=0,
        lt=2**53,
        description="Which of the seed's sets of random draws is used, to repeat one episode of a map.",
    )
    world: dict[str, Any] | None = Field(
        default=None, description="A model of the surroundings, such as a vehicle or a road load."
    )
    inputs: dict[Identifier, dict[str, Any]] = Field(
        default={}, description="Waveforms by name, which the policy reads as `inputs.NAME`."
    )
    start: Start | None = Field(default=None, description="The pose that the axes have when the run starts.")
    policy: dict[str, Any] | None = Field(
        default=None, description="The controller or motion profile that commands the axes."
    )
    steps: list[Step] | None = Field(
        default=None, min_length=1, description="In place of `policy`: a procedure, which ends the run when it is done."
    )
    authority: AuthorityConfig | None = Field(
        default=None, description="The release manifest whose grant is enforced on the policy."
    )
    effects: list[Effect] = Field(
        default=[],
        max_length=MAX_EFFECTS,
        description="The policy's discrete actions whose outcome is verified from feedback.",
    )
    shadow: dict[str, Any] | None = Field(
        default=None,
        description="A candidate policy that runs on the same inputs, and whose commands are only recorded.",
    )
    bus: list[dict[str, Any]] = Field(
        default=[], description="Rest-bus simulation: the messages of the other nodes on a bus."
    )
    faults: list[dict[str, Any]] = Field(default=[], max_length=MAX_FAULTS, description="The faults to inject.")
    actions: list[TimedAction] = Field(default=[], description="The actions to run at given times.")
    expect: list[Expectation] = Field(
        default=[], description="The drive events that must occur, and that would otherwise abort the run."
    )
    checks: list[Check] = Field(default=[], description="The pass/fail criteria.")
    measurements: list[Measurement] = Field(
        default=[], description="The figures to compute from the recording, with optional limits."
    )
    record: RecordConfig | None = Field(
        default=None, description="For a long run: which signals to keep, and at what rate. By default all is kept."
    )
    stop_on_fail: bool = Field(
        default=False, description="Whether to end the run as soon as a check, or a measurement's pass, has failed."
    )

    @property
    def judged(self) -> dict[str, Sequence[Check | Measurement]]:
        """The checks and the measurements, by their key in the file."""
        return {"checks": self.checks, "measurements": self.measurements}


@dataclass(frozen=True)
class Scenario:
    """One loaded and validated case of a scenario."""

    document: Document
    keys: ScenarioConfig
    components: dict[tuple[str, ...], Component]  # the world, the inputs and the policies, by key path
    faults: list[Fault]
    case: dict[str, str] = dataclasses.field(default_factory=dict)  # its values from the matrix
    manifest: Manifest | None = None
    buses: Sequence[RestBus] = ()
    definition: TestDefinition | None = None  # None for a scenario generated by a study or a tool
    swept: Sequence[KeyPath] = ()  # the keys that its matrix sets
    procedure: Procedure | None = None
    has_drawn_faults: bool = False  # a study has drawn a level from below the top of its range
    written: dict[str, str] = dataclasses.field(default_factory=dict)  # each expression that had vectors, as it was

    @property
    def name(self) -> str:
        return self.keys.name

    @property
    def title(self) -> str:
        return self.name + (f"[{', '.join(f'{key}={value}' for key, value in self.case.items())}]" if self.case else "")

    @property
    def policy(self) -> Component | None:
        """None if the scenario has `steps`."""
        return self.components.get(("policy",))

    @property
    def period_ns(self) -> int:
        return round(1e9 / self.keys.rate)

    @property
    def ticks(self) -> int:
        return round(self.keys.duration * self.keys.rate)

    @property
    def formulas(self) -> list[str]:
        """Every expression in its `steps`, its `authority`, its `effects` and its manifest's envelope."""
        texts = list(self.procedure.conditions.values()) if self.procedure else []
        for effect in self.keys.effects:
            texts += filter(None, (effect.when, self.postcondition_of(effect), effect.contradiction))
        grant = self.manifest.keys.authority if self.manifest else None
        texts += grant.envelope if grant else ()
        return texts + (self.keys.authority.context.formulas if self.keys.authority else [])

    def postcondition_of(self, effect: Effect) -> str:
        return effect.postcondition or (self.manifest.keys.outcome_readback if self.manifest else "")


def load_cases(
    given: str | os.PathLike[str], overrides: Sequence[str] = (), test_values: Sequence[str] = ()
) -> list[Scenario]:
    """Return one scenario for each case of its matrix. A key that is overridden is not varied.

    `overrides` come from the command line. `test_values` come from a test's code, and are applied after them.
    """
    document = read_extended(find_file("scenario", given))
    sha256 = written_digest(document)
    matrix_changes = apply_overrides(document, [change for change in overrides if change.startswith("matrix")])
    for assignment in (change for change in test_values if change.startswith("matrix")):
        document.override(assignment)
    from_command = [change for change in overrides if not change.startswith("matrix")]
    from_test = [change for change in test_values if not change.startswith("matrix")]
    matrix, scenarios = Matrix.take_from(document), []
    required = matrix.free_values(
        document, [change for change in (*from_command, *from_test) if change.startswith("seed=")]
    )
    for case, variant in matrix.cases(document, [*from_command, *from_test]):
        changed = apply_overrides(variant, from_command)
        for assignment in from_test:
            variant.override(assignment)
        listed = matrix.listed_values_of(variant)
        swept = [matrix.paths[key] for key in listed]  # an override to a listed value only selects that case
        changes = [*matrix_changes, *(change for change, path in changed.items() if path not in swept)]
        required_case = {key: value for key, value in listed.items() if key in required}
        definition = TestDefinition(sha256, required, required_case, list(test_values), changes)
        scenarios.append(dataclasses.replace(scenario_from(variant), case=case, definition=definition, swept=swept))
    return scenarios


def load_scenario(given: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Scenario:
    """Load a scenario by path or shipped name. With a matrix, return its first case. Raises FileError."""
    return load_cases(given, list(overrides))[0]


def scenario_from(document: Document) -> Scenario:
    """Validate a parsed scenario that has no `extends` or `matrix` left. Raises FileError."""
    if "axes" in document.tree:
        raise document.error(("axes",), "belongs in a rig file, but a scenario is needed here. Give rigs to --rig.")
    if not document.tree.keys() & {"policy", "steps", "rate", "duration", "checks"}:
        raise document.error((), "is neither a scenario nor a rig: it has no `policy` or `steps`, and no `axes`.")
    keys = document.validate(ScenarioConfig)
    with document.locating():
        _check_stimulus(keys)
    procedure = load_procedure(document, keys.steps, keys.rate) if keys.steps else None
    if procedure:
        with document.locating():
            keys = keys.model_copy(update={"duration": _duration_of(procedure, keys)})
    faults = [_load_fault(document, index) for index in range(len(keys.faults))]
    components: dict[tuple[str, ...], Component] = (
        {("world",): load_component(document, ("world",), "world")} if keys.world is not None else {}
    )
    components |= {
        ("inputs", name): document.validate(load_plugin("policies", "profile", "kind").as_input, ("inputs", name))
        for name in keys.inputs
    }
    fallback = keys.authority and keys.authority.fallback
    for path, given in ((("policy",), keys.policy), (FALLBACK, fallback), (("shadow",), keys.shadow)):
        if given is not None:
            components[path] = load_component(document, path, "policy")
    manifest = load_manifest(keys.authority.manifest) if keys.authority else None
    buses = [_load_bus(document, index) for index in range(len(keys.bus))]
    scenario = Scenario(document, keys, components, faults, manifest=manifest, buses=buses, procedure=procedure)
    _check_windows(scenario)
    with document.locating():
        if scenario.ticks < 1:
            raise ConfigError("is shorter than one tick. Lengthen it, or raise the rate.", "duration")
        _check_unique("faults", [fault.label for fault in faults])
        _check_unique("checks", [check.name for check in keys.checks])
        _check_unique("measurements", [measurement.name for measurement in keys.measurements])
        for key in (key for key in ("record", "stop_on_fail") if getattr(keys, key)):
            check_judged_in_segments(key, keys.checks, keys.measurements, procedure, keys.rate, keys.duration)
        for key in (key for key in ("authority", "shadow", "effects") if keys.record and getattr(keys, key)):
            raise ConfigError(
                "is judged on every tick after the run, and `record` keeps only some. Delete `record`.", key
            )
        _check_unique("effects", [effect.name for effect in keys.effects])
        for index, effect in enumerate(keys.effects):
            if not scenario.postcondition_of(effect):
                raise ConfigError(
                    "is missing. Add the condition that confirms the action.", "effects", index, "postcondition"
                )
    return scenario


def _check_stimulus(keys: ScenarioConfig) -> None:
    if keys.steps:
        for key in (key for key in ("policy", "authority", "shadow", "effects") if getattr(keys, key)):
            raise ConfigError("cannot be used with `steps`, which replace the policy. Delete one of the two.", key)
    elif keys.policy is None:
        raise ConfigError("is missing. Add it, or `steps`.", "policy")
    elif not keys.duration:
        raise ConfigError("is missing. Add it.", "duration")


def _duration_of(procedure: Procedure, keys: ScenarioConfig) -> float:
    """Return the longest that the run may take. Its last tick, after the last step, shows that the steps are done."""
    allowed_s = keys.duration or MAX_DURATION_S
    if procedure.shortest_s > allowed_s + 1e-9:
        fix = "Raise `duration`, or delete it." if keys.duration else "Shorten them."
        raise ConfigError(f"take at least {procedure.shortest_s:g} s, and the run only {allowed_s:g} s. {fix}", "steps")
    return (math.ceil(min(procedure.longest_s, allowed_s) * keys.rate - 1e-6) + 1) / keys.rate


def _check_windows(scenario: Scenario) -> None:
    """Check each `during` against the steps. Raises FileError."""
    procedure = scenario.procedure
    for key, items in {**scenario.keys.judged, "faults": scenario.faults}.items():
        for index, item in enumerate(items):
            with scenario.document.locating(key, index):
                if procedure and isinstance(item, Fault) and item.injection_point is InjectionPoint.CLOCK:
                    raise ConfigError("acts on a policy's clock, and `steps` have none. Use a `policy`.", "kind")
                if item.during and not procedure:
                    raise ConfigError("names a step, but the scenario has no `steps`. Delete it.", "during")
                if item.during and procedure:
                    procedure.check_window(item.during, *item.latest_time)
                    procedure.check_commands_read(item.during, () if isinstance(item, Fault) else item.expressions)


def _load_fault(document: Document, index: int) -> Fault:
    with document.locating("faults", index):
        kind: type[Fault] = load_plugin("faults", document.at(("faults", index)).get("kind"), "kind")
    return document.validate(kind, ("faults", index))


def _load_bus(document: Document, index: int) -> RestBus:
    with document.locating("bus", index):
        kind: type[RestBus] = load_plugin("buses", document.at(("bus", index)).get("kind", "dbc"), "kind")
    return document.validate(kind, ("bus", index))


def _check_unique(key: str, names: Sequence[str]) -> None:
    first: dict[str, int] = {}
    for index, name in enumerate(names):
        if first.setdefault(name, index) != index:
            raise ConfigError(f"is called {name}, like {key}[{first[name]}]. Give it a `name` of its own.", key, index)
