"""The keys of the `onnx` policy, and the choice between the tick and ONNX Runtime for its network."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, WrapValidator, model_validator

from twinrig.config.document import suggest
from twinrig.config.fields import AnyQuantity, Config, ExistingFile, Identifier, Port, Unit
from twinrig.config.vectors import Vectors
from twinrig.config.yaml_tree import add_companions
from twinrig.loop.arrays import port_of
from twinrig.models.onnx import layout as layouts
from twinrig.models.onnx.agreement import Aspect, check_agreement
from twinrig.models.onnx.layout import Commanded, Layout, Observed, Source
from twinrig.models.onnx.mjlab import Metadata, is_from_mjlab
from twinrig.models.onnx.model_file import ModelFile, files_of, open_model
from twinrig.models.onnx.step import onnx_block, parameters_of
from twinrig.models.onnx.terms import MAX_OBSERVATION, TOO_LARGE, Action, Term, lay_out
from twinrig.models.onnx.training import TrainedLayout
from twinrig.models.onnx.translation import Network
from twinrig.models.onnx.unitree import DeployFile
from twinrig.models.policies.mailbox import Hosted
from twinrig.sdk.component import BlockSpec, HostedPolicy
from twinrig.util.errors import ConfigError, KeyPath

_MAX_MULTIPLICATIONS = 2_000_000  # a larger network would take a good part of a tick
_STEP_ROUNDING = 5e-3  # deploy.yaml has three significant digits


class Scaling(Config):
    """The scaling of one signal, which equals `offset` plus `scale` times the model's value."""

    offset: AnyQuantity | None = Field(
        default=None, description="The signal's value when the model's value is 0, which is 0 by default."
    )
    scale: AnyQuantity | None = Field(
        default=None, description="The change in the signal for a change of 1 in the model's value, by default 1 in SI."
    )


def _read_model_path(given: Any, read_path: Callable[[Any], Path]) -> Path:
    model = read_path(given)
    add_companions(given, files_of(model))
    return model


def _describe_sizes(origin: str, sizes: Sequence[tuple[str, int]], history: int) -> str:
    listed = ", ".join(f"{name} ({size})" for name, size in sizes)
    repeated = f", {history} times" if history > 1 else ""
    return f"{origin} has {sum(size for _, size in sizes) * history} values: {listed}{repeated}."


