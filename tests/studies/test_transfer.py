"""`twinrig transfer`: candidates run on an emulated rig, and update the map."""

import json
import shutil

import numpy as np
import pytest

from support.lab import LOOSE_TIMING, SAMPLES, Lab
from twinrig.record.analyses.transfer import TransferDocument
from twinrig.studies.map.build import make_map
from twinrig.studies.study import load_study
from twinrig.studies.summary import describe_transfer
from twinrig.studies.transfer.build import NoComparableRuns, make_transfer
from twinrig.studies.transfer.runs import match_runs
from twinrig.util.documents import read_stored
from twinrig.util.errors import FileError

SAMPLE = SAMPLES / "transfer-1.json"
SCENARIO = {
    "version": 1,
    "name": "encounter",
    "rate": "100 Hz",
    "duration": "4.5 s",
    "world": {"kind": "shared_crossing", "actor_probability": 1, "arrival_distance": "1.6 m", "gives_way": False},
    "policy": {"kind": "crossing", "approach_speed": "1.1 m/s", "brake_onset": "0.7 m"},
    "checks": [{"name": "clear", "always": "world.clearance >= 0.25 m"}],
}
STUDY = {
    "version": 1,
    "name": "small",
    "scenario": "encounter.scenario.yaml",
    "envelope": {"variables": {"world.arrival_distance": ["0.6 m", "2 m"], "world.latency": ["60 ms", "135 ms"]}},
    "accept": {"violation_probability": 0.5},
    "rivals": {"late_camera": {"world.detector_latency": "300 ms"}},
    "candidates": 3,
    "effort": {"draws": 256, "rare": 0, "coverage": 16, "grid": 17, "repeats": 1},
}
HEAVY = {"axes.wheel.emulator.inertia": "6e-3 kg*m^2"}  # far more than the twin's, so that it brakes late
TRIPPING = HEAVY | {"axes.wheel.limits.velocity": "44.5 rad/s"}  # it overshoots the 44 rad/s that are commanded


class Bench:
    """A map of the crossing, and an emulated rig on which to run its scenario."""

    def __init__(self, folder):
        self.lab, self.folder = Lab(folder), folder / "map"
        self.scenario = self.lab.write("encounter.scenario.yaml", json.dumps(SCENARIO))
        self.study = load_study(self.lab.write("small.study.yaml", json.dumps(STUDY)))
        self.mapped = make_map(self.study, self.folder, workers=1)

    def run(self, distance_m=1.6, changes=None, **options):
        changes = {"world.arrival_distance": f"{distance_m} m", **(changes or {})}
        return self.lab.run(self.scenario, changes=changes, **options)

    def transfer(self, *runs):
        return make_transfer(self.study, self.folder, [run.path for run in runs])


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("transfer"))


@pytest.fixture(scope="module")
def candidates(bench):
    runs = [bench.lab.run(bench.folder / one.file) for one in bench.mapped.candidates]
    return runs, bench.transfer(*runs)


def class_at(result, values):
    plane = result.plane
    column, row = (np.argmin(np.abs(np.array(axis.values) - values[axis.key])) for axis in (plane.x, plane.y))
    return plane.classes[plane.class_index[row][column]]


def test_a_candidate_is_simulated_as_the_map_did_and_distinguishes_the_models(bench, candidates):
    runs, result = candidates
    assert (result.kind, result.source, len(result.runs)) == ("transfer", "emulated", 3)
    for candidate, run, row in zip(bench.mapped.candidates, runs, result.runs, strict=True):
        assert row.values == pytest.approx(candidate.values)
        assert row.margins == pytest.approx(candidate.margins, abs=1e-9)
        assert row.margin == run.result["checks"][0]["margin"]
        assert row.gap == pytest.approx(row.margin - candidate.margins["given"])
        assert row.wrong_models == [name for name, m in candidate.margins.items() if (m < 0) != (row.margin < 0)]
    assert result.models["late_camera"].wrong > result.models["given"].wrong


@pytest.mark.slow
def test_the_error_is_reported_by_signal_and_by_distance_from_the_boundary(bench):
    run, twin = bench.run(0.8, HEAVY), bench.run(0.8, form="sim")
    result, rows = bench.transfer(run), min(run.signals.rows, twin.signals.rows)
    errors = run["wheel.velocity"][:rows] - twin["wheel.velocity"][:rows]
    margins, edges = run["world.clearance"][:rows] - 0.25, list(result.bands.values())
    bands = result.signals["wheel.velocity"].bands
    assert bands["on the cliff"].max == pytest.approx(np.abs(errors[margins <= edges[0]]).max())
    assert bands["far from it"].rms == pytest.approx(np.sqrt(np.mean(errors[margins > edges[1]] ** 2)))
    assert "world.clearance" in result.signals and "world.travel_time" not in result.signals
    assert result.gaps["far from it"] is None


