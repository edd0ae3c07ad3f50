"""The wiring of an axis's twin, which predicts the hardware or replaces it."""

import itertools
import math
from collections.abc import Mapping, Sequence

from twinrig.config.document import suggest
from twinrig.config.motion import unit_for
from twinrig.config.units import dimension_of
from twinrig.graph.axis.rows import AxisRows, RowGroup
from twinrig.graph.plant.wiring import Actuator
from twinrig.loop.axis import SENT, Mode
from twinrig.loop.block import block
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import EVERY_PHASE, Clock, Phase
from twinrig.loop.program import Program, prefixed
from twinrig.models.plants import prediction
from twinrig.models.plants.joint import joint_actuator
from twinrig.models.plants.prediction import add_square, prediction_band
from twinrig.models.plants.rigid import LOOP_GAINS, Rigid, Twin
from twinrig.models.servo import DRIVE_INPUTS, MOTION, servo_torque
from twinrig.record.analyses.posterior import DiscrepancyGrid
from twinrig.schema.rig import Rig, twin_keys
from twinrig.sdk.component import BlockSpec
from twinrig.util.errors import ConfigError

_BAND_DRAWS = 8


def checked_twin_spec(rig: Rig, name: str) -> BlockSpec:
    """Return the block of the axis's twin. Raise FileError if the twin is missing or has the wrong interface."""
    with rig.document.locating("axes", name):
        if name not in rig.twins:
            raise ConfigError("is missing, and `sim` needs a twin to simulate. Give at least its inertia.", "twin")
    with rig.document.locating("axes", name, "twin"):
        spec = rig.twins[name].block_spec()
        check_twin(spec, rig.axes[name].is_linear and not isinstance(rig.twins[name], Rigid))
    return spec


def check_twin(spec: BlockSpec, is_linear: bool = False) -> None:
    """Raise ConfigError unless the block takes a drive's commands and gives its feedback."""
    if spec.connect:
        raise ConfigError("is given, but a twin is always connected to its own axis. Delete it.", "connect")
    _check_signals(spec, is_linear)
    for key in ("delay", "horizon"):
        if key in spec.parameters:
            raise ConfigError(f"has a parameter {key}, which twinrig applies to every twin. Rename it.", "kind")
    if servo_torque.__name__ in spec.block.function.__code__.co_names:
        _check_servo(spec)


def _check_signals(spec: BlockSpec, is_linear: bool) -> None:
    motion = {field: unit_for(unit, is_linear) for field, unit in MOTION.items()}
    for field in spec.reads:
        if field not in DRIVE_INPUTS:
            raise ConfigError(f"reads {field}, which a drive does not supply. {suggest(field, DRIVE_INPUTS)}", "kind")
    for field, unit in motion.items():
        if field not in spec.writes:
            raise ConfigError(
                f'does not write {field}, as every twin must. Add "{field}": "{unit}" to `writes`.', "kind"
            )
    # A linear twin can declare reads=DRIVE_INPUTS too.
    reads, inputs = (
        {field: unit_for(unit, is_linear) for field, unit in one.items()} for one in (spec.reads, DRIVE_INPUTS)
    )
    for verb, declared, units in (("reads", reads, inputs), ("writes", spec.writes, motion)):
        for field, unit in declared.items():
            if field in units and dimension_of(unit) != dimension_of(units[field]):
                raise ConfigError(f'{verb} {field} in {unit or "no unit"}. Declare it as "{units[field]}".', "kind")


def _check_servo(spec: BlockSpec) -> None:
    """Check the fields that `servo_torque` needs. The compiler would report them deep inside that helper."""
    for needed, declared, fix in (
        ([field for field in DRIVE_INPUTS if field != "load_torque"], spec.reads, "Declare reads=DRIVE_INPUTS"),
        (LOOP_GAINS, spec.parameters, "Let its parameters inherit from twinrig.models.servo.LoopGains"),
        (["integral"], spec.block.state, "Add it to `state`"),
    ):
        if missing := [field for field in needed if field not in declared]:
            raise ConfigError(f"calls servo_torque, which needs {', '.join(missing)}. {fix}.", "kind")


def model_rows(label: str) -> RowGroup:
    """Return the output rows of the twin instance whose step has that label."""
    return RowGroup(f"{label}.")


