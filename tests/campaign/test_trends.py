"""`twinrig trends`: its summary, its document and its page."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from support.campaigns import TOO_FAST
from support.history import blocked, night_name, past, store_history
from support.lab import ODRIVE, SAMPLES, profile
from support.pages import MARKUP, Page, in_browser
from twinrig.analysis.history import NIGHT, read_history, record_pruned
from twinrig.api import Bench
from twinrig.campaign.results.model import CampaignResults
from twinrig.campaign.trends.build import trends_of
from twinrig.campaign.trends.model import TrendsDocument
from twinrig.campaign.trends.page import write_trends
from twinrig.campaign.trends.summary import summarise_trends
from twinrig.cli import app
from twinrig.config.units import DisplayUnit
from twinrig.runner.options import Options

STORED = SAMPLES / "trends-1.json"
STORED_RESULTS = SAMPLES / "campaign-1/nights/lab/20261225T123437/night.json"
NOT_RUN = {"outcome": "not run", "reasons": ["bench was quarantined"], "runs": []}
CALIBRATIONS = SAMPLES / "calibration-1"


def trends(runs, *arguments):
    return CliRunner().invoke(app, ["trends", "--runs", str(runs), *map(str, arguments)])


def series_in(timeline):
    return {(one["kind"], one["name"]): one for one in timeline["series"]}


def two_rigs():
    """On `bench`, `hold` erodes through a firmware change. On `desk`, `brake` is steady, and was blocked once."""
    history = []
    for night in range(12):
        parameters = {"wheel": {"gain": "0.1" if night < 4 else "0.2", "mode": "a" if night < 9 else "b", "poles": "7"}}
        history.append(past(night, 4 - 0.25 * night, firmware="1.0" if night < 6 else "1.1", parameters=parameters))
        desk = {"rig": "desk", "scenario": "brake", "form": "emulated"}
        history.append(blocked(night, **desk) if night == 5 else past(night, source="emulated", **desk))
    return history


@pytest.fixture
def runs(tmp_path):
    return store_history(tmp_path / "runs", two_rigs())


def test_the_summary_has_the_flags_first_and_every_source(runs):
    done = trends(runs)
    lines = done.stdout.splitlines()
    assert (done.exit_code, lines[0]) == (1, f"1 flag in 24 runs of 12 nights, {night_name(0)} to {night_name(11)}")
    assert lines[1].split()[:5] == ["ERODING", "hold", "on", "bench", "(hardware):"] and "about 5 nights" in lines[1]
    assert {"bench (hardware)", "desk (emulated)"} < set(lines)
    assert "  brake: passing; 11 passed, 1 inconclusive in the last 12 nights" in lines
    assert f"  wheel.mode changed from a to b in {night_name(9)}" in lines
    assert "lateness" not in done.stdout and "lateness p99" in trends(runs, "--test", "hold").stdout


def test_the_document_has_each_metric_by_night_and_by_firmware(runs):
    document = json.loads(trends(runs, "--json").stdout)
    bench, desk = document["rigs"]
    assert (document["format"], document["kind"], document["source"]) == (1, "trends", "emulated")
    assert [(one["firmware"], one["nights"], one["passed"]) for one in bench["firmwares"]] == [
        ("1.0", 6, 6),
        ("1.1", 6, 6),
    ]
    metrics = series_in(bench["tests"][0])
    assert metrics["margin", "overspeed"]["middle"] == [4 - 0.25 * night for night in range(12)]
    assert [one["median"] for one in metrics["margin", "overspeed"]["by_firmware"]] == [3.375, 1.875]
    assert (metrics["timing", "missed ticks"]["middle"][0], metrics["timing", "work p50"]["middle"][0]) == (0.1, 12e-6)
    assert series_in(bench)["drive parameter", "wheel.gain"]["middle"] == [0.1] * 4 + [0.2] * 8
    assert 5 not in series_in(desk["tests"][0])["margin", "overspeed"]["points"] and desk["changes"] == []


def test_an_invalid_run_gives_its_timing_and_no_margin(tmp_path):
    (rig,) = trends_of(store_history(tmp_path, [past(0), past(1, 0.1, verdict="invalid")])).to_json()["rigs"]
    metrics = series_in(rig["tests"][0])
    assert (metrics["margin", "overspeed"]["points"], metrics["timing", "longest gap"]["points"]) == ([0], [0, 1])


@pytest.mark.parametrize(
    ("arguments", "code", "count"),
    [
        (["--rig", "desk"], 0, 12),
        (["--test", "h*"], 1, 12),
        (["--since", "2026-01-11"], 0, 4),
        (["--since", "9999w"], 1, 24),
    ],
)
def test_options_choose_runs(runs, arguments, code, count):
    done = trends(runs, *arguments, "--json")
    assert (done.exit_code, json.loads(done.stdout)["runs"]) == (code, count)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rig", "bensh"], "bench"),
        (["--test", "brak"], "brake"),
        (["--since", "spring"], "Write 2026-03-01"),
        (["--since", "2099-01-01"], "no runs since"),
        (["--out", "runs/pruned.jsonl"], "must end in .html"),
        (["--runs", "nowhere"], "has no runs"),
    ],
)
def test_no_runs_or_a_bad_option_exits_with_2(runs, arguments, message):
    done = trends(runs, *arguments, "--json")
    assert done.exit_code == 2 and message in json.loads(done.stdout)["error"]


def test_a_damaged_run_is_named_and_the_rest_are_used(runs):
    (runs / "cut").mkdir()
    (runs / "cut/run.json").write_text('{"format": 1, "scen')
    done = trends(runs)
    assert done.exit_code == 1 and f"Omitted: {runs / 'cut'}" in done.stdout


def store_campaign_run(runs, night, ran, names=("hold",), otherwise=NOT_RUN):
    """Store a campaign run's results, in which each test passed with the run `ran`, or else had `otherwise`."""
    (folder := runs / "nights/mine" / night_name(night)).mkdir(parents=True)
    (folder / "journal.jsonl").touch()
    outcome = {"outcome": "pass", "reasons": [], "runs": [ran.name]} if ran else otherwise
    stored = json.loads(STORED_RESULTS.read_text())
    tests = [stored["tests"][0] | {"test": name, "rig": "bench", **outcome} for name in names]
    CampaignResults.model_validate(stored | {"tests": tests}).write(folder / "night.json")


