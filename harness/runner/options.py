"""The options of a run, which the command line, pytest and Python share."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING

from twinrig.util.errors import FileError

if TYPE_CHECKING:
    from twinrig.graph.build import RunGraph
    from twinrig.schema.rig import Rig

BEGAN_VARIABLE = "TWINRIG_BEGAN_NS"  # passes a campaign's start time to its child processes
HELP = {
    "rig": "A rig file or a shipped name. Without it, the shipped `sim`.",
    "as": "Run the rig as sim, lockstep or emulated, instead of as it is written.",
    "arm": "Allow transmitting on a real port. A motor may move.",
    "seed": "Replace the scenario's seed.",
    "set": "Change a key, such as world.friction=0.5 or 'faults[1].age=1 s'. May be repeated.",
    "label": "Store KEY=VALUE with the run. May be repeated.",
    "runs": "The folder that runs are kept in.",
    "require": "With `hardware`, block a run whose source is anything else.",
    "control": "Also simulate the scenario without each fault, and report each fault's effect on each margin.",
    "wait": "Wait for a busy rig, instead of being blocked.",
}


def _command_start_ns() -> int:
    inherited = os.environ.get(BEGAN_VARIABLE, "")
    return int(inherited) if inherited.isdecimal() else time.time_ns()


@dataclass(frozen=True)
class Options:
    rig: str | os.PathLike[str] | None = None
    form: str | None = None
    arm: bool = False
    seed: int | None = None
    overrides: Sequence[str] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    runs: Path = Path("runs")
    require: str | None = None
    wait: bool = False
    control: bool = False
    is_scratch: bool = False  # the folder is temporary, so the run neither reads nor changes an asset's authority
    test: str | None = None  # the Python test that makes the run
    test_sha256: str | None = None  # of that test's code
    test_values: Sequence[str] = ()  # assignments from that test's code, applied after `overrides`
    began_ns: int = field(default_factory=_command_start_ns)  # a `twinrig stop` after this ends all these runs

    def __post_init__(self) -> None:
        if self.require not in (None, "hardware"):
            raise FileError(f"--require {self.require}: only `hardware` can be required.")
        if self.seed is not None and self.seed < 0:
            raise FileError(f"--seed {self.seed}: it must be 0 or more.")

    @property
    def wait_s(self) -> float:
        return math.inf if self.wait else 0.0

    def runs_real_actions(self, rig: "Rig") -> bool:
        """Whether the rig's actions run their commands and SCPI lines, and are not only emulated."""
        return self.arm and not rig.is_substituted


def parse_labels(assignments: Sequence[str]) -> dict[str, str]:
    for assignment in assignments:
        if "=" not in assignment[1:]:
            raise FileError(f"--label {assignment}: write KEY=VALUE, such as build=1.4.2.")
        if assignment.startswith("sweep.id="):  # the gate and trends leave such runs out
            raise FileError(f"--label {assignment}: only `twinrig sweep` sets that label. Use another key.")
    return {key: value for key, _, value in (assignment.partition("=") for assignment in assignments)}


def prepare_cases(scenario: str | os.PathLike[str], options: Options, only: str | None = None) -> list["RunGraph"]:
    """Load both files and check them against each other, for each case of a matrix or `only` one. Raises FileError."""
    from twinrig.analysis.history import CAMPAIGN
    from twinrig.graph.build import build_graph
    from twinrig.schema.rig import is_rig_override, load_rig
    from twinrig.schema.scenario import load_cases

    seeds = {one.partition("=")[2].strip() for one in options.overrides if one.partition("=")[0].strip() == "seed"}
    if options.seed is not None and seeds - {str(options.seed)}:
        raise FileError(f"--set seed: the seed is also given as {options.seed}, which would replace it. Remove one.")
    overrides = [*options.overrides, *([] if options.seed is None else [f"seed={options.seed}"])]
    cases = load_cases(scenario, *([*filterfalse(is_rig_override, one)] for one in (overrides, options.test_values)))
    rig = load_rig(
        options.rig, options.form, *(filter(is_rig_override, one) for one in (overrides, options.test_values))
    )
    if CAMPAIGN not in options.labels:  # which applies one `set` to rigs of several forms, so its runs get a note
        _refuse_unused_emulator_keys(rig)
    return [build_graph(case, rig) for case in cases if only in (None, case.title)]


def _refuse_unused_emulator_keys(rig: "Rig") -> None:
    for assignment in rig.document.overrides:
        if (unused := rig.unused_emulators(assignment)) and len(unused) == len(rig.emulators_set_by(assignment)):
            name, state = next(iter(unused.items()))
            fix = "Set the key under `twin`" if state == "simulated" else "Delete it"
            can_be_emulated = state == "real" or (rig.form == "sim" and rig.axes[name].as_written.link)
            raise FileError(
                f"--set {assignment}: has no effect, since {name} is {state} in this run and has no emulator. "
                f"{fix}{', or run with `--as lockstep`' if can_be_emulated else ''}."
            )


def prepare(scenario: str | os.PathLike[str], options: Options) -> "RunGraph":
    """Load a scenario that has one case. Raises FileError."""
    graph, *others = prepare_cases(scenario, options)
    if others:
        keys = ", ".join(graph.scenario.case)
        raise graph.scenario.document.error(("matrix",), f"has several cases, and one is needed. Set {keys}.")
    return graph
