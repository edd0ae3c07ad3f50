"""Policies and worlds that a user defines with the public decorators."""

import pytest

from twinrig import FileError
from twinrig.loop.jit import cache
from twinrig.runner.compilation import compile_run
from twinrig.runner.options import Options, prepare

POLICY = """
from dataclasses import dataclass
from typing import Annotated, NamedTuple
import numpy as np, pydantic, twinrig
{preamble}

@twinrig.policy(parameters=Gains, state=["integral"], reads={{"speed": "rad/s"}}, writes={{"torque": "N*m"}})
def hold(inputs, outputs, gains, state, clock):
    error = gains.target - inputs.speed
    state.integral += error * clock.dt_s
    {last_line}
"""
GAINS = "@dataclass\nclass Gains:\n    target: Annotated[float, 'rad/s']\n    kp: float = 0.01"
PI = "outputs.torque = gains.kp * error + 0.05 * state.integral"
CONNECT = {"speed": "wheel.seen.velocity", "torque": "wheel.command.torque"}


def scenario(lab, preamble=GAINS, last_line=PI, **keys):
    lab.write("hold.py", POLICY.format(preamble=preamble, last_line=last_line))
    return lab.scenario(policy={"kind": "./hold.py:hold", "target": "100 rpm", "connect": CONNECT, **keys})


def compiled_names(path):
    names = []
    compile_run(prepare(path, Options()), lambda name, done, total: names.append(name))
    return [name for name in names if name]


@pytest.mark.parametrize(
    "gains",
    [
        GAINS,
        "class Gains(NamedTuple):\n    target: float\n    kp: float = 0.01",
        "class Gains(pydantic.BaseModel):\n    target: Annotated[float, 'rad/s']\n    kp: float = 0.01",
        "class Gains:\n    target: float\n    kp: float = 0.01",
    ],
    ids=["dataclass", "namedtuple", "pydantic", "plain"],
)
def test_a_policy_with_any_kind_of_parameters_holds_its_speed(lab, gains):
    assert lab.run(scenario(lab, gains))["wheel.velocity"][-1] == pytest.approx(10.47, abs=0.2)


def test_a_policy_is_recompiled_only_when_it_or_a_helper_changes(lab, monkeypatch):
    compiled_names(scenario(lab))
    monkeypatch.setenv("TWINRIG_CACHE", str(lab.folder / "cache"))
    uses_helper = {"preamble": f"import shaping\n{GAINS}", "last_line": "outputs.torque = shaping.shape(error)"}
    lab.write("shaping.py", "SCALE = 0.00123\ndef shape(x):\n    return SCALE * x\n")
    assert compiled_names(scenario(lab, **uses_helper)) == ["policy"]
    cache._in_memory.pop(next((lab.folder / "cache").glob("twinrig_*")).name)
    lab.write("shaping.py", "# a comment\nSCALE = 0.00123\ndef shape(x):\n    return SCALE * x\n")
    assert compiled_names(scenario(lab, **uses_helper, kp=3)) == []
    lab.write("shaping.py", "SCALE = 0.00124\ndef shape(x):\n    return SCALE * x\n")
    assert compiled_names(path := scenario(lab, **uses_helper)) == ["policy"]
    assert lab.run(path, "sim", None)["wheel.command.torque"][0] == pytest.approx(0.00124 * 10.472, rel=1e-4)


def test_numba_helpers_arrays_and_special_functions_work(lab):
    preamble = f"import math, numba\nTABLE = np.array([1.0, 2.0])\n{GAINS}\n"
    preamble += "@numba.njit\ndef f(x): return math.erf(x) * TABLE[1]"
    run = lab.run(scenario(lab, preamble, "outputs.torque = 0.01 * f(clock.time_s + 0.5)"), "sim", None)
    assert run["wheel.command.torque"][0] == pytest.approx(0.02 * 0.5205, rel=1e-4)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"last_line": "outputs.torqe = 1.0"}, r"hold.py:14: outputs.torqe is not declared. Did you mean torque\?"),
        ({"last_line": "gains.kp = 1.0"}, "hold.py:14: gains.kp cannot be assigned"),
        ({"last_line": "outputs.torque = np.zeros(3).sum()"}, "allocates"),
        ({"last_line": "outputs.torque = undefined"}, "hold.py:14: .*undefined"),
        ({"last_line": "outputs.torque = ("}, "SyntaxError"),
        ({"target": "100 Hz"}, "policy.target is 100 Hz"),
        ({"kd": 1}, "policy.kd is not a known key"),
        ({"connect": CONNECT | {"speed": "wheel.position"}}, "declares speed in rad/s"),
        ({"connect": CONNECT | {"torque": "wheel.torque"}}, "only to a command"),
        ({"connect": {}}, "lacks the input speed"),
        ({"kind": "./hold.py:holt"}, "Did you mean hold"),
    ],
)
def test_an_error_names_the_mistake_and_its_location(lab, mistake, words):
    with pytest.raises(FileError, match=words):
        compiled_names(scenario(lab, **mistake))


def test_a_world_follows_feedback_and_ends_the_run(lab):
    lab.write(
        "cart.py",
        "import twinrig\n"
        "@twinrig.world(parameters={'radius': 'm/rad'}, reads={'turn': 'rad/s'}, writes={'x': 'm', 'done': ''})\n"
        "def cart(inputs, outputs, parameters, state, clock):\n"
        "    outputs.x += parameters.radius * inputs.turn * clock.dt_s\n"
        "    outputs.done = outputs.x >= 1.0\n",
    )
    world = {"kind": "./cart.py:cart", "radius": "10 cm/rad", "connect": {"turn": "wheel.velocity"}}
    run = lab.run(lab.scenario(world=world, checks=[{"name": "there", "finally": "world.x >= 1 m"}]))
    assert run.verdict == "pass"
    assert run["time"][-1] == pytest.approx(0.65, abs=0.03)


def test_a_damaged_cache_file_is_compiled_again(lab, monkeypatch):
    compiled_names(scenario(lab))
    monkeypatch.setenv("TWINRIG_CACHE", str(lab.folder / "cache"))
    path = scenario(lab, last_line="outputs.torque = 0.00321")
    compiled_names(path)
    (stored,) = (lab.folder / "cache").glob("twinrig_*")
    stored.write_bytes(stored.read_bytes()[:-1])
    cache._in_memory.pop(stored.name)
    assert compiled_names(path) == ["policy"]


def test_the_cache_folder_is_the_users_unless_twinrig_cache_is_set(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("TWINRIG_CACHE", raising=False)
    assert cache.cache_folder() == tmp_path / "twinrig"
    monkeypatch.setenv("TWINRIG_CACHE", str(tmp_path / "chosen"))
    assert cache.cache_folder() == tmp_path / "chosen"


def test_an_unwritable_cache_does_not_prevent_compiling(lab, monkeypatch):
    compiled_names(scenario(lab))
    monkeypatch.setenv("TWINRIG_CACHE", str(lab.write("a-file", "") / "cache"))
    assert compiled_names(scenario(lab, last_line="outputs.torque = 0.00432")) == ["policy"]
