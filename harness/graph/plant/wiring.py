"""The steps of one instance of a rig's plant: each axis's actuator, and the mechanics between them."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from twinrig.graph.axis.rows import RowGroup
from twinrig.graph.plant import coupling
from twinrig.loop.block import Block
from twinrig.loop.layout import EVERY_PHASE, Phase, Row
from twinrig.loop.program import RUN_ROWS, TRIP_WIRING, Program
from twinrig.models.plants.rigid import Rigid
from twinrig.schema.rig import Rig
from twinrig.sdk.plant import FAILURE, HELD, JOINT_PARAMETERS

# The stand-in's share of the links' least inertia. Too little only slows a load's effect, and too much is unstable.
_STAND_IN_FRACTION = 0.5
_MIN_INERTIA = 1e-9
_DRIVING_FRACTION = 0.01  # of the torque limit, above the rounding of a zero command


class PlantRows(RowGroup):
    """Handles of the rows of one instance of the plant."""

    def __init__(self, rig: Rig, instance: str = "plant") -> None:
        super().__init__(f"{instance}:")
        assert rig.plant
        self._model, self._instance = rig.plant.model, instance
        self.released, self.failure, self.is_driven = self.row("released"), self.row("failure"), self.row("is_driven")
        self.signals = {f"{instance}.{name}": unit for name, unit in self._model.signals.items()}

    def joint(self, port: str, axis: str) -> str:
        return self.row(self._model.port(port, axis))

    @property
    def outputs(self) -> dict[str, str]:
        """The row of each output of the plant's block."""
        public = {self._model.field_of(name): f"{self._instance}.{name}" for name in self._model.signals}
        return self.wiring(self._model.spec.writes) | public | {FAILURE: self.failure}


@dataclass(frozen=True)
class Actuator:
    """A block that models a drive and its motor as a twin does, with the rows that the plant exchanges with it."""

    label: str
    block: Block
    reads: Mapping[str, str]
    outputs: RowGroup
    model: Rigid
    numbers: Callable[[Rigid], Mapping[str, float]]  # the block's parameters for a model
    has_encoder: bool = False  # if so, `position` and `velocity` are estimates of `true_position` and `true_velocity`
    is_braked: str | None = None


def start_values(rig: Rig) -> dict[str, float]:
    """Return the plant's outputs in its starting pose."""
    assert rig.plant
    model = rig.plant.model
    values = dict(model.keyframes[rig.start_keyframe] if rig.start_keyframe else model.first_values)
    positions = {axis: position for axis, position in rig.start_positions.items() if axis in model.joints}
    return values | {model.port("position", axis): position for axis, position in positions.items()}


def joint_start_position(rig: Rig, axis: str) -> float:
    assert rig.plant
    return start_values(rig).get(rig.plant.model.port("position", axis), 0.0)


def start_position(rig: Rig, axis: str) -> float:
    """Return the position at which a simulated axis begins."""
    return joint_start_position(rig, axis) if rig.is_in_plant(axis) else rig.start_positions.get(axis, 0.0)


def monitor_plant(program: Program, rows: PlantRows) -> None:
    program.add(rows.label("monitor"), coupling.monitor_plant, rows.prefix, TRIP_WIRING, phases=Phase.RUNNING)