def test_one_run_with_a_wide_margin_validates_only_its_neighbourhood(bench):
    result = bench.transfer(bench.run(1.9, {"world.latency": "65 ms"}))
    assert not result.missed
    assert class_at(result, result.runs[0].values) == "believable"
    assert class_at(result, {"world.arrival_distance": 0.7, "world.latency": 0.135}) == "unknown"
    plane = result.plane
    assert np.isnan(np.array(plane.gap, float)[np.array(plane.class_index) == 3]).all()
    (target,) = result.targets
    assert abs(target.margins["given"]) < 0.1 < result.runs[0].margin


@pytest.mark.slow
def test_a_failure_that_simulation_missed_is_contradicted_and_gives_targets(bench):
    safe = next(one for one in bench.mapped.candidates if one.margins["given"] > 0)
    runs = [bench.lab.run(bench.folder / safe.file, changes=HEAVY, seed=seed) for seed in (0, 1, 2)]
    result = bench.transfer(*runs)
    assert runs[0].path.name in result.missed and result.runs[0].missed == ["clear"]
    assert result.plane.shares["contradicted"] > 0
    targets = [one for one in result.targets if one.run]
    assert len(targets) == 3 and all(one.margins["given"] > 0 for one in targets)
    again = bench.transfer(*(bench.lab.run(bench.folder / one.file, changes=HEAVY) for one in targets))
    assert [bool(row.missed) for row in again.runs][::2] == [True, False]  # they bracket the rig's boundary
    assert any(runs[0].path.name in note for note in again.notes)
    written = {f"candidates/{path.name}" for path in bench.folder.glob("candidates/*")}
    assert written == {one.file for one in (*bench.mapped.candidates, *again.targets)}


def test_a_trip_is_a_missed_failure_with_no_margin(bench):
    run = bench.run(changes=TRIPPING)
    assert run.verdict == "aborted"
    result = bench.transfer(run)
    (row,) = result.runs
    assert (row.missed, row.margin, row.gap) == (["a trip"], None, None)
    assert class_at(result, row.values) == "contradicted"
    assert result.envelope.shares["believable"] == 0
    assert sum(one.run == run.path.name for one in result.targets) == 3
    assert "beyond the rig's limit" in describe_transfer(result)


def test_a_run_is_matched_by_its_own_values_seed_and_episode(bench):
    run = bench.run(1.2, {"episode": 5, "world.payload": "90000 g"}, seed=7)  # the default, written out
    (matched,), excluded = match_runs(bench.study, [run.path])
    assert (matched.values.tolist(), matched.seed, matched.episode, excluded) == ([1.2, 0.1], 7, 5, [])


def test_runs_that_cannot_be_compared_are_listed_with_the_reason_and_change_nothing(bench, candidates, tmp_path):
    interrupted = bench.lab.start(bench.scenario).until(0.5)
    interrupted.session.abort("the operator left")
    cut = shutil.copytree(candidates[0][0].path, tmp_path / "cut")
    (cut / "scenario.yaml").unlink()
    folders = {
        "policy_fingerprint": bench.run(changes={"policy.brake_onset": "0.8 m"}).path,
        "in world.sight": bench.run(changes={"world.sight": "1 m"}).path,
        "itself a simulation": bench.run(form="sim").path,
        "it is invalid": bench.run(
            changes={"faults": [{"kind": "packet_loss", "direction": "command", "probability": 0.1, "start": "9 s"}]}
        ).path,
        "it is blocked": bench.run(require="hardware").path,
        "the operator left": interrupted.wait().path,
        "cannot be read": cut,
    }
    before = (bench.folder / "transfer.json").read_bytes()
    with pytest.raises(NoComparableRuns) as error:
        make_transfer(bench.study, bench.folder, list(folders.values()))
    for fragment, excluded in zip(folders, error.value.excluded, strict=True):
        assert fragment in excluded.reason
    assert (bench.folder / "transfer.json").read_bytes() == before


