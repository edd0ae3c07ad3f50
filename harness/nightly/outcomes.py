"""How one try of a test came out: by its run folders, and by what its process said or failed to say."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twinrig.bench.wording import describe_exit
from twinrig.evidence.nights.night import NOT_RUN
from twinrig.evidence.properties import properties_of
from twinrig.evidence.record import Record
from twinrig.evidence.run import Run, open_run
from twinrig.evidence.verdict import Verdict
from twinrig.files.link import SOURCES
from twinrig.files.reason_codes import ReasonCode
from twinrig.nightly.dispatch import Ended

_POLL_S = 0.05
_FROM_PYTEST = (ReasonCode.TEST_FAILED, ReasonCode.TEST_FAILED_DURING_RUN)  # pytest's own report says the same


def open_when_closed(folders: Sequence[Path], patience_s: float) -> list[Run]:
    """An engine whose supervisor has died is still stopping the motors, and closes the run after that."""
    deadline = time.monotonic() + patience_s
    for folder in folders:
        while _has_engine(Record.read(folder)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
    return [open_run(folder) for folder in folders]


def _has_engine(record: Record) -> bool:
    for launch in record.events_of("launched"):
        try:
            return b"twinrig.bench.engine" in Path(f"/proc/{launch['processes']['engine']}/cmdline").read_bytes()
        except OSError:
            return False
    return False


def may_be_running(run: Run) -> bool:
    """In virtual time no motor outlasts its process."""
    return not run.result["stop"]["confirmed"] and bool(run.record.events_of("launched"))


def worst_of(runs: Sequence[Run]) -> Run | None:
    """Of equals the last, which is the one that a test failed after."""
    return max(reversed(runs), key=lambda run: run.verdict.exit_code, default=None)


def conclude(
    ended: Ended, runs: Sequence[Run], why_cut: str | None, dirt: str | None = None, required: str | None = None
) -> dict[str, Any]:
    """The fields of an entry in the journal. `why_cut` is given if the process was told to end.

    `dirt` is why the rig is now dirty, and `required` is the source that `--require` names. The outcome is None if it
    was cut from outside while it was starting up.
    """
    outcome, reasons = _judge(ended, runs)
    is_unfinished = ended.answer is None or outcome == Verdict.ABORTED
    was_cut = is_unfinished and (ended.cut_by == "interruption" or ended.status is None)
    if is_unfinished and why_cut:
        outcome, reasons = Verdict.ABORTED, [why_cut, *reasons]
    if dirt and outcome == Verdict.PASS:  # by a run that it began in some other way than with `bench`
        outcome, reasons = Verdict.ABORTED, [f"it left the rig dirty: {dirt}"]
    if required and outcome == Verdict.PASS and not runs:
        outcome, reasons = NOT_RUN, [f"it began no run with `bench`, and --require asks for {required}"]
    unconfirmed = [text for run in runs for code, text in run.coded_reasons if code == ReasonCode.STOP_NOT_CONFIRMED]
    reasons.sort(key=lambda reason: reason not in unconfirmed)
    heard = [run.source for run in runs if run.record.events_of("identified")]
    return {
        "outcome": None if was_cut and not (runs or ended.has_begun) else str(outcome),
        "was_cut": was_cut,
        "reasons": reasons,
        "source": min(heard, key=SOURCES.index, default=None),
        "runs": [run.path.name for run in runs],
        "text": "" if outcome == Verdict.PASS else ended.output or "It printed nothing.",
        "properties": [pair for run in runs for pair in properties_of(run.result)],
    }


def _judge(ended: Ended, runs: Sequence[Run]) -> tuple[str, list[str]]:
    answer, worst = ended.answer, worst_of(runs)
    own = list(worst.reasons) if worst else []
    if answer is None:
        if ended.cut_by or ended.status is None:
            return Verdict.ABORTED, own
        return Verdict.ABORTED, [f"its process died ({describe_exit(ended.status)})", *own]
    if "refusal" in answer:
        return Verdict.BLOCKED, [answer["refusal"]]
    if "outcome" not in answer:  # a scenario, whose run speaks for it
        return (worst.verdict, own) if worst else (Verdict.ABORTED, ["its run folder is gone"])
    return _judge_pytest(answer, runs, worst, own)


def _judge_pytest(
    answer: dict[str, Any], runs: Sequence[Run], worst: Run | None, own: list[str]
) -> tuple[str, list[str]]:
    """A test may expect a red run, so pytest says whether it is red. Its runs then say how."""
    outcome = answer["outcome"]
    if unstopped := [reason for run in runs if not run.result["stop"]["confirmed"] for reason in run.reasons]:
        return Verdict.ABORTED, unstopped
    if outcome == Verdict.PASS:
        return outcome, []
    if answer.get("is_expected") and worst and worst.verdict == Verdict.FAIL:
        return Verdict.PASS, [f"it failed as expected: {answer['reason']}"]
    if outcome == NOT_RUN or not worst or worst.verdict == Verdict.PASS:
        return outcome, [answer["reason"]]
    if worst.record.events_of("assertion"):
        return outcome, [answer["reason"], *(text for code, text in worst.coded_reasons if code not in _FROM_PYTEST)]
    if answer.get("is_error") and worst.verdict != Verdict.FAIL:
        return worst.verdict, own
    return outcome, [*own, *[answer["reason"]] * (own[0] not in answer["reason"])]
