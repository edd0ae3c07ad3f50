"""Where a test needs hardware, it relabels copies of emulated runs. Nothing here ran on hardware."""

import json
import os
import re
import shutil

import pytest

from support import studies
from support.evidence import relabel_as_hardware
from support.lab import Lab
from support.pages import MARKUP, Page, in_browser, printed_sheets
from support.release import Release, make_runs
from twinrig.release.gate.decision import decide
from twinrig.release.page import write_release_report
from twinrig.studies.map.build import make_map

LOSS = {"kind": "packet_loss", "direction": "command", "probability": "20 %", "start": "0.2 s", "duration": "0.5 s"}
WAIVER = {"requirement": "R-3", "author": "test lead", "reason": f"agreed {MARKUP}", "expires": "2999-01-01"}
# A bar as wide as the page, in the colour of a rehearsal.
REHEARSAL_MARK = re.compile(r"\.5608 \.3529 0 rg\n(?:.*\n){0,3}[\d. ]+ 7[01]\d \d+ re")


def run_below(lab, limit, **options):
    check = {"name": "slow", "always": f"wheel.velocity <= {limit} rad/s"}
    scenario = lab.scenario(name=f"cruise{MARKUP}", checks=[check], faults=[LOSS], requirements=["R-1"])
    return lab.run(scenario, labels={"build": "7"}, **options)


def write_build_report(lab, ids=("R-1",), **keys):
    lab.write("requirements.csv", "id,text\n" + "".join(f"{name},It holds {MARKUP}\n" for name in ids))
    keys = {"version": 1, "profile": "requirements", "build": "7", "requirements": "requirements.csv", **keys}
    manifest = lab.write("build.json", json.dumps(keys))
    return write_release_report(decide(manifest, lab.runs), manifest, lab.runs, lab.folder / "report.html")


def write_policy_report(release):
    return write_release_report(
        release.decide(), release.folder / "release.json", release.runs, release.folder / "report.html"
    )


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return make_runs(Lab(tmp_path_factory.mktemp("made")))


def test_the_decision_and_source_lead_and_the_figures_are_the_runs_own(lab):
    runs = [run_below(lab, 30, seed=seed) for seed in (1, 2, 3)]
    path = write_build_report(lab, ["R-1", "R-2", "R-3"], waivers=[WAIVER])
    page = Page.read(path)
    assert page.words.count("refusalNot a release. Source: emulated") == 1
    assert page.is_in_order(
        "does not support a release", "R-2 is untested", "no evidence about hardware", "Untested: R-2, R-3",
        "Smallest margin", "0 % to 70.8 %", "Injected faults", "timing was not measured", "Twin residuals", "test lead",
    )  # fmt: skip
    margins = sorted(run.result["checks"][0]["margin"] for run in runs)
    assert " ".join(f"{margin:+.4g} rad/s" for margin in margins) in page.words
    assert page.line("margin")[1].min() == margins[0]
    assert f"applied to {min(run.result['faults'][0]['applied'] for run in runs)} of" in page.words
    assert f"{max(run.result['residuals']['wheel.velocity']['rmse'] for run in runs):.4g} rad/s" in page.words
    assert str(lab.folder) not in path.read_text(encoding="utf-8")


def test_sources_are_not_pooled_and_a_failure_has_the_smallest_margin(lab):
    relabel_as_hardware(run_below(lab, 30).path)
    assert "supports the requested release" in Page.read(write_build_report(lab)).words
    run_below(lab, 30, seed=2)
    failed = run_below(lab, 10)
    page = Page.read(write_build_report(lab))
    assert page.is_in_order("1 of 3runs failed", "30 rad/s hardware 1 +", "30 rad/s emulated 1 +", "slow, in run 3")
    assert page.line("margin")[1].min() == failed.result["checks"][0]["margin"]


def test_figures_come_from_raw_records_and_none_from_an_untrusted_run(lab):
    run = run_below(lab, 30)
    run.result["checks"][0]["margin"] = 777.0
    (run.path / "run.json").write_text(json.dumps(run.result))
    assert "+777" not in Page.read(write_build_report(lab)).words
    os.truncate(run.path / "plan.json", 10)
    assert Page.read(write_build_report(lab)).is_in_order("No counted run has a margin", "not trusted")


def test_with_no_evidence_at_all_there_is_still_a_report(lab):
    manifest = lab.write("release.json", '{"version": 1}')
    path = write_release_report(decide(manifest, lab.runs), manifest, lab.runs, lab.folder / "report.html")
    assert Page.read(path).is_in_order("refusal", "No run counts", "No map counts")
    assert path.stat().st_size < 100_000


@pytest.mark.slow
def test_in_a_browser_a_builds_names_stay_text(lab):
    run_below(lab, 30)
    issue = {"id": MARKUP, "summary": MARKUP}
    page, console = in_browser(write_build_report(lab, ["R-1", "R-3"], waivers=[WAIVER], known_issues=[issue]))
    assert console == []
    for words in ("cruise", "It holds ", "agreed "):
        assert words + MARKUP in page.text


@pytest.mark.slow
def test_a_rehearsal_is_marked_on_every_printed_sheet(tmp_path, made):
    sheets = printed_sheets(write_policy_report(Release(tmp_path, made, hardware=False)))
    assert len(sheets) > 2
    assert all(REHEARSAL_MARK.search(sheet) for sheet in sheets)


@pytest.mark.slow
def test_a_policys_report_shows_its_twin_its_region_and_its_pilots(tmp_path, made):
    release = Release(tmp_path, made, hardware=False)
    shutil.rmtree(release.runs / "map")
    make_map(studies.study(tmp_path), release.runs / "map")
    release.edit("map/map.json", lambda found: found.update(policy_fingerprint=release.fingerprint))
    page, console = in_browser(write_policy_report(release))
    assert console == []
    assert page.is_in_order(
        "Within the 95% band", "Smallest margin of policy", "emulated 1 confirmed", "estimate would"
    )
    assert "boundary" in page.drawn
    assert "is not shown" not in page.words.replace("is not shown to", "")


@pytest.mark.slow
def test_a_narrower_release_names_its_limits_and_keeps_excused_failures_apart(tmp_path, made):
    release = Release(tmp_path, made, hardware=True)
    release.write_map(unsafe_above_kg=150)
    page = Page.read(write_policy_report(release))
    assert page.is_in_order("supports only narrower limits", "evidence supports up to", "1 excused")
    assert page.is_in_order("Speed limit 1.2 m/s", "Payload 0 to 180 kg", "Envelope: world.latency 62 ms to 141 ms")
    assert page.is_in_order("Notes from the runs", "the authority monitor took these from the scenario")
    margins, excused = page.words.split("Runs with an excused failure")
    assert ("hardware 2 -" in margins, "hardware 1 -" in excused) == (False, True)


def test_an_analysis_that_changed_after_the_decision_is_not_shown(tmp_path, made):
    release = Release(tmp_path, made, hardware=False)
    gate, arguments = release.decide(), (tmp_path / "release.json", release.runs, tmp_path / "report.html")
    assert "dry, 50 %" in Page.read(write_release_report(gate, *arguments)).words
    release.edit("map/map.json", lambda found: found.update(seed=found["seed"] + 1))
    assert "dry, 50 %" not in Page.read(write_release_report(gate, *arguments)).words
