"""The pages of stored analyses."""

import json
from pathlib import Path

import numpy as np
import pytest

from support import studies
from support.calibration import STORED, WHEEL_POSTERIOR
from support.cli import twinrig
from support.lab import SAMPLES
from support.pages import MARKUP, Page, in_browser
from twinrig.record.analyses.map import MapDocument
from twinrig.record.analyses.posterior import PosteriorDocument
from twinrig.record.analyses.track import TrackDocument
from twinrig.record.analyses.transfer import TransferDocument
from twinrig.record.analyses.tuning import TuningDocument
from twinrig.record.analyses.validation import ValidationDocument
from twinrig.report.rendering import chance, share, write_page
from twinrig.studies.map.build import make_map
from twinrig.util.documents import read_stored

MODELS = {
    model.KIND: model
    for model in (PosteriorDocument, ValidationDocument, TrackDocument, MapDocument, TransferDocument, TuningDocument)
}
HERE = Path(__file__).parent
TIMID = {"kind": "braking", "assumed_friction": 0.1, "assumed_latency": "0.3 s", "margin": "0 m"}
ZOOM_THE_FIRST = """
const [whole, residual] = document.querySelectorAll(".plot.wide");
Plotly.relayout(whole, {"xaxis.range[0]": 0.25, "xaxis.range[1]": 0.5})
  .then(() => console.log(`${residual.layout.xaxis.range}`));
"""


def stored(kind):
    return read_stored(STORED / f"{kind}.json", kind)


def write(content, folder):
    """Write the page of an analysis that is given as JSON."""
    return write_page(MODELS[content["kind"]].model_validate(content), folder / "page.html")


def page_of(content, folder):
    return Page.read(write(content, folder))


def with_markup(document, *names):
    """As if these had been called so."""
    text = json.dumps(document)
    for name in names:
        assert f'"{name}"' in text
        text = text.replace(f'"{name}"', json.dumps(name + MARKUP))
    return json.loads(text)


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("map")
    keys = {"baseline": TIMID, "policies": {"other": TIMID}, "rivals": {"faster": {"world.speed": "3.4 m/s"}}}
    return make_map(
        studies.study(folder, usefulness={"well": "world.clearance < 2 m"}, **keys), folder / "out"
    ).to_json()


def test_a_share_is_never_rounded_up_to_a_threshold_of_nines():
    assert [share(value) for value in (0, 0.5, 0.99864, 0.9999938, 1)] == [
        "0 %",
        "50 %",
        "99.86 %",
        "99.99938 %",
        "100 %",
    ]
    assert [chance(value) for value in (0.25, 1.07e-4, 2e-19)] == ["0.25", "1.1e-4", "2.0e-19"]


def test_a_posterior_draws_each_pair_of_its_own_draws(tmp_path):
    posterior = stored("posterior")
    page, names = page_of(posterior, tmp_path), posterior["correlations"]["names"]
    assert page.is_in_order("converged", "no evidence about hardware", "Parameters", "The fit of", "Fitted to")
    clouds = [trace for trace in page.traces(mode="markers") if "xaxis" in trace]
    assert len(clouds) == len(names) * (len(names) - 1) // 2
    first, second = (posterior["draws"][name] for name in names[:2])
    assert set(zip(clouds[0]["x"], clouds[0]["y"], strict=True)) <= set(zip(first, second, strict=True))
    assert page.data[0]["layout"]["annotations"][0]["text"] == f"{posterior['correlations']['matrix'][0][1]:+.2f}"


def test_the_discrepancy_has_velocity_across(tmp_path):
    posterior = stored("posterior")
    left, drawn = (
        posterior["discrepancy"][next(iter(posterior["fit"]))],
        page_of(posterior, tmp_path).traces(type="heatmap")[0],
    )
    assert (drawn["x"][0], drawn["y"][-1], drawn["z"][-1][0]) == (left["low"][0], left["high"][1], left["mean"][0][-1])


def test_a_posterior_that_cannot_be_trusted_says_so_first(tmp_path):
    posterior = stored("posterior")
    confounded = page_of(posterior | {"confounded": [["inertia", "delay"]]}, tmp_path)
    assert confounded.is_in_order("confounded", "cannot tell inertia and delay apart", "Parameters")
    posterior["diagnostics"] |= {"converged": False, "rhat": None}
    assert page_of(posterior, tmp_path).is_in_order("not converged", "do not trust the intervals", "Parameters")


def test_a_failed_validation_shows_its_reason_its_breach_and_its_spike(tmp_path):
    validation = stored("validation")
    assert "failed" not in page_of(validation, tmp_path).words
    signal = next(iter(validation["signals"]))
    trace = next(trace for trace in validation["traces"] if trace["signal"] == signal)
    trace["measured"][7], trace["twin"][8] = trace["twin"][7] + 55, None
    validation["signals"][signal]["rmse"] = 55
    page = page_of(validation | {"passed": False, "reasons": ["it is far off"]}, tmp_path)
    assert page.is_in_order("fail", "it is far off", "RMS error 55", "failed", "Verification")
    times, residuals = page.line("plain")
    assert (times[np.nanargmax(residuals)], np.nanmax(residuals)) == pytest.approx((trace["time_s"][7], 55))


