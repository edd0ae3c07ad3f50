"""Helpers that write and run campaigns, and that build a campaign run's journal without child processes."""

import json
import subprocess
import sys
from xml.etree import ElementTree

from twinrig.analysis.history import CAMPAIGN, JOB, NIGHT
from twinrig.campaign.child.launcher import ChildReply, ChildResult
from twinrig.campaign.outcome import judge_attempt
from twinrig.campaign.results.journal import CampaignRun, campaign_folder_of
from twinrig.campaign.results.model import AttemptEnded, AttemptStarted, ExecutionEnded, ExecutionStarted, RunScheduled

NAME = "lab"
TOO_FAST = [{"name": "overspeed", "always": "wheel.velocity <= 10 rad/s"}]


def write_campaign(lab, tests, rigs=("sim",), **keys):
    tree = {"version": 1, "name": NAME, "rigs": list(rigs), "tests": list(tests), **keys}
    return lab.write("lab.campaign.yaml", json.dumps(tree, indent=1, default=str))


def run_campaign(lab, campaign, *arguments):
    """Run `twinrig nightly`, and return its JSON results, which must agree with its exit code."""
    done = lab.command("nightly", campaign, "--json", *arguments)
    results = json.loads(done.stdout)
    assert results.get("exit_code") == done.returncode, done.stderr
    return results


def spawn_campaign(lab, campaign, *arguments):
    with (lab.folder / "campaign.txt").open("a") as output:
        command = [sys.executable, "-m", "twinrig", "nightly", str(campaign), *arguments]
        return subprocess.Popen(command, cwd=lab.folder, stdout=output, stderr=output, start_new_session=True)


def latest(lab, name):
    return campaign_folder_of(lab.runs, NAME) / "latest" / name


def outcomes(results, rig=None):
    return [test["outcome"] for test in results["tests"] if rig in (None, test["rig"])]


def junit_totals(path):
    """Return the numbers of tests, failures, errors and skipped tests."""
    root = ElementTree.parse(path).getroot()
    return [int(root.get(key)) for key in ("tests", "failures", "errors", "skipped")]


def record_attempt(campaign_run, job, outcome, reasons=(), **fields):
    """Record the start and the end of an attempt."""
    attempt_id = _next_attempt_id(campaign_run, job)
    defaults = {"was_interrupted": False, "source": "simulated", "runs": [], "output": "", "properties": []}
    fields |= {"outcome": outcome, "reasons": list(reasons), "duration_s": 1.5, "log": f"logs/{attempt_id}.log"}
    campaign_run.record(AttemptStarted(job=job, attempt_id=attempt_id))
    campaign_run.record(AttemptEnded(job=job, attempt_id=attempt_id, diagnosis=None, **defaults | fields))


def record_end(campaign_run):
    campaign_run.record(ExecutionEnded(interruption=None, flags=[], pruned=[], remarks=[]))


def _next_attempt_id(campaign_run, job):
    return f"{job}-{1 + len(campaign_run.attempts().get(job, ()))}"


class JournalBuilder:
    """Builds a campaign run with one job for each name in `tests`. Its runs are made in this process."""

    def __init__(self, lab, tests, rig="bench"):
        jobs = [{"job": number, "test": test, "rig": rig, "seed": None} for number, test in enumerate(tests, 1)]
        schedule = RunScheduled(
            campaign=NAME, inputs_hash="", labels={}, rigs=[{"name": rig, "form": "sim"}], jobs=jobs
        )
        self.lab = lab
        self.campaign_run = CampaignRun.create(campaign_folder_of(lab.runs, NAME), schedule)
        self.campaign_run.record(ExecutionStarted())

    def run(self, job, scenario=None, reply=None, form="sim", **options):
        labels = {CAMPAIGN: NAME, NIGHT: self.campaign_run.name, JOB: _next_attempt_id(self.campaign_run, job)}
        run = self.lab.run(scenario, form=form, labels=labels, **options)
        self.attempt(job, **dict(judge_attempt(ChildResult(ChildReply(**reply or {}), "", 0), [run])))
        return run

    def attempt(self, job, outcome, reasons=(), **fields):
        record_attempt(self.campaign_run, job, outcome, reasons, **fields)

    def close(self):
        record_end(self.campaign_run)
        return self.campaign_run
