"""A drive that loses power and comes back."""

from collections.abc import Mapping, Sequence

from twinrig.faults.edges import has_opened
from twinrig.files.fault import Dose, Family, RigFault, Severities
from twinrig.files.rig import Rig
from twinrig.loop.block import block
from twinrig.loop.primitives import Record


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
