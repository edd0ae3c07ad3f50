"""A scenario file: what is tested."""

import dataclasses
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
from twinrig.sdk.component import Component, load_component
from twinrig.sdk.fault import Fault
from twinrig.sdk.restbus import RestBus
from twinrig.util.errors import ConfigError, KeyPath

MAX_RATE_HZ = 50_000
MAX_DURATION_S = 7 * 24 * 3600
MAX_FAULTS = 100
MAX_EFFECTS = 100
REARM = "rearm"
FALLBACK = ("authority", "fallback")


class TimedAction(Config):
    at: Time
    do: str  # one of the rig's actions, or `rearm`
    axis: str | None = None  # for `rearm`


class ScenarioConfig(Config):
    version: FileVersion
    name: Label
    description: str = ""
    requirements: list[Label] = []
    rate: Annotated[float, Unit("Hz", at_least=1, at_most=MAX_RATE_HZ)]
    duration: Annotated[float, Unit("s", above=0, at_most=MAX_DURATION_S)]
    seed: Annotated[Integer, Field(ge=0)] = 0
    episode: Annotated[Integer, Field(ge=0, lt=2**53)] = 0  # which of the seed's sets of random draws
    world: dict[str, Any] | None = None
    inputs: dict[Identifier, dict[str, Any]] = {}
    policy: dict[str, Any]
    authority: AuthorityConfig | None = None
    effects: Annotated[list[Effect], Field(max_length=MAX_EFFECTS)] = []
    shadow: dict[str, Any] | None = None
    bus: list[dict[str, Any]] = []
    faults: Annotated[list[dict[str, Any]], Field(max_length=MAX_FAULTS)] = []
    actions: list[TimedAction] = []
    expect: list[Expectation] = []
    checks: list[Check] = []
    measurements: list[Measurement] = []

    @property
    def judged(self) -> dict[str, Sequence[Check | Measurement]]:
        """What is worked out from the record, by its key."""
        return {"checks": self.checks, "measurements": self.measurements}


@dataclass(frozen=True)
class Scenario:
    document: Document
    keys: ScenarioConfig
    components: dict[tuple[str, ...], Component]  # the world, the inputs and the policies, by their place in the file
    faults: list[Fault]
    case: dict[str, str] = dataclasses.field(default_factory=dict)  # its values from the matrix
    manifest: Manifest | None = None
    buses: Sequence[RestBus] = ()
    definition: TestDefinition | None = None  # none for a scenario that a study or a tool has made
    swept: Sequence[KeyPath] = ()  # the keys that its matrix sets

    @property
    def name(self) -> str:
        return self.keys.name

    @property
    def title(self) -> str:
        return self.name + (f"[{', '.join(f'{key}={value}' for key, value in self.case.items())}]" if self.case else "")

    @property
    def period_ns(self) -> int:
        return round(1e9 / self.keys.rate)

    @property
    def ticks(self) -> int:
        return round(self.keys.duration * self.keys.rate)

    @property
    def formulas(self) -> list[str]:
        """All the text of its authority and its effects that names signals."""
        texts = [
            text for e in self.keys.effects for text in (e.when, self.postcondition_of(e), e.contradiction) if text
        ]
        grant = self.manifest.keys.authority if self.manifest else None
        texts += grant.envelope if grant else ()
        return texts + (self.keys.authority.context.formulas if self.keys.authority else [])

    def postcondition_of(self, effect: Effect) -> str:
        return effect.postcondition or (self.manifest.keys.outcome_readback if self.manifest else "")


def load_cases(
    given: str | os.PathLike[str], overrides: Sequence[str] = (), test_values: Sequence[str] = ()
) -> list[Scenario]:
    """Return one scenario for each case of its matrix. A key that is set leaves the matrix.

    `overrides` come from the command line. `test_values` come from a test's code, and are applied after them.
    """
    document = read_extended(find_file("scenario", given))
    sha256 = written_digest(document)
    of_matrix = apply_overrides(document, [change for change in overrides if change.startswith("matrix")])
    for assignment in (change for change in test_values if change.startswith("matrix")):
        document.override(assignment)
    outside, own = ([one for one in changes if not one.startswith("matrix")] for changes in (overrides, test_values))
    matrix, scenarios = Matrix.take_from(document), []
    required = matrix.without(document, [change for change in (*outside, *own) if change.startswith("seed=")])
    for case, variant in matrix.cases(document, [*outside, *own]):
        changed = apply_overrides(variant, outside)
        for assignment in own:
            variant.override(assignment)
        listed = matrix.listed_values_of(variant)
        chosen = [matrix.paths[key] for key in listed]  # an override to a listed value only selects that case
        changes = [*of_matrix, *(change for change, path in changed.items() if path not in chosen)]
        own_case = {key: value for key, value in listed.items() if key in required}
        definition = TestDefinition(sha256, required, own_case, list(test_values), changes)
        scenarios.append(dataclasses.replace(scenario_from(variant), case=case, definition=definition, swept=chosen))
    return scenarios


def load_scenario(given: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Scenario:
    """Its first case."""
    return load_cases(given, list(overrides))[0]


def scenario_from(document: Document) -> Scenario:
    if "axes" in document.tree:
        raise document.error(("axes",), "belongs in a rig file, but a scenario is needed here. Give rigs to --rig.")
    if not document.tree.keys() & {"policy", "rate", "duration", "checks"}:
        raise document.error((), "is neither a scenario nor a rig: it has no `policy`, and no `axes`.")
    keys = document.validate(ScenarioConfig)
    faults = [_load_fault(document, index) for index in range(len(keys.faults))]
    components: dict[tuple[str, ...], Component] = (
        {("world",): load_component(document, ("world",), "world")} if keys.world is not None else {}
    )
    components |= {
        ("inputs", name): document.validate(load_plugin("policies", "profile", "kind").as_input, ("inputs", name))
        for name in keys.inputs
    }
    components[("policy",)] = load_component(document, ("policy",), "policy")
    for path, given in ((FALLBACK, keys.authority and keys.authority.fallback), (("shadow",), keys.shadow)):
        if given is not None:
            components[path] = load_component(document, path, "policy")
    manifest = load_manifest(keys.authority.manifest) if keys.authority else None
    buses = [_load_bus(document, index) for index in range(len(keys.bus))]
    scenario = Scenario(document, keys, components, faults, manifest=manifest, buses=buses)
    with document.locating():
        if scenario.ticks < 1:
            raise ConfigError("is shorter than one tick. Lengthen it, or raise the rate.", "duration")
        _check_unique("faults", [fault.label for fault in faults])
        _check_unique("checks", [check.name for check in keys.checks])
        _check_unique("measurements", [measurement.name for measurement in keys.measurements])
        _check_unique("effects", [effect.name for effect in keys.effects])
        for index, effect in enumerate(keys.effects):
            if not scenario.postcondition_of(effect):
                raise ConfigError(
                    "is missing. Add the condition that shows success.", "effects", index, "postcondition"
                )
    return scenario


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
