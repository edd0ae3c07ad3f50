"""`twinrig tune`."""

import json

import numpy as np
import pytest
from scipy.stats import norm

from support.lab import ROOT, SAMPLES
from twinrig.record.analyses.tuning import TuningDocument
from twinrig.schema.scenario import load_scenario
from twinrig.sdk.fingerprint import identify
from twinrig.studies.study import load_study
from twinrig.studies.summary import describe_tuning
from twinrig.studies.tuning import tune as tune_module
from twinrig.studies.tuning.problem import tail_mean, tuning_problem
from twinrig.studies.tuning.tune import TUNING_FILE, tune_policy
from twinrig.util.documents import read_stored
from twinrig.util.errors import FileError

SMALL = ["tune.draws=128", "tune.population=6", "tune.generations=8", "tune.seeds=2", "tune.evaluation=1024"]
TINY = [*SMALL, "tune.draws=40", "tune.generations=2", "tune.evaluation=64", "tune.ablation=none"]
PLAIN = ["scenario=braking-lab", "set={rate: 250 Hz}", "policies={}", "rivals={}"]
NEURAL = """{kind: neural, hidden: 1, reads: {distance: [0 m, 5.5 m]}, writes: {brake: [0, 1]},
    connect: {distance: world.clearance}}"""


def tune(folder, *changes, **options):
    return tune_policy(load_study("braking-lab", [*PLAIN, *changes]), folder, **options)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    return folder, tune(folder, *SMALL, "tune.parameters={policy.margin: [0 m, 1 m]}", "tune.reserves.clear=0.7 m")


def test_a_tail_is_the_mean_of_the_worst_share():
    assert tail_mean(np.array([5.0, 1, 3, 2, np.inf]), 0.5) == pytest.approx((1 + 2 + 0.5 * 3) / 2.5)
    normal = norm.ppf((np.arange(10**5) + 0.5) / 10**5)
    assert tail_mean(normal, 0.05) == pytest.approx(-norm.pdf(norm.ppf(0.05)) / 0.05, abs=1e-3)


def test_the_search_finds_the_smallest_margin_that_meets_the_reserve(tuned):
    first, second = np.random.default_rng(0).multivariate_normal([0, 0], [[1, -0.3], [-0.3, 1]], 10**5).T
    friction, latency_s = 0.48 * np.exp(0.12 * first), 0.095 * np.exp(0.2 * second)
    spare = 3.2**2 / (2 * 9.81) * (1 / 0.35 - 1 / friction) + 3.2 * (0.18 - latency_s)
    result = tuned[1]
    assert result.passed
    assert result.parameters["policy.margin"].value == pytest.approx(0.7 - tail_mean(spare, 0.05), abs=0.07)
    assert all(seed.training.tail_margins["clear"] >= 0.7 for seed in result.seeds)
    assert len({seed.values["policy.margin"] for seed in result.seeds}) == 2


def test_the_ablation_shows_the_benefit_of_varying_each_family(tuned):
    rows = {row.frozen: row for row in tuned[1].ablation}
    margins = {name: row.evaluation.tail_margins["clear"] for name, row in rows.items()}
    assert rows["dynamics"].variables == ["world.friction"]
    assert all(row.training.feasible for row in rows.values())
    assert margins["everything"] < margins["dynamics"] < margins["actuation"] - 0.05
    assert margins["everything"] < 0.45


def test_the_written_scenario_has_the_policy_that_was_evaluated(tuned, lab):
    folder, result = tuned
    assert read_stored(folder / TUNING_FILE, "tuning") == result.to_json()
    policy = load_scenario(folder / result.scenario_file).components["policy",]
    assert policy.block_spec().parameters["margin"] == result.parameters["policy.margin"].value
    assert identify(policy).fingerprint == result.policy_fingerprint
    assert lab.run(folder / result.scenario_file, "sim", None).verdict == "pass"


def test_trials_share_their_samples_and_the_evaluation_has_its_own(tmp_path, monkeypatch):
    seen, measure_points = [], tune_module.measure_points

    def recording(problem, pool, points, data):
        seen.append((frozenset(data.numbers), frozenset(data.samples.values[:, 0])))
        return measure_points(problem, pool, points, data)

    monkeypatch.setattr(tune_module, "measure_points", recording)
    tune(tmp_path, *TINY)
    specs = set(seen)
    assert len(specs) == 4 < len(seen)  # two seeds, the choice and the evaluation
    for parts in zip(*specs, strict=True):
        assert len(frozenset().union(*parts)) == sum(map(len, parts))


