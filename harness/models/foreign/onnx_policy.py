"""The `onnx` policy: an ONNX model that the supervisor evaluates at its own rate."""

import os
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, WrapValidator

from twinrig.config.document import suggest
from twinrig.config.fields import AnyQuantity, Config, ExistingFile, Identifier
from twinrig.config.yaml_tree import add_companions
from twinrig.models.policies.mailbox import Hosted
from twinrig.sdk.component import BlockSpec, HostedPolicy
from twinrig.util.digests import file_digest
from twinrig.util.errors import ConfigError
from twinrig.util.text import read_bytes

MAX_MODEL_BYTES = 2 * 2**30  # the largest file that ONNX supports
# A tensor's external_data entry in protobuf: the key "location", then the tag and the length of its value.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")
_ELEMENTS = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16}


class Scaling(Config):
    """The scaling of one signal, which equals `offset` plus `scale` times the model's value."""

    offset: AnyQuantity | None = Field(
        default=None, description="The signal's value when the model's value is 0, which is 0 by default."
    )
    scale: AnyQuantity | None = Field(
        default=None, description="The change in the signal for a change of 1 in the model's value, by default 1 in SI."
    )


class _Network:
    """A loaded model, checked by one trial evaluation. It is stateless, so runs can share it."""

    def __init__(self, model: Path, _digests: tuple[str, ...], history: int, inputs: int, outputs: int) -> None:
        """Load the model. `_digests` is only part of the cache key, so that an edited model is loaded again."""
        self._session = _open(model)
        tensors = self._session.get_inputs()
        if len(tensors) != 1 or tensors[0].type not in _ELEMENTS:
            found = ", ".join(f"{tensor.name}, a {tensor.type}" for tensor in tensors) or "nothing"
            raise ConfigError(f"takes {found}. Export it with one input, a tensor of floats.", "model")
        self._input, self._element = tensors[0].name, _ELEMENTS[tensors[0].type]
        self._shape = _matching_shape(tensors[0].shape, history, inputs)
        self._output = self._session.get_outputs()[0].name
        try:
            given = self(np.zeros((history, inputs))).size
        except Exception as error:  # onnxruntime's errors have no narrower base class
            raise ConfigError(f"fails on an input of shape {list(self._shape)}: {error}", "model") from error
        if given != outputs:
            raise ConfigError(f"lists {outputs}, but the model's first output, {self._output}, has {given}.", "writes")

    def __call__(self, observations: NDArray[np.float64]) -> NDArray[np.float64]:
        inputs = {self._input: observations.astype(self._element).reshape(self._shape)}
        return np.asarray(self._session.run([self._output], inputs)[0], np.float64).ravel()


_network = lru_cache(maxsize=4)(_Network)


def _open(model: Path) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise ConfigError(
            "is onnx, which needs onnxruntime. Install it: pip install 'twinrig[onnx]'.", "kind"
        ) from error
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # A pool of threads would spin on the cores that the engine needs.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    try:
        return onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ConfigError(f"cannot be loaded as an ONNX model: {error}", "model") from error


def _matching_shape(declared: Sequence[Any], history: int, inputs: int) -> tuple[int, ...]:
    """Return the input shape that matches the model's: flat or one row per step, after any batch dimensions.

    A declared size that is not a number matches any size.
    """
    flat, in_rows = (history * inputs,), (history, inputs)
    for last in (in_rows, flat) if len(declared) > 2 else (flat, in_rows):
        shape = (1,) * (len(declared) - len(last)) + last
        sizes = zip(declared, shape, strict=False)
        if len(shape) == len(declared) and all(size == actual or not isinstance(size, int) for size, actual in sizes):
            return shape
    given = f"{inputs} `reads` with a `history` of {history} give {[1, *flat]} or {[1, *in_rows]}"
    raise ConfigError(f"takes the shape {list(declared)}, but {given}.", "model")


def _files_of(model: Path) -> list[Path]:
    """Return the model, and the files that hold its external weights."""
    content = read_bytes(model, MAX_MODEL_BYTES)
    files = [model]
    for found in _LOCATION.finditer(content):
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(found[1]))
        name = content[found.end() : found.end() + length].decode(errors="replace")
        if os.path.isfile(model.parent / name):
            files.append((model.parent / name).resolve())
    return list(dict.fromkeys(files))


def _read_model_path(given: Any, read_path: Callable[[Any], Path]) -> Path:
    model = read_path(given)
    add_companions(given, _files_of(model))
    return model


class OnnxPolicy(Hosted):
    """An ONNX model, evaluated at its own rate outside the tick."""

    model: Annotated[ExistingFile, WrapValidator(_read_model_path)] = Field(
        description="The ONNX file, whose model has one input tensor of floats."
    )
    history: int = Field(
        default=1, ge=1, le=10_000, description="The number of observations in the model's input, oldest first."
    )
    scaling: dict[Identifier, Scaling] = Field(
        default={}, description="The scaling between each signal and the model's value."
    )

    def block_spec(self) -> BlockSpec:
        fields = {**self.reads, **self.writes}
        for name in self.scaling:
            if name not in fields:
                raise ConfigError(f"is not among `reads` and `writes`. {suggest(name, fields)}", "scaling", name)
        input_offsets, input_scales = self._scaling_of(self.reads)
        output_offsets, output_scales = self._scaling_of(self.writes)
        files = _files_of(self.model)
        network = _network(self.model, tuple(map(file_digest, files)), self.history, len(self.reads), len(self.writes))

        def start() -> HostedPolicy:
            recent: deque[NDArray[np.float64]] = deque(maxlen=self.history)

            def step(inputs: Sequence[float], _time_s: float) -> list[float]:
                observation = (np.asarray(inputs) - input_offsets) / input_scales
                recent.extend([observation] * (1 if recent else self.history))
                return list(map(float, output_offsets + output_scales * network(np.array(recent))))

            return HostedPolicy(step)

        return self.mailbox_spec(start, files)

    def _scaling_of(self, units: Mapping[str, str]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        offsets, scales = [], []
        for name, unit in units.items():
            scaling = self.scaling.get(name, Scaling())
            offsets.append(scaling.offset.to(unit, "scaling", name, "offset") if scaling.offset else 0.0)
            scales.append(scaling.scale.to(unit, "scaling", name, "scale") if scaling.scale else 1.0)
            if scales[-1] == 0:
                raise ConfigError("must not be zero.", "scaling", name, "scale")
        return np.array(offsets), np.array(scales)
