"""Loads a campaign's rigs, and finds those that cannot run in parallel."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass

from twinrig.analysis.run import Run
from twinrig.campaign.schema import Campaign, resolve_rig
from twinrig.config.document import Document
from twinrig.runner.options import Options
from twinrig.schema.rig import Rig, is_rig_override, load_rig
from twinrig.util.errors import FileError

_MIN_GRACE_S = 10.0


@dataclass(frozen=True, eq=False)
class RigSlot:
    """One entry of a campaign's `rigs`: a rig in one form, with its cool-down."""

    name: str
    as_written: str  # in the campaign file
    rig: Rig
    form: str | None
    cool_down_s: float
    cool_below_degc: float | None

    @property
    def names(self) -> set[str]:
        """The names by which a test's `rigs` can select it."""
        return {self.name, self.rig.name, self.as_written}

    @property
    def ports(self) -> list[str]:
        """The ports that twinrig does not create for each run. Their drives keep their state between tests."""
        names = {str(link.port_name) for link in self.rig.links.values() if link.channel}
        return sorted({os.path.realpath(name) if os.path.exists(name) else name for name in names})

    @property
    def resources(self) -> set[object]:
        """The ports and the labgrid place, which it needs exclusively."""
        return {*self.ports, *([("place", self.rig.place.place)] if self.rig.place else [])}

    @property
    def grace_s(self) -> float:
        """The time from SIGTERM to SIGKILL. A flash is never interrupted, and a stop may need the rig's actions."""
        if not self.rig.realtime:
            return _MIN_GRACE_S
        actions_s = sum(action.timeout for action in self.rig.keys.actions.values())
        return _MIN_GRACE_S + actions_s + max(2 * axis.stop.rest_within for axis in self.rig.axes.values())

    def has_other_resources_with(self, overrides: Sequence[str]) -> bool:
        """Whether the overrides change a port or the place. Raises FileError."""
        if not (rig_overrides := list(filter(is_rig_override, overrides))):
            return False
        changed = dataclasses.replace(self, rig=load_rig(self.rig.document.path, self.form, rig_overrides))
        return changed.resources != self.resources

    def has_executed(self, run: Run) -> bool:
        """Whether the run was executed on this rig, in this form. Raises FileError."""
        result = run.evaluation
        if (result.rig, result.form) != (self.rig.name, self.rig.form) or not result.timing.ticks:
            return False
        # A copy of a rig file may keep the name and use other ports.
        return bool(Document.read(run.path / "rig.yaml").tree.get("links") == self.rig.document.tree.get("links"))

    def options(self, common: Options, overrides: Sequence[str] = (), seed: int | None = None) -> Options:
        """Return the options of a run on this rig."""
        path = self.rig.document.path.absolute()
        return dataclasses.replace(common, rig=path, form=self.form, overrides=list(overrides), seed=seed, wait=True)


def load_rig_slots(campaign: Campaign, form: str | None) -> list[RigSlot]:
    """Load the campaign's rigs. `form`, if given, replaces the form of each. Raises FileError."""
    slots: list[RigSlot] = []
    keys = campaign.keys
    for index, entry in enumerate(keys.rigs):
        own_form = form or entry.form
        try:
            rig = load_rig(resolve_rig(campaign.folder, entry.rig), own_form)
        except FileError as error:
            raise campaign.document.error(("rigs", index), f"({entry.rig}) cannot be used:\n{error}") from error
        name = f"{rig.name} as {entry.form}" if entry.form else rig.name
        if name in (names := [slot.name for slot in slots]):
            message = f"is called {name}, like rigs[{names.index(name)}]. Give each rig file its own `name`."
            raise campaign.document.error(("rigs", index), message)
        cool_down_s = keys.cool_down if entry.cool_down is None else entry.cool_down
        cool_below_degc = keys.cool_below if entry.cool_below is None else entry.cool_below
        slots.append(RigSlot(name, entry.rig, rig, own_form, cool_down_s if rig.realtime else 0.0, cool_below_degc))
    return slots


def group_by_shared_resources(slots: Sequence[RigSlot]) -> list[list[RigSlot]]:
    """Group the rigs that share a port or a place. Groups run in parallel, and the rigs of one group in turn."""
    groups: list[list[RigSlot]] = []
    for slot in slots:
        sharing = [group for group in groups if any(other.resources & slot.resources for other in group)]
        merged = [*(other for group in sharing for other in group), slot]
        groups = [*(group for group in groups if group not in sharing), merged]
    return groups
