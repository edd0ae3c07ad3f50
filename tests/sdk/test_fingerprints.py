"""Fingerprints cover all of the user's code and none of twinrig's, and the compile cache never returns stale code."""

import os
import subprocess
import sys

import numpy as np
import pytest

from support.lab import EMULATED_RIGS, OWN_RIGS, Lab
from twinrig.config.registry import shipped
from twinrig.loop.jit import cache_key
from twinrig.record.reader import IDENTITIES_FILE, read_json
from twinrig.runner.options import Options, prepare, prepare_cases

POLICY = """
import twinrig
from helpers import speed

@twinrig.policy(writes={"velocity": "rad/s"}, connect={"velocity": "wheel.command.velocity"})
def drive(inputs, outputs, parameters, state, clock):
    outputs.velocity = speed(1.0)
"""
HELPER = "import numba\n{decorator}\ndef speed(share):\n    return {speed} * share\n"
HOSTED = {"kind": "python", "function": "./mine.py:policy", "rate": "50 Hz", "writes": {"speed": "rad/s"}}
HOSTED |= {"connect": {"speed": "wheel.command.velocity"}}


def compiled_policy(lab, speed=5.0, decorator=""):
    lab.write("mine.py", POLICY)
    lab.write("helpers.py", HELPER.format(decorator=decorator, speed=speed))
    return lab.scenario(policy={"kind": "./mine.py:drive"}, duration="0.1 s")


def command_and_fingerprint(lab, scenario):
    run = lab.run(scenario, "sim", None)
    assert run.verdict == "pass", run.reasons
    return run["wheel.command.velocity"][-1], read_json(run.path / IDENTITIES_FILE)["policy_fingerprint"]


def fingerprint(scenario):
    return prepare(scenario, Options()).binding.components[0].identity.fingerprint


@pytest.mark.parametrize(
    "decorator",
    [
        "@numba.vectorize",
        *(
            pytest.param(text, marks=pytest.mark.slow)
            for text in ("", "@numba.njit", "@numba.vectorize(['f8(f8)'])", "@numba.extending.register_jitable")
        ),
    ],
)
def test_an_edited_helper_is_recompiled_and_changes_the_fingerprint(lab, decorator):
    first, second = (command_and_fingerprint(lab, compiled_policy(lab, speed, decorator)) for speed in (5.0, 7.0))
    assert (first[0], second[0]) == (5.0, 7.0) and first[1] != second[1]


def test_modules_with_the_same_name_in_two_folders_are_not_confused(tmp_path):
    labs = [Lab(tmp_path / name) for name in ("one", "other")]
    for lab in labs:
        lab.folder.mkdir()
    scenarios = [compiled_policy(lab, speed) for lab, speed in zip(labs, (5.0, 7.0), strict=True)]
    assert [command_and_fingerprint(labs[0], scenario)[0] for scenario in scenarios * 2] == [5.0, 7.0] * 2
    assert "helpers" not in sys.modules


def test_comments_layout_and_the_folder_do_not_change_a_fingerprint(lab, tmp_path_factory):
    before, elsewhere = fingerprint(compiled_policy(lab)), Lab(tmp_path_factory.mktemp("elsewhere"))
    scenario = compiled_policy(elsewhere)
    elsewhere.write("mine.py", '"""A docstring."""\n# A comment.\n' + POLICY.replace("speed(1.0)", "speed(\n 1.0\n)"))
    assert fingerprint(scenario) == before


def test_a_fingerprint_depends_neither_on_twinrigs_code_nor_on_the_version_of_python(lab):
    """If this value changes, users' manifests stop matching. Raise HASH_VERSION then, and say so in the changelog."""
    lab.write("mine.py", POLICY)
    lab.write("helpers.py", "def speed(share):\n    return 5.0 * share\n")
    assert (
        fingerprint(lab.scenario(policy={"kind": "./mine.py:drive"}))
        == "142d9475f744ab58bf84cd4c7261e6a97ea73c7bd973527d5d5319b606745afa"
    )


@pytest.mark.parametrize(
    "text",
    [
        "SPEED = float(open(TABLE).read())\ndef policy(inputs, time_s):\n    return SPEED\n",
        "import numpy\ndef policy(inputs, time_s):\n    return float(numpy.loadtxt(TABLE))\n",
        "SPEED = float(open(TABLE, 'r+').read())\ndef policy(inputs, time_s):\n    return SPEED\n",
        "from concurrent.futures import ThreadPoolExecutor as Pool\n"
        "SPEED = Pool().submit(lambda: float(open(TABLE).read())).result()\n"
        "def policy(inputs, time_s):\n    return SPEED\n",
    ],
    ids=["on import", "while running", "for update", "in a thread"],
)
def test_a_file_that_a_python_policy_opens_is_fingerprinted_and_stored(lab, text):
    lab.write("mine.py", f"import os\nTABLE = os.path.join(os.path.dirname(__file__), 'table.txt')\n{text}")
    found = []
    for speed in (5, 7):
        lab.write("table.txt", str(speed))
        found.append(command_and_fingerprint(lab, lab.scenario(policy=HOSTED, duration="0.1 s")))
    assert [speed for speed, _ in found] == [5, 7] and found[0][1] != found[1][1]
    assert sorted(copy.read_text() for copy in lab.runs.rglob("*table.txt")) == ["5", "7"]


