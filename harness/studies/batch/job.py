"""A simulation job: a scenario on a rig, the parameters that vary, and the results to keep from each episode."""

import copy
import dataclasses
import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from twinrig.config.document import Document
from twinrig.config.expressions import Expression, parse_condition, parse_value
from twinrig.graph.build import RunGraph, build_graph
from twinrig.graph.control.components import policy_among
from twinrig.loop.jit import cache_key
from twinrig.schema.rig import is_rig_override, rig_from
from twinrig.schema.scenario import scenario_from
from twinrig.sdk.fingerprint import identify
from twinrig.util.errors import KeyPath


@dataclass(frozen=True)
class SweptParameter:
    """A key that varies between episodes, with its bounds and its nominal value."""

    key: str
    unit: str
    low: float
    nominal: float
    high: float
    place: str  # the file and line to name in errors

    def assignment(self, value: float) -> str:
        """Return the `KEY=VALUE` text that sets the parameter."""
        return f"{self.key}={value:.15g} {self.unit}".rstrip()


@dataclass(frozen=True)
class Reduction:
    """One result of an episode: the minimum, maximum or last value of an expression."""

    column: str
    expression: str
    take: Literal["least", "greatest", "last"]
    is_condition: bool  # if so, its value is the condition's margin
    between_s: tuple[float, float] | None = None

    def parse(self, signals: dict[str, str]) -> Expression:
        """Parse the expression, given each signal's unit. Raises ConfigError."""
        return (parse_condition if self.is_condition else parse_value)(self.expression, signals | {"time": "s"})


@dataclass(frozen=True)
class SimulationJob:
    scenario: Document
    rig: Document
    parameters: tuple[SweptParameter, ...] = ()
    reductions: tuple[Reduction, ...] = ()  # in addition to the scenario's checks

    @property
    def nominal(self) -> list[float]:
        return [parameter.nominal for parameter in self.parameters]

    @property
    def usefulness_conditions(self) -> list[str]:
        return [reduction.expression for reduction in self.reductions if reduction.column in ("done", "well")]

    def documents(self, values: Iterable[float] | None = None, episode: int | None = None) -> tuple[Document, Document]:
        """Return copies of the scenario and the rig, with the parameters set to `values` or else to nominal."""
        scenario, rig = self.scenario.copy(), self.rig.copy()
        for parameter, value in zip(self.parameters, self.nominal if values is None else values, strict=True):
            document = rig if is_rig_override(f"{parameter.key}=") else scenario
            document.override(parameter.assignment(value), parameter.place)
        if episode is not None:
            scenario.override(f"episode={episode}")
        return scenario, rig

    def to_graph(self, values: Iterable[float] | None = None, episode: int | None = None, **options: Any) -> RunGraph:
        """Build the run graph of one episode. `options` go to `build_graph`. Raises FileError."""
        values = list(self.nominal if values is None else values)
        scenario, rig = self.documents(values, episode)
        drawn = zip(self.parameters, values, strict=True)
        has_drawn_faults = any(one.key.startswith("faults") and value < one.high for one, value in drawn)
        loaded = dataclasses.replace(scenario_from(scenario), has_drawn_faults=has_drawn_faults)
        if any(".twin." in parameter.key for parameter in self.parameters):
            # A drawn twin has no posterior to take a band from, and episodes ignore checks against the twin anyway.
            checks = [check for check in loaded.keys.checks if check.band != "posterior"]
            loaded = dataclasses.replace(loaded, keys=loaded.keys.model_copy(update={"checks": checks}))
        return build_graph(loaded, rig_from(rig, "sim"), **options)

    def policy_fingerprint(self, values: Iterable[float] | None = None) -> str:
        return policy_among(self.to_graph(values).binding.components).identity.fingerprint

    def plant_fingerprint(self) -> str | None:
        """Return the fingerprint of the rig's plant before the variables change it, as a run on that rig has it."""
        others = tuple(parameter for parameter in self.parameters if not parameter.key.startswith("plant."))
        plant = rig_from(dataclasses.replace(self, parameters=others).documents()[1], "sim").plant
        return identify(plant.component, plant.model.spec).fingerprint if plant else None

    def member_keys(self, key: str) -> list[str]:
        """Return that key of each member if the key names a group of the rig, and otherwise the key itself."""
        groups, named = self.rig.tree.get("groups"), re.fullmatch(r"axes[.\[]([\w-]+)\]?([.\[].+)", key)
        members = groups.get(named[1]) if named and isinstance(groups, dict) else None
        return [f"axes.{axis}{named[2]}" for axis in members] if named and isinstance(members, list) else [key]

    def with_keys(self, changes: Mapping[str, object], origin: Document, path: KeyPath) -> "SimulationJob":
        """Return a copy with some keys of the scenario or the rig replaced.

        Errors in a new value point to `origin`: to its key under `path` if there is one, and otherwise to `path`.
        """
        scenario, rig = self.scenario.copy(), self.rig.copy()
        for key, value in changes.items():
            document = rig if is_rig_override(f"{key}=") else scenario
            source = (*path, key) if (*path, key) in origin.places else path
            for member_key in self.member_keys(key):
                *parents, last = target = document.override(f"{member_key}=0", origin.place_of(source))
                document.at(tuple(parents))[last] = copy.deepcopy(value)
                document.places |= {
                    (*target, *at[len(source) :]): place
                    for at, place in origin.places.items()
                    if at[: len(source)] == source
                }
        return dataclasses.replace(self, scenario=scenario, rig=rig)

    @cached_property
    def files(self) -> dict[str, bytes]:
        """Every file that another computer needs to run the job."""
        graph = self.to_graph()
        return graph.scenario.document.packed("scenario") | graph.rig.packed()

    @cached_property
    def identity(self) -> str:
        """A hash of everything that can change the job's results."""
        graph = self.to_graph(logs=False)
        keys = [cache_key.cache_key(entry) for entry in graph.program.entries().values()]  # type: ignore[arg-type]
        # A key that is not cacheable is random. The fingerprints cover that code, and files too large to be packed.
        code = [key for key in keys if cache_key.is_cacheable(key)]
        code += [part.identity.fingerprint for part in graph.binding.components]
        code += [identify(plant.component, plant.model.spec).fingerprint] if (plant := graph.rig.plant) else []
        parameters = [dataclasses.replace(parameter, place="") for parameter in self.parameters]
        inputs = (version("twinrig"), sorted(self.files.items()), code, parameters, self.reductions)
        return hashlib.sha256(repr(inputs).encode()).hexdigest()

    def pack(self) -> "PackedJob":
        return PackedJob(self.identity, self.files, self.parameters, self.reductions)


@dataclass(frozen=True)
class PackedJob:
    """A job in the form that is sent to a cluster worker, which shares no files with the study."""

    identity: str
    files: Mapping[str, bytes]
    parameters: tuple[SweptParameter, ...]
    reductions: tuple[Reduction, ...]

    def unpack(self, folder: Path) -> SimulationJob:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        scenario, rig = Document.read(folder / "scenario.yaml"), Document.read(folder / "rig.yaml")
        return SimulationJob(scenario, rig, self.parameters, self.reductions)