@pytest.mark.parametrize(("absent", "code"), [(1, 0), (2, 1), (20, 1)])
def test_a_test_on_a_quarantined_rig_is_neither_passing_nor_retired(tmp_path, absent, code):
    store_history(tmp_path, [last := past(0), past(absent, rig="desk")])
    store_campaign_run(tmp_path, 0, last)
    for night in range(1, absent + 1):
        store_campaign_run(tmp_path, night, None, ("hold", "new"))
    done, message = trends(tmp_path), f"has had no run since {night_name(1)}: bench was quarantined"
    assert (
        done.exit_code == code and "hold: inconclusive" in done.stdout and "1 test had no conclusive run" in done.stdout
    )
    assert f"Omitted: new on bench {message}" in done.stdout and (f"the test {message}" in done.stdout) == bool(code)


@pytest.mark.parametrize(("outcome", "code"), [("fail", 1), ("aborted", 1), ("pass", 0)])
def test_a_test_that_fails_before_it_starts_a_run_is_not_passing(tmp_path, outcome, code):
    store_history(tmp_path, [last := past(0)])
    store_campaign_run(tmp_path, 0, last)
    for night in (1, 2):
        store_campaign_run(
            tmp_path, night, None, otherwise={"outcome": outcome, "reasons": ["assert 0 == 24"], "runs": []}
        )
    done = trends(tmp_path)
    assert (done.exit_code, "assert 0 == 24" in done.stdout) == (code, bool(code))


def test_a_run_that_its_test_expects_to_fail_is_ignored(lab):
    bench = Bench(Options(runs=lab.runs), lab.folder)
    bench.run(lab.scenario(name="good"))
    bench.run(lab.scenario(name="bad", checks=TOO_FAST), verdict="fail")
    done = trends(lab.runs)
    assert done.exit_code == 0 and "good: passing" in done.stdout and "bad" not in done.stdout


def test_the_page_has_caveats_unless_all_data_is_recent_and_analysed(tmp_path):
    def banner(name, history, days_later=0):
        document = trends_of(store_history(tmp_path / name, history))
        document.created = f"2026-01-{20 + days_later}T09:00:00+00:00"
        return Page.read(write_trends(document, tmp_path / "page.html")).words

    steady = [past(night) for night in range(20)]
    assert "nothing flagged" in banner("well", steady)
    for caveat, page in {
        "The last night was 9 days before": banner("stale", steady, 9),
        "skipped for 1 margin": banner("edited", [past(night, limit=str(night > 17)) for night in range(20)]),
        "No longer run, and so not flagged: 1 test": banner("gone", [past(0, rig="desk"), *steady]),
    }.items():
        assert caveat in page and "nothing flagged" not in page