class OnnxPolicy(Hosted):
    """An ONNX model, at its own rate. It has `layout`, `observation` and `action`, or `reads` and `writes`."""

    model: Annotated[ExistingFile, WrapValidator(_read_model_path)] = Field(
        description="The ONNX file. Its first input is the observation, and any others are recurrent state."
    )
    rate: Annotated[float, Unit("Hz", above=0)] = Field(
        default_factory=float,
        description="The rate of the network's steps. It is required unless `layout.file` has it.",
    )
    layout: TrainedLayout | None = Field(
        default=None, description="In place of `observation` and `action`: those that the trainer recorded."
    )
    observation: Annotated[list[Term], Field(min_length=1)] | None = Field(
        default=None, description="The terms of the network's input, in order."
    )
    action: Action | None = Field(default=None, description="What the network's output commands.")
    differs_from_metadata: list[Aspect] = Field(
        default=[], description="What `observation` and `action` have other than in the model's metadata, on purpose."
    )
    writes: dict[Identifier, Port] = Field(
        default={}, description="In place of `action`: the outputs in the model's order, with their SI units."
    )
    history: int = Field(
        default=1, ge=1, le=10_000, description="The number of whole observations in the model's input, oldest first."
    )
    scaling: dict[Identifier, Scaling] = Field(
        default={}, description="With `reads` and `writes`: the scaling between each signal and the model's value."
    )
    runtime: Literal["auto", "onnxruntime"] = Field(
        default="auto", description="`onnxruntime` keeps even a feed-forward network outside the tick."
    )

    @model_validator(mode="after")
    def _check_form(self) -> Self:
        if self.layout:
            replaced = ("observation", "action", "reads", "writes", "scaling", "connect", "differs_from_metadata")
            for key in (key for key in replaced if getattr(self, key)):
                raise ConfigError("cannot be used with `layout`, which replaces it. Delete one of them.", key)
        elif self.observation or self.action:
            for key in (key for key in ("observation", "action") if not getattr(self, key)):
                raise ConfigError("is missing. Add it, since `observation` and `action` go together.", key)
            for key in (key for key in ("reads", "writes", "scaling", "connect") if getattr(self, key)):
                raise ConfigError("cannot be used with `observation` and `action`, which replace it. Delete it.", key)
        elif not self.writes:
            raise ConfigError("is missing. Add it and `action`, or `layout`, or `reads` and `writes`.", "observation")
        elif self.differs_from_metadata:
            raise ConfigError("can be used only with `observation` and `action`. Delete it.", "differs_from_metadata")
        return self

    @model_validator(mode="after")
    def _settle_rate(self) -> Self:
        if not (self.layout and self.layout.file):
            if not self.rate:
                raise ConfigError("is missing. Add the rate at which the policy was trained, such as 50 Hz.", "rate")
            return self
        trained_hz = DeployFile(self.layout.file).rate_hz
        if not self.rate:
            return self.model_copy(update={"rate": trained_hz})
        if not math.isclose(self.rate, trained_hz, rel_tol=_STEP_ROUNDING):
            found = f"is {self.rate:g} Hz, but step_dt in {self.layout.file.name} gives {trained_hz:g} Hz."
            raise ConfigError(f"{found} Delete it.", "rate")
        return self

    def check_timing(self, rate_hz: float, duration_s: float) -> None:
        if not self.writes and abs(rate_hz / self.rate - max(round(rate_hz / self.rate), 1)) > 1e-3:
            fix = f"Make the scenario's rate a multiple of {self.rate:g} Hz."
            raise ConfigError(f"does not divide {rate_hz:g} Hz, so the network's steps would be uneven. {fix}", "rate")

    def block_spec(self) -> BlockSpec:
        if not self.writes:
            key = "layout" if self.layout else "observation"
            raise ConfigError("needs the groups and the plant of its rig. Give --rig.", key)
        given = f"{len(self.inputs)} `reads` with a `history` of {self.history} give"
        flat, in_rows = [1, self.history * len(self.inputs)], [1, self.history, len(self.inputs)]
        return self._spec(self._port_layout(), self.history, f"{given} {flat} or {in_rows}.", "writes")

    def block_spec_on(self, vectors: Vectors) -> BlockSpec:
        if self.layout:
            return self._trained_spec(self.layout, vectors)
        if not (self.observation and self.action):
            return super().block_spec_on(vectors)
        terms: dict[KeyPath, Term] = {("observation", number): term for number, term in enumerate(self.observation)}
        layout, sizes = lay_out(terms, self.action, vectors, ("action",))
        names = (term.signal or next(key for key, value in term if value) for term in self.observation)
        notes = self._compare_with_metadata(layout, sizes, vectors)
        described = _describe_sizes("`observation`", list(zip(names, sizes, strict=True)), self.history)
        return self._spec(layout, self.history, described, "action", notes)

    def _compare_with_metadata(self, layout: Layout, sizes: Sequence[int], vectors: Vectors) -> list[str]:
        if not is_from_mjlab(entries := open_model(self.model).metadata):
            return []
        try:
            metadata = Metadata.read(entries)
        except ConfigError as error:  # writing the layout by hand is the only way to use such a model
            return [f"The layout is not checked, because the model {error}"]
        return check_agreement(metadata, layout, sizes, self.history, vectors, self.differs_from_metadata)

    def _trained_spec(self, keys: TrainedLayout, vectors: Vectors) -> BlockSpec:
        entries = open_model(self.model).metadata
        if keys.file:
            if not keys.group:
                fix = "Name a group of the rig that lists the joints in the order of the SDK's motors."
                raise ConfigError(f"is missing, and {keys.file.name} has no names of joints. {fix}", "layout", "group")
            training = DeployFile(keys.file).training(keys.members(vectors))
            if is_from_mjlab(entries) and (found := Metadata.read(entries).describe_disorder(training.axes, vectors)):
                fix = "List the group in the order of the SDK's motors."
                raise ConfigError(f"in the order of joint_ids_map {found} {fix}", "layout", "group")
        elif is_from_mjlab(entries):
            training = Metadata.read(entries).training(keys.members(vectors) if keys.group else None, vectors)
        else:
            fix = "Name its deploy.yaml, or write `observation` and `action` in place of `layout`."
            raise ConfigError(f"is missing, and the model has no metadata from mjlab. {fix}", "layout", "file")
        if self.history != 1:
            raise ConfigError(f"comes from {training.origin}. Delete it.", "history")
        layout, sizes = keys.lay_out(training, vectors)
        notes = [f"The layout is from {training.origin}, at {self.rate:g} Hz."]
        if not keys.file and not Metadata.read(entries).has_term_settings:
            notes.append("It records no scale, clip or history for the terms, so none is applied.")
        if any(term.source and term.source.phase and term.name not in keys.terms for term in training.terms):
            notes.append("The gait phase always runs. Some versions of the deploy code zero it while the robot stands.")
        described = _describe_sizes(training.origin, list(sizes.items()), training.history)
        return self._spec(layout, training.history, described, "layout", notes)

    def _port_layout(self) -> Layout:
        for name in (name for name in self.scaling if name not in {**self.reads, **self.writes}):
            fix = suggest(name, {**self.reads, **self.writes})
            raise ConfigError(f"is not among `reads` and `writes`. {fix}", "scaling", name)
        reads, writes = (
            {name: layouts.Port(unit) for name, unit in side.items()} for side in (self.inputs, self.outputs)
        )
        observation = [
            Observed(name, Source.SIGNAL, index, offset=offset, scale=1 / scale)
            for index, (name, (offset, scale)) in enumerate(self._scaling_of(self.inputs).items())
        ]
        return Layout(
            reads, writes, observation, actions=[Commanded(*pair) for pair in self._scaling_of(self.outputs).values()]
        )

    def _scaling_of(self, units: Mapping[str, str]) -> dict[str, tuple[float, float]]:
        pairs = {}
        for field, unit in units.items():
            scaling = self.scaling.get(name := port_of(field), Scaling())
            scale = scaling.scale.to(unit, "scaling", name, "scale") if scaling.scale else 1.0
            if scale == 0:
                raise ConfigError("must not be zero.", "scaling", name, "scale")
            pairs[field] = scaling.offset.to(unit, "scaling", name, "offset") if scaling.offset else 0.0, scale
        return pairs

    def _spec(
        self, layout: Layout, history: int, describe_input: str, output_key: str, notes: Sequence[str] = ()
    ) -> BlockSpec:
        model, newest = open_model(self.model), layout.observation
        if len(newest) * history > MAX_OBSERVATION:
            raise ConfigError(TOO_LARGE, "layout" if self.layout else "history")
        if not (shape := model.shape_for(history, len(newest))):
            raise ConfigError(f"takes the shape {model.declared_shape}, but {describe_input}", "model")
        if (count := model.output_count(shape)) != len(layout.actions):
            found = f"the model's first output, {model.output_name}, has {count}"
            raise ConfigError(f"lists {len(layout.actions)}, but {found}.", output_key)
        layout.stack(history)
        network, runtime = self._network(model, shape)
        places = (network.inputs_at, network.outputs_at) if network else (-1, -1)
        parameters, ports = parameters_of(layout, 1 / self.rate, *places), layout.reads | layout.writes
        sizes = (len(layout.observation), len(layout.actions))
        return BlockSpec(
            onnx_block(tuple(layout.reads), tuple(layout.writes), tuple(parameters)),
            parameters,
            {name: port.unit for name, port in layout.reads.items()},
            {name: port.unit for name, port in layout.writes.items()},
            self.connect or {name: port.signal for name, port in ports.items() if port.signal},
            [
                [value.numbers for value in layout.observation],
                network.operations if network else [],
                network.memory.view(np.float64) if network else [],
            ],
            hosted=None if network else lambda: HostedPolicy(model.start(shape)),
            files=[*files_of(self.model), *([self.layout.file] if self.layout and self.layout.file else [])],
            lane_tables=[self.empty_mailbox(*sizes)],
            exchanged=sizes,
            runtime="tick" if network else "onnxruntime",
            notes=[runtime, *notes, *(() if self.writes else layout.describe())],
            keys={name: port.key for name, port in ports.items() if port.key},
            fixed_outputs=dict(zip(list(layout.writes)[len(layout.actions) :], layout.gains, strict=True)),
        )

    def _network(self, model: ModelFile, shape: tuple[int, ...]) -> tuple[Network | None, str]:
        """Return the network if the tick is to run it, and a sentence that says what runs it."""
        network = "`runtime` asks for that" if self.runtime == "onnxruntime" else model.network(shape)
        if isinstance(network, Network) and network.multiplications > _MAX_MULTIPLICATIONS:
            network = f"it needs over {_MAX_MULTIPLICATIONS:,} multiplications"
        if isinstance(network, str):
            return None, f"The network runs in ONNX Runtime, outside the tick, because {network}."
        return network, "The network is compiled into the tick."