class PlantWiring:
    """A builder that collects the actuators of some axes, and then adds them together with the plant.

    Steps that must follow the motion of a shaft are given to `then`. If none of the axes is in the plant, they are
    added at once.
    """

    def __init__(
        self, program: Program, rig: Rig, axes: Collection[str], instance: str = "plant", phases: int = EVERY_PHASE
    ) -> None:
        self._program, self._rig, self._axes, self._instance, self._phases = program, rig, axes, instance, phases
        self._actuators: dict[str, Actuator] = {}
        self._later: list[Callable[[], object]] = []

    @classmethod
    def of(cls, program: Program, rig: Rig, members: Collection[str]) -> "PlantWiring":
        """Return the builder for those of these devices that the plant moves."""
        return cls(program, rig, [name for name in members if rig.is_in_plant(name)])

    def __bool__(self) -> bool:
        return bool(self._axes)

    @property
    def rows(self) -> PlantRows:
        return PlantRows(self._rig, self._instance)

    def drive(self, axis: str, actuator: Actuator) -> None:
        self._actuators[axis] = actuator

    def then(self, wire: Callable[[], object]) -> None:
        if self:
            self._later.append(wire)
        else:
            wire()

    def close(self, release: Callable[[PlantRows], object] | None = None) -> None:
        """Add the plant, and then the steps that waited for it. `release` may add a step that writes `released`."""
        if not self:
            return
        program, rows = self._program, self.rows
        if release:
            release(rows)
        else:
            program.add(rows.label("release"), coupling.release_at_start, "", rows.prefix, phases=self._phases)
        self._wire_cycle()
        if not release and self._instance == "plant":
            monitor_plant(program, rows)
        for wire in self._later:
            wire()

    def _wire_cycle(self) -> None:
        program, rows, plant = self._program, self.rows, self._rig.plant
        assert plant
        spec, first_values, outputs = plant.model.spec, start_values(self._rig), rows.outputs
        for name, unit in rows.signals.items() if self._instance == "plant" else ():
            program.signal(name, unit)
        for field, row in outputs.items():
            program.set(row, first_values.get(field, 0.0))
        parameters = dict(spec.parameters)
        for axis, actuator in self._actuators.items():
            keys = plant.own_values(axis) if axis not in plant.real else ()
            parameters |= {plant.model.port(key, axis): getattr(actuator.model, key) for key in keys}
        period_s = program.period_ns / 1e9
        substeps = max(math.ceil(period_s / (plant.keys.step or plant.model.max_step_s) - 1e-6), 1)
        if hasattr(spec.native, "step_s"):
            spec = dataclasses.replace(spec, native=dataclasses.replace(spec.native, step_s=period_s / substeps))  # type: ignore[type-var]
        reads = {field: program.default(rows.row(field), 0.0) for field in spec.reads} | {HELD: rows.row("held")}
        gate = RUN_ROWS[Row.ACTIVE] if HELD in spec.block.reads else rows.row("moves")
        with program.cycle(substeps, self._phases):
            program.add(rows.label("hold"), coupling.hold_until_released, rows.prefix, rows.prefix)
            inertias = {axis: self._wire_actuator(axis, actuator) for axis, actuator in self._actuators.items()}
            program.add(self._instance, spec.block, reads, outputs, parameters, spec.memories(program), gate=gate)
            for axis, actuator in self._actuators.items():
                self._follow_joint(axis, actuator, inertias[axis], first_values)

    def _joint_rows(self, axis: str, actuator: Actuator) -> dict[str, str]:
        rows, own = self.rows, RowGroup(f"{actuator.label}:joint.")
        shaft, encoder = ("true_", actuator.outputs) if actuator.has_encoder else ("", own)
        wiring = {port: rows.joint(port, axis) for port in ("torque", "position", "velocity")}
        wiring |= own.wiring(("load", "start_position", "start_velocity", "driving_torque"))
        for field in ("position", "velocity"):
            wiring |= {f"shaft_{field}": actuator.outputs.row(shaft + field), f"encoder_{field}": encoder.row(field)}
        wiring["output_position"] = encoder.row("output_position")
        wiring["is_braked"] = actuator.is_braked or self._program.set(own.row("is_braked"), 0.0)
        return wiring | {"failure": rows.failure, "is_driven": rows.is_driven}

    def _wire_actuator(self, axis: str, actuator: Actuator) -> float:
        """Add the actuator and the step that passes its torque on. Return the inertia of its stand-in."""
        assert self._rig.plant
        joint, model, rows = self._rig.plant.model.joints[axis], actuator.model, self._joint_rows(axis, actuator)
        inertia = max(model.inertia + _STAND_IN_FRACTION * joint.least_inertia, _MIN_INERTIA)
        # The default loop gains are for the whole load, and the plant has the friction.
        numbers = actuator.numbers(model.model_copy(update={"inertia": model.inertia + joint.greatest_inertia}))
        numbers = {**numbers, **dict.fromkeys((*JOINT_PARAMETERS, "breakaway_friction"), 0.0), "inertia": inertia}
        reads = {**actuator.reads, "load_torque": rows["load"]}
        self._program.add(actuator.label, actuator.block, reads, actuator.outputs.prefix, numbers)
        self._program.add(f"{actuator.label}:torque", coupling.pass_torque, rows, rows, {"inertia": inertia})
        return inertia

    def _follow_joint(self, axis: str, actuator: Actuator, inertia: float, first_values: Mapping[str, float]) -> None:
        assert self._rig.plant
        program, rows = self._program, self._joint_rows(axis, actuator)
        for field in ("shaft_position", "encoder_position", "output_position"):
            program.set(rows[field], first_values.get(self._rig.plant.model.port("position", axis), 0.0))
        program.set(rows["driving_torque"], _DRIVING_FRACTION * self._rig.axes[axis].limits.torque)
        program.add(f"{actuator.label}:follow", coupling.follow_joint, rows, rows, {"inertia": inertia})