def record_outputs(program: Program, rig: Rig, name: str, label: str) -> None:
    """Declare the outputs of one instance of the axis's twin as signals."""
    for field, unit in checked_twin_spec(rig, name).writes.items():
        program.signal(model_rows(label).row(field), rig.axes[name].unit(unit))


def drive_gains(rig: Rig, name: str, mode: Mode) -> dict[str, float]:
    """Return the gains that the rig sets in the drive, to replace the twin's.

    A simulated axis takes them all. A prediction keeps any gain that its twin states or was fitted with.
    """
    axis = rig.axes[name]
    stated = twin_keys(axis.twin or {}, rig.posteriors.get(name)) if axis.link else {}
    return {gain: value for gain, value in axis.loop_gains(mode).items() if stated.get(gain) is None}


class Gain(Record):
    value: float


@block
def set_gain(_i: Record, twin: Gain, drive: Gain, _s: Record, _c: Clock) -> None:
    twin.value = drive.value


def follow_mode_gains(program: Program, rig: Rig, name: str, label: str, modes: Sequence[Mode]) -> None:
    """Change a twin's gains with the commanded mode, if the drive's differ between those modes."""
    gains, parameters = {mode: drive_gains(rig, name, mode) for mode in modes}, checked_twin_spec(rig, name).parameters
    for mode in modes:
        for gain, value in gains[mode].items():
            if gain in parameters and any(others.get(gain) != value for others in gains.values()):
                step, gate = f"{label}:{gain}.{mode.name.lower()}", AxisRows(name).in_mode(mode)
                program.add(step, set_gain, "", {"value": f"{label}:{gain}"}, {"value": value}, gate=gate)


def wire_model(
    program: Program,
    rig: Rig,
    name: str,
    label: str,
    commands: Mapping[str, str],
    watchdog_s: float,
    load_torque: str | None,
    phases: int = EVERY_PHASE,
    overrides: Mapping[str, float] | None = None,
) -> None:
    """Add one instance of the twin, which gets `commands` after its delay and writes the rows `label.*`.

    `overrides` replaces some of the twin's parameters.
    """
    spec = checked_twin_spec(rig, name)
    parameters = {**spec.parameters, **(overrides or {})}
    delayed = wire_delay(program, rig, name, label, commands, watchdog_s, load_torque, phases, parameters.get("delay"))
    tables = spec.memories(program)
    program.add(
        label, spec.block, delayed, model_rows(label).prefix, parameters, tables, phases=phases, catches_up=True
    )


def wire_delay(
    program: Program,
    rig: Rig,
    name: str,
    label: str,
    commands: Mapping[str, str],
    watchdog_s: float,
    load_torque: str | None,
    phases: int = EVERY_PHASE,
    own_delay_s: float | None = None,
) -> dict[str, str]:
    """Delay the commands to one instance of the twin, and return the rows of its inputs."""
    delay_s = getattr(rig.twins[name], "delay", 0.0) if own_delay_s is None else own_delay_s
    delay_s += rig.axes[name].velocity_delay_s
    history = program.values([0.0] * prediction.history_length(delay_s, program.period_ns / 1e9), per_lane=True)
    delayed = prefixed(f"{label}:felt.", DRIVE_INPUTS)
    delayed["load_torque"] = load_torque or program.set(delayed["load_torque"], 0.0)
    program.set(delayed["tapers"], rig.axes[name].tapers_torque)
    timing = {"delay": delay_s, "watchdog_s": watchdog_s}
    program.add(
        f"{label}:delay", prediction.delay_command, commands, delayed, timing, [history], phases=phases, catches_up=True
    )
    return delayed


def actuator_of(rig: Rig, name: str, label: str, commands: Mapping[str, str], gains: Mapping[str, float]) -> Actuator:
    """Return the twin of a joint's actuator, for the plant to drive."""
    twin = rig.twins[name]
    assert isinstance(twin, Rigid)
    return Actuator(
        label, joint_actuator, commands, model_rows(label), twin, lambda model: {**model.numbers(), **gains}
    )


