"""Faults of the drive itself: an internal error, or a power cycle."""

from collections.abc import Mapping, Sequence

from pydantic import Field

from twinrig.sdk import (
    ERROR_OVERRIDE,
    Clock,
    ConfigError,
    EdgeState,
    Family,
    InjectedLevel,
    Levels,
    OverrideFault,
    Record,
    Rig,
    RigFault,
    Window,
    block,
    has_opened,
)


class DriveError(OverrideFault):
    """An internal error of an emulated drive, which reports it in its own protocol."""

    trips_drive = True

    @property
    def family(self) -> Family:
        return "actuation"

    @property
    def override(self) -> str:
        return ERROR_OVERRIDE

    @property
    def setting(self) -> float:
        return 1.0

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        for name in axes:
            axis = rig.axes[name]
            if axis.link and axis.role != "served" and rig.links[axis.link].channel:
                raise ConfigError(
                    f"cannot inject an error into the real drive of {name}. Give the axis `role: served`, "
                    "or use --as lockstep."
                )


class ActionRequests(Record):
    eligible: float  # the harness runs the action each time this increases, and keeps the other counters


@block
def ask_for_action(window: Window, counters: ActionRequests, _p: Record, state: EdgeState, _c: Clock) -> None:
    counters.eligible += has_opened(window, state)


class DriveRestart(RigFault):
    """A restart of the drive: a rig action, `power_cycle` by default, runs each time the window opens."""

    action: str = Field(default="power_cycle", description="The rig action that restarts the drive.")

    block = ask_for_action
    trips_drive = True

    @property
    def family(self) -> Family:
        return "actuation"

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        return InjectedLevel(counters["eligible"], counters["applied"], "", 0.0)

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {}
