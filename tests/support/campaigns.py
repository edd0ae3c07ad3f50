"""Writes and runs campaigns, and builds campaign journals without starting child processes."""

import json
import subprocess
import sys
from xml.etree import ElementTree

from twinrig.analysis.history import CAMPAIGN, JOB, NIGHT
from twinrig.campaign.attempt import conclude
from twinrig.campaign.child.launcher import ChildResult
from twinrig.campaign.results.journal import CampaignRun, folder_of_campaign

NAME = "lab"
TOO_FAST = [{"name": "overspeed", "always": "wheel.velocity <= 10 rad/s"}]


def write_campaign(lab, tests, rigs=("sim",), **keys):
    tree = {"version": 1, "name": NAME, "rigs": list(rigs), "tests": list(tests), **keys}
    return lab.write("lab.campaign.yaml", json.dumps(tree, indent=1, default=str))


def run_campaign(lab, campaign, *words):
    """Run a campaign and return its results, which must agree with its exit code."""
    done = lab.command("nightly", campaign, "--json", *words)
    account = json.loads(done.stdout)
    assert account.get("exit_code") == done.returncode, done.stderr
    return account


def spawn_campaign(lab, campaign, *words):
    with (lab.folder / "campaign.txt").open("a") as output:
        command = [sys.executable, "-m", "twinrig", "nightly", str(campaign), *words]
        return subprocess.Popen(command, cwd=lab.folder, stdout=output, stderr=output, start_new_session=True)


def latest(lab, name):
    return folder_of_campaign(lab.runs, NAME) / "latest" / name


def outcomes(account, rig=None):
    return [test["outcome"] for test in account["tests"] if rig in (None, test["rig"])]


def junit_totals(path):
    root = ElementTree.parse(path).getroot()
    return [int(root.get(key)) for key in ("tests", "failures", "errors", "skipped")]


class PaperNight:
    """A campaign run whose tests run in the test's own process."""

    def __init__(self, lab, tests, rig="bench"):
        jobs = [{"job": number, "test": test, "rig": rig, "seed": None} for number, test in enumerate(tests, 1)]
        schedule = {"campaign": NAME, "labels": {}, "rigs": [{"name": rig, "form": "sim"}], "jobs": jobs}
        self.lab = lab
        self.night = CampaignRun.begin(
            folder_of_campaign(lab.runs, NAME), schedule | {"digest": "", "known_causes": {}}
        )
        self.night.record("sitting")

    def run(self, job, scenario=None, answer=None, form="sim", **options):
        labels = {CAMPAIGN: NAME, NIGHT: self.night.name, JOB: self._mark(job)}
        run = self.lab.run(scenario, form=form, labels=labels, **options)
        self.end(job, **conclude(ChildResult(answer or {}, "", 0), [run], None))
        return run

    def end(self, job, outcome, reasons=(), **fields):
        usual = {"was_cut": False, "source": "simulated", "runs": [], "text": "", "properties": [], "diagnosis": None}
        mark = self._mark(job)
        self.night.record("began", job=job, mark=mark)
        fields |= {"outcome": outcome, "reasons": list(reasons), "took_s": 1.5, "log": f"logs/{mark}.log"}
        self.night.record("ended", job=job, mark=mark, **usual | fields)

    def _mark(self, job):
        return f"{job}-{1 + len(self.night.tries().get(job, ()))}"

    def close(self, interruption=None):
        self.night.record("closed", interruption=interruption, flags=[], pruned=[], remarks=[])
        return self.night
