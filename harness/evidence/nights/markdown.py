"""A night's summary in Markdown, short enough for a chat message or a CI job's page."""

import re
from typing import Any

from twinrig.evidence.ledger.describing import printable
from twinrig.evidence.nights import wording
from twinrig.evidence.nights.account import OUTCOMES

_MOST_CAUSES = 50
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&#!$@]|(?<=\w):(?=//|\w+:)|^[-+=]|(?<=^\d)[.)]")


def _text(words: Any) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(" ".join(str(words).split())))


def _row(*cells: Any) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def markdown_of_no_night(headline: str, why: str) -> str:
    return f"# {_text(headline)}\n\n{_text(why)}\n"


def markdown_of(account: wording.Account) -> str:
    lines = [f"# {_text(wording.headline(account))}", ""]
    for warning in wording.warnings_of(account):
        lines += [f"**{_text(warning)}**", ""]
    lines += [_row("Rig", "Source", *OUTCOMES), "|---|---|" + "--:|" * len(OUTCOMES)]
    lines += [_row(rig["name"], rig["source"] or "", *rig["counts"].values()) for rig in account["rigs"]]
    if causes := account["causes"]:
        lines += ["", "## Why it is red"]
    for cause in causes[:_MOST_CAUSES]:
        lines += ["", f"**{cause['outcome']}: {_text(cause['words'])}**"]
        lines += [f"(cause `{cause['id']}`, {wording.describe_age(cause)})", ""]
        lines += [f"- Note: {_text(wording.describe_note(note))}" for note in cause["notes"]]
        lines += [f"- {_text(name)}" for name in wording.some_tests_of(account, cause)]
    if len(causes) > _MOST_CAUSES:
        lines += ["", f"The index has {len(causes) - _MOST_CAUSES} more causes."]
    if account["flags"]:
        lines += ["", "## Trends", "", *(f"- {_text(wording.describe_flag(flag))}" for flag in account["flags"])]
    for remark in wording.remarks_of(account):
        lines += ["", _text(remark)]
    return "\n".join(lines) + "\n"
