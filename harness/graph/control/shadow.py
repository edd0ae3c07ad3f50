"""The twin and world that estimate what a shadow policy would have done.

These steps write only `shadow.*` rows, which nothing on the path to the wire may read.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from twinrig.graph.axis.rows import AxisRows
from twinrig.graph.control.components import BoundComponent, modes_of
from twinrig.graph.control.policy_clock import POLICY_DUE
from twinrig.graph.emulation import twins
from twinrig.graph.plant.coupling import Failure
from twinrig.graph.plant.prediction import wire_joint_restart
from twinrig.graph.plant.wiring import PlantWiring
from twinrig.loop.axis import SENT, SETPOINT, ControlMode, Mode, Sent, Setpoint
from twinrig.loop.block import block, clamp
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase
from twinrig.loop.program import Program, prefixed
from twinrig.models.servo import MOTION
from twinrig.record.plan import ESTIMATED_PLANT_FAILURE
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario

ESTIMATE = "shadow.estimate."


class ClampedSent(Sent):
    clamped: float


class ShadowLimits(ControlMode):
    torque: float
    velocity: float
    position_low: float
    position_high: float


@block
def send_to_twin(command: Setpoint, sent: ClampedSent, limit: ShadowLimits, _s: Record, clock: Clock) -> None:
    """Clamp a command and pass it to the twin, as over a perfect link. If it is not finite, the twin coasts."""
    sent.mode, sent.torque_limit, sent.velocity_limit = limit.mode, limit.torque, limit.velocity
    sent.enabled = math.isfinite(command.position + command.velocity + command.torque + command.kp + command.kd)
    sent.fed_time, sent.clamped = clock.now_s, 1.0
    if sent.enabled:
        sent.position = clamp(command.position, limit.position_low, limit.position_high)
        sent.velocity = clamp(command.velocity, -limit.velocity, limit.velocity)
        sent.torque = clamp(command.torque, -limit.torque, limit.torque)
        sent.kp, sent.kd = max(command.kp, 0.0), max(command.kd, 0.0)
        sent.clamped = (
            sent.position != command.position or sent.velocity != command.velocity or sent.torque != command.torque
        )


class WorldDone(Record):
    done: float


class WorldRunning(Record):
    going: float


@block
def run_until_done(world: WorldDone, outputs: WorldRunning, _p: Record, _s: Record, _c: Clock) -> None:
    outputs.going = not world.done


@block
def record_failure(plant: Failure, signal: Failure, _p: Record, _s: Record, _c: Clock) -> None:
    """A copy of the plant that has failed stands still, which must not look like a candidate that passes."""
    signal.failure = plant.failure


def wire_estimate(
    program: Program,
    rig: Rig,
    scenario: Scenario,
    components: Sequence[BoundComponent],
    driven: Mapping[str, Mode],
    seed: int,
) -> dict[str, object]:
    """Wire the estimate, and return its entry for the run's plan.

    If the candidate can be copied, a second copy of it closes the loop around the twin.
    """
    by_key = {component.key: component for component in components}
    candidate, incumbent, world = by_key["shadow"], by_key["policy"], by_key.get("world")
    modes = modes_of(scenario, rig, [candidate])
    for axis in modes:
        if axis not in driven or axis not in rig.twins:
            problem = "the scenario does not drive" if axis not in driven else "has no twin to estimate its effect"
            raise scenario.document.error(("shadow",), f"commands {axis}, which {problem}.")
    commands_joints = any(axis in rig.joints for axis in modes)
    if commands_joints and rig.plant and (rig.plant.real or not rig.plant.model.accepts_state):
        problem = "has real and simulated joints" if rig.plant.real else "cannot start from the joints' positions"
        fix = "Run it with --as sim." if rig.plant.real else "Use a MuJoCo model or a compiled function as the plant."
        raise scenario.document.error(("shadow",), f"needs a copy of the rig's plant, which {problem}. {fix}")
    live_outputs = dataclasses.replace(
        candidate, path=("policy",), routes={}
    ).outputs  # their names if it were the policy
    closes_loop = not (candidate.spec.hosted or candidate.spec.native)  # two copies of foreign code may share state
    estimated = {
        name: ESTIMATE + name if closes_loop else candidate.outputs[field] for field, name in live_outputs.items()
    }
    estimated |= {
        name: ESTIMATE + name for name in (world.outputs.values() if world else ()) if name.startswith("world.")
    }
    for axis in modes:
        rows = AxisRows(axis)
        for field in MOTION:
            estimated[rows.feedback.row(field)] = estimated[rows.seen.row(field)] = ESTIMATE + rows.feedback.row(field)
        estimated[rows.clamped] = ESTIMATE + rows.clamped
        if axis not in rig.joints:
            _wire_twin(program, rig, axis)
    if commands_joints:
        estimated |= _wire_plant(program, rig, modes, driven)
    if world:
        going = program.set("shadow:going", 1.0)
        _copy(world, estimated).wire(program, seed, gate=going, catches_up=True)
        done = {"done": program.default(f"{ESTIMATE}world.done", 0.0)}
        program.add("shadow:done", run_until_done, done, {"going": going}, phases=Phase.RUNNING)
    if closes_loop:
        _copy(dataclasses.replace(candidate, path=("policy",)), estimated).wire(program, seed, gate=POLICY_DUE)
    for axis, mode in modes.items():
        _wire_command(program, rig, axis, mode, estimated)
    incumbent_outputs = dataclasses.replace(incumbent, routes={}).outputs.values()
    return {
        "candidate_fingerprint": candidate.identity.fingerprint,
        "incumbent_fingerprint": incumbent.identity.fingerprint,
        "compared": {
            name: candidate.outputs[field] for field, name in live_outputs.items() if name in incumbent_outputs
        },
        "estimated": estimated,
        "loop": "closed" if closes_loop else "open",
    }


def _copy(component: BoundComponent, estimated: Mapping[str, str]) -> BoundComponent:
    """Return a copy that reads and writes estimated signals. It keeps its key, and so draws the same random numbers."""
    plain = dataclasses.replace(component, routes={})
    routes = {name: ESTIMATE + name for name in plain.outputs.values()}
    return dataclasses.replace(plain, routes=routes, input_routes=estimated, label_prefix=ESTIMATE)


def _sent_rows(axis: str) -> dict[str, str]:
    return prefixed(f"{ESTIMATE}{axis}:sent.", SENT)


def _wire_twin(program: Program, rig: Rig, axis: str) -> None:
    label = ESTIMATE + axis
    twins.record_outputs(program, rig, axis, label)
    twins.wire_model(program, rig, axis, label, _sent_rows(axis), math.inf, None, Phase.RUNNING)
    twins.wire_restart(program, axis, label, "start", math.inf)


def _wire_plant(program: Program, rig: Rig, modes: Mapping[str, Mode], driven: Mapping[str, Mode]) -> dict[str, str]:
    """Add a copy of the plant, and return the estimate of each of its signals.

    A joint that the candidate does not command gets the live commands, or is limp.
    """
    joints = {axis: modes.get(axis, mode) for axis, mode in driven.items() if axis in rig.joints}
    plant, estimated = PlantWiring(program, rig, list(joints), f"{ESTIMATE}plant", Phase.RUNNING), {}
    for axis, mode in joints.items():
        label, rows = ESTIMATE + axis, AxisRows(axis)
        twins.record_outputs(program, rig, axis, label)
        sent = _sent_rows(axis) if axis in modes else rows.sent.wiring(SENT)
        delayed = twins.wire_delay(program, rig, axis, label, sent, math.inf, None, Phase.RUNNING)
        plant.drive(axis, twins.actuator_of(rig, axis, label, delayed, twins.drive_gains(rig, axis, mode)))
        for field in MOTION:
            estimated[rows.feedback.row(field)] = estimated[rows.seen.row(field)] = ESTIMATE + rows.feedback.row(field)
    for name, unit in plant.rows.signals.items():
        field = program.signal(name, unit).removeprefix(f"{ESTIMATE}plant.")
        estimated[f"plant.{field}"] = estimated[f"plant.seen.{field}"] = name
    plant.close()
    for axis in joints:
        wire_joint_restart(program, plant.rows, axis, ESTIMATE + axis, "start", math.inf)
    failed = {"failure": program.signal(ESTIMATE + ESTIMATED_PLANT_FAILURE, "")}
    program.add("shadow:plant_failure", record_failure, plant.rows.prefix, failed, phases=Phase.RUNNING)
    return estimated | {ESTIMATED_PLANT_FAILURE: failed["failure"]}


def _wire_command(program: Program, rig: Rig, axis: str, mode: Mode, estimated: Mapping[str, str]) -> None:
    label, rows, limits = ESTIMATE + axis, AxisRows(axis), rig.axes[axis].limits
    reads = {field: estimated.get(rows.command.row(field), program.set("shadow:zero", 0.0)) for field in SETPOINT}
    writes = _sent_rows(axis) | {"clamped": program.signal(ESTIMATE + rows.clamped, "")}
    low, high = limits.position if mode >= Mode.POSITION else (-math.inf, math.inf)
    bounds = {"mode": mode, "torque": limits.torque, "velocity": limits.velocity}
    bounds |= {"position_low": low, "position_high": high}
    program.add(f"{label}:send", send_to_twin, reads, writes, bounds, phases=Phase.RUNNING)
