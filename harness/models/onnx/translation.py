"""Translates an ONNX graph into the operations that the tick can run."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.models.onnx.operations import COLUMNS, Operation

_ALIGNMENT = 16  # floats in a cache line
_HEADER = 2  # floats of the table's own header, which come before the first cache line
_MAX_FLOATS = 2**24  # up to which a 32-bit float can hold an offset
_ARITHMETIC = {name: Operation[name.upper()] for name in ("Add", "Sub", "Mul", "Div", "Min", "Max")}
_FUNCTIONS = {name: Operation[name.upper()] for name in ("Sigmoid", "Tanh", "Exp", "Sqrt", "Abs", "Erf")}
# These only rearrange their first input, or for Concat all of them, so they cost nothing in the tick.
_REARRANGING = ("Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze")
_REARRANGING += ("Tile", "Transpose", "Unsqueeze")  # type: ignore[assignment]
_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


class NotFeedForward(Exception):
    """The graph cannot be compiled into the tick. The message says why."""


@dataclass(frozen=True)
class Network:
    operations: NDArray[np.float64]
    memory: NDArray[np.float32]  # its weights, and room for its inputs and every result
    inputs_at: int
    outputs_at: int
    multiplications: int


@dataclass(frozen=True)
class _Variable:
    """A tensor that depends on the network's input, as the offset of each element."""

    offsets: NDArray[np.int64]


_Tensor = _Variable | NDArray[Any] | float


def _shape(tensor: _Tensor) -> tuple[int, ...]:
    return np.shape(tensor.offsets if isinstance(tensor, _Variable) else tensor)


def translate(path: Path, input_name: str, input_shape: Sequence[int]) -> Network:
    """Translate a graph with one input of that shape. Raises NotFeedForward."""
    try:
        import onnx
    except ImportError:
        raise NotFeedForward("the package onnx is not installed") from None
    try:
        model, builder = onnx.load(path, format="protobuf"), _Builder()
    except Exception as error:  # such as a file in ONNX Runtime's own format; the errors have no narrower base class
        raise NotFeedForward("the package onnx cannot read it") from error
    if model.graph.sparse_initializer:
        raise NotFeedForward("it has sparse weights")
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    tensors: dict[str, _Tensor] = {one.name: onnx.numpy_helper.to_array(one) for one in model.graph.initializer}
    tensors[input_name] = inputs = builder.allocate(input_shape)
    for node in model.graph.node:
        given = [tensors[name] if name else None for name in node.input]
        attributes = {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}
        has_subgraph = any(one.HasField("g") for one in node.attribute)
        if node.domain not in ("", "ai.onnx") or has_subgraph or node.op_type.startswith(("Random", "Bern", "Multin")):
            raise NotFeedForward(f"it has the operator {node.op_type}")
        if node.op_type in (*_REARRANGING, "Shape") or not any(isinstance(one, _Variable) for one in given):
            results = builder.rearrange(node, opsets, given)
        else:
            results = [builder.compute(node.op_type, given, attributes)]
        if len(results) != len(node.output):
            raise NotFeedForward(f"its {node.op_type} has several outputs")
        tensors |= zip(node.output, results, strict=True)
    outputs_at = builder.place(tensors[model.graph.output[0].name])
    return builder.network(int(inputs.offsets.flat[0]), outputs_at)


