"""The rigs of a campaign, each with the rest that it gets between tests."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass

from twinrig.analysis.run import Run
from twinrig.campaign.schema import Campaign, rig_beside
from twinrig.config.document import Document
from twinrig.runner.options import Options
from twinrig.schema.rig import Rig, is_rig_override, load_rig
from twinrig.util.errors import FileError


@dataclass(frozen=True, eq=False)
class RigSlot:
    name: str
    given: str  # as the campaign wrote it
    rig: Rig
    form: str | None
    cool_down_s: float
    cool_below_degc: float | None

    @property
    def names(self) -> set[str]:
        """What a test's `rigs` may call it."""
        return {self.name, self.rig.name, self.given}

    @property
    def ports(self) -> list[str]:
        """Those that twinrig does not make for each run, and whose drives therefore carry a state from test to test."""
        names = {str(link.port_name) for link in self.rig.links.values() if link.channel}
        return sorted({os.path.realpath(name) if os.path.exists(name) else name for name in names})

    @property
    def needs(self) -> set[object]:
        """What it cannot share."""
        return {*self.ports, *([("place", self.rig.place.place)] if self.rig.place else [])}

    def is_moved_by(self, changes: Sequence[str]) -> bool:
        """Whether they lead to another port or place. Raises FileError."""
        if not (own := list(filter(is_rig_override, changes))):
            return False
        return dataclasses.replace(self, rig=load_rig(self.rig.document.path, self.form, own)).needs != self.needs

    def has_executed(self, run: Run) -> bool:
        """Whether the run was executed on this rig, in this form. Raises FileError."""
        result = run.evaluation
        if (result.rig, result.form) != (self.rig.name, self.rig.form) or not result.timing.ticks:
            return False
        # A copy of a rig file may keep the name and use other ports.
        return Document.read(run.path / "rig.yaml").tree.get("links") == self.rig.document.tree.get("links")

    @property
    def grace_s(self) -> float:
        """For a test that is told to end: a flash is never cut short, and a stop may need a brake or a last resort."""
        actions_s = sum(action.timeout for action in self.rig.keys.actions.values())
        return 10.0 + self.rig.realtime * (
            actions_s + max(2 * axis.stop.rest_within for axis in self.rig.axes.values())
        )

    def options(self, common: Options, changes: Sequence[str] = (), seed: int | None = None) -> Options:
        path = self.rig.document.path.absolute()
        return dataclasses.replace(common, rig=path, form=self.form, overrides=list(changes), seed=seed, wait=True)


def load_stations(campaign: Campaign, form: str | None) -> list[RigSlot]:
    """With a `form`, every rig takes it. Raises FileError."""
    stations: list[RigSlot] = []
    keys = campaign.keys
    for index, entry in enumerate(keys.rigs):
        own_form = form or entry.form
        try:
            rig = load_rig(rig_beside(campaign.folder, entry.rig), own_form)
        except FileError as error:
            raise campaign.document.error(("rigs", index), f"({entry.rig}) cannot be used:\n{error}") from error
        name = f"{rig.name} as {entry.form}" if entry.form else rig.name
        if name in (names := [station.name for station in stations]):
            words = f"is called {name}, like rigs[{names.index(name)}]. Give each rig file a `name` of its own."
            raise campaign.document.error(("rigs", index), words)
        cool_down_s = (keys.cool_down if entry.cool_down is None else entry.cool_down) * rig.realtime
        cool_below_degc = keys.cool_below if entry.cool_below is None else entry.cool_below
        stations.append(RigSlot(name, entry.rig, rig, own_form, cool_down_s, cool_below_degc))
    return stations


def in_lanes(stations: Sequence[RigSlot]) -> list[list[RigSlot]]:
    """Rigs that share a port or a place take turns. All others work side by side."""
    lanes: list[list[RigSlot]] = []
    for station in stations:
        joined = [lane for lane in lanes if any(other.needs & station.needs for other in lane)]
        lanes = [*(lane for lane in lanes if lane not in joined), [*(one for lane in joined for one in lane), station]]
    return lanes
