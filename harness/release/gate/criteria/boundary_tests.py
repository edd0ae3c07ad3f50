"""Question 6: whether the bench runs probe the cliff, and tell rival models apart.

Whether the runs of a map's candidates tell its rival models apart.

Whether a run that has a candidate's name is that candidate. `--set` may have moved it somewhere comfortable.
"""

import contextlib
import itertools
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinrig.analysis.acceptance import BOUNDARY_SHARE, typical_margin
from twinrig.analysis.judge.metrics import torque_shortfall
from twinrig.config.document import Document
from twinrig.config.units import parse_quantity
from twinrig.record.reader import RunFolder
from twinrig.release.gate import commands
from twinrig.release.gate.answer import CriterionResult, counted, strength
from twinrig.release.gate.episodes import Episodes
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.integrity import lack_for_failures, note_failures_set_aside
from twinrig.release.gate.inventory import Analysis, Inventory
from twinrig.release.gate.run_evidence import DAMAGE, RunEvidence
from twinrig.release.gate.waivers import waived
from twinrig.schema.rig import is_rig_override
from twinrig.util.errors import ConfigError

_SHAPING = ("world", "faults", "seed", "rate", "duration")  # the policy is held by its fingerprint

_LEAST_DIFFERENCE = 0.01  # of the usual margin; closer predictions count as the same

Candidate = Mapping[str, Any]


def departures(inventory: Inventory, mapped: Analysis, candidate: Mapping[str, Any], record: RunFolder) -> list[str]:
    """The keys in which it differs. The map's own values count even if the candidate's file was edited or is gone."""
    values = {key: value for key, value in candidate["values"].items() if not is_rig_override(f"{key}=")}
    try:
        ran = Document.read(record.path / "scenario.yaml").tree
        written = dict(_leaves(ran, with_names=True))
        moved = [key for key, value in values.items() if not _is_alike(value, written.get(key))]
        if name := _file_of(inventory, mapped, candidate):
            inventory.inputs.append(name)
            moved += _differences(Document.read(inventory.root / name).tree, ran, record.path)
    except DAMAGE:
        return ["its scenario, which cannot be read"]
    moved += ["episode"] if record.plan.episode != candidate.get("episode", 0) else []
    return list(dict.fromkeys(moved))


def _file_of(inventory: Inventory, mapped: Analysis, candidate: Mapping[str, Any]) -> str | None:
    """Only one inside the folder of runs, since a bundle is data."""
    name = Path(mapped.path).parent / candidate["file"]
    is_inside = not name.is_absolute() and ".." not in name.parts
    return name.as_posix() if is_inside and (inventory.root / name).is_file() else None


def _differences(meant: Mapping[str, Any], ran: Mapping[str, Any], folder: Path) -> Iterator[str]:
    """A bench may add checks of its own, after the candidate's."""
    ran = {**ran, "checks": (ran.get("checks") or [])[: len(meant.get("checks") or [])]}
    theirs, ours = (dict(_leaves({key: tree.get(key) for key in (*_SHAPING, "checks")})) for tree in (meant, ran))
    for key in theirs | ours:
        is_copy = key in theirs and _names_file(ours.get(key), folder)  # which the run keeps under another name
        if not is_copy and not _is_alike(theirs.get(key), ours.get(key), exactly=True):
            yield key


