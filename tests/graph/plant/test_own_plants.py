"""A compiled function and an FMU as the plant."""

import math
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

from support.lab import ROOT
from support.robots import DRIVE, arm_rig, arm_scenario, joint_signals
from twinrig.util.errors import FileError

BELT = """
import twinrig

@twinrig.plant(
    parameters={"inertia": "kg*m^2", "stiffness": "N*m/rad"},
    reads={"torque": ("N*m", 2)},
    writes={"position": ("rad", 2), "velocity": ("rad/s", 2), "tension": "N*m"},
)
def belt(inputs, outputs, model, state, clock):
    outputs.tension = model.stiffness * (outputs.position[0] - outputs.position[1])
    for joint in range(2):
        pull = outputs.tension if joint else -outputs.tension
        outputs.velocity[joint] += (inputs.torque[joint] + pull - outputs.velocity[joint]) / model.inertia * clock.dt_s
        outputs.position[joint] += outputs.velocity[joint] * clock.dt_s
"""
TWIN = {"twin": {"inertia": "0.02 kg*m^2"}}
PULL = {"shoulder.torque": "2 N*m", "elbow.torque": "0 N*m"}


def own_rig(lab, plant, drive=TWIN, **keys):
    rig = arm_rig(lab, drive=drive, **keys)
    return lab.rig(rig, {"plant": plant})


def belt_rig(lab, source=BELT, stiffness="20 N*m/rad", **keys):
    kind = f"{lab.write('belt.py', source)}:belt"
    return own_rig(lab, {"kind": kind, "inertia": "0.02 kg*m^2", "stiffness": stiffness, "step": "0.5 ms"}, **keys)


@pytest.mark.parametrize("form", ["sim", "lockstep"])
def test_a_compiled_plant_couples_its_axes(lab, form):
    run = lab.run(arm_scenario(lab, PULL, start={"pose": {"arm": "0.5 rad"}}), belt_rig(lab), form)
    assert run.verdict == "pass", run.reasons
    assert joint_signals(run, "position")[0] == pytest.approx(0.5, abs=1e-3)
    assert joint_signals(run, "velocity")[-50:].mean(axis=0) == pytest.approx(1.0, rel=0.03)
    assert run["plant.tension"][-1] == pytest.approx(1.0, rel=0.03)


def test_a_plant_that_gives_no_number_aborts_the_run(lab):
    run = lab.run(arm_scenario(lab, PULL), belt_rig(lab, stiffness="1e300 N*m/rad"), "sim")
    assert (run.verdict, run.reason_codes[0], run.result["stop"]["confirmed"]) == ("aborted", "plant_failed", True)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"source": BELT.replace('("N*m", 2)', '("N*m", 3)')}, 'Declare "torque": ("N*m", 2)'),
        ({"source": BELT.replace('("rad/s", 2)', '("rad", 2)')}, 'Declare "velocity": ("rad/s", 2)'),
        ({"drive": {}}, "axes.shoulder.twin.inertia is missing"),
        ({"drive": {"twin": TWIN["twin"] | {"coulomb_friction": "1 N*m"}}}, "cannot replace anything"),
        ({"drive": {"emulator": {"coulomb_friction": "1 N*m"}} | TWIN}, "cannot replace anything"),
    ],
)
def test_a_plant_that_does_not_fit_is_refused(lab, keys, words):
    with pytest.raises(FileError) as caught:
        lab.prepare(arm_scenario(lab, PULL), belt_rig(lab, **keys))
    assert words in str(caught.value)


def test_an_fmu_is_held_at_its_initial_values_and_then_stepped(lab):
    """Without units, the cart is a damper: its position changes at `radius` times its input."""
    headers, source = Path(pytest.importorskip("fmpy").__file__).parent / "c-code", ROOT / "tests/models/foreign/cart.c"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-DFMI=2", "-I", headers, "-o", lab.folder / "cart.so", source], check=True
    )
    variables = [("u", 0, 'causality="input"', 'start="0"'), ("w", 4, 'causality="output"', "")]
    variables += [("radius", 1, 'causality="parameter" variability="fixed"', 'start="0.1"')]
    variables += [("x", 2, 'causality="output" initial="exact"', 'start="0"')]
    listed = "".join(
        f'<ScalarVariable name="{name}" valueReference="{number}" {kind}><Real {start}/></ScalarVariable>'
        for name, number, kind, start in variables
    )
    with zipfile.ZipFile(lab.folder / "damper.fmu", "w") as archive:
        head = 'fmiModelDescription fmiVersion="2.0" modelName="cart" guid="cart-token"'
        body = f'<CoSimulation modelIdentifier="cart"/><ModelVariables>{listed}</ModelVariables><ModelStructure/>'
        archive.writestr("modelDescription.xml", f"<{head}>{body}</fmiModelDescription>")
        archive.writestr("resources/road.txt", "flat")
        archive.write(lab.folder / "cart.so", "binaries/linux64/cart.so")
    plant = {"kind": "fmu", "file": str(lab.folder / "damper.fmu"), "step": "1 ms"}
    plant |= {"parameters": {"radius": 30 / math.pi, "x": 0.25}, "signals": {"travel": {"variable": "x"}}}
    plant |= {"joints": {"shoulder": {"torque": "u", "position": "x", "velocity": "w"}}}
    axes = {"shoulder": DRIVE | TWIN | {"stop": {"method": "coast"}}}
    rig = own_rig(lab, plant, axes=axes, groups={"arm": ["shoulder"]})
    run = lab.run(arm_scenario(lab, {"arm.torque": "0.2 N*m"}), rig, "sim")
    assert (run.verdict, run["shoulder.position"][0]) == ("pass", 0.25), run.reasons
    assert run["plant.travel"][-1] == pytest.approx(0.25 + 0.2 * 30 / math.pi, rel=1e-6)
    assert np.array_equal(run["plant.travel"], run["shoulder.position"])
