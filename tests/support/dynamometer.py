"""Dynamometers made from the shipped emulated rigs, and seeded actuators whose true values are known."""

import math
from pathlib import Path

import numpy as np

from twinrig.config.document import Document
from twinrig.config.registry import find_file
from twinrig.graph.emulation.wiring import emulator_settings
from twinrig.measure.datasheet import Request, measure
from twinrig.runner.options import Options
from twinrig.runner.session import execute
from twinrig.schema.rig import load_rig

# The shipped rigs whose drives have a velocity mode and a torque mode, one for each emulator.
WITH_MODES = [
    f"emulated-{name}"
    for name in (
        *("odrive", "moteus", "cia402", "odrive-0.5", "odrive-ascii"),
        *("vesc", "vesc-can", "damiao", "robstride", "dbc", "packet"),
    )
]
WITHOUT_CURRENT = ("emulated-damiao", "emulated-robstride")  # for these, `torque_scale` stands for the constant
JUDGED_TESTS = ("torque_constant", "friction", "inertia", "backlash", "velocity_response", "efficiency")
# The greatest error of each quantity: a fraction of the truth, or for the efficiency a difference.
TOLERANCES = {
    "inertia": 0.05,
    "torque_constant": 0.05,
    "velocity_bandwidth": 0.05,
    "viscous_friction": 0.1,
    "coulomb_friction": 0.1,
    "backlash": 0.1,
    "efficiency": 0.02,
}


def load_motor(base):
    """Return the change to a rig that puts a second drive of the same kind on the shaft of `wheel`."""
    wheel = Document.read(find_file("rig", base)).tree["axes"]["wheel"]
    keys = {key: value for key, value in wheel.items() if key not in ("twin", "emulator")}
    return {"axes.load": keys | {"node": 9, "shaft": "wheel"}}


def measure_rig(lab, rig, tests=(), form="lockstep", spec=None, serial_number=None, **options):
    request = Request(Options(rig, form, runs=lab.runs, **options), None, tests, spec, serial_number)
    return measure(request, lambda graph, own: execute(graph, own).wait())


def random_actuator(lab, base, seed):
    """Write a rig with the load motor and the sensors of `actuator-bench`, and a motor with seeded values."""
    bench, draw = Document.read(find_file("rig", "actuator-bench")).tree, np.random.default_rng(seed).uniform
    emulator = {
        "inertia": f"{draw(3e-4, 1.2e-3)} kg*m^2",
        "viscous_friction": f"{draw(1e-4, 8e-4)} N*m*s/rad",
        "coulomb_friction": f"{draw(0.005, 0.025)} N*m",
        "gain": draw(0.85, 1.15),
        "backlash": f"{draw(0.2, 2)} deg",
        "gear_efficiency": draw(0.7, 0.98),
        "winding_resistance": f"{draw(0.01, 0.08)} ohm",
    }
    if base in WITHOUT_CURRENT:
        del emulator["winding_resistance"]
    changes = {f"axes.wheel.emulator.{key}": value for key, value in emulator.items()}
    changes |= {"links.dyno": bench["links"]["can0"], "links.output": bench["links"]["usb0"]}
    changes |= {"sensors": bench["sensors"], "sensors.encoder.link": "output"}
    changes |= {"axes.load": bench["axes"]["load"] | {"link": "dyno"}}
    return lab.rig(base, changes)


def truths_of(lab, rig_file, datasheet):
    """Return the true value of each quantity in `TOLERANCES`."""
    rig = load_rig(rig_file, "lockstep")
    axis, motor = rig.axes["wheel"], emulator_settings(rig, "wheel")
    nominal = getattr(motor, "torque_constant", None) or axis.torque_per_ampere or 1.0
    at = datasheet.results["efficiency"].at
    friction_nm = motor.coulomb_friction + motor.viscous_friction * at["velocity"]
    reported_nm = (at["torque"] / motor.gear_efficiency + friction_nm) / motor.gain
    copper_w = 1.5 * motor.winding_resistance * (reported_nm / nominal / axis.gear_ratio) ** 2
    return {name: getattr(motor, name) for name in ("inertia", "viscous_friction", "coulomb_friction", "backlash")} | {
        "torque_constant": motor.gain * nominal,
        "efficiency": at["torque"] * at["velocity"] / (motor.gain * reported_nm * at["velocity"] + copper_w),
        "velocity_bandwidth": _bandwidth_from_sines(lab, rig_file, datasheet.results["velocity_bandwidth"]),
    }


def _bandwidth_from_sines(lab, rig_file, result):
    """Find the half-power point from steady sines on both sides of it, with none of twinrig's spectral code."""
    frequencies_hz = result.value * np.array([0.85, 0.95, 1.05, 1.15])
    sine = {"sine": {"offset": "18 rad/s", "amplitude": "2 rad/s", "frequency": "f"}}
    point = {"name": "point", "duration": "3 s", "command": {"wheel.velocity": sine}}
    steps = [{"for_each": {"f": [f"{one} Hz" for one in frequencies_hz]}, "steps": [point]}]
    rate = Document.read(Path(result.run, "scenario.yaml")).tree["rate"]
    run, gains = lab.run(lab.scenario(policy=None, duration=None, steps=steps, rate=rate), rig_file), []
    for number, frequency_hz in enumerate(frequencies_hz):
        rows = (run["step.number"] == number) & (run["step.time"] > 1) & (run["wheel.age"] == 0)
        phase = math.tau * frequency_hz * run["time"][rows]
        design = np.column_stack([np.sin(phase), np.cos(phase), np.ones(len(phase)), phase])
        gains.append(np.hypot(*np.linalg.lstsq(design, run["wheel.velocity"][rows])[0][:2]) / 2)
    assert gains[-1] < math.sqrt(0.5) < gains[0]
    return float(np.polyval(np.polyfit(gains, frequencies_hz, 2), math.sqrt(0.5)))


def errors_of(lab, base, seed):
    """Measure a seeded actuator. Return each error as `TOLERANCES` has it, and whether its interval held."""
    rig = random_actuator(lab, base, seed)
    datasheet = measure_rig(lab, rig, JUDGED_TESTS)
    if base in WITHOUT_CURRENT:
        datasheet.results["torque_constant"] = datasheet.results["torque_scale"]
    assert TOLERANCES.keys() <= datasheet.results.keys(), datasheet.reasons
    errors = {}
    for name, truth in truths_of(lab, rig, datasheet).items():
        result = datasheet.results[name]
        errors[name] = (
            (result.value - truth) / (1 if name == "efficiency" else truth),
            result.low <= truth <= result.high,
        )
    return errors
