"""The flags that synthetic histories of margins and verdicts give."""

import numpy as np
import pytest

from support.history import blocked, night_name, past
from twinrig.analysis.history import TEST
from twinrig.campaign.trends.alerts import flags_of
from twinrig.campaign.trends.flakiness import classify_verdicts
from twinrig.campaign.trends.grouping import group_by_test

NOISE = np.random.default_rng(1).normal(0, 0.05, 100)


def kinds(history):
    return [flag.kind for flag in flags_of(history)]


def eroding(nights=20, **changes):
    return [past(night, 6 - 0.2 * night + NOISE[night], **changes) for night in range(nights)]


def of_verdicts(letters, **changes):
    make = {"p": past, "f": lambda night, **more: past(night, -1, **more), "b": blocked}
    return [make[letter](night, **changes) for night, letter in enumerate(letters)]


def test_an_eroding_margin_is_flagged_with_the_nights_that_it_has_left():
    (flag,) = flags_of(eroding())
    assert (flag.kind, flag.rig, flag.test, flag.source) == ("eroding", "bench", "hold", "hardware")
    assert flag.nights_left.estimate == pytest.approx(11, abs=1)
    assert flag.nights_left.low < 11 < flag.nights_left.high
    assert "overspeed" in flag.message and "reaches zero in about 11 nights" in flag.message


@pytest.mark.parametrize("slope", [0, 0.2, -0.01])
def test_a_margin_that_is_steady_or_grows_or_lasts_for_months_is_not_flagged(slope):
    assert kinds([past(night, 6 + slope * night + NOISE[night]) for night in range(60)]) == []
    assert kinds([past(night, 6 + slope * night) for night in range(60)]) == []


def test_no_runs_give_no_flags():
    assert flags_of([]) == []


def test_an_outlier_neither_causes_nor_hides_a_flag():
    assert kinds([past(night, 0.1 if night == 29 else 6 + NOISE[night]) for night in range(30)]) == []
    assert kinds([past(night, 50 if night == 15 else 6 - 0.2 * night + NOISE[night]) for night in range(20)]) == [
        "eroding"
    ]


@pytest.mark.parametrize("noise", [0, 1])
@pytest.mark.parametrize("after", [2, 7, 14])
def test_a_step_at_a_firmware_change_is_not_a_drift(noise, after):
    old = [past(night, 6 + noise * NOISE[night]) for night in range(15)]
    new = [past(night, 3 + noise * NOISE[night], firmware="1.1") for night in range(15, 15 + after)]
    (flag,) = flags_of(old + new)
    assert flag.kind == "stepped"
    assert f"in {night_name(15)}; changed at that time: firmware 1.0 to 1.1" in flag.message


def test_a_step_that_is_old_or_small_or_upward_is_not_flagged():
    for level, nights in ((3, 50), (5.5, 20), (9, 20)):
        assert kinds([past(n, (6 if n < 15 else level) + NOISE[n], firmware=str(n < 15)) for n in range(nights)]) == []


