"""A drive that trips by itself.

A drive that loses power and comes back.
"""

from collections.abc import Mapping, Sequence

from twinrig.faults.common import has_opened
from twinrig.loop.block import block
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.schema.rig import Rig
from twinrig.sdk.fault import ERROR_OVERRIDE, Delivery, Family, OverrideFault, RigFault, Severities
from twinrig.util.errors import ConfigError


class DriveError(OverrideFault):
    """An emulated drive faults, and says so in its own protocol."""

    trips_drive = True

    @property
    def family(self) -> Family:
        return "actuation"

    @property
    def knob(self) -> str:
        return ERROR_OVERRIDE

    @property
    def setting(self) -> float:
        return 1.0

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        for name in axes:
            axis = rig.axes[name]
            if axis.link and axis.role != "served" and rig.links[axis.link].channel:
                raise ConfigError(f"cannot make the real drive of {name} fault. Serve the axis, or use --as lockstep.")


@block(reads=["active"], writes=["eligible"], state=["was_active"])
def ask_for_action(window: Struct, tally: Struct, _p: Record, state: Struct, _c: Clock) -> None:
    tally.eligible += has_opened(window, state)


class DriveRestart(RigFault):
    """Carries out one of the rig's actions each time the window opens."""

    action: str = "power_cycle"

    block = ask_for_action
    trips_drive = True

    @property
    def family(self) -> Family:
        return "actuation"

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        return Delivery(tally["eligible"], tally["applied"], "", 0.0)

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {}