def _names_file(value: Any, folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return isinstance(value, str) and (folder / value.partition(":")[0]).is_file()
    return False


def _is_alike(meant: Any, found: Any, exactly: bool = False) -> bool:
    first, second = number_of(meant), number_of(found)
    if first is not None and second is not None:
        return math.isclose(first, second, rel_tol=1e-12 if exactly else 1e-3, abs_tol=1e-9)
    return str(meant).split() == str(found).split()


def number_of(given: Any) -> float | None:
    """In SI, of a value as a file or a map has it. None if it is no number."""
    if str(given).lower() in ("true", "false"):
        return float(str(given).lower() == "true")
    with contextlib.suppress(ConfigError, TypeError, ValueError):
        return parse_quantity(given).value if isinstance(given, str) else float(given)
    return None


def _leaves(node: Any, key: str = "", with_names: bool = False) -> Iterator[tuple[str, Any]]:
    """Under the paths that `--set` would take. An item of a list has its index, and may have its name too."""
    if isinstance(node, dict):
        for name, item in node.items():
            yield from _leaves(item, f"{key}.{name}".lstrip("."), with_names)
    elif isinstance(node, list):
        for index, item in enumerate(node):
            name = item.get("name", item.get("kind")) if isinstance(item, dict) else index
            for path in (f"[{index}]", f"[{name}]", f".{name}") if with_names else (f"[{index}]",):
                yield from _leaves(item, key + path, with_names)
    elif node is not None:
        yield key, node


@dataclass(frozen=True)
class Trial:
    """A run of one candidate, beside the margin that each model predicted for it."""

    candidate: str
    run: RunEvidence
    predicted: Mapping[str, float]  # the map's own model comes first
    measured: float | None

    def __str__(self) -> str:
        title = f"{self.candidate} ({self.run.source})"
        if self.measured is None or not self.predicted:
            return f"{title}: {self.run.verdict}"
        models = ", ".join(f"{model} {margin:.3g}" for model, margin in self.predicted.items())
        nearest = min(self.predicted, key=self.error_of)
        return f"{title}: margin {self.measured:.3g}, nearest to the model {nearest} (predicted: {models})"

    def error_of(self, model: str) -> float:
        assert self.measured is not None
        return abs(self.predicted[model] - self.measured)

    def separates(self, first: str, second: str, least: float) -> bool:
        has_both = first in self.predicted and second in self.predicted
        return has_both and abs(self.predicted[first] - self.predicted[second]) > least

    def favours(self, first: str, second: str, least: float) -> bool:
        """Whether the run's margin is at least twice as far from the second model's prediction as from the first's."""
        is_measured = self.measured is not None and self.separates(first, second, least)
        return is_measured and 2 * self.error_of(first) <= self.error_of(second)


def answer_rivals(answer: CriterionResult, trials: Sequence[Trial], typical_margin: float) -> None:
    least = _LEAST_DIFFERENCE * typical_margin
    models = list(dict.fromkeys(model for trial in trials for model in trial.predicted))
    if not any(
        min(trial.predicted.values(), default=0) < 0 <= max(trial.predicted.values(), default=0) for trial in trials
    ):
        answer.lack("no candidate tells rival models apart; give the study rivals that disagree", commands.MAP)
        return
    for first, second in itertools.combinations(models, 2):
        if not any(trial.separates(first, second, least) for trial in trials):
            what = f"the models {first} and {second} predict the same margins, so no run can tell them apart"
            answer.lack(f"{what}; change or remove {second} in the study", commands.MAP)
        elif first != models[0]:
            continue
        elif against := [trial.candidate for trial in trials if trial.favours(second, first, least)]:
            answer.warn(
                f"On {', '.join(against)}, the rival {second} predicted the run better than the map's own model"
            )
        elif not any(trial.favours(first, second, least) for trial in trials):
            what = f"no run lies clearly nearer to the model {first} than to {second}, or the other way round"
            answer.lack(f"{what}; improve the model, or map more candidates", commands.MAP)


def answer_cliff(case: EvidenceSet, answer: CriterionResult) -> None:
    maps = case.of_kind("map")
    candidates = maps[-1].content["candidates"] if maps else []
    if candidates:
        _probe(case, answer, candidates, Path(maps[-1].path).parent)
    else:
        what = "the map names no bench candidates" if maps else "no map names bench candidates"
        answer.lack(what, commands.MAP)
        answer.rest_on(None, "the map's candidates", commands.run(case.keys, "RUNS/map/candidates/*.scenario.yaml"))
    lack_for_failures(answer, [attempt for attempt in case.driven if attempt.authority.get("stage") != "pilot"])
    _missed_failures(case, answer)
    note_failures_set_aside(case, answer, "run", "transfer")


def _missed_failures(case: EvidenceSet, answer: CriterionResult) -> None:
    """They put the map in doubt, even if their runs are kept in another folder."""
    excuses = dict.fromkeys((run.name for run in case.inventory.attempts), "it is set aside")
    excuses |= dict.fromkeys(waived(case, "run"), "it is waived")
    counting = {run.name: run.excuse for run in case.attempts}
    for transfer in case.of_kind("transfer"):
        title = f"{transfer.path} ({transfer.source})"
        if not transfer.content["missed"]:
            answer.find(f"{title} found no failure that simulation missed")
        for name in transfer.content["missed"]:
            words = f"{title} found that simulation missed the failure of {name}"
            if excuse := counting.get(name, excuses.get(name)):
                answer.warn(f"{words}. It does not stand against the release, since {excuse}")
            else:
                answer.lack(f"{words}. Mend the model and the policy, or waive this run", commands.MAP, waivable=False)


def _probe(case: EvidenceSet, answer: CriterionResult, candidates: list[Candidate], folder: Path) -> None:
    near, unrun, sources, on_cliff, trials = _near_margins(case), [], [], False, []
    for candidate in candidates:
        margins = {model: margin for model, margin in candidate["margins"].items() if margin is not None}
        is_on_cliff = min(margins.values(), default=math.inf) <= near.get("margin", 0.0)
        runs = [attempt for attempt in case.driven if _is_run_of(case, attempt, candidate, answer)]
        for attempt in runs:
            if attempt.failures and _was_foreseen(attempt, candidate, near):
                attempt.excuse = attempt.excuse or "the map foresaw it: this world was chosen on the cliff"
                attempt.was_foreseen = True
        if not (valid := [attempt for attempt in runs if attempt.is_valid]):
            unrun.append(candidate)
            continue
        best = max(reversed(valid), key=lambda attempt: strength(attempt.source))
        sources.append(best.source)
        on_cliff |= is_on_cliff
        trials.append(Trial(candidate["name"], best, margins, _measured_margin(case, best)))
        answer.find(str(trials[-1]))
    if any(attempt.identities.get("world_fingerprint") for attempt in case.driven):
        answer.warn(
            "The world around the rig was simulated, so a run tests only what the rig's own axes and sensors do"
        )
    if weak := sum(bool(attempt.record and torque_shortfall(attempt.record)) for attempt in case.driven):
        answer.warn(f"In {counted(weak, 'run')} that world needed more torque than the drive has")
    files = " ".join(f"RUNS/{shlex.quote((folder / c['file']).as_posix())}" for c in unrun or candidates)
    command = commands.run(case.keys, files)
    if unrun:
        names = ", ".join(candidate["name"] for candidate in unrun)
        answer.lack(
            f"{len(unrun)} of the map's {counted(len(candidates), 'candidate')} had no valid run: {names}", command
        )
    elif not on_cliff:
        answer.lack("no candidate lies near the cliff; widen the study's search", commands.MAP)
    else:
        answer_rivals(answer, trials, near.get("margin", 0.0) / BOUNDARY_SHARE)
    weakest = None if unrun else next((source for source in sources if source != "hardware"), "hardware")
    answer.rest_on(weakest, "each of the map's candidates", command)


def _near_margins(case: EvidenceSet) -> dict[str, float]:
    """By column of the episodes: for the least margin, and for each check's."""
    found, newest = {}, case.of_kind("map")[-1]
    with contextlib.suppress(*DAMAGE):  # question 4 says so
        episodes = Episodes.read(case.inventory, newest)
        plain = episodes.rows("plain")
        for column in ("margin", *(f"check.{name}" for name in newest.content["checks"])):
            found[column] = BOUNDARY_SHARE * (typical_margin(episodes[column][plain]) or 0.0)
    return found


def _is_run_of(case: EvidenceSet, attempt: RunEvidence, candidate: Candidate, answer: CriterionResult) -> bool:
    if attempt.result["scenario"] != candidate["name"] or not attempt.record:
        return False
    if moved := departures(case.inventory, case.of_kind("map")[-1], candidate, attempt.record):
        answer.find(f"{attempt.title} is not the candidate {candidate['name']}: it differs in {', '.join(moved[:4])}")
    return not moved


def _was_foreseen(attempt: RunEvidence, candidate: Candidate, near: Mapping[str, float]) -> bool:
    """By the model that the map's figures rest on. They are in doubt if only a rival foresaw it, or none this much."""
    broken = [check for check in attempt.result["checks"] if check["broken"]]
    predicted = {name: margin for name, margin in candidate["checks"].items() if margin is not None}
    harshest = min([0.0, *(margin for margin in candidate["margins"].values() if margin is not None)])

    def is_near(check: Mapping[str, Any]) -> bool:
        own, width = predicted.get(check["name"], math.inf), near.get(f"check.{check['name']}", 0.0)
        return bool(own <= width and (check["margin"] or 0.0) >= min(own, harshest) - width)

    return len(broken) == len(attempt.failures) and all(map(is_near, broken))


def _measured_margin(case: EvidenceSet, attempt: RunEvidence) -> float | None:
    checks = [check for check in attempt.result["checks"] if check["name"] in case.of_kind("map")[-1].content["checks"]]
    return min((check["margin"] for check in checks if check["margin"] is not None), default=None)
