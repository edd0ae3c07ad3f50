import os

import numpy as np
import pyarrow as pa
import pytest

from support.calibration import WHEEL_POSTERIOR
from support.pages import MARKUP, Page, in_browser
from twinrig.analysis.run import Run, open_run
from twinrig.record import streams
from twinrig.record.events import ActionDone, TestFailed
from twinrig.record.plan import RunPlan
from twinrig.record.result import RunResult
from twinrig.report.plots import downsample, fault_windows, lateness_histogram
from twinrig.report.run_page import write_report
from twinrig.runner.results import amend_run
from twinrig.util.errors import FileError

LOSS = {"kind": "packet_loss", "direction": "command", "probability": "20 %", "start": "0.2 s", "duration": "0.5 s"}
SLOW = {"name": "slow", "always": "wheel.velocity <= 10 rad/s", "between": ["0.1 s", "0.9 s"]}
ZOOM_ONE_PLOT = """
const [first, margin] = [".plot.wide", ".grid .plot"].map((place) => document.querySelector(place));
Plotly.relayout(first, {"xaxis.range[0]": 0.25, "xaxis.range[1]": 0.5})
  .then(() => console.log(`the margin shows ${margin.layout.xaxis.range}`));
"""


def report(lab, *runs):
    return Page.read(write_report(runs, lab.folder / "report.html"))


def rewritten(run, rows, **columns):
    """The run as if it had been recorded in real time, for this many rows, with these signals."""
    table = run.record.signal_table
    columns = {"time": np.arange(rows) * run.record.plan.period_s} | columns
    arrays = [columns[name] if name in columns else np.resize(run[name], rows) for name in table.column_names]
    record = type(run.record)(run.path, run.record.plan.model_copy(update={"realtime": True}), run.record.events)
    record.signal_table = pa.Table.from_arrays(arrays, schema=table.schema)
    return Run(record, run.evaluation)


def test_verdict_reason_and_source_come_first(lab):
    run = lab.run(lab.scenario(faults=[LOSS], checks=[SLOW]))
    text = report(lab, run).text
    order = ["A check or a limit failed", run.reasons[0], "No hardware was involved", "Checks", "Faults", "Stop"]
    assert [text.index(words) for words in order] == sorted(text.index(words) for words in order)
    assert f"{run.result['checks'][0]['margin']:+.4g} rad/s" in text
    assert f"applied to {run.result['faults'][0]['applied']} of" in text
    assert "start latency" not in text


def test_plots_hold_the_recorded_values(lab):
    run = lab.run(lab.scenario(faults=[LOSS], checks=[SLOW]))
    page = report(lab, run)
    for role in ("twin", "ahead", "seen", "command"):
        np.testing.assert_array_equal(page.line(role)[1], run[f"wheel.{role}.velocity"])
    np.testing.assert_array_equal(page.line("readback"), [run["time"], run["wheel.velocity"]])
    times, margins = page.line("margin")
    assert np.nanmin(margins) == run.result["checks"][0]["margin"]
    assert times[~np.isnan(margins)][[0, -1]] == pytest.approx([0.1, 0.9])
    assert fault_windows(run.record, "packet_loss")["windows"] == [pytest.approx([0.2, 0.7])]


@pytest.mark.parametrize(
    ("sources", "words"),
    [
        ({"wheel": "hardware"}, "Measured on real hardware"),
        ({"wheel": "emulated", "load": "hardware"}, "Only load ran on real hardware"),
    ],
)
def test_a_run_with_hardware_does_not_deny_it(lab, sources, words):
    run = lab.run()
    text = report(
        lab, Run(run.record, run.evaluation.model_copy(update={"sources": sources, "source": sources["wheel"]}))
    ).text
    assert words in text
    assert "No hardware" not in text


def test_several_runs_have_an_index_and_one_plotly(lab):
    runs = [lab.run(), lab.run("braking-lab", rig="sim", form=None), lab.run(lab.scenario(checks=[SLOW]))]
    text = report(lab, *runs).text
    assert text.index("1 fail, 2 pass") < text.index("None of these 3 runs") < text.index("run 1 of 3")
    assert "world.clearance" in text
    source = (lab.folder / "report.html").read_text(encoding="utf-8")
    assert source.count("* plotly.js v") == 1
    assert "<script src" not in source