class _Builder:
    def __init__(self) -> None:
        self._parts: list[NDArray[np.float32]] = [np.zeros(_ALIGNMENT - _HEADER, np.float32)]
        self._size, self._operations = _ALIGNMENT - _HEADER, list[tuple[int, ...]]()

    def network(self, inputs_at: int, outputs_at: int) -> Network:
        operations = np.array(self._operations, np.float64).reshape(-1, COLUMNS)
        multiplications = int((operations[:, 4] * np.maximum(operations[:, 5], 1)).sum())
        return Network(operations, np.concatenate(self._parts), inputs_at, outputs_at, multiplications)

    def allocate(self, shape: Sequence[int]) -> _Variable:
        return self._stored(np.zeros(shape))

    def _stored(self, values: NDArray[Any] | float) -> _Variable:
        first, size = self._size, np.size(values)
        self._parts.append(np.pad(np.ravel(values).astype(np.float32), (0, -size % _ALIGNMENT)))
        self._size += len(self._parts[-1])
        if self._size > _MAX_FLOATS:
            raise NotFeedForward("it is too large")
        return _Variable(first + np.arange(size).reshape(np.shape(values)))

    def place(self, tensor: _Tensor, shape: Sequence[int] | None = None) -> int:
        """Return the offset at which a tensor's elements lie in a row, broadcast to `shape` if that is given."""
        shape = _shape(tensor) if shape is None else shape
        if not math.prod(shape):
            raise NotFeedForward("it has an empty tensor")
        if not isinstance(tensor, _Variable):
            return int(self._stored(np.broadcast_to(tensor, shape)).offsets.flat[0])
        offsets = np.broadcast_to(tensor.offsets, shape).ravel()
        if (np.diff(offsets) != 1).any():
            offsets = self._emit(Operation.GATHER, shape, self.place(offsets)).offsets.ravel()
        return int(offsets[0])

    def _emit(self, code: Operation, shape: Sequence[int], first: int, second: int = 0, inputs: int = 0) -> _Variable:
        result = self.allocate(shape)
        self._operations.append((code, int(result.offsets.flat[0]), first, second, result.offsets.size, inputs))
        return result

    def rearrange(self, node: Any, opsets: Mapping[str, int], given: Sequence[_Tensor | None]) -> list[_Tensor]:
        """Run a node now, on constants or on the offsets of its data, with ONNX's reference implementation."""
        from onnx import helper
        from onnx.reference import ReferenceEvaluator

        data_count = len(given) if node.op_type == "Concat" else 1
        if any(isinstance(one, _Variable) for one in given[data_count:]):
            raise NotFeedForward(f"its {node.op_type} has indices that depend on the input")
        is_variable = any(isinstance(one, _Variable) for one in given)
        feeds = {
            name: (one if isinstance(one, _Variable) else self._stored(one)).offsets
            if is_variable and number < data_count
            else one
            for number, (name, one) in enumerate(zip(node.input, given, strict=True))
            if one is not None
        }
        try:
            # Given a bare node, the evaluator would apply the newest opset, and not the model's.
            inputs, outputs = (list(map(helper.make_empty_tensor_value_info, names)) for names in (feeds, node.output))
            graph = helper.make_graph([node], node.op_type, inputs, outputs)
            results = ReferenceEvaluator(graph, opsets=dict(opsets)).run(None, feeds)
        except Exception as error:  # the reference implementation has no narrower base class
            raise NotFeedForward(f"its {node.op_type} cannot be evaluated beforehand") from error
        return [_Variable(np.asarray(one)) if is_variable and node.op_type != "Shape" else one for one in results]

    def compute(self, kind: str, given: Sequence[Any], attributes: Mapping[str, Any]) -> _Tensor:
        """Emit the operations of one node. Raises NotFeedForward."""
        padded: list[Any] = [*given, None, None]
        x, second, third = padded[:3]
        if kind in _ARITHMETIC and len(given) == 2:
            return self._apply(_ARITHMETIC[kind], x, second)
        if kind in _FUNCTIONS:
            return self._apply(_FUNCTIONS[kind], x)
        if kind == "MatMul" and not isinstance(second, _Variable) and np.ndim(second) == 2:
            return self._dense(x, second, 0.0)
        if kind == "Gemm" and not attributes.get("transA") and _Variable not in (type(second), type(third)):
            weights = attributes.get("alpha", 1.0) * (second.T if attributes.get("transB") else second)
            return self._dense(x, weights, 0.0 if third is None else attributes.get("beta", 1.0) * third)
        if kind == "Clip":
            for code, bound in (
                (Operation.MAX, attributes.get("min", second)),
                (Operation.MIN, attributes.get("max", third)),
            ):
                x = x if bound is None else self._apply(code, x, bound)
            return x  # type: ignore[no-any-return]
        if kind == "LayerNormalization" and attributes.get("axis", -1) in (-1, len(_shape(x)) - 1):
            scaled = self._apply(Operation.MUL, self._normalised(x, attributes.get("epsilon", 1e-5)), second)
            return scaled if third is None else self._apply(Operation.ADD, scaled, third)
        if kind == "Cast" and attributes["to"] == 1:  # to a 32-bit float, which it is already
            return x  # type: ignore[no-any-return]
        if activation := self._activations(attributes).get(kind):
            return activation(x)
        raise NotFeedForward(f"it has the operator {kind}")

    def _activations(self, attributes: Mapping[str, Any]) -> dict[str, Callable[[_Tensor], _Tensor]]:
        apply, op = self._apply, Operation

        def times(x: _Tensor, factor: float) -> _Tensor:
            return x if factor == 1 else apply(op.MUL, x, factor)

        def relu_plus(x: _Tensor, other: _Tensor) -> _Tensor:
            return apply(op.ADD, apply(op.MAX, x, 0.0), other)

        def elu(x: _Tensor, alpha: float) -> _Tensor:
            return relu_plus(x, times(apply(op.EXPM1, apply(op.MIN, x, 0.0)), attributes.get("alpha", alpha)))

        return {
            "Neg": lambda x: times(x, -1.0),
            "Relu": lambda x: apply(op.MAX, x, 0.0),
            "LeakyRelu": lambda x: relu_plus(x, times(apply(op.MIN, x, 0.0), attributes.get("alpha", 0.01))),
            "Elu": lambda x: elu(x, 1.0),
            "Selu": lambda x: times(elu(x, _SELU_ALPHA), attributes.get("gamma", _SELU_GAMMA)),
            "Softplus": lambda x: relu_plus(x, apply(op.LOG1P, apply(op.EXP, times(apply(op.ABS, x), -1.0)))),
            "Softsign": lambda x: apply(op.DIV, x, apply(op.ADD, apply(op.ABS, x), 1.0)),
        }

    def _apply(self, code: Operation, *operands: _Tensor) -> _Variable:
        shape = np.broadcast_shapes(*map(_shape, operands))
        return self._emit(code, shape, *(self.place(operand, shape) for operand in operands))

    def _dense(self, x: _Variable, weights: NDArray[Any], bias: NDArray[Any] | float) -> _Variable:
        """Multiply each row of `x` by the weights, and add the bias."""
        if np.ndim(bias) > 1 and len(np.asarray(bias)) > 1:
            raise NotFeedForward("it has a bias for each row")
        inputs, size = weights.shape
        stored = self.place(np.vstack([np.broadcast_to(bias, (1, size)), weights]))
        rows = [self.place(_Variable(row)) for row in x.offsets.reshape(-1, inputs)]
        results = [self._emit(Operation.DENSE, [size], row, stored, inputs).offsets for row in rows]
        return _Variable(np.reshape(results, (*x.offsets.shape[:-1], size)))

    def _normalised(self, x: _Variable, epsilon: float) -> _Variable:
        averaging = np.full((x.offsets.shape[-1], 1), 1 / x.offsets.shape[-1])
        centred = self._apply(Operation.SUB, x, self._dense(x, averaging, 0.0))
        variance = self._dense(self._apply(Operation.MUL, centred, centred), averaging, epsilon)
        return self._apply(Operation.DIV, centred, self._apply(Operation.SQRT, variance))
