"""What is simulated: a scenario on a rig, the keys that vary, and what is taken from each episode."""

import copy
import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from twinrig.config.document import Document
from twinrig.graph.build import RunGraph, build_graph
from twinrig.graph.control.components import policy_among
from twinrig.loop.jit import cache_key
from twinrig.schema.rig import is_rig_override, rig_from
from twinrig.schema.scenario import scenario_from
from twinrig.util.errors import KeyPath


@dataclass(frozen=True)
class SweptParameter:
    """A key that varies, and the values that it may take."""

    key: str
    unit: str
    low: float
    nominal: float
    high: float
    place: str  # in the study, for errors

    def text(self, value: float) -> str:
        return f"{value:.15g} {self.unit}".rstrip()


@dataclass(frozen=True)
class Reduction:
    """One number from an episode: the least, greatest or last value of an expression."""

    column: str
    expression: str
    take: Literal["least", "greatest", "last"]
    is_condition: bool
    between_s: tuple[float, float] | None = None


@dataclass(frozen=True)
class SimulationJob:
    scenario: Document
    rig: Document
    knobs: tuple[SweptParameter, ...] = ()
    tallies: tuple[Reduction, ...] = ()  # beside the scenario's checks

    def documents(self, values: Sequence[float] | None = None, episode: int | None = None) -> tuple[Document, Document]:
        scenario, rig = self.scenario.copy(), self.rig.copy()
        for knob, value in zip(self.knobs, self.nominal if values is None else values, strict=True):
            (rig if is_rig_override(f"{knob.key}=") else scenario).override(
                f"{knob.key}={knob.text(value)}", knob.place
            )
        if episode is not None:
            scenario.override(f"episode={episode}")
        return scenario, rig

    @property
    def nominal(self) -> list[float]:
        return [knob.nominal for knob in self.knobs]

    @property
    def usefulness(self) -> list[str]:
        """The conditions that make an episode useful."""
        return [tally.expression for tally in self.tallies if tally.column in ("done", "well")]

    def assembled(self, values: Sequence[float] | None = None, episode: int | None = None, **options: Any) -> RunGraph:
        """Raises FileError."""
        scenario, rig = self.documents(values, episode)
        return build_graph(scenario_from(scenario), rig_from(rig, "sim"), **options)

    def policy_fingerprint(self, values: Sequence[float] | None = None) -> str:
        return policy_among(self.assembled(values).binding.components).identity.fingerprint

    def changed(self, changes: Mapping[str, Any], origin: Document, path: KeyPath) -> "SimulationJob":
        """With those keys set to values that stand in `origin`, under `path`. A single value needs no key there."""
        scenario, rig = self.scenario.copy(), self.rig.copy()
        for key, value in changes.items():
            document, own = rig if is_rig_override(f"{key}=") else scenario, (*path, key)
            own = own if own in origin.places else path
            *parents, last = target = document.override(f"{key}=0", origin.place_of(own))
            document.at(tuple(parents))[last] = copy.deepcopy(value)
            document.places |= {
                (*target, *at[len(own) :]): p for at, p in origin.places.items() if at[: len(own)] == own
            }
        return dataclasses.replace(self, scenario=scenario, rig=rig)

    @cached_property
    def files(self) -> dict[str, bytes]:
        """All that another computer needs."""
        graph = self.assembled()
        return graph.scenario.document.packed("scenario") | graph.rig.packed()

    @cached_property
    def identity(self) -> str:
        """Changes whenever its results might."""
        graph = self.assembled(logs=False)
        code = [cache_key.cache_key(entry) for entry in graph.program.entries().values()]  # type: ignore[arg-type]
        code = list(
            filter(cache_key.is_cacheable, code)
        )  # the other keys are random, and the fingerprints cover their code
        code += [part.identity.fingerprint for part in graph.binding.components]  # for files too large to be packed
        knobs = [dataclasses.replace(knob, place="") for knob in self.knobs]
        described = (version("twinrig"), sorted(self.files.items()), code, knobs, self.tallies)
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def unpacked(self, files: Mapping[str, bytes], folder: Path) -> "SimulationJob":
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return SimulationJob(
            Document.read(folder / "scenario.yaml"), Document.read(folder / "rig.yaml"), self.knobs, self.tallies
        )