def test_calibrations_are_tied_to_a_rig_by_their_data(tmp_path):
    history = two_rigs()
    runs, (bench, desk) = store_history(tmp_path, history), (history[::2], history[1::2])

    def store(stem, kind, data, friction=0.01, **changes):
        document = json.loads((CALIBRATIONS / f"{kind}.json").read_text()) | {"name": "wheel", "alarms": []} | changes
        document["data"] = [document["data"][0] | {"name": one.name, "date": one.result.started} for one in data]
        estimate = next(iter(document["parameters"].values())) | {"median": friction, "low": 0.0, "high": 1.0}
        document["parameters"] = (document["parameters"] if kind == "posterior" else {}) | {"friction": estimate}
        (runs / f"{stem}.json").write_text(json.dumps(document, indent=1))

    for night in range(1, 12):
        store(f"night-{night}", "posterior", bench[night - 1 : night + 1], night / 100)
    store("tracked", "track", desk[:1])
    store("mixed", "posterior", history[:2])
    store("foreign", "posterior", [past(0)])
    alarm = {"kind": "residual", "data": "", "signal": "velocity", "statistic": 2.0}
    store("alarmed", "track", desk[1:2], alarms=[alarm | {"time_s": 0.0, "data_time_s": 0.0, "until_s": 1.0}])
    diagnostics = json.loads((CALIBRATIONS / "posterior.json").read_text())["diagnostics"]
    store("unconverged", "posterior", desk[:1], diagnostics=diagnostics | {"converged": False})
    store("damaged", "posterior", desk[:1], form=None, name=None)
    document = trends_of(runs).to_json()
    found = series_in(document["rigs"][0])["calibrated", "wheel.friction"]
    assert (found["points"], found["drift"]["slope_per_night"]) == (list(range(1, 12)), pytest.approx(0.01))
    assert list(series_in(document["rigs"][1])) == [("tracked", "wheel.friction")]
    left_out = [Path(reason.partition(": ")[0]).stem for reason in document["left_out"]]
    assert left_out == ["alarmed", "damaged", "foreign", "mixed", "unconverged"]
    assert ["is damaged" in reason for reason in document["left_out"]] == [False, True, False, False, False]


def test_the_page_marks_firmware_and_draws_the_trend(runs, tmp_path):
    assert f"Report: {tmp_path / 'page.html'}" in trends(runs, "--out", tmp_path / "page.html").stdout
    page = Page.read(tmp_path / "page.html")
    assert page.is_in_order(
        "1 flag", "reaches zero in about 5 nights", "measurements of real hardware", "an emulated drive"
    )
    (nights, line), layout = page.data[0]["traces"], page.data[0]["layout"]
    assert (nights["y"][0], nights["y"][-1], line["y"]) == (4, 1.25, [3.25, 1.25])
    assert [(note["text"], note["x"]) for note in layout["annotations"]] == [("1.1", "2026-01-07T02:00")]


def test_a_margin_is_shown_in_the_scenarios_unit_and_stored_in_si(tmp_path):
    history = [past(night, 4 - 0.25 * night) for night in range(12)]
    for one in history:
        one.result.checks[0].display_units = {"rad/s": DisplayUnit(name="mrad/s", scale=1e-3)}
    document = trends_of(store_history(tmp_path, history))
    assert document.rigs[0].tests[0].series[0].median[-1] == 1.25
    assert "1250 mrad/s" in document.flags[0].message and " rad/s" not in summarise_trends(document)
    points, line = Page.read(write_trends(document, tmp_path / "page.html")).data[0]["traces"]
    assert (points["y"][-1], line["y"][-1]) == (1250, pytest.approx(1250))


def test_a_twin_residual_is_shown_in_the_unit_that_the_run_shows(tmp_path):
    residual = {"rmse": 0.2, "max": 0.3, "ahead_rmse": 0.1, "samples": 9, "unit": "rad/s"}
    run = past(0, residuals={"wheel.velocity": residual})
    run.result.checks[0].display_units = {"rad/s": DisplayUnit(name="mrad/s", scale=1e-3)}
    (test,) = trends_of(store_history(tmp_path, [run])).rigs[0].tests
    (series,) = (one for one in test.series if one.name == "wheel.velocity")
    assert (series.median, series.show(0.1)) == ([0.1], "100 mrad/s")


def test_the_banner_names_the_flag_and_the_caveats_follow_it(tmp_path):
    document = trends_of(store_history(tmp_path, [past(0, -1)]))
    page = Page.read(write_trends(document, tmp_path / "page.html"))
    assert page.is_in_order("1 flag", document.flags[0].message, "Notes", "Drift detection", "Flags")


