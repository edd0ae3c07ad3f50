"""Edits and relabels copies of evidence, for the tests of the release gate."""

import json

from twinrig.analysis.judge.verdict import judge
from twinrig.record.reader import RunFolder


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_events(folder, change):
    """Edit a run's events, and store the resulting verdict as the run itself would have."""
    events = [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]
    change(events)
    (folder / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    (folder / "run.json").write_text(json.dumps(judge(RunFolder.read(folder)).to_json()))


def relabel_as_hardware(folder):
    """Falsely label a copy of an emulated run as hardware, to test the gate's rules without hardware."""

    def relabel(events):
        for event in events:
            if event["kind"] == "identified":
                assert event["source"] == "emulated"
                event["source"] = "hardware"

    edit_events(folder, relabel)


def gap_texts(gaps):
    return "\n".join(gap.what for gap in gaps)


def unanswered(gate):
    return [answer.number for answer in gate.answers if not answer.answered]