def test_a_step_with_each_firmware_is_not_a_drift():
    (flag,) = flags_of([past(n, 6 - 2 * (n // 10) + NOISE[n], firmware=f"1.{n // 10}") for n in range(30)])
    assert flag.kind == "stepped" and "firmware 1.1 to 1.2" in flag.message


@pytest.mark.parametrize("every", [1, 10])
def test_a_drift_through_firmware_changes_is_erosion(every):
    assert kinds([past(n, 6 - 0.2 * n + NOISE[n], firmware=f"1.{n // every}") for n in range(20)]) == ["eroding"]


def test_erosion_is_found_again_after_a_repair_and_not_before():
    worn = eroding(25)
    assert kinds(worn + [past(25 + n, 6 + NOISE[n]) for n in range(3)]) == []
    assert kinds(worn + [past(25 + n, 6 - 0.2 * n + NOISE[n]) for n in range(15)]) == ["eroding"]


def test_a_firmware_label_counts():
    history = [past(night, 6 if night < 10 else 3) for night in range(14)]
    for night, one in enumerate(history):
        one.result.labels["firmware"] = "a1" if night < 10 else "b2"
    assert "firmware 1.0 (a1) to 1.0 (b2)" in flags_of(history)[0].message


def test_a_check_that_is_tightened_is_not_erosion():
    assert kinds([past(night, 6 - 0.2 * night, limit=f"{25 - 0.2 * night} rad/s") for night in range(20)]) == []
    assert kinds([past(night, 6 if night < 15 else 1, limit=str(night < 15)) for night in range(20)]) == []


def test_a_test_that_fails_since_an_edit_is_not_reported_as_always_failing():
    (flag,) = flags_of([past(0), past(1, -1, limit="5 rad/s")])
    assert flag.message.endswith("since its scenario was edited")


@pytest.mark.parametrize(("letters", "words"), [("f", "the only night"), ("fbff", "each of the 3 nights")])
def test_a_failing_tests_flag_counts_the_nights_with_a_result(letters, words):
    (flag,) = flags_of(of_verdicts(letters))
    assert flag.kind == "failing" and words in flag.message


def test_a_manual_run_with_another_scenario_hides_nothing():
    assert kinds([*eroding(), past(20, 9, limit="30 rad/s", labels={})]) == ["eroding"]


def test_the_seeds_of_one_night_count_as_one_sample():
    assert kinds([past(n // 10, 6 - 0.1 * n, seed=n % 10) for n in range(40)]) == []


def test_the_worst_seed_decides_when_the_margin_is_gone():
    (flag,) = flags_of([past(n, 6 - 0.2 * n - (seed == 2), seed=seed) for n in range(20) for seed in range(3)])
    assert flag.nights_left.estimate == pytest.approx(6)


@pytest.mark.parametrize(
    ("worst", "kind"), [(lambda n: 5.5 - 0.2 * n, "eroding"), (lambda n: 5 - 4 * (n > 20), "stepped")]
)
def test_one_seed_that_loses_its_margin_is_not_hidden_by_the_others(worst, kind):
    history = [
        past(n, (6 if seed else worst(n)) + NOISE[3 * n + seed], seed=seed) for n in range(25) for seed in range(3)
    ]
    (flag,) = flags_of(history)
    assert flag.kind == kind and flag.message.endswith("with its worst seed")


@pytest.mark.parametrize("steady", [8, 30])
@pytest.mark.parametrize("falling", [3, 4, 5])
def test_a_steep_fall_is_flagged_before_there_are_enough_nights_for_a_drift(steady, falling):
    (flag,) = flags_of([past(n, 6 - 1.1 * max(n + 1 - steady, 0) + NOISE[n]) for n in range(steady + falling)])
    assert flag.kind == "eroding" and flag.nights_left.estimate == pytest.approx(6 / 1.1 - falling, abs=0.3)


def test_without_a_label_a_night_is_the_date_in_utc():
    times = ["2026-03-01T23:30:00+00:00", "2026-03-02T00:40:00+01:00", "2026-03-02T00:10:00+00:00"]
    (test,) = group_by_test([past(0, labels={}, started=started) for started in times])
    assert [(point.night.name, len(point.runs)) for point in test.points] == [("2026-03-01", 2), ("2026-03-02", 1)]


@pytest.mark.parametrize("other", [{"rig": "second"}, {"source": "emulated"}, {"form": "lockstep"}])
def test_rigs_sources_and_forms_are_never_mixed(other):
    assert kinds([past(n, 6 - 0.2 * n, **(other if n >= 8 else {})) for n in range(16)]) == []


@pytest.mark.parametrize("other", [{"limit": "30 rad/s"}, {"firmware": "2.0"}])
def test_variants_that_run_every_night_are_analysed_separately(other):
    history = [one for n in range(20) for one in (past(n, 9, **other), past(n, 6 - 0.2 * n))]
    assert [(flag.kind, flag.test) for flag in flags_of(history)] == [("eroding", "hold, variant 2")]


def test_a_python_test_is_named_by_its_node():
    history = eroding()
    for one in history:
        one.result.labels[TEST] = "test_hold.py::test_slow"
    assert flags_of(history)[0].test == "test_hold.py::test_slow (hold)"


def test_a_test_that_is_no_longer_run_is_not_flagged():
    assert kinds([*eroding(), past(30, scenario="other")]) == ["eroding"]
    assert kinds([*eroding(), past(40, scenario="other")]) == []


@pytest.mark.parametrize(
    ("letters", "state", "is_flagged"),
    [
        ("pppppp", "passing", False),
        ("ppfppp", "flaky", True),
        ("pfpfpf", "flaky", True),
        ("ppfbpp", "flaky", True),
        ("ppbpbp", "passing", False),
        ("pppppb", "undelivered", False),
        ("ppppbb", "undelivered", True),
        ("b", "undelivered", True),
        ("pppfff", "regressed", True),
        ("pppffb", "regressed", True),
        ("pfpffff", "regressed", True),
        ("pffffp", "passing", False),
        ("ffpppp", "passing", False),
        ("ffffff", "failing", True),
        ("pf" + "p" * 30, "passing", False),
    ],
)
def test_flakiness_is_distinguished_from_regression_and_from_inconclusive_runs(letters, state, is_flagged):
    (test,) = group_by_test(of_verdicts(letters))
    found = classify_verdicts(test)
    assert (found.state, found.flagged) == (state, is_flagged)


@pytest.mark.parametrize(
    ("change", "description"),
    [
        ({"firmware": "1.1"}, "firmware 1.0 to 1.1"),
        ({"settings": {"code.policy": "abc"}}, "the code under test"),
        ({"settings": {"rig.timing.max_gap": "1 s"}}, "the rig file"),
        ({"parameters": {"wheel": {"gain": "2"}}}, "wheel.gain 1 to 2"),
        ({"seed": 7}, "the seed"),
    ],
)
def test_a_failure_that_comes_and_goes_with_a_change_is_not_flaky(change, description):
    usual = {"parameters": {"wheel": {"gain": "1"}}}
    history = [past(0, **usual), past(1, **usual), past(2, -1, **(usual | change)), past(3, **usual)]
    assert kinds(history) == []
    (flag,) = flags_of(history[:3])
    assert flag.kind == "regressed" and flag.message.endswith(f"changed at that time: {description}")


def test_a_volatile_drive_parameter_hides_no_flake():
    history = [past(n, -1 if n == 4 else 5, parameters={"wheel": {"vbus": f"24.0{n}"}}) for n in range(8)]
    assert kinds(history) == ["flaky"]


def test_a_seed_that_always_fails_is_not_flaky():
    (flag,) = flags_of([past(night, 5 - 6 * (seed == 2), seed=seed) for night in range(6) for seed in (1, 2, 3)])
    assert flag.kind == "failing" and "failed with seed 2" in flag.message


def test_a_blocked_night_stays_with_its_rig_and_gives_its_reason():
    (flag,) = flags_of(of_verdicts("pppbb"))
    assert flag.source == "hardware" and flag.message.endswith("blocked: no such port")
