"""A network that is compiled into the tick gives what ONNX Runtime gives."""

import sys
from functools import cache

import numpy as np
import pytest

from support.lab import shared_data
from support.networks import node, onnx, save_model
from twinrig.loop.jit import loader
from twinrig.loop.jit.cache import object_code
from twinrig.loop.jit.primitives import floats_at
from twinrig.models.onnx.model_file import open_model
from twinrig.models.onnx.operations import run_network

SIZE = 6
RNG = np.random.default_rng(0)
CONSTANTS = {
    "w": RNG.normal(size=(SIZE, 5)),
    "wt": RNG.normal(size=(5, SIZE)),
    "b": RNG.normal(size=5),
    "row": RNG.normal(size=(1, 5)),
    "v": RNG.uniform(0.5, 2, SIZE),
    "u": RNG.normal(size=(1, SIZE)),
    "w3": RNG.normal(size=(3, 4)),
    "column": RNG.normal(size=(2, 1)),
    "low": -0.5,
    "high": 0.7,
    "rows": [2, 3],
    "flat": [1, -1],
    "picks": [5, -2, 0, 0],
    "parts": [2, 4],
    **{str(number): [number] for number in (-99, -2, -1, 0, 1, 4)},
}


def entry(table, memory):
    run_network(floats_at(table + 8), int(floats_at(table)[0]), memory)
    return 0


@cache
def compiled_entry():
    return loader.load(object_code({"network": entry})["network"])


def both_runtimes(path, inputs):
    """Return the outputs of the tick's code and of ONNX Runtime. The memory is reused, as in a run."""
    model = open_model(path)
    shape = model.shape_for(1, len(inputs[0]))
    network, evaluate = model.network(shape), model.start(shape)
    assert not isinstance(network, str), network
    table, memory = np.append(len(network.operations), network.operations), network.memory.copy()
    ours, theirs = [], [evaluate(values, 0.0) for values in inputs]
    for values in inputs:
        memory[network.inputs_at :][: len(values)] = values
        loader.call(compiled_entry(), table.ctypes.data, memory.ctypes.data)
        ours.append(memory[network.outputs_at :][: len(theirs[0])].copy())
    return np.array(ours), np.array(theirs)


def assert_same(path, size=SIZE, spreads=(0, 1e-3, 1, 1, 1, 3, 100)):
    inputs = np.random.default_rng(1).normal(size=(len(spreads), size)) * np.array(spreads)[:, None]
    for ours, theirs in zip(*both_runtimes(path, inputs), strict=True):
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=1e-5 * min(largest, 100))


def op(text, **attributes):
    """Make a node from text such as `Add x v > y`. Its output is y by default, and `_` is an absent input."""
    left, _, outputs = text.partition(" > ")
    kind, *inputs = left.split()
    return node(kind, ["" if name == "_" else name for name in inputs], outputs.split() or ["y"], **attributes)


def model_of(folder, nodes, opset=17, constants=CONSTANTS, shape=("batch", SIZE)):
    nodes = [op(one) if isinstance(one, str) else one for one in nodes]
    used = {name: value for name, value in constants.items() if any(name in one.input for one in nodes)}
    return save_model(folder / "net.onnx", nodes, used, {"x": shape}, {"y": None}, opset)


def constant(name, value):
    return op(f"Constant > {name}", value=onnx.numpy_helper.from_array(value))


