"""What the first release suggested still opens."""

from support.calibration import STORED, WHEEL_POSTERIOR
from twinrig.calibration.design.output import HEADING, describe_suggestion
from twinrig.schema.scenario import load_scenario
from twinrig.util.documents import read_stored, sha256_of


def test_the_document():
    suggestion = read_stored(STORED / "suggestion.json", "suggestion")
    assert suggestion["posterior_sha256"] == sha256_of(WHEEL_POSTERIOR)
    assert "torque coast-downs of 0.167 N*m, 1 cycle 8.0 bits 75%" in " ".join(describe_suggestion(suggestion).split())


def test_the_scenario_loads_and_is_known_as_one_that_may_be_replaced():
    scenario = load_scenario(path := STORED / "suggested.scenario.yaml")
    assert (scenario.name, scenario.ticks, len(scenario.components["policy",].points)) == ("learn-wheel", 100, 11)
    assert path.read_text().startswith(HEADING)