@pytest.mark.slow
def test_a_world_in_a_file_of_its_own_must_be_the_same_file(lab):
    code = """import twinrig
@twinrig.world(parameters={"ceiling": "rad/s"}, reads={"speed": "rad/s"}, writes={"room": "rad/s"})
def roof(inputs, outputs, given, state, clock):
    outputs.room = given.ceiling - inputs.speed
"""
    lab.write("roof.py", code)
    world = {"kind": "./roof.py:roof", "ceiling": "30 rad/s", "connect": {"speed": "wheel.velocity"}}
    scenario = lab.scenario(world=world, checks=[{"name": "below", "never": "world.room < 0 rad/s"}])
    keys = {"scenario": scenario.name, "envelope": {"variables": {"world.ceiling": ["15 rad/s", "40 rad/s"]}}}
    study = load_study(lab.write("roof.study.yaml", json.dumps(STUDY | keys | {"rivals": {}})))
    make_map(study, lab.folder / "map")
    same, other = lab.run(scenario), lab.run(scenario)
    (next(other.path.glob("scenario-files/*/roof.py"))).write_text(code.replace("- inputs", "+ inputs"))
    result = make_transfer(study, lab.folder / "map", [lab.runs])
    assert [(row.name, row.values) for row in result.runs] == [(same.path.name, {"world.ceiling": 30})]
    assert "world.kind" in result.excluded_runs[0].reason
    assert result.plane is None and result.signals["world.room"].bands["on the cliff"] is None


def test_a_missing_or_stale_map_and_missing_runs_are_refused(bench, candidates, tmp_path):
    runs, changed = [candidates[0][0].path], load_study(bench.study.document.path, ["set={world.sight: 1 m}"])
    for study, folder, given, fragment in (
        (bench.study, tmp_path, runs, "twinrig map"),
        (changed, bench.folder, runs, "Map it again"),
        (bench.study, bench.folder, [tmp_path], "no runs found"),
        (bench.study, bench.folder, [*runs, tmp_path / "typo"], "no such folder"),
    ):
        with pytest.raises(FileError, match=fragment):
            make_transfer(study, folder, given)


def test_a_file_of_format_1_opens():
    assert "(emulated)" in describe_transfer(TransferDocument.read(SAMPLE))
    assert TransferDocument.read(SAMPLE).to_json() == read_stored(SAMPLE, "transfer")


@pytest.mark.slow
def test_the_command_exits_with_1_for_a_missed_failure_and_with_3_if_no_run_is_comparable(bench):
    fine, tripped = bench.run(), bench.run(changes=TRIPPING)
    for runs, code in (([fine], 0), ([bench.run(form="sim")], 3), ([fine, tripped], 1)):
        done = bench.lab.command("transfer", "small.study.yaml", *(run.path for run in runs), "--out", "map", "--json")
        assert done.returncode == code, done.stderr
    printed = json.loads(done.stdout)
    assert printed["missed"] == [tripped.path.name]
    assert "no evidence about hardware" in (bench.lab.folder / printed["report"]).read_text()


@pytest.mark.slow
def test_the_candidates_of_the_shipped_crossing_run_on_an_emulated_rig_and_update_the_map(lab):
    effort = "effort={draws: 256, rare: 0, most: 256, coverage: 16, repeats: 1, grid: 17}"
    study, folder = load_study("crossing", [effort, "policies={}", "baseline=", "candidates=3"]), lab.runs / "map"
    mapped = make_map(study, folder)
    for candidate in mapped.candidates:
        lab.run(folder / candidate.file)
    result = make_transfer(study, folder, [lab.runs])
    assert (result.source, result.excluded_runs) == ("emulated", [])
    for candidate, row in zip(mapped.candidates, result.runs, strict=True):
        assert row.margins == pytest.approx(candidate.margins, abs=1e-6)
        assert row.correct_models and row.wrong_models and abs(row.gap) < 0.1
    assert min(result.plane.shares[name] for name in ("believable", "unknown")) > 0


@pytest.mark.slow
@pytest.mark.realtime
def test_a_candidate_in_real_time_updates_the_map(bench):
    candidate = bench.mapped.candidates[0]
    result = bench.transfer(bench.lab.run(bench.folder / candidate.file, form="emulated", changes=LOOSE_TIMING))
    (row,) = result.runs
    assert (result.source, row.form) == ("emulated", "emulated")
    assert row.margins == pytest.approx(candidate.margins, abs=1e-9)
    assert result.plane.shares["unknown"] < 1
