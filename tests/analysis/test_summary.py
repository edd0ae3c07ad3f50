"""A run's summary uses the units and names that the user wrote."""

import pytest

from support.lab import profile
from twinrig.analysis.summary import summarise

PEAKS = [{"name": "speed", "highest": "wheel.velocity"}, {"name": "angle", "highest": "wheel.position"}]
IN_DEGREES = {"axes.wheel.limits.position": ["-36000 deg", "36000 deg"], "axes.wheel.limits.velocity": "600 rpm"}


def row(run, name):
    return next(line for line in summarise(run.evaluation).splitlines() if f" {name} " in line and "  - " not in line)


@pytest.mark.parametrize("unit", ["rpm", "rad/s"])
def test_a_measurement_without_limits_takes_its_units_from_the_policy_and_then_the_rig(lab, unit):
    policy = profile("velocity", ("0 s", f"0 {unit}"), ("1 s", f"30 {unit}"))
    run = lab.run(lab.scenario(policy=policy, measurements=PEAKS), changes=IN_DEGREES)
    assert (row(run, "speed").split()[-1], row(run, "angle").split()[-1]) == (unit, "deg")


@pytest.mark.parametrize(("band", "shown"), [("50 rpm", "50 rpm"), ("1 turn / s", "6.28318530717959 rad/s")])
def test_a_band_is_shown_as_written_if_an_expression_can_read_it(lab, band, shown):
    run = lab.run(lab.scenario(checks=[{"name": "near", "follows_twin": "wheel.velocity", "band": band}]))
    assert (run.verdict, run.evaluation.checks[0].expression.partition("<= ")[2]) == ("pass", shown)


def test_a_failed_check_on_a_state_names_the_state_and_has_no_margin(lab):
    text = summarise(lab.run(lab.scenario(checks=[{"name": "off", "eventually": "wheel.state != enabled"}])).evaluation)
    assert "wheel.state = enabled" in text
    assert "margin" not in text


@pytest.mark.parametrize(
    ("keys", "hint"),
    [
        ({"checks": [{"name": "it", "always": "wheel.speed < 1 rpm"}]}, "wheel.velocity?"),
        ({"checks": [{"name": "it", "always": "wheel.velocity =< 1 rpm"}]}, "Write <="),
        ({"checks": [{"name": "it", "always": "wheel.state != enable"}]}, "enabled?"),
        ({"faults": [{"kind": "blackout"}]}, "command or feedback"),
    ],
)
def test_a_common_typing_mistake_gets_the_right_hint(lab, keys, hint):
    assert hint in lab.refusal(**keys)