@pytest.mark.parametrize(
    ("nights", "labels"),
    [
        ([0], ["1 Jan"]),
        ([0, 1, 2], ["1 Jan", "2 Jan", "3 Jan"]),
        ([0, 0.25, 0.5], ["1 Jan 02:00", "1 Jan 08:00", "1 Jan 14:00"]),
        ([0, 365], ["1 Jan 2026", "1 Jan 2027"]),
    ],
)
def test_each_tick_is_at_a_night_and_has_its_own_label(tmp_path, nights, labels):
    document = trends_of(store_history(tmp_path, [past(night) for night in nights]))
    page = Page.read(write_trends(document, tmp_path / "page.html"))
    assert {tuple(plot["layout"]["xaxis"]["ticktext"]) for plot in page.data} == {tuple(labels)}
    assert {len(set(trace["x"])) for trace in page.traces(type="bar")} == {len(nights)}


def test_a_year_is_decimated_without_losing_its_worst_night(tmp_path):
    history = [past(n, 0.5 if n == 100 else 5 + n % 7 / 11, firmware=str(n)) for n in range(365)]
    page = Page.read(write_trends(trends_of(store_history(tmp_path, history)), tmp_path / "page.html"))
    margin = page.traces(mode="lines+markers")[0]
    assert (len(margin["y"]), min(margin["y"])) == (90, 0.5)
    assert max(len(json.dumps(plot)) for plot in page.data) < 5000


def test_a_stored_document_can_still_be_shown(tmp_path):
    document = TrendsDocument.read(STORED)
    assert document.to_json() == json.loads(STORED.read_text())
    assert "ERODING      hold on bench (hardware)" in summarise_trends(document)
    assert "reaches zero in about 5 nights" in Page.read(write_trends(document, tmp_path / "page.html")).words


@pytest.mark.slow
def test_in_a_browser_every_chart_is_drawn_and_names_stay_text(tmp_path):
    names = {"scenario": MARKUP, "rig": MARKUP, "check": MARKUP}
    history = [past(n, 4 - 0.25 * n, firmware=f"{n // 6}<sup>y</sup>", **names) for n in range(12)]
    page, console = in_browser(write_trends(trends_of(store_history(tmp_path, history)), tmp_path / "page.html"))
    assert console == [] and MARKUP in page.words and "1<sup>y</sup>" in page.drawn


def test_control_characters_in_names_do_not_reach_the_terminal(tmp_path):
    assert "\x1b" not in summarise_trends(trends_of(store_history(tmp_path, [past(0, -1, scenario="a\x1b[2Jb")])))


def test_pruning_and_seeds_change_no_setup_and_an_edit_does(lab):
    for options in ({"seed": 1}, {"seed": 2}, {"changes": {"duration": "0.3 s"}}):
        lab.run(lab.scenario(duration="0.2 s"), labels={"firmware": "abc"}, **options)
    history = read_history(lab.runs)[0]
    first, second, edited = setups = [one.setup for one in history]
    assert first == second and first.scenario != edited.scenario and first.firmware == "0.6.11 (abc)"
    for one in history:
        record_pruned(lab.runs, one)
        shutil.rmtree(one.path)
    assert [one.setup for one in read_history(lab.runs)[0]] == setups


@pytest.mark.slow
def test_friction_that_grows_each_night_is_flagged_before_the_test_fails(lab):
    scenario = lab.scenario(
        policy=profile("torque", ("0 s", "0.04 N*m")),
        duration="0.5 s",
        faults=[{"kind": "packet_loss", "direction": "command", "probability": "30 %"}],
        checks=[{"name": "gets-going", "finally": "wheel.velocity > 15 rad/s"}],
        measurements=[{"name": "mean-speed", "mean": "wheel.velocity"}],
    )
    found = []
    for night in range(30):
        friction = {"axes.wheel.emulator.coulomb_friction": f"{12 + 0.6 * night} mN*m"}
        run = lab.run(scenario, ODRIVE, changes=friction, seed=night, labels={NIGHT: night_name(night)})
        found.append(json.loads(trends(lab.runs, "--json").stdout))
        if run.verdict != "pass":
            break
    warned, flag = next((night, one["flags"][0]) for night, one in enumerate(found) if one["flags"])
    print(f"flagged in night {warned + 1}: {flag['words']}; failed in night {len(found)}")
    assert (flag["kind"], flag["source"], flag["margin"]) == ("eroding", "emulated", "gets-going")
    assert night - warned >= 8 and flag["nights_left"]["estimate"] == pytest.approx(night - warned, abs=3)
    assert (run.verdict, [one["kind"] for one in found[-1]["flags"]]) == ("fail", ["regressed"])
    metrics = series_in(found[-1]["rigs"][0]["tests"][0])
    assert metrics["measurement", "mean-speed"]["drift"]["slope_per_night"] < 0
    assert metrics["twin gap", "wheel.velocity"]["drift"]["slope_per_night"] > 0