def test_swapping_two_files_with_the_same_name_changes_the_fingerprint(lab):
    lab.write("mine.py", "def policy(inputs, time_s):\n    return 0.0\n")
    scenario, found = lab.scenario(policy=HOSTED | {"files": ["left/gain.txt", "right/gain.txt"]}), set()
    for gains in ("12", "21"):
        for side, gain in zip(("left", "right"), gains, strict=True):
            (lab.folder / side).mkdir(exist_ok=True)
            lab.write(f"{side}/gain.txt", gain)
        found.add(fingerprint(scenario))
    assert len(found) == 2


def test_a_module_that_is_imported_by_name_is_found_and_loaded_afresh(lab):
    text = "import importlib\ndef policy(inputs, time_s):\n    return importlib.import_module('twinrig_speeds').SPEED\n"
    lab.write("mine.py", text)
    found = []
    for speed in (5, 7):
        lab.write("twinrig_speeds.py", f"SPEED = {speed}")
        found.append(command_and_fingerprint(lab, lab.scenario(policy=HOSTED, duration="0.1 s")))
    assert [speed for speed, _ in found] == [5, 7] and found[0][1] != found[1][1]


def test_the_external_weights_of_an_onnx_model_are_fingerprinted_and_stored(lab):
    onnx = pytest.importorskip("onnx")
    make, floats, found = onnx.helper, onnx.TensorProto.FLOAT, []
    policy = {key: HOSTED[key] for key in ("rate", "writes")} | {"kind": "onnx", "model": "net.onnx"}
    policy |= {"reads": {"seen": "rad/s"}, "connect": HOSTED["connect"] | {"seen": "wheel.seen.velocity"}}
    for speed in (5, 7):
        graph = make.make_graph(
            [make.make_node("Max", ["seen", "speed"], ["act"])],
            "net",
            *([make.make_tensor_value_info(name, floats, [1, 1])] for name in ("seen", "act")),
            [onnx.numpy_helper.from_array(np.full((1, 1), speed, np.float32), "speed")],
        )
        model = make.make_model(graph, ir_version=8, opset_imports=[make.make_opsetid("", 17)])
        (lab.folder / "net.data").unlink(missing_ok=True)
        onnx.save(model, lab.folder / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
        found.append(command_and_fingerprint(lab, lab.scenario(policy=policy, duration="0.02 s")))
    assert [speed for speed, _ in found] == [5, 7] and found[0][1] != found[1][1]
    assert len({copy.read_bytes() for copy in lab.runs.rglob("net.data")}) == 2


def test_code_that_cannot_be_hashed_is_not_cached():
    opaque = object()

    def reads_it():
        return opaque

    assert not cache_key.is_cacheable(cache_key.cache_key(reads_it))


def test_a_field_with_the_name_of_a_global_leaves_a_block_cacheable():
    scope = {"gain": object()}
    exec("def scale(state): return state.gain", scope)
    assert cache_key.is_cacheable(cache_key.cache_key(scope["scale"]))


@pytest.mark.parametrize("form", ["sim", "lockstep"])
def test_all_of_twinrigs_own_blocks_are_cached(form):
    pairs = [(name, rig) for name in shipped("scenario") for rig in OWN_RIGS.get(name, ["emulated-odrive"])]
    for name, rig in [*pairs, *(("firmware-step", rig) for rig in EMULATED_RIGS)]:
        entries = prepare_cases(name, Options(rig, form))[0].program.entries()
        assert [
            block for block, entry in entries.items() if not cache_key.is_cacheable(cache_key.cache_key(entry))
        ] == []


@pytest.mark.slow
def test_another_process_gives_the_same_fingerprint(lab):
    scenario = compiled_policy(lab, decorator="@numba.vectorize")
    code = "import sys; from twinrig.runner.options import *; "
    code += "print(prepare(sys.argv[1], Options()).binding.components[0].identity.fingerprint)"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    done = subprocess.run([sys.executable, "-c", code, scenario], capture_output=True, text=True, env=environment)
    assert done.stdout.strip() == fingerprint(scenario)
