"""Wires a candidate in shadow, and the twin and world that estimate what it would have done.

All of it writes only `shadow.*`, which nothing on the way to the wire may name.

What stands between a candidate in shadow and the twin that it drives.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from twinrig.graph.control.components import BoundComponent, modes_of
from twinrig.graph.emulation import twins
from twinrig.loop.axis import SENT, SETPOINT, Mode
from twinrig.loop.block import block, clamp
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase
from twinrig.loop.program import Program, prefixed
from twinrig.models.plants import prediction
from twinrig.models.servo import MOTION
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario

ESTIMATE = "shadow.estimate."


@block(
    reads=SETPOINT,
    writes=[*SENT, "clamped"],
    parameters=["mode", "torque", "velocity", "position_low", "position_high"],
)
def pretend_to_send(asked: Struct, sent: Struct, limit: Struct, _s: Record, clock: Clock) -> None:
    """Within the rig's limits, over a perfect link. After a command that is not a number the twin coasts."""
    sent.mode, sent.torque_limit, sent.velocity_limit = limit.mode, limit.torque, limit.velocity
    sent.enabled = math.isfinite(asked.position + asked.velocity + asked.torque + asked.kp + asked.kd)
    sent.fed_time, sent.clamped = clock.now_s, 1.0
    if sent.enabled:
        sent.position = clamp(asked.position, limit.position_low, limit.position_high)
        sent.velocity = clamp(asked.velocity, -limit.velocity, limit.velocity)
        sent.torque = clamp(asked.torque, -limit.torque, limit.torque)
        sent.kp, sent.kd = max(asked.kp, 0.0), max(asked.kd, 0.0)
        sent.clamped = sent.position != asked.position or sent.velocity != asked.velocity or sent.torque != asked.torque


@block(reads=["done"], writes=["going"])
def go_until_done(world: Struct, outputs: Struct, _p: Record, _s: Record, _c: Clock) -> None:
    outputs.going = not world.done


def wire_estimate(
    program: Program,
    rig: Rig,
    scenario: Scenario,
    parts: Sequence[BoundComponent],
    driven: Mapping[str, Mode],
    seed: int,
    due: str,
) -> dict[str, Any]:
    """Returns what the run folder is told. A second copy of the candidate steers by the estimate, where it can."""
    by_key = {part.key: part for part in parts}
    candidate, incumbent, world = by_key["shadow"], by_key["policy"], by_key.get("world")
    modes = modes_of(scenario, rig, [candidate])
    for axis in modes:
        if axis not in driven or axis not in rig.twins:
            lacking = "the scenario does not drive" if axis not in driven else "has no twin to estimate its effect"
            raise scenario.document.error(("shadow",), f"commands {axis}, which {lacking}.")
    live = dataclasses.replace(candidate, path=("policy",), routes={}).outputs  # as it would name them, if it drove
    closes_loop = not (candidate.design.hosted or candidate.design.native)  # whose copies might share their state
    names = {name: ESTIMATE + name if closes_loop else candidate.outputs[field] for field, name in live.items()}
    names |= {name: ESTIMATE + name for name in (world.outputs.values() if world else ()) if name.startswith("world.")}
    for axis in modes:
        names |= {f"{axis}.{seen}{field}": f"{ESTIMATE}{axis}.{field}" for field in MOTION for seen in ("", "seen.")}
        names[f"{axis}.clamped"] = f"{ESTIMATE}{axis}.clamped"
        _wire_twin(program, rig, axis)
    if world:
        going = program.set("shadow:going", 1.0)
        _copy(world, names).wire(program, seed, gate=going, catches_up=True)
        done = {"done": program.default(f"{ESTIMATE}world.done", 0.0)}
        program.add("shadow:done", go_until_done, done, {"going": going}, phases=Phase.RUNNING)
    if closes_loop:
        _copy(dataclasses.replace(candidate, path=("policy",)), names).wire(program, seed, gate=due)
    for axis, mode in modes.items():
        _wire_command(program, rig, axis, mode, names)
    theirs = dataclasses.replace(incumbent, routes={}).outputs.values()
    return {
        "candidate_fingerprint": candidate.identity.fingerprint,
        "incumbent_fingerprint": incumbent.identity.fingerprint,
        "compared": {name: candidate.outputs[field] for field, name in live.items() if name in theirs},
        "estimated": names,
        "loop": "closed" if closes_loop else "open",
    }


def _copy(part: BoundComponent, names: Mapping[str, str]) -> BoundComponent:
    """It keeps its key, and so draws the same random numbers."""
    plain = dataclasses.replace(part, routes={})
    routes = {name: ESTIMATE + name for name in plain.outputs.values()}
    return dataclasses.replace(plain, routes=routes, input_routes=names, label_prefix=ESTIMATE)


def _wire_twin(program: Program, rig: Rig, axis: str) -> None:
    label = ESTIMATE + axis
    for field, unit in twins.checked_design(rig, axis).writes.items():
        program.signal(f"{label}.{field}", unit)
    twins.wire_model(program, rig, axis, label, prefixed(f"{label}:sent.", SENT), math.inf, None, Phase.RUNNING)
    once = {"horizon": math.inf}
    program.add(f"{label}:start", prediction.restart, f"{axis}.", f"{label}.", once, phases=Phase.RUNNING)


def _wire_command(program: Program, rig: Rig, axis: str, mode: Mode, names: Mapping[str, str]) -> None:
    label, limits = ESTIMATE + axis, rig.axes[axis].limits
    reads = {field: names.get(f"{axis}.command.{field}", program.set("shadow:zero", 0.0)) for field in SETPOINT}
    writes = prefixed(f"{label}:sent.", SENT) | {"clamped": program.signal(f"{label}.clamped", "")}
    low, high = limits.position if mode >= Mode.POSITION else (-math.inf, math.inf)
    bounds = {"mode": mode, "torque": limits.torque, "velocity": limits.velocity}
    bounds |= {"position_low": low, "position_high": high}
    program.add(f"{label}:send", pretend_to_send, reads, writes, bounds, phases=Phase.RUNNING)