def test_a_track_shows_its_alarm_or_its_drift_first(tmp_path):
    track = stored("track")
    page, alarm = page_of(track, tmp_path), track["alarms"][0]
    assert page.is_in_order("do not trust the values", f"new_residual_mode {alarm['time_s']:g} s", "Parameters")
    assert np.nanmax(page.line("plain")[1]) == pytest.approx(alarm["statistic"])
    assert page.line("high")[1].tolist() == track["traces"]["parameters"]["inertia"]["high"]
    assert page_of(track | {"alarms": [], "drifted": ["delay"]}, tmp_path).is_in_order(
        "Calibrate again. delay", "Largest residual"
    )


@pytest.mark.slow
def test_a_command_writes_its_page_beside_its_file(lab):
    done = twinrig("validate", WHEEL_POSTERIOR, lab.run().path, "--out", lab.folder / "v.json", "--json")
    assert json.loads(done.stdout)["report"] == str(lab.folder / "v.html")
    assert "emulatedValidation of wheel" in Page.read(lab.folder / "v.html").words


def test_a_map_draws_each_policy_with_the_draws_over_it(tmp_path, mapped):
    page, plane = page_of(mapped, tmp_path), mapped["plane"]
    surfaces = [trace["z"] for trace in page.traces(type="heatmap") if "zmin" in trace]
    assert surfaces == [grid["margin"] for grid in plane["policies"].values()]
    assert page.traces(name="samples")[1]["x"] == plane["overlay"]["x"]
    assert page.traces(name="candidates")[0]["y"] == [one["values"][plane["y"]["key"]] for one in mapped["candidates"]]
    assert page.traces(name="boundary")
    assert page.traces(name="not useful")
    assert f"at most {chance(mapped['violation_probability']['high'])}" in page.words


def test_a_map_never_shows_a_chance_of_zero_and_needs_no_plane(tmp_path, mapped):
    unseen = {"estimate": None, "low": 0.0, "high": 0.007, "method": "plain draws"}
    policies = {"policy": mapped["policies"]["policy"] | {"violation_probability": unseen}}
    bare = {"policies": policies, "plane": None, "against_baseline": None, "candidates": []}
    assert page_of(mapped | bare, tmp_path).is_in_order("no baseline", "no plane to draw", "below 7.0e-3, none seen")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "names"), [("posterior", ["wheel", "inertia"]), ("validation", ["wheel"]), ("track", ["flexible.csv"])]
)
def test_in_a_browser_a_twins_page_zooms_and_markup_stays_text(tmp_path, kind, names):
    page, console = in_browser(write(with_markup(stored(kind), *names), tmp_path), ZOOM_THE_FIRST)
    assert console == ["0.25,0.5"]
    assert names[0] + MARKUP in page.text
    assert all(name + MARKUP in page.drawn for name in names[1:])


@pytest.mark.slow
def test_in_a_browser_a_maps_names_stay_text(tmp_path, mapped):
    document = with_markup(mapped, "world.friction", "other", "faster")
    page, console = in_browser(write(document, tmp_path))
    assert console == []
    for label in ("world.friction", "other"):
        assert label + MARKUP in page.drawn
    assert f"Margin: faster{MARKUP}" in page.words


@pytest.mark.slow
def test_in_a_browser_a_transfer_shows_each_run_and_a_missed_failure(tmp_path):
    found = read_stored(HERE / "transfer.json", "transfer")
    assert page_of(found, tmp_path).traces(name="study model")[0]["y"] == [run["margin"] for run in found["runs"]]
    run = found["runs"][0]
    run |= {"margin": None, "failures": ["a trip"], "missed": ["a trip"], "trip": "wheel: too fast"}
    document = with_markup(found | {"missed": [run["name"]]}, "late_camera", "world.latency")
    page, console = in_browser(write(document, tmp_path))
    assert console == []
    assert page.is_in_order(
        "missed a failure in 1 of 5 runs", "missed: a safety trip", "wheel: too fast", "simulation itself"
    )
    assert page.traces(name="missed failure")[0]["x"] == [run["values"][found["plane"]["x"]["key"]]]
    assert page.traces(type="heatmap")[0]["z"] == found["plane"]["class"]
    assert f"late_camera{MARKUP}" in page.drawn


@pytest.mark.slow
def test_in_a_browser_a_tuning_shows_fresh_draws_and_each_search(tmp_path):
    found = read_stored(SAMPLES / "tuning-1.json", "tuning")
    parameter = next(iter(found["parameters"]))
    page, console = in_browser(write(with_markup(found, parameter, "clear"), tmp_path))
    assert console == []
    margin = found["evaluation"]["tuned"]["tail_margins"]["clear"]
    assert page.is_in_order(f"tuned {margin:+.4g} m", parameter + MARKUP, "chosen")
    assert page.traces(name="seed 1")[0]["y"] == [score["tail_objective"] for score in found["seeds"][0]["history"]]
