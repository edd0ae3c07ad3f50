"""What stands against any release: failures, and records that are not whole."""

from collections.abc import Iterable

from twinrig.evidence.gate import commands
from twinrig.evidence.gate.answer import Answer, counted, is_same
from twinrig.evidence.gate.attempts import Attempt, moment_of
from twinrig.evidence.gate.case import Case
from twinrig.evidence.gate.waivers import waived
from twinrig.evidence.history import EXPECTED


def lack_for_failures(answer: Answer, attempts: Iterable[Attempt]) -> None:
    """No later pass undoes a failure. Nor does a question's waiver, which may be older than it."""
    for attempt in (attempt for attempt in attempts if attempt.failures):
        words = f"{attempt.title} {'failed' if attempt.verdict == 'fail' else f'was {attempt.verdict}, but'}"
        words += f": {attempt.failures[0]}"
        words += " (its test expects that)" if attempt.result["labels"].get(EXPECTED) == attempt.verdict else ""
        if attempt.excuse:
            answer.find(f"{words}. It does not stand against the release, since {attempt.excuse}")
        else:
            answer.lack(f"{words}. Mend the cause, or waive this run", commands.show(attempt.path), waivable=False)


def note_failures_set_aside(case: Case, answer: Answer, *kinds: str) -> None:
    """Name the failures that are set aside only for their age or a label, since neither fixes their cause."""
    for aside in case.set_aside:
        if aside["kind"] in kinds and aside["failed"] and aside["expired"]:
            answer.warn(
                f"{aside['path']} ({aside['source']}) FAILED. It no longer stands against the release only because "
                "it is older than the evidence window"
            )
        elif aside["kind"] in kinds and aside["failed"] and aside["by_label"]:
            answer.warn(f"{aside['path']} ({aside['source']}) FAILED, and is set aside only because {aside['reason']}")


def note_served_drives(case: Case, answer: Answer) -> None:
    if served := [attempt for attempt in case.attempts if attempt.served_drives]:
        drives = ", ".join(sorted({name for attempt in served for name in attempt.served_drives}))
        words = f"In {counted(len(served), 'run')} the drive was emulated ({drives})"
        about = "the controller alone" if case.is_of_a_build_alone else "no real asset, and never counts as hardware"
        answer.warn(f"{words}. Such a run is evidence about {about}")


def lack_for_damage(case: Case, answer: Answer) -> None:
    """A waiver can excuse one named run, but not a whole question's worth of records that may hide anything."""
    for words in case.holdings.damage:
        answer.lack(words, waivable=False)
    for words in case.holdings.ledger_damage:
        answer.lack(words, commands.CHECK_LEDGER, waivable=False)
    _lack_for_gone_analyses(case, answer)
    for attempt in (attempt for attempt in case.attempts if attempt.doubts):
        words = f"the run {attempt.name} cannot be trusted: {'; '.join(attempt.doubts)}"
        if attempt.excuse:
            answer.find(f"{words[0].upper()}{words[1:]}. It does not stand against the release, since {attempt.excuse}")
        else:
            answer.lack(f"{words}; put back the original", commands.CHECK_LEDGER, waivable=False)


def _lack_for_gone_analyses(case: Case, answer: Answer) -> None:
    for entry in case.holdings.gone:
        policy, created = entry.body.get("policy_fingerprint"), moment_of(entry.body.get("created"))
        if policy and case.keys.policy_fingerprint and not is_same(case.keys.policy_fingerprint, policy):
            continue
        rejected = " that rejected the policy" if entry.body.get("accepted") is False else ""
        words = f"ledger entry {entry.number} is a {entry.kind}{rejected} ({entry.body.get('file')}), which is gone"
        if entry.number in waived(case, "entry"):
            answer.warn(f"The {words}. That is waived")
        elif created and case.window_from and created < case.window_from:
            answer.find(f"The {words}. It is older than the evidence window")
        else:
            advice = "Put it back in the folder of runs, or waive this `entry`"
            answer.lack(f"{words} or was overwritten. {advice}", commands.CHECK_LEDGER, waivable=False)