def test_a_blocked_run_says_why(lab):
    run = lab.run(require="hardware")
    text = report(lab, run).text
    assert run.verdict == "blocked"
    assert run.reasons[0] in text
    assert "nothing to plot" in text


@pytest.mark.parametrize("kept", [0, 0.6])
@pytest.mark.parametrize("name", [streams.SIGNALS_FILE, "events.jsonl", "plan.json", "run.json"])
def test_a_folder_that_is_cut_off_is_reported_as_aborted(lab, name, kept):
    path = lab.run(lab.scenario(faults=[LOSS])).path
    os.truncate(path / name, int(kept * (path / name).stat().st_size))
    assert "stopped before its end" in report(lab, open_run(path)).text


def test_a_place_that_cannot_be_written_is_a_file_error(lab):
    with pytest.raises(FileError, match="cannot be written"):
        write_report([lab.run()], lab.folder)


@pytest.mark.parametrize("length", [61, 1000, 99_991])
def test_thinning_keeps_spikes_gaps_and_ends(length):
    values = np.random.default_rng(1).normal(size=length)
    values[[17, 18, 40]] = 50, -50, np.nan
    rows = downsample(values, 60)
    assert len(rows) <= 60
    assert {0, 17, 18, 40, length - 1} <= set(rows)
    assert (np.diff(rows) > 0).all()


def test_an_hour_stays_small_and_keeps_its_spike(lab):
    rows, run = 3600 * 500, lab.run(lab.scenario(faults=[LOSS]))
    velocity, late_s = np.zeros(rows), np.zeros(rows)
    velocity[1_234_567], late_s[7] = 55.0, 0.02
    hour = rewritten(run, rows, **{"wheel.velocity": velocity, "tick.late": late_s})
    times, values = report(lab, hour).line("readback")
    assert (lab.folder / "report.html").stat().st_size < 15e6
    assert (times[values.argmax()], values.max()) == pytest.approx((1_234_567 / 500, 55.0))
    histogram = lateness_histogram(hour.record)
    assert sum(histogram["counts"]) == rows
    assert 10 ** histogram["edges"][np.flatnonzero(histogram["counts"])[-1]] == pytest.approx(20_000, rel=0.3)


def crowded(lab, axes, faults):
    """40 s of noise in every signal, with thousands of windows, events, waits and failures."""
    run, rows = lab.run(lab.scenario(faults=[LOSS], checks=[SLOW])), 20_000
    plan, result, units = run.record.plan.to_json(), run.result, dict(run.signals.units)
    noise = np.random.default_rng(1).uniform(0, 0.01, rows)
    columns = dict.fromkeys(units, noise) | {"time": np.arange(rows) * plan["period_s"]}
    columns["tick.phase"] = np.resize(run["tick.phase"], rows)
    names = [f"fault{number}" for number in range(faults)]
    columns |= {f"fault.{name}.active": (np.arange(rows) % 16 == 0) * 1.0 for name in names}
    others = [f"axis{number}" for number in range(axes - 1)]
    columns |= {name.replace("wheel", axis): noise for axis in others for name in units if name.startswith("wheel.")}
    columns["wheel.velocity"] = np.where(np.arange(rows) == 12_345, 55.0, noise)
    plan = plan | {"axes": dict.fromkeys(["wheel", *others], plan["axes"]["wheel"])}
    plan["faults"] = [plan["faults"][0] | {"name": name} for name in names]
    times_s = np.linspace(0, 39, 5000).tolist()
    result = result | {
        "faults": [result["faults"][0] | {"name": name} for name in names],
        "checks": [result["checks"][0] | {"name": f"check{n}", "broken": n == 199} for n in range(200)],
        "events": [{"axis": "wheel", "event": "watchdog", "time_s": time_s} for time_s in times_s],
        "actions": [
            {"name": f"act{n}", "time_s": s, "worked": n < 4999, "output": "x" * 2000} for n, s in enumerate(times_s)
        ],
        "waits": [{"condition": f"time > {n} ms", "time_s": s, "held": n < 4999} for n, s in enumerate(times_s)],
        "reasons": [f"failure {number} " + "x" * 2000 for number in range(5000)],
    }
    record = type(run.record)(run.path, RunPlan.of(**plan), run.record.events)
    schema = streams.signal_schema({name: units.get(name, "") for name in columns})
    record.signal_table = pa.Table.from_arrays(list(columns.values()), schema=schema)
    return Run(record, RunResult.of(**result))