def wire_predictions(program: Program, rig: Rig, name: str, modes: Sequence[Mode], load_torque: str | None) -> None:
    """Add the `twin` and `ahead` predictions. They run after this tick's feedback, on the commands sent before it."""
    horizon_s = getattr(rig.twins[name], "horizon", Twin.model_fields["horizon"].default)
    for instance, restart_s in (("twin", math.inf), ("ahead", horizon_s)):
        label = f"{name}.{instance}"
        record_outputs(program, rig, name, label)
        _wire_prediction(program, rig, name, label, load_torque, restart_s, drive_gains(rig, name, max(modes)))
        follow_mode_gains(program, rig, name, label, modes)
    if name in rig.posteriors:
        _wire_bands(program, rig, name, load_torque)


def _wire_prediction(
    program: Program,
    rig: Rig,
    name: str,
    label: str,
    load_torque: str | None,
    restart_s: float = math.inf,
    overrides: Mapping[str, float] | None = None,
) -> None:
    sent, watchdog_s = AxisRows(name).sent.wiring(SENT), rig.axes[name].watchdog or math.inf
    wire_model(program, rig, name, label, sent, watchdog_s, load_torque, Phase.RUNNING, overrides)
    wire_restart(program, name, label, "restart", restart_s)


def wire_restart(program: Program, name: str, label: str, step: str, restart_s: float) -> None:
    """Add a step that resets a prediction to the axis's feedback, at the start and then every `restart_s`."""
    feedback, restarts = AxisRows(name).feedback.prefix, {"horizon": restart_s}
    program.add(
        f"{label}:{step}", prediction.restart, feedback, model_rows(label).prefix, restarts, phases=Phase.RUNNING
    )


def _wire_bands(program: Program, rig: Rig, name: str, load_torque: str | None) -> None:
    """Add the uncertainty bands of a calibrated twin. In a batch they stay NaN.

    Each signal is predicted over the horizon for which its discrepancy was fitted.
    """
    posterior = rig.posteriors[name]
    horizons_s = {signal: horizon_s or math.inf for signal, horizon_s in posterior.document.horizons_s.items()}
    bands = {signal: f"{name}.twin.{signal}_" for signal in horizons_s}  # the prefix of each band's signals
    for signal, side in itertools.product(horizons_s, prediction_band.writes):
        program.signal(bands[signal] + side, rig.axes[name].unit(MOTION[signal]), math.nan)
    if program.lanes > 1:
        return
    draws = posterior.representative(max(_BAND_DRAWS, len(posterior.fitted) + 2))
    for group, horizon_s in enumerate(dict.fromkeys(horizons_s.values())):
        best, *others = labels = [f"{name}:band{group}.{number}" for number in range(len(draws) + 1)]
        for label, draw in zip(labels, [None, *draws], strict=True):
            _wire_prediction(program, rig, name, label, load_torque, overrides=draw)
        for signal in (signal for signal, signal_horizon_s in horizons_s.items() if signal_horizon_s == horizon_s):
            discrepancy = posterior.document.discrepancy[signal]
            _wire_band(program, bands[signal], signal, best, others, discrepancy)
        # After the bands, since a prediction that was just reset to this tick's sample would always match it.
        for label in labels if math.isfinite(horizon_s) else ():
            wire_restart(program, name, label, "again", horizon_s)


def _wire_band(
    program: Program, prefix: str, signal: str, best: str, others: Sequence[str], discrepancy: DiscrepancyGrid
) -> None:
    """Sum the squared deviations of the posterior draws `others` from the best fit, and compute one signal's band."""
    best_rows = model_rows(best)
    reads = {"best": best_rows.row(signal), "before": program.set(best_rows.row("zero"), 0.0)}
    for label in others:
        squares = model_rows(label).row(f"{signal}_squares")
        inputs = reads | {"draw": model_rows(label).row(signal)}
        program.add(squares, add_square, inputs, {"squares": squares}, phases=Phase.RUNNING)
        reads["before"] = squares
    reads |= {"squares": reads["before"], **best_rows.wiring(("velocity", "torque"))}
    grid = {"draws": len(others), "noise": discrepancy.noise, "nodes": len(discrepancy.mean)}
    for side, ends in (("low", discrepancy.low), ("high", discrepancy.high)):
        grid |= zip((f"velocity_{side}", f"torque_{side}"), ends, strict=True)
    tables = [program.values(discrepancy.mean), program.values(discrepancy.sd)]
    program.add(best_rows.label(f"{signal}_band"), prediction_band, reads, prefix, grid, tables, phases=Phase.RUNNING)
