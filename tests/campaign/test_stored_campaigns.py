"""Files that a campaign stored in format 1 must open in every later release."""

import json
import shutil

import pytest

from support.campaigns import junit_totals
from support.lab import SAMPLES
from support.pages import Page
from twinrig.analysis.history import read_history
from twinrig.campaign.results.journal import CampaignRun
from twinrig.campaign.results.model import CampaignResults
from twinrig.campaign.results.publish import publish

STORED = SAMPLES / "campaign-1"
CAMPAIGN_RUN = "nights/lab/20261225T123437"


def test_a_stored_journal_gives_the_stored_results_again_with_its_note(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "runs") / CAMPAIGN_RUN
    results, stored = (
        publish(CampaignRun(folder)).to_json(),
        json.loads((STORED / CAMPAIGN_RUN / "night.json").read_text()),
    )
    for key in ("verdict", "exit_code", "counts", "rigs", "causes", "tests"):
        assert results[key] == stored[key]
    assert (results["causes"][0]["id"], junit_totals(folder / "junit.xml")) == ("35cb4eb", [1, 1, 0, 0])
    assert Page.read(folder / "index.html").is_in_order("T-7 The target was raised.", "8 rad/s 15 rad/s", "Frames")


def test_stored_results_are_read_without_loss():
    path = STORED / CAMPAIGN_RUN / "night.json"
    assert CampaignResults.read(path).to_json() == json.loads(path.read_text())


def test_a_pruned_run_is_still_read():
    (past,), errors = read_history(STORED)
    assert (past.result.title, past.settings["device.wheel.firmware"], errors) == ("spin", "0.6.11", [])
    assert past.result.checks[0].margin == pytest.approx(2.1033328)
