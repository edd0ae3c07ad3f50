"""A third-party driver, written by following CONTRIBUTING.md."""

import json
import os
import tomllib

from support.lab import ROOT, profile

OUTSIDE = ROOT / "tests" / "outside"


def test_a_third_party_driver_is_found_by_its_entry_point_and_runs(lab):
    points = tomllib.loads((OUTSIDE / "pyproject.toml").read_text())["project"]["entry-points"]["twinrig.drivers"]
    installed = lab.folder / "site" / "twinrig_toy-1.0.dist-info"  # what pip would write
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: twinrig-toy\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text(f"[twinrig.drivers]\ntoy = {points['toy']}\n")
    environment = os.environ | {"PYTHONPATH": f"{installed.parent}:{OUTSIDE}"}
    axis = {"driver": "toy", "link": "can0", "watchdog": "100 ms", "twin": {"inertia": "4e-4 kg*m^2"}}
    axis |= {"limits": {"velocity": "60 rad/s", "torque": "0.4 N*m"}, "emulator": {"coulomb_friction": "0.01 N*m"}}
    options = ["--rig", lab.rig(changes={"axes.wheel": axis}), "--as", "lockstep", "--json"]
    torque_run = lab.command(
        "run", lab.scenario(policy=profile("torque", ("0 s", "0.02 N*m"))), *options, env=environment
    )
    assert torque_run.returncode == 0, torque_run.stderr
    assert 23 < json.loads(torque_run.stdout)[0]["final"]["wheel.velocity"] < 25
    velocity_run = lab.command("run", "lossy-link", *options, env=environment)
    assert (velocity_run.returncode, "which its toy lacks" in velocity_run.stderr) == (2, True)
