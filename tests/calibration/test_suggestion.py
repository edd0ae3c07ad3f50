"""A suggested excitation fits the rig's limits, runs, and separates confounded parameters."""

import numpy as np
import pytest
from typer.testing import CliRunner

from support import known_twins
from support.calibration import STORED, WHEEL_POSTERIOR
from support.changes import calibrated
from support.lab import ODRIVE
from twinrig.calibration.design.excitation import candidate_excitations
from twinrig.calibration.design.scenario_writer import HEADING
from twinrig.calibration.design.search import LimitCheck, expected_information
from twinrig.calibration.predictor import load_calibrated_twin
from twinrig.calibration.summary import describe_suggestion
from twinrig.cli import app
from twinrig.loop.axis import Mode
from twinrig.record.analyses.posterior import PosteriorDocument
from twinrig.record.analyses.suggestion import SuggestionDocument
from twinrig.schema.rig import load_rig
from twinrig.schema.scenario import load_scenario
from twinrig.util.documents import sha256_of

TRUE_VALUES = {"inertia": 4.6e-4, "viscous_friction": 2.5e-4, "coulomb_friction": 0.012}  # those of the rig's emulator
PRIORS = {
    "inertia": (2e-4, 8e-4, "kg*m^2"),
    "viscous_friction": (0, 1e-3, "N*m*s/rad"),
    "coulomb_friction": (0, 0.03, "N*m"),
}
TWIN = known_twins.twin_text(PRIORS, "model: {delay: 2 ms}\nrivals: {}\n")


@pytest.fixture(scope="module")
def posterior(tmp_path_factory):
    """A posterior fitted to a log at one constant speed."""
    folder, speed = tmp_path_factory.mktemp("steady"), 30.0
    torque = np.full(1000, TRUE_VALUES["coulomb_friction"] + TRUE_VALUES["viscous_friction"] * speed)
    noise = known_twins.coloured_noise(np.random.default_rng(0), len(torque), 0.1)
    return calibrated(folder, TWIN, [known_twins.write_log(folder / "steady.csv", torque, speed + noise)])


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def suggested(lab, posterior, rig, *arguments):
    result = command(
        "suggest", posterior, "--rig", rig, "--out", lab.folder / "next.scenario.yaml", "--json", *arguments
    )
    assert result.exit_code == 0, result.stderr
    return SuggestionDocument.model_validate_json(result.stdout)


def test_a_log_at_one_speed_is_confounded(posterior):
    before = PosteriorDocument.read(posterior)
    assert before.confounded == [["viscous_friction", "coulomb_friction"]]
    assert before.uninformed == ["inertia"]
    viscous = before.parameters["viscous_friction"]
    assert viscous.high - viscous.low > 0.8 * (0.012 / 30 + 2.5e-4)  # most of the range that the torque allows


@pytest.mark.slow
def test_the_suggestion_resolves_what_was_confounded(lab, posterior):
    before = PosteriorDocument.read(posterior)
    suggestion = suggested(lab, posterior, ODRIVE, "--duration", "3 s")
    assert command("lint", suggestion.path, "--rig", ODRIVE).exit_code == 0
    as_logged = {"axes.wheel.emulator.breakaway_friction": "0.012 N*m", "axes.wheel.emulator.cogging": "0 N*m"}
    run = lab.run(suggestion.path, changes=as_logged)
    assert run.verdict == "pass", run.reasons
    assert np.abs(run["wheel.velocity"]).max() < 0.8 * 60
    after = PosteriorDocument.read(calibrated(lab.folder, TWIN, [posterior.parent / "steady.csv", run.path]))
    assert after.confounded == after.uninformed == []
    for name, value in TRUE_VALUES.items():
        assert suggestion.parameters[name].narrowing > 3
        assert after.parameters[name].sd < before.parameters[name].sd / 3
        assert after.parameters[name].low < value < after.parameters[name].high, after.parameters
    reasons = {row.reason for row in suggestion.ruled_out}
    assert "by the velocity limit" in reasons
    assert any("velocity_gain" in reason for reason in reasons)


