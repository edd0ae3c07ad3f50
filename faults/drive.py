"""A drive that trips by itself."""

from collections.abc import Sequence

from twinrig.files.errors import Problem
from twinrig.files.fault import ERROR_KNOB, Family, KnobFault
from twinrig.files.rig import Rig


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
