"""A drive that trips by itself.

A drive that loses power and comes back.
"""

from collections.abc import Mapping, Sequence

from twinrig.faults.common import has_opened
from twinrig.loop.block import block
from twinrig.loop.jit.primitives import Record
from twinrig.schema.rig import Rig
from twinrig.sdk.fault import ERROR_KNOB, Dose, Family, KnobFault, RigFault, Severities
from twinrig.util.errors import Problem


class DriveError(KnobFault):
    """An emulated drive faults, and says so in its own protocol."""

    trips_drive = True

    @property
    def family(self) -> Family:
        return "actuation"

    @property
    def knob(self) -> str:
        return ERROR_KNOB

    @property
    def setting(self) -> float:
        return 1.0

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        for name in axes:
            axis = rig.axes[name]
            if axis.link and axis.role != "served" and rig.links[axis.link].channel:
                raise Problem(f"cannot make the real drive of {name} fault. Serve the axis, or use --as lockstep.")


@block(reads=["active"], writes=["eligible"], state=["was_active"])
def ask_for_action(window: Record, tally: Record, _p: Record, state: Record, _c: Record) -> None:
    tally.eligible += has_opened(window, state)


class DriveRestart(RigFault):
    """Carries out one of the rig's actions each time the window opens."""

    action: str = "power_cycle"

    block = ask_for_action
    trips_drive = True

    @property
    def family(self) -> Family:
        return "actuation"

    def dose(self, tally: Mapping[str, float], period_s: float) -> Dose:
        return Dose(tally["eligible"], tally["applied"], "", 0.0)

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {}