def test_redundant_data_has_no_information_gain_even_on_a_curved_ridge():
    first = np.random.default_rng(0).uniform(0.5, 2, 200)
    draws = np.column_stack([first, 1 / first])
    redundant, informative = (
        expected_information(draws, 100 * output[:, None]) for output in (draws.prod(axis=1), first)
    )
    assert redundant[0] == pytest.approx(0, abs=1e-6)
    assert redundant[1] == pytest.approx(draws.std(axis=0, ddof=1))
    assert informative[0] == pytest.approx(np.log2(1 + 1e4 * first.var(ddof=1)) / 2)
    assert informative[1][0] == pytest.approx(0.01, rel=0.01)


def test_the_simulated_commands_match_those_of_a_run(lab):
    for excitation in candidate_excitations([Mode.TORQUE], 1.0, 0.002):
        if excitation.cycles == 3:
            policy = {"kind": "profile", "axis": "wheel", "command": "torque", **excitation.keys(0.02)}
            run = lab.run(lab.scenario(policy=policy), rig="sim", form=None)
            differs = np.abs(run["wheel.command.torque"] - 0.02 * excitation.unit_commands(run["time"])) > 1e-5
            assert differs.sum() <= 3, excitation  # a tick may fall on either side of an edge


@pytest.mark.slow
def test_position_limits_are_kept_with_room_to_brake(lab, posterior):
    rig = lab.rig(changes={"axes.wheel.limits.position": ["-6 rad", "6 rad"]})
    suggestion = suggested(lab, posterior, rig, "--duration", "1 s")
    assert "by the position limit" in {row.reason for row in suggestion.ruled_out}
    run = lab.run(suggestion.path, rig=rig)
    assert run.verdict == "pass", run.reasons
    assert 0.1 < np.abs(run["wheel.position"]).max() < 0.8 * 6
    assert lab.run(suggestion.path, rig=rig, changes={"axes.wheel.emulator.position": "1 rad"}).verdict != "pass"


@pytest.mark.slow
def test_a_stuck_axis_does_not_pass(lab, posterior):
    suggestion = suggested(lab, posterior, ODRIVE, "--duration", "1 s")
    assert lab.run(suggestion.path, changes={"axes.wheel.emulator.coulomb_friction": "1 N*m"}).verdict == "fail"


def test_a_load_that_could_fall_gets_no_torque_mode(lab, posterior):
    rig = load_rig(lab.rig(changes={"axes.wheel.stop.park": {"position": "0 rad", "velocity": "1 rad/s"}}))
    limit_check = LimitCheck(load_calibrated_twin(posterior).predictor, rig, "wheel", np.arange(10.0), 0.0)
    assert "could fall" in limit_check.rejection_reason(Mode.TORQUE)


@pytest.mark.parametrize(
    ("arguments", "changes", "message"),
    [
        (["--axis", "whel"], {}, "has no axis whel"),
        (["--duration", "5"], {}, "--duration"),
        (["--duration", "1 h"], {}, "from 1 s to 60 s"),
        (["--start", "1 rad"], {}, "counts its position"),
        (["--duration", "1 s"], {"axes.wheel.limits.torque": "0.005 N*m"}, "may hardly move"),
    ],
)
def test_an_impossible_request_is_refused(lab, posterior, arguments, changes, message):
    result = command(
        "suggest", posterior, "--rig", lab.rig(changes=changes), "--out", lab.folder / "s.yaml", *arguments
    )
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (lab.folder / "s.yaml").exists()


def test_a_users_scenario_is_not_overwritten(lab, posterior):
    own = lab.scenario()
    text = own.read_text()
    assert command("suggest", posterior, "--rig", ODRIVE, "--out", own).exit_code == 2
    assert own.read_text() == text


def test_a_suggestion_of_format_1_opens():
    suggestion = SuggestionDocument.read(STORED / "suggestion.json")
    assert suggestion.posterior_sha256 == sha256_of(WHEEL_POSTERIOR)
    assert "torque coast-downs of 0.167 N*m, 1 cycle 8.0 bits 75%" in " ".join(describe_suggestion(suggestion).split())


def test_a_suggested_scenario_of_format_1_loads_and_may_be_overwritten():
    scenario = load_scenario(path := STORED / "suggested.scenario.yaml")
    assert (scenario.name, scenario.ticks, len(scenario.components["policy",].points)) == ("learn-wheel", 100, 11)
    assert path.read_text().startswith(HEADING)