UNARY = ["Sigmoid", "Tanh", "Exp", "Sqrt", "Abs", "Erf", "Neg", "Relu", "LeakyRelu", "Elu", "Selu", "Softplus"]
UNARY += ["Softsign", "Identity"]
BINARY = ["Add", "Sub", "Mul", "Div", "Min", "Max"]
GRAPHS = {
    **{kind: [f"{kind} x"] for kind in UNARY},
    **{f"{kind} {pair}": [f"{kind} {pair}"] for kind in BINARY for pair in ("x v", "high x")},
    "two variables": ["Tanh x > t", "Div x t"],
    "LeakyRelu alpha": [op("LeakyRelu x", alpha=0.3)],
    "Elu alpha": [op("Elu x", alpha=0.4)],
    "Selu alpha gamma": [op("Selu x", alpha=1.2, gamma=0.7)],
    "MatMul": ["MatMul x w"],
    "MatMul of rows": ["Reshape x rows > r", "MatMul r w3"],
    "Gemm": ["Gemm x w"],
    "Gemm transB": [op("Gemm x wt b", transB=1)],
    "Gemm alpha beta": [op("Gemm x w row", alpha=0.5, beta=-2.0)],
    "Gemm scalar bias": ["Gemm x w low"],
    "Clip": ["Clip x low high"],
    "Clip above": ["Clip x _ high"],
    "Clip below": ["Clip x low"],
    "Clip crossed": ["Clip x high low"],
    "LayerNormalization": ["LayerNormalization x v"],
    "LayerNormalization bias": [op("LayerNormalization x v v", epsilon=0.1, axis=1)],
    "Cast": [op("Cast x", to=1)],
    "broadcast": ["Reshape x rows > r", "Mul r column"],
    "Concat": ["Tanh x > t", op("Concat t u x x", axis=-1)],
    "Expand": ["Transpose x > t", "Expand t 4"],
    "Flatten": ["Reshape x rows > r", op("Flatten r", axis=0)],
    "Gather": [op("Gather x picks", axis=1)],
    "Slice": ["Slice x 1 4 1"],
    "Slice backwards": ["Slice x -1 -99 1 -2"],
    "Split": [op("Split x parts > a c", axis=1), op("Concat c a", axis=1)],
    "Squeeze": ["Squeeze x 0 > s", "Unsqueeze s -1"],
    "Tile": ["Tile x rows"],
    "Transpose": ["Reshape x rows > r", op("Transpose r", perm=[1, 0])],
    "folded constants": ["Sqrt v > s", "Reciprocal s > r", "Mul x r"],
    "rsl_rl": [
        constant("eps", np.array(0.01, np.float32)),
        *("Sub x u > centred", "Add v eps > deviation", "Div centred deviation > scaled"),
        op("Gemm scaled wt b > hidden", alpha=1.0, beta=1.0, transB=1),
        op("Elu hidden > active", alpha=1.0),
        op("Gemm active w v", alpha=1.0, beta=1.0, transB=1),
    ],
    "PyTorch view": [
        constant("first", np.array(0)),
        *("Shape x > shape", "Gather shape first > batch", "Unsqueeze batch 0 > batches"),
        op("Concat batches rows > wanted", axis=0),
        *("Reshape x wanted > r", "MatMul r w3"),
    ],
    "tf2onnx": [
        *("Sub x v > centred", "Mul centred v > scaled", "MatMul scaled w > product", "Add product b > hidden"),
        *("Sigmoid hidden > gate", "Mul hidden gate > swish", "MatMul swish wt > both"),
        *(op("Split both > mean deviation", axis=-1), "Tanh mean"),
    ],
}
OF_OPSET = {
    "Clip": (9, [op("Clip x", min=-0.5, max=0.7)]),
    "Slice": (9, [op("Slice x", starts=[1], ends=[4], axes=[1])]),
    "Squeeze": (11, [op("Unsqueeze x > r", axes=[0, 3]), op("Squeeze r > s", axes=[0]), op("Gather s picks", axis=1)]),
    "Split": (11, [op("Split x > a y", split=[2, 4], axis=1)]),
    "uneven Split": (18, [op("Slice x 0 -1 1 > s"), op("Split s > a y", num_outputs=2, axis=1)]),
    "Constant": (18, [op("Constant > c", value_float=0.1), op("Constant > d", value_floats=[2.0]), "Clip x c d"]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_an_operator_agrees(tmp_path, name):
    assert_same(model_of(tmp_path, GRAPHS[name]))


@pytest.mark.parametrize("name", OF_OPSET)
def test_an_operator_of_another_opset_agrees(tmp_path, name):
    opset, nodes = OF_OPSET[name]
    assert_same(model_of(tmp_path, nodes, opset))


@pytest.mark.parametrize("shape", [[SIZE], [1, SIZE], [None, 1, SIZE]])
def test_the_input_may_have_any_batch_axes(tmp_path, shape):
    assert_same(model_of(tmp_path, ["MatMul x w > m", "Add m b"], shape=shape))


@pytest.mark.parametrize("seed", range(20))
def test_a_random_graph_agrees(tmp_path, seed):
    rng, nodes, constants, sizes = np.random.default_rng(seed), [], {}, {"x": SIZE}
    for step in range(16):
        last, other, name = list(sizes)[-1], str(rng.choice(list(sizes))), f"t{step}"
        size, weights, choice = sizes[last], f"c{step}", rng.integers(5)
        if choice == 0:
            constants[weights] = rng.normal(0, size**-0.5, (size, size := int(rng.integers(1, 40))))
            nodes.append(f"MatMul {last} {weights} > {name}")
        elif choice == 1:
            nodes.append(f"{rng.choice([kind for kind in UNARY if kind not in ('Exp', 'Sqrt')])} {last} > {name}")
        elif choice == 2:
            constants[weights] = rng.normal(size=size)
            kind = rng.choice(["Add", "Sub", "Mul", "Min", "Max"])
            nodes.append(f"{kind} {other if sizes[other] in (1, size) else weights} {last} > {name}")
        elif choice == 3:
            nodes.append(op(f"Concat {other} {last} > {name}", axis=1))
            size += sizes[other]
        else:
            constants[weights] = rng.integers(size, size=size)
            nodes.append(op(f"Gather {last} {weights} > {name}", axis=1))
        sizes[name] = size
    assert_same(model_of(tmp_path, [*nodes, f"Identity {name}"], constants=constants), spreads=(0, 1, 1, 1, 2))


def test_a_trained_policy_agrees():
    assert_same(shared_data("go1/go1_policy.onnx"), 48, (0, 0.3, 1, 1))


@pytest.mark.parametrize("name", GRAPHS)
def test_no_operator_hides_nan(tmp_path, name):
    path = model_of(tmp_path, GRAPHS[name])
    (ours, after), (theirs, expected) = both_runtimes(path, [np.full(SIZE, np.nan), np.ones(SIZE)])
    assert np.isnan(ours).any()
    assert np.isnan(ours[np.isnan(theirs)]).all()
    assert after == pytest.approx(expected, abs=1e-5)


def branch(name):
    output = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
    return onnx.helper.make_graph([op(f"Neg x > {name}")], name, [], [output])


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        (["Softmax x"], "the operator Softmax"),
        (["Max x v u"], "the operator Max"),
        (["RandomNormalLike u > noise", "Add x noise"], "the operator RandomNormalLike"),
        (["Transpose x > t", "MatMul x t"], "the operator MatMul"),
        (["Transpose x > t", op("Gemm t w", transA=1)], "the operator Gemm"),
        (["Reshape x rows > r", "Gemm r w3 column"], "a bias for each row"),
        ([op("Cast x > whole", to=7), op("Cast whole", to=1)], "the operator Cast"),
        ([op("LayerNormalization x u", axis=0)], "the operator LayerNormalization"),
        (["LayerNormalization x v > y mean"], "several outputs"),
        ([op("Gelu x", domain="com.microsoft")], "the operator Gelu"),
        ([constant("c", np.array(True)), op("If c", then_branch=branch("p"), else_branch=branch("q"))], "operator If"),
    ],
)
def test_any_other_graph_is_left_to_onnx_runtime_with_the_reason(tmp_path, nodes, words):
    model = open_model(model_of(tmp_path, nodes))
    assert words in model.network((1, SIZE))
    assert model.output_count((1, SIZE)) > 0


def test_a_model_runs_without_the_package_onnx(tmp_path, monkeypatch):
    model = open_model(model_of(tmp_path, ["Relu x"]))
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert model.network((1, SIZE)) == "the package onnx is not installed"
