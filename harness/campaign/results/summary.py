"""A night in words, for the terminal and for its pages.

A night's summary in Markdown, short enough for a chat message or a CI job's page.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from twinrig.campaign.results.results import OUTCOMES
from twinrig.ledger.summary import printable
from twinrig.util.tables import aligned

Account = Mapping[str, Any]
MOST_TESTS = 5  # named for each cause, where there is no room for all

_MOST_CAUSES = 50
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&#!$@]|(?<=\w):(?=//|\w+:)|^[-+=]|(?<=^\d)[.)]")


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)


def name_of(test: Mapping[str, Any]) -> str:
    return str(test["test"]) + ("" if test["seed"] is None else f", seed {test['seed']}")


def headline(account: Account) -> str:
    night = f"{account['name']}, night {account['night']}"
    return f"{account['verdict'].upper()}  {night}: {describe_counts(account['counts'])} ({account['source']})"


def describe_note(note: Mapping[str, Any]) -> str:
    return f"{' '.join(filter(None, (note['ticket'], note['text'])))} ({note['author']}, {note['created'][:10]})"


def describe_age(cause: Mapping[str, Any]) -> str:
    return f"since the night {cause['since']}" if cause["since"] else "new"


def tests_of(account: Account, cause: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [account["tests"][job - 1] for job in cause["tests"]]


def by_test(account: Account) -> dict[str, list[Mapping[str, Any]]]:
    repeats: dict[str, list[Mapping[str, Any]]] = {}
    for test in account["tests"]:
        repeats.setdefault(test["test"], []).append(test)
    return repeats


def some_tests_of(account: Account, cause: Mapping[str, Any]) -> list[str]:
    return some_of([f"{name_of(test)} on {test['rig']}" for test in tests_of(account, cause)])


def some_of(names: list[str]) -> list[str]:
    return names[:MOST_TESTS] + [f"and {len(names) - MOST_TESTS} more"] * (len(names) > MOST_TESTS)


def warnings_of(account: Account) -> Iterator[str]:
    """What to read before anything else."""
    if account["unfinished"]:
        yield f"This night is not finished: {account['unfinished']}."
    for rig in (rig for rig in account["rigs"] if rig["quarantined"]):
        yield f"{rig['name']} is quarantined: {rig['quarantined']}"


def describe_flag(flag: Mapping[str, Any]) -> str:
    return f"{flag['test']} on {flag['rig']} ({flag['source']}): {flag['words']}"


def remarks_of(account: Account) -> Iterator[str]:
    if account["resumed"]:
        yield "It was resumed " + ("once." if account["resumed"] == 1 else f"{account['resumed']} times.")
    if account["pruned"]:
        yield f"Old passing runs pruned: {len(account['pruned'])}."
    yield from account["remarks"]


def summarise_night(account: Account) -> str:
    lines = [headline(account), *(f"  - {warning}" for warning in warnings_of(account))]
    lines += aligned([(rig["name"], rig["source"] or "", describe_counts(rig["counts"])) for rig in account["rigs"]])
    for cause in account["causes"]:
        lines += ["", f"  {cause['outcome']}: {cause['words']}  [cause {cause['id']}, {describe_age(cause)}]"]
        lines += [f"    note: {describe_note(note)}" for note in cause["notes"]]
        lines += [f"    {name}" for name in some_tests_of(account, cause)]
    if closing := [*(f"Trend: {describe_flag(flag)}" for flag in account["flags"]), *remarks_of(account)]:
        lines += ["", *closing]
    return "\n".join(map(printable, lines))


def _text(words: Any) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(" ".join(str(words).split())))


def _row(*cells: Any) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def markdown_of_no_night(headline: str, why: str) -> str:
    return f"# {_text(headline)}\n\n{_text(why)}\n"


def markdown_of(account: Account) -> str:
    lines = [f"# {_text(headline(account))}", ""]
    for warning in warnings_of(account):
        lines += [f"**{_text(warning)}**", ""]
    lines += [_row("Rig", "Source", *OUTCOMES), "|---|---|" + "--:|" * len(OUTCOMES)]
    lines += [_row(rig["name"], rig["source"] or "", *rig["counts"].values()) for rig in account["rigs"]]
    if causes := account["causes"]:
        lines += ["", "## Why it is red"]
    for cause in causes[:_MOST_CAUSES]:
        lines += ["", f"**{cause['outcome']}: {_text(cause['words'])}**"]
        lines += [f"(cause `{cause['id']}`, {describe_age(cause)})", ""]
        lines += [f"- Note: {_text(describe_note(note))}" for note in cause["notes"]]
        lines += [f"- {_text(name)}" for name in some_tests_of(account, cause)]
    if len(causes) > _MOST_CAUSES:
        lines += ["", f"The index has {len(causes) - _MOST_CAUSES} more causes."]
    if account["flags"]:
        lines += ["", "## Trends", "", *(f"- {_text(describe_flag(flag))}" for flag in account["flags"])]
    for remark in remarks_of(account):
        lines += ["", _text(remark)]
    return "\n".join(lines) + "\n"