@pytest.mark.slow
def test_the_result_does_not_depend_on_the_workers(tmp_path):
    one, three = (tune(tmp_path / str(n), *TINY, "tune.draws=128", workers=n) for n in (1, 3))
    assert one.to_json() | {"created": ""} == three.to_json() | {"created": ""}


def test_a_reserve_that_only_a_useless_policy_meets_is_a_failure(tmp_path):
    result = tune(tmp_path, *TINY, "tune.reserves.clear=1.6 m")
    assert not result.passed and "found no parameters" in result.reasons[0]
    assert describe_tuning(result).startswith("FAIL braking-lab:")
    assert "(simulated" in describe_tuning(result)


@pytest.mark.slow
def test_an_interrupted_tuning_resumes_to_the_same_result(tmp_path):
    def interrupt(text):
        if "seed 2" in text:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(tmp_path / "cut", *TINY, progress=interrupt)
    resumed, whole = tune(tmp_path / "cut", *TINY), tune(tmp_path / "whole", *TINY)
    assert resumed.resumed > whole.resumed and resumed.seeds == whole.seeds


@pytest.mark.parametrize(
    ("change", "fragment"),
    [
        ("tune=", "nothing to tune"),
        ("tune.generation=3", "tune.generation is not a known key. Did you mean generations?"),
        ("tune.parameters={policy.margni: [0 m, 1 m]}", "Did you mean margin"),
        ("tune.parameters={world.speed: [1 m/s, 2 m/s]}", "not a policy key"),
        ("tune.parameters={policy.margin: [1 m, 0 m]}", "with LOW below HIGH"),
        ("tune.parameters={policy.margin: [0 s, 1 s]}", "does not convert to m"),
        ("tune.parameters={policy.assumed_friction: [-1, 2]}", "assumed_friction is -1"),
        ("tune.reserves={claer: 1 m}", "Did you mean clear"),
        ("tune.reserves.clear=1 s", "tune.reserves.clear is 1 s, which does not convert to m"),
        ("tune.policy=nobody", "is not one of the study's policies"),
        ("tune.tail=0.1 %", "Raise `draws` to 2000"),
    ],
)
def test_wrong_keys_are_refused_with_their_location(change, fragment):
    with pytest.raises(FileError, match=fragment) as error:
        tuning_problem(load_study("braking-lab", [*PLAIN, change]))
    assert str(error.value).startswith(("--set tune", str(ROOT / "scenarios")))


def test_a_file_of_format_1_opens():
    result = TuningDocument.read(SAMPLES / "tuning-1.json")
    assert result.to_json() == read_stored(SAMPLES / "tuning-1.json", "tuning")
    assert "policy.assumed_friction" in describe_tuning(result)


def test_values_are_shown_in_the_units_of_the_study_file(tmp_path):
    result = tune(tmp_path, *TINY, "tune.parameters={policy.margin: [0 cm, 100 cm]}", "tune.reserves.clear=300 mm")
    assert f"{100 * result.parameters['policy.margin'].value:.4g} cm" in describe_tuning(result)
    assert f"{1000 * result.evaluation['tuned'].tail_margins['clear']:.4g} mm" in describe_tuning(result)


@pytest.mark.slow
def test_a_network_learns_when_to_brake(tmp_path, lab):
    own = [f"policies.network={NEURAL}", "tune.policy=network", "tune.parameters={policy.weights: [-3, 3]}"]
    result = tune(tmp_path, *TINY, *own, "tune.population=20", "tune.generations=20", "tune.seeds=1")
    before, after = result.evaluation["untuned"], result.evaluation["tuned"]
    assert before.useful_share == 0 and result.passed and not any("one at a time" in n for n in result.notes)
    assert after.tail_margins["clear"] == pytest.approx(0.5, abs=0.2)
    assert "4 numbers" in describe_tuning(result)
    assert lab.run(tmp_path / result.scenario_file, "sim", None).verdict == "pass"


@pytest.mark.slow
def test_the_command_prints_json_and_writes_a_page(lab):
    done = lab.command("tune", "braking-lab", "--json", *(f"--set={change}" for change in (*PLAIN, *TINY)))
    printed = json.loads(done.stdout)
    assert (done.returncode, printed["kind"], printed["source"]) == (0, "tuning", "simulated")
    assert "simulated" in (lab.folder / printed["report"]).read_text()
