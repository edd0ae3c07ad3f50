"""The hold-to-run policy, and the scenario that runs it.

A terminal reports no key release, so each repeat of a held key renews a permission to move. The tick lets it expire.
"""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path

from twinrig.config.document import Document
from twinrig.graph.build import RunGraph, build_at_first_rate, build_graph
from twinrig.loop.axis import Mode
from twinrig.loop.block import block, clamp
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.models.policies.profile import Manual, ManualInputs, ManualOutputs
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import scenario_from
from twinrig.sdk.component import BlockSpec
from twinrig.util.errors import FileError

PERMISSION_S = 0.2  # more than two repeats of a key at the slowest usual rate, 12 Hz
LEASE_S = 5.0  # the run's duration, which a responsive interface keeps extending
SPEED_ROW, PERMITTED_UNTIL_ROW = "policy:speed", "policy:permitted_until_s"
_RATES_HZ = (200, 100, 50, 20)
_RAMP_S = 0.5  # from rest to the rig's speed limit
_APPROACH_PER_S, _END_MARGIN = 2.0, 0.02  # the speed near a position limit, and the share of the travel left unused
_LEAD_S, _MIN_LEAD_RAD = 0.25, 0.05


class JogParameters(Record):
    speed: float
    permitted_until_s: float
    acceleration: float
    position_low: float
    position_high: float
    commands_position: float


class JogState(Record):
    velocity: float


@block
def jog(inputs: ManualInputs, outputs: ManualOutputs, keys: JogParameters, state: JogState, clock: Clock) -> None:
    """Move while the permission lasts. One that would last longer than a key press can give is ignored."""
    wanted, was_moving = 0.0, state.velocity != 0.0
    if 0.0 < keys.permitted_until_s - clock.time_s <= PERMISSION_S + clock.dt_s:
        slowest = min(_APPROACH_PER_S * (keys.position_low - inputs.position), 0.0)
        fastest = max(_APPROACH_PER_S * (keys.position_high - inputs.position), 0.0)
        wanted = clamp(keys.speed, slowest, fastest)
    # Only a rise in speed is ramped.
    highest = max(state.velocity * math.copysign(1.0, wanted), 0.0) + keys.acceleration * clock.dt_s
    state.velocity = clamp(wanted, -highest, highest)
    if not keys.commands_position:
        outputs.command = state.velocity
    elif state.velocity != 0.0 and not clock.first:
        lead = max(abs(state.velocity) * _LEAD_S, _MIN_LEAD_RAD)  # or the target would run away from a blocked shaft
        target = outputs.command + state.velocity * clock.dt_s
        outputs.command = clamp(target, inputs.position - lead, inputs.position + lead)
    elif was_moving or clock.first:
        outputs.command = inputs.position


class Jog(Manual):
    """A manual policy that commands a speed for as long as its permission is renewed."""

    speed_limit: float
    position_limits: tuple[float, float]

    def spec_in(self, units: Mapping[str, str]) -> BlockSpec:
        low, high = self.position_limits
        margin = _END_MARGIN * (high - low) if math.isfinite(high - low) else 0.0
        numbers = {
            "speed": 0.0,
            "permitted_until_s": -1.0,
            "acceleration": self.speed_limit / _RAMP_S,
            "position_low": low + margin,
            "position_high": high - margin,
            "commands_position": float(self.command == "position"),
        }
        wiring = {"position": f"{self.axis}.position", "command": f"{self.axis}.command.{self.command}"}
        return BlockSpec(jog, numbers, {"position": units["position"]}, {"command": units[self.command]}, wiring)


def jog_graph(rig: Rig, name: str) -> RunGraph:
    """Return the run that jogs an axis, at the highest rate that its link can carry. Raises FileError."""
    axis = rig.axes[name]
    if axis.is_linear:
        raise FileError(f"{name} cannot be jogged: it is linear. Move it with a scenario.")
    if axis.role != "driven":
        raise FileError(f"{name} cannot be jogged: its role is {axis.role}, so an external controller commands it.")
    if not axis.modes & {Mode.VELOCITY, Mode.POSITION}:
        raise FileError(f"{name} cannot be jogged: it has only torque mode, in which a released key would not stop it.")
    command = "velocity" if Mode.VELOCITY in axis.modes else "position"
    policy = {"kind": "manual", "axis": name, "command": command}
    held = Jog.model_construct(**policy, speed_limit=axis.limits.velocity, position_limits=axis.limits.position)  # type: ignore[arg-type]

    def build(rate_hz: float) -> RunGraph:
        tree = {"version": "1", "name": "jog", "rate": f"{rate_hz} Hz", "duration": f"{LEASE_S} s", "policy": policy}
        scenario = scenario_from(Document(Path("the jog"), tree))
        return build_graph(dataclasses.replace(scenario, components={("policy",): held}), rig)

    return build_at_first_rate(_RATES_HZ, build)
