"""Question 6: whether the bench runs probe the cliff, and tell rival models apart."""

import contextlib
import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twinrig.evidence.gate import commands
from twinrig.evidence.gate.answer import Answer, counted, strength
from twinrig.evidence.gate.attempts import DAMAGE, Attempt
from twinrig.evidence.gate.candidates import departures
from twinrig.evidence.gate.case import Case
from twinrig.evidence.gate.episodes import Episodes
from twinrig.evidence.gate.records import lack_for_failures, note_failures_set_aside
from twinrig.evidence.gate.rivals import Trial, answer_rivals
from twinrig.evidence.gate.waivers import waived
from twinrig.evidence.map_rules import CLIFF_SHARE, usual_margin
from twinrig.evidence.measures import torque_shortfall

Candidate = Mapping[str, Any]


def answer_cliff(case: Case, answer: Answer) -> None:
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


def _missed_failures(case: Case, answer: Answer) -> None:
    """They put the map in doubt, even if their runs are kept in another folder."""
    excuses = dict.fromkeys((run.name for run in case.holdings.attempts), "it is set aside")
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


def _probe(case: Case, answer: Answer, candidates: list[Candidate], folder: Path) -> None:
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
        answer_rivals(answer, trials, near.get("margin", 0.0) / CLIFF_SHARE)
    weakest = None if unrun else next((source for source in sources if source != "hardware"), "hardware")
    answer.rest_on(weakest, "each of the map's candidates", command)


def _near_margins(case: Case) -> dict[str, float]:
    """By column of the episodes: for the least margin, and for each check's."""
    found, newest = {}, case.of_kind("map")[-1]
    with contextlib.suppress(*DAMAGE):  # question 4 says so
        episodes = Episodes.read(case.holdings, newest)
        plain = episodes.rows("plain")
        for column in ("margin", *(f"check.{name}" for name in newest.content["checks"])):
            found[column] = CLIFF_SHARE * (usual_margin(episodes[column][plain]) or 0.0)
    return found


def _is_run_of(case: Case, attempt: Attempt, candidate: Candidate, answer: Answer) -> bool:
    if attempt.result["scenario"] != candidate["name"] or not attempt.record:
        return False
    if moved := departures(case.holdings, case.of_kind("map")[-1], candidate, attempt.record):
        answer.find(f"{attempt.title} is not the candidate {candidate['name']}: it differs in {', '.join(moved[:4])}")
    return not moved


def _was_foreseen(attempt: Attempt, candidate: Candidate, near: Mapping[str, float]) -> bool:
    """By the model that the map's figures rest on. They are in doubt if only a rival foresaw it, or none this much."""
    broken = [check for check in attempt.result["checks"] if check["broken"]]
    predicted = {name: margin for name, margin in candidate["checks"].items() if margin is not None}
    harshest = min([0.0, *(margin for margin in candidate["margins"].values() if margin is not None)])

    def is_near(check: Mapping[str, Any]) -> bool:
        own, width = predicted.get(check["name"], math.inf), near.get(f"check.{check['name']}", 0.0)
        return bool(own <= width and (check["margin"] or 0.0) >= min(own, harshest) - width)

    return len(broken) == len(attempt.failures) and all(map(is_near, broken))


def _measured_margin(case: Case, attempt: Attempt) -> float | None:
    checks = [check for check in attempt.result["checks"] if check["name"] in case.of_kind("map")[-1].content["checks"]]
    return min((check["margin"] for check in checks if check["margin"] is not None), default=None)
