"""Axes of mixed vendors in one tick, and a dynamometer."""

import json

import numpy as np
import pytest

from support.lab import LOOSE_TIMING
from twinrig.config.document import Document
from twinrig.config.registry import find_file

# The first two share a bus, and so do the next two; the last has a line of its own.
VENDORS = {
    "odrive": ("emulated-odrive", "can0"),
    "cia402": ("emulated-cia402", "can0"),
    "vesc": ("emulated-vesc-can", "can1"),
    "custom": ("emulated-dbc", "can1"),
    "moteus": ("emulated-moteus", "usb"),
}
POLICY = """
import twinrig

@twinrig.policy(writes={writes}, connect={connect})
def fan_out(inputs, outputs, parameters, state, clock):
{body}
"""


def mixed_bench(lab):
    tree = {"version": 1, "name": "mixed", "links": {}, "axes": {}}
    for name, (shipped, link) in VENDORS.items():
        lab.rig(shipped)  # for any file that it names
        source = Document.read(find_file("rig", shipped)).tree
        tree["links"].setdefault(link, next(iter(source["links"].values())))
        tree["axes"][name] = source["axes"]["wheel"] | {"link": link}
    body = "\n".join(
        f"    outputs.{name} = {10 + 5 * n} * min(4 * clock.time_s, 1.0)" for n, name in enumerate(VENDORS)
    )
    connect = {name: f"{name}.command.velocity" for name in VENDORS}
    lab.write("fan.py", POLICY.format(writes=dict.fromkeys(VENDORS, "rad/s"), connect=connect, body=body))
    checks = [{"name": "sane", "always": "odrive.age >= 0 s"}]
    scenario = lab.scenario(policy={"kind": "./fan.py:fan_out"}, rate="250 Hz", checks=checks)
    return scenario, lab.write("mixed.yaml", json.dumps(tree))


@pytest.mark.parametrize("form", ["sim", "lockstep", pytest.param("emulated", marks=pytest.mark.realtime)])
def test_five_vendors_run_in_one_tick(lab, form):
    run = lab.run(*mixed_bench(lab), form, LOOSE_TIMING)
    assert run.reasons == []
    assert [run[f"{name}.velocity"][-1] for name in VENDORS] == pytest.approx([10, 15, 20, 25, 30], abs=1)
    assert set(run.result["stop"]["axes"]) == set(VENDORS)


@pytest.mark.parametrize("faulted", VENDORS)
def test_a_trip_on_one_axis_stops_all(lab, faulted):
    live = lab.start(*mixed_bench(lab)).until(0.6)
    live.override("injected_fault", 1, faulted)
    run = live.wait()
    assert (run.verdict, run.reasons[0].partition(":")[0], len(run.reasons)) == ("aborted", faulted, 1), run.reasons
    for name in VENDORS:
        assert not live.emulator("firmware.enabled", name)
        assert abs(live.emulator("motor.true_velocity", name)) < 1


def test_a_fault_on_one_axis_does_not_affect_another_on_its_bus(lab):
    scenario, rig = mixed_bench(lab)
    fault = {"kind": "packet_loss", "direction": "command", "axis": "odrive", "probability": "30 %"}
    frames = lab.run(scenario, rig, changes={"faults": [fault]}).frames.to_pylist()
    assert {frame["axis"] for frame in frames if frame["fate"] == "dropped"} == {"odrive"}


def test_one_refused_axis_blocks_all_and_none_is_left_enabled(lab):
    live = lab.start(*mixed_bench(lab), changes={"axes.odrive.emulator.watchdog": "0 s"})
    assert live.wait().verdict == "blocked"
    assert not any(live.emulator("firmware.enabled", name) for name in VENDORS)


@pytest.mark.parametrize("form", ["sim", "lockstep", pytest.param("emulated", marks=pytest.mark.realtime)])
def test_a_dynamometer_puts_the_worlds_load_on_the_shaft(lab, form):
    run = lab.run("road-load", "dynamometer", form, LOOSE_TIMING)
    assert run.reasons == []
    settled = run["time"] > 1.8
    road, friction = 0.03 + 1e-4 * 30**2, 0.01 + 2e-4 * 30
    assert run["load.torque"][settled].mean() == pytest.approx(-road, rel=0.03)
    assert run["wheel.torque"][settled].mean() == pytest.approx(road + friction, rel=0.03)
    assert np.median(np.abs(run["load.velocity"] - run["wheel.velocity"])) < 0.3
    assert run["wheel.twin.torque"][settled].mean() == pytest.approx(road + friction, rel=0.03)
