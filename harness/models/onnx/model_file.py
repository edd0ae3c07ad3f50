"""An ONNX file, opened with ONNX Runtime: its shapes, its metadata, and its evaluation outside the tick."""

import os
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from twinrig.models.onnx.translation import Network, NotFeedForward, translate
from twinrig.sdk.component import HostedFunction
from twinrig.util.digests import file_digest
from twinrig.util.errors import ConfigError
from twinrig.util.text import read_bytes

MAX_MODEL_BYTES = 2 * 2**30  # the largest file that ONNX supports
# A tensor's external_data entry in protobuf: the key "location", then the tag and the length of its value.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")
_ELEMENTS = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16}


class ModelFile:
    """A loaded model. It holds no state of its own, so runs can share it."""

    def __init__(self, path: Path, _digests: tuple[str, ...]) -> None:
        """`_digests` is only part of the cache key, so that an edited model is loaded again. Raises ConfigError."""
        self._path, self._session = path, _open(path)
        self._inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self.output_name: str = outputs[0].name
        self._state_outputs = _paired(self._inputs[1:], outputs[1:])
        if not self._inputs or self._state_outputs is None or any(one.type not in _ELEMENTS for one in self._inputs):
            found = ", ".join(f"{tensor.name}, a {tensor.type}" for tensor in self._inputs) or "nothing"
            fix = "Export it with one input, a tensor of floats. Any other must be a state that an output returns."
            raise ConfigError(f"takes {found}. {fix}", "model")
        self._networks: dict[tuple[int, ...], Network | str] = {}

    @property
    def declared_shape(self) -> list[Any]:
        return list(self._inputs[0].shape)

    @cached_property
    def metadata(self) -> dict[str, str]:
        return dict(self._session.get_modelmeta().custom_metadata_map)

    def shape_for(self, history: int, size: int) -> tuple[int, ...] | None:
        """Return the input shape that matches the model's: flat or one row per step, after any batch dimensions.

        A declared size that is not a number matches any size.
        """
        flat, in_rows, declared = (history * size,), (history, size), self.declared_shape
        for last in (in_rows, flat) if len(declared) > 2 else (flat, in_rows):
            shape = (1,) * (len(declared) - len(last)) + last
            sizes = zip(declared, shape, strict=False)
            if len(shape) == len(declared) and all(one == actual or not isinstance(one, int) for one, actual in sizes):
                return shape
        return None

    def output_count(self, shape: tuple[int, ...]) -> int:
        """Evaluate the model once, and return the size of its first output. Raises ConfigError."""
        try:
            return len(self.start(shape)(np.zeros(shape).ravel().tolist(), 0.0))
        except Exception as error:  # onnxruntime's errors have no narrower base class
            raise ConfigError(f"fails on an input of shape {list(shape)}: {error}", "model") from error

    def start(self, shape: tuple[int, ...]) -> HostedFunction:
        """Return a function that evaluates the model. Its recurrent state starts at zero."""
        observation, *states = self._inputs
        feeds = {
            one.name: np.zeros([n if isinstance(n, int) else 1 for n in one.shape], _ELEMENTS[one.type])
            for one in states
        }

        def evaluate(values: Sequence[float], _time_s: float) -> list[float]:
            feeds[observation.name] = np.array(values, _ELEMENTS[observation.type]).reshape(shape)
            action, *results = self._session.run([self.output_name, *(self._state_outputs or ())], feeds)
            feeds.update(zip((one.name for one in states), results, strict=True))
            return list(map(float, np.ravel(action)))

        return evaluate

    def network(self, shape: tuple[int, ...]) -> Network | str:
        """Return the model as the tick runs it, or else the reason why it cannot."""
        if shape not in self._networks:
            try:
                if len(self._inputs) > 1:
                    raise NotFeedForward("it is recurrent")
                if _ELEMENTS[self._inputs[0].type] is not np.float32:
                    raise NotFeedForward("its input is not of 32-bit floats")
                self._networks[shape] = translate(self._path, self._inputs[0].name, shape)
            except NotFeedForward as reason:
                self._networks[shape] = str(reason)
        return self._networks[shape]


_cached_file = lru_cache(maxsize=4)(ModelFile)


def open_model(path: Path) -> ModelFile:
    return _cached_file(path, tuple(map(file_digest, files_of(path))))


def _paired(inputs: Sequence[Any], outputs: Sequence[Any]) -> list[str] | None:
    """Return the output that carries each state on: the one with its name, as h_out for h_in, or else the next."""

    def stem(name: str) -> str:
        return re.sub(r"(?i)^(?:next|new|in|out)_|_(?:in|out|next|new)(?=$|_)", "", name)

    by_stem = {stem(output.name): output for output in outputs}
    paired = [by_stem.get(stem(one.name)) for one in inputs]
    chosen: list[Any] = paired if all(paired) else list(outputs)
    is_paired = len(chosen) == len(inputs) and all(map(_can_carry, inputs, chosen))
    return [output.name for output in chosen] if is_paired else None


def _can_carry(state: Any, output: Any) -> bool:
    sizes = zip(state.shape, output.shape, strict=False)
    has_other_size = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    return state.type == output.type and len(state.shape) == len(output.shape) and not has_other_size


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


def files_of(model: Path) -> list[Path]:
    """Return the model, and the files that hold its external weights."""
    content = read_bytes(model, MAX_MODEL_BYTES)
    files = [model]
    for found in _LOCATION.finditer(content):
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(found[1]))
        name = content[found.end() : found.end() + length].decode(errors="replace")
        if os.path.isfile(model.parent / name):
            files.append((model.parent / name).resolve())
    return list(dict.fromkeys(files))