def test_a_crowded_run_stays_small_and_leaves_out_no_spike_and_no_failure(lab):
    page = report(lab, crowded(lab, axes=12, faults=60))
    assert (lab.folder / "report.html").stat().st_size < 15e6
    assert page.line("readback")[1].max() == 55.0
    for words in ("act4999 failed", "time > 4999 ms failed", "margin of check199", "in 1,250 windows", "And 4960 more"):
        assert words in page.words
    marks = page.data[0]["marks"]
    assert sum(1 + int(mark["name"].split()[-2]) for mark in marks) == 10_000
    assert marks[-1]["at_s"] > 38.9


@pytest.mark.slow
def test_a_crowded_run_draws_in_a_browser(lab):
    page, console = in_browser(write_report([crowded(lab, axes=2, faults=6)], lab.folder / "report.html"))
    assert console == []
    assert "act0 and" in page.drawn


def test_among_many_runs_the_worst_are_plotted(lab, monkeypatch):
    monkeypatch.setattr("twinrig.report.run_page.MAX_PLOTTED_RUNS", 1)
    page = report(lab, lab.run(), lab.run(lab.scenario(checks=[SLOW])))
    assert page.is_in_order("run 1 of 2", "only the worst are plotted", "500 ticks", "run 2 of 2", "margin of slow")
    assert "margin of sane" not in page.words


def test_a_twin_with_a_posterior_is_drawn_with_its_band(lab):
    run = lab.run(changes={"axes.wheel.twin": {"posterior": str(WHEEL_POSTERIOR)}})
    page = report(lab, run)
    for end in ("low", "high"):
        np.testing.assert_array_equal(page.line(end)[1], run[f"wheel.twin.velocity_{end}"])
    assert "velocity_low" not in page.words


@pytest.mark.slow
def test_a_withdrawal_and_each_attempt_at_an_effect_are_shown(lab):
    run = lab.run("crossing-pilot", changes={"effects[0].within": "4 ms", "effects[0].name": "halt"})
    page, console = in_browser(write_report([run], lab.folder / "report.html"))
    assert console == []
    assert page.is_in_order("Had authority in", "Withdrawals", "halt-1.1 unknown", "halt-1.2, a retry")
    assert f"unknown_outcome {run.result['authority']['withdrawals'][0]['time_s']:.4g} s withdrawn" in page.words
    assert "authority withdrawn" in page.drawn


@pytest.mark.slow
def test_what_a_shadow_would_have_done_is_never_shown_as_measured(lab):
    run = lab.run("crossing-shadow", changes={"shadow.brake_onset": "0.05 m"})
    page = report(lab, run)
    broken = run.result["shadow"]["would_be_violations"][0]["name"]
    assert page.is_in_order("Estimated result with the candidate in control", f"{broken} would fail", "Axis wheel")
    assert "shadow.estimate" not in page.words
    times, estimates = page.line("twin")
    np.testing.assert_array_equal(estimates, run["shadow.estimate.wheel.command.velocity"][np.isin(run["time"], times)])


def test_in_a_browser_it_draws_and_zooms_without_errors_and_markup_stays_text(lab):
    run = lab.run(lab.scenario(name=MARKUP, faults=[LOSS], checks=[SLOW]), labels={MARKUP: MARKUP})
    run = amend_run(run, TestFailed(test="test_it", message=MARKUP))
    run = amend_run(run, ActionDone(name=f"action {MARKUP}", time_s=0.5, worked=True, output=MARKUP))
    path = write_report([rewritten(run, run.signals.rows)], lab.folder / "report.html")
    page, console = in_browser(path, ZOOM_ONE_PLOT)
    assert console == ["the margin shows 0.25,0.5"]
    assert f"test_it: {MARKUP}" in page.text
    for label in (f"action {MARKUP}", "packet_loss", "measured", "10 µs"):
        assert label in page.drawn
