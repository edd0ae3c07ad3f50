"""A campaign run's results as text: for the terminal, and as Markdown for a chat message or a CI job's page."""

import re
from collections.abc import Iterator, Mapping

from twinrig.campaign.results.model import OUTCOMES, CampaignResults, Cause, JobResult, Note, TrendFlag
from twinrig.ledger.summary import printable
from twinrig.util.tables import aligned

_MAX_NAMES = 5
_MAX_CAUSES = 50
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|~&#!$@]|(?<=\w):(?=//|\w+:)|^[-+=]|(?<=^\d)[.)]")


def headline(results: CampaignResults) -> str:
    title = f"{results.name}, campaign run {results.campaign_run}"
    return f"{results.verdict.upper()}  {title}: {describe_counts(results.counts)} ({results.source})"


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)


def describe_age(cause: Cause) -> str:
    return f"since {cause.since}" if cause.since else "new"


def describe_flag(flag: TrendFlag) -> str:
    return f"{flag.test} on {flag.rig} ({flag.source}): {flag.message}"


def jobs_by_test(results: CampaignResults) -> dict[str, list[JobResult]]:
    jobs: dict[str, list[JobResult]] = {}
    for job in results.jobs:
        jobs.setdefault(job.test, []).append(job)
    return jobs


def abbreviate(names: list[str]) -> list[str]:
    """Return the first few names, followed by the number of the others."""
    return [*names[:_MAX_NAMES], f"and {len(names) - _MAX_NAMES} more"] if len(names) > _MAX_NAMES else names


def warnings_of(results: CampaignResults) -> Iterator[str]:
    """Yield the warnings that go at the top of every report."""
    if results.unfinished:
        yield f"This campaign run is not finished: {results.unfinished}."
    for rig in results.rigs:
        if rig.quarantined:
            yield f"{rig.name} is quarantined: {rig.quarantined}"


def remarks_of(results: CampaignResults) -> Iterator[str]:
    if count := results.resume_count:
        yield f"This campaign run was resumed {'once' if count == 1 else f'{count} times'}."
    if results.pruned:
        yield f"Old passed runs pruned: {len(results.pruned)}."
    yield from results.remarks


def summarise_results(results: CampaignResults) -> str:
    lines = [headline(results), *(f"  - {warning}" for warning in warnings_of(results))]
    lines += aligned([(rig.name, rig.source or "", describe_counts(rig.counts)) for rig in results.rigs])
    for cause in results.causes:
        lines += ["", f"  {cause.outcome}: {cause.message}  [cause {cause.id}, {describe_age(cause)}]"]
        lines += [f"    note: {_describe_note(note)}" for note in cause.notes]
        lines += [f"    {name}" for name in _job_names(results, cause)]
    if footer := [*(f"Trend: {describe_flag(flag)}" for flag in results.flags), *remarks_of(results)]:
        lines += ["", *footer]
    return "\n".join(map(printable, lines))


def markdown_of(results: CampaignResults) -> str:
    lines = [f"# {_escape(headline(results))}", ""]
    for warning in warnings_of(results):
        lines += [f"**{_escape(warning)}**", ""]
    lines += [_table_row("Rig", "Source", *OUTCOMES), "|---|---|" + "--:|" * len(OUTCOMES)]
    lines += [_table_row(rig.name, rig.source or "", *rig.counts.values()) for rig in results.rigs]
    if results.causes:
        lines += ["", "## Tests that did not pass"]
    for cause in results.causes[:_MAX_CAUSES]:
        lines += ["", f"**{cause.outcome}: {_escape(cause.message)}**"]
        lines += [f"(cause `{cause.id}`, {describe_age(cause)})", ""]
        lines += [f"- Note: {_escape(_describe_note(note))}" for note in cause.notes]
        lines += [f"- {_escape(name)}" for name in _job_names(results, cause)]
    if len(results.causes) > _MAX_CAUSES:
        lines += ["", f"The HTML report lists {len(results.causes) - _MAX_CAUSES} more causes."]
    if results.flags:
        lines += ["", "## Trends", "", *(f"- {_escape(describe_flag(flag))}" for flag in results.flags)]
    for remark in remarks_of(results):
        lines += ["", _escape(remark)]
    return "\n".join(lines) + "\n"


def markdown_of_not_started(title: str, reason: str) -> str:
    return f"# {_escape(title)}\n\n{_escape(reason)}\n"


def _describe_note(note: Note) -> str:
    return f"{' '.join(filter(None, (note.ticket, note.text)))} ({note.author}, {note.created[:10]})"


def _job_names(results: CampaignResults, cause: Cause) -> list[str]:
    return abbreviate([f"{job.title} on {job.rig}" for job in results.jobs_of(cause)])


def _escape(value: object) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(" ".join(str(value).split())))


def _table_row(*cells: object) -> str:
    return f"| {' | '.join(map(_escape, cells))} |"
