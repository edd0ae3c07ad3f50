"""Every shipped scenario passes, in each case of its matrix."""

import pytest

from support.lab import ODRIVE, OWN_RIGS
from twinrig.config.registry import shipped
from twinrig.runner.options import Options, prepare_cases


@pytest.mark.parametrize("form", ["sim", "lockstep"])
@pytest.mark.parametrize("name", shipped("scenario"))
def test_a_shipped_scenario_passes(lab, name, form):
    rig = OWN_RIGS.get(name, [ODRIVE])[0]
    for case in prepare_cases(name, Options(rig, form)):
        run = lab.run(name, rig, form, case.scenario.case)
        assert run.reasons == [], case.scenario.title
        assert run.result["load"] == ("dynamometer" if name == "road-load" else "virtual")


def test_a_world_that_needs_more_torque_than_the_drive_has_adds_a_note(lab):
    assert any("the world needed up to" in note for note in lab.run("crossing", "sim", None).result["notes"])
