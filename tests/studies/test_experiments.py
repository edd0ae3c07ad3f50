"""The shipped experiments on the method."""

import numpy as np
import pytest

from support.lab import SAMPLES
from twinrig.record.analyses.experiment import BootstrapInterval, EqualErrorDocument, HypothesisDocument
from twinrig.report.rendering import write_page
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.experiments.braking_lab import BrakingLab, friction_for
from twinrig.studies.experiments.catalogue import describe_experiment, run_experiment
from twinrig.studies.experiments.hypothesis import area_under_curve, conclude
from twinrig.util.documents import read_stored
from twinrig.util.errors import FileError


@pytest.mark.slow
def test_the_lab_agrees_with_the_closed_form():
    friction = np.array([0.25, 0.6])
    with WorkerPool() as pool:
        lab = BrakingLab(pool)
        stops, longer, paths = (
            lab.stopping_distances_m(friction, 0.1),
            lab.stopping_distances_m(friction_for(friction, 2), 0.1),
            lab.trajectories_m(0.6, 0.1),
        )
    assert stops == pytest.approx(0.32 + 3.2**2 / (2 * 9.81 * friction), abs=4e-3)
    assert longer - stops == pytest.approx(2, abs=1e-3)
    assert paths[[1, -1]] == pytest.approx([0.8 - 0.5 * 0.6 * 9.81 * 0.15**2, stops[1]], abs=4e-3)


def test_the_area_is_the_share_of_pairs_in_the_right_order():
    rng = np.random.default_rng(0)
    scores, failed = rng.integers(5, size=(3, 40)) * 1.0, rng.random(40) < 0.3
    by_pairs = [np.mean(np.sign(row[failed][:, None] - row[~failed]) + 1) / 2 for row in scores]
    assert area_under_curve(scores, failed) == pytest.approx(by_pairs)
    assert np.isnan(area_under_curve(scores, np.zeros(40, bool))).all()


def test_the_hypothesis_is_supported_only_if_both_leads_are_positive():
    ahead, level, behind = (
        BootstrapInterval(estimate=low + 0.05, low=low, high=low + 0.1) for low in (0.01, -0.05, -0.2)
    )
    assert [conclude([ahead, other]) for other in (ahead, level, behind)] == ["supported", "undecided", "refuted"]


def test_an_unknown_name_is_refused():
    with pytest.raises(FileError, match="Did you mean equal-error"):
        run_experiment("equal_error", 1)


@pytest.mark.parametrize("name", ["equal-error", "open-hypothesis"])
def test_a_file_of_format_1_opens(name, tmp_path):
    content = read_stored(SAMPLES / f"{name}-1.json", "experiment")
    model = EqualErrorDocument if content["experiment"] == "equal-error" else HypothesisDocument
    document = model.model_validate(content)
    assert document.to_json() == content
    assert "Simulation only" in describe_experiment(document)
    assert "Simulation only" in write_page(document, tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_twins_of_equal_error_give_different_crash_rates():
    result = run_experiment("equal-error", 5)
    even, local = result.twins.values()
    assert [twin.error_m.mean for twin in (even, local)] == pytest.approx([0.2, 0.2], abs=2e-3)
    assert even.in_twin.crashes <= 4 >= local.in_twin.crashes
    assert -0.21 < even.in_reference.worst_m < 0 and local.in_reference.worst_m < -1.9
    assert even.padded.crashes <= 4 and local.padded.crashes == 400  # every floor on which the wheels lock


@pytest.mark.slow
def test_the_hypothesis_is_reproducible_and_its_figures_follow_from_its_pairs(monkeypatch):
    monkeypatch.setattr("twinrig.studies.experiments.hypothesis._SITES", 150)
    result, again = (run_experiment("open-hypothesis", 2, workers) for workers in (1, 2))
    assert result.to_json() | {"created": ""} == again.to_json() | {"created": ""}
    pairs, near = result.pairs, result.groups["near a change of mode"]
    is_near, failed = np.array(pairs.is_near), np.array(pairs.crash_share) > result.setting.fails_above
    areas = area_under_curve(np.array(list(pairs.scores.values()))[:, is_near], failed[is_near])
    assert [area.estimate for area in near.areas.values()] == pytest.approx(areas, abs=1e-3)
    assert all(area.low < area.estimate < area.high for area in near.areas.values())
    assert result.source == "simulated" and 0 < near.failed < near.pairs
