"""A twin that a user defines with `@twinrig.twin`."""

import numpy as np
import pytest

from support.lab import profile
from twinrig import FileError

FAN = """
from dataclasses import dataclass
from typing import Annotated

import twinrig
from twinrig.models.servo import DRIVE_INPUTS, MOTION, LoopGains, servo_torque


@dataclass(frozen=True)
class Fan(LoopGains):
    inertia: Annotated[float, "kg*m^2"]
    drag: Annotated[float, "N*m*s^2/rad^2"]


@twinrig.twin(parameters=Fan, state=["integral"], reads=DRIVE_INPUTS, writes=MOTION | {"air_power": "W"})
def fan(drive, shaft, model, state, clock):
    shaft.torque = servo_torque(drive, model, state, shaft.position, shaft.velocity, clock.dt_s)
    air = model.drag * shaft.velocity * abs(shaft.velocity)
    shaft.velocity += (shaft.torque + drive.load_torque - air) / model.inertia * clock.dt_s
    shaft.position += shaft.velocity * clock.dt_s
    shaft.air_power = air * shaft.velocity
"""
KEYS = {"inertia": "4e-4 kg*m^2", "drag": "1e-4 N*m*s^2/rad^2", "velocity_gain": "0.025 N*m*s/rad"}


def run_fan(lab, form="sim", **keys):
    twin = {"kind": f"{lab.write('fan.py', FAN)}:fan", **KEYS, **keys}
    scenario = lab.scenario(policy=profile("torque", ("0 s", "0.04 N*m")), duration="0.6 s")
    return lab.run(scenario, form=form, changes={"axes.wheel.twin": twin})


def spin_up(time_s):
    return 20 * np.tanh(5 * np.maximum(time_s, 0))


@pytest.mark.parametrize("delay_s", [0, 0.02])
def test_a_users_twin_is_the_plant_in_simulation(lab, delay_s):
    run = run_fan(lab, delay=f"{delay_s} s")
    assert run["wheel.velocity"] == pytest.approx(spin_up(run["time"] - delay_s), abs=0.06)
    assert run["wheel.twin.air_power"] == pytest.approx(1e-4 * run["wheel.velocity"] ** 3, abs=0.006)


def test_a_users_twin_predicts_an_emulated_drive_and_is_reset_at_its_horizon(lab):
    short, long = (run_fan(lab, "lockstep", horizon=horizon) for horizon in ("10 ms", "200 ms"))
    assert short["wheel.twin.velocity"] == pytest.approx(spin_up(short["time"]), abs=0.06)
    errors = [run.result["residuals"]["wheel.velocity"]["ahead_rmse"] for run in (short, long)]
    assert 0 < 5 * errors[0] < errors[1]


@pytest.mark.parametrize(
    ("arguments", "body", "words"),
    [
        ('writes={"position": "rad", "velocity": "rad/s"}', "pass", 'does not write torque.*"torque": "N.m"'),
        ('writes=MOTION | {"velocity": "m/s"}', "pass", 'writes velocity in m/s. Declare it as "rad/s"'),
        ('writes=MOTION, reads={"torqe": "N*m"}', "pass", "reads torqe.*Did you mean torque"),
        ('writes=MOTION, reads={"torque": "A"}', "pass", "reads torque in A"),
        ('writes=MOTION, parameters={"delay": "s"}', "pass", "has a parameter delay"),
        ('writes=MOTION, connect={"torque": "wheel.torque"}', "pass", "always connected to its own axis"),
        ("writes=MOTION", "servo_torque()", "needs enabled.*reads=DRIVE_INPUTS"),
        ("writes=MOTION, reads=DRIVE_INPUTS", "servo_torque()", "needs velocity_gain.*LoopGains"),
    ],
)
def test_a_twin_with_the_wrong_interface_is_refused_at_load(lab, arguments, body, words):
    source = f"{FAN}\n@twinrig.twin({arguments})\ndef odd(drive, shaft, model, state, clock):\n    {body}\n"
    with pytest.raises(FileError, match=f"axes.wheel.twin.*{words}"):
        lab.prepare(form="sim", changes={"axes.wheel.twin": {"kind": f"{lab.write('odd.py', source)}:odd"}})
