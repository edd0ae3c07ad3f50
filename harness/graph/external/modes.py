"""Which axes a controller outside twinrig commands, and what a scenario may then ask."""

from twinrig.config.document import suggest
from twinrig.loop.axis import Mode
from twinrig.models.policies.external import External
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario
from twinrig.sdk.fault import InjectionPoint
from twinrig.util.errors import ConfigError

OPEN = "outside:open"  # 1 from when the controller's frames count
_OUT_OF_REACH = {InjectionPoint.CLOCK: "clock", InjectionPoint.ACTUATOR: "commands", InjectionPoint.SENSOR: "inputs"}


def external_of(scenario: Scenario | None) -> External | None:
    policy = scenario.components["policy",] if scenario else None
    return policy if isinstance(policy, External) else None


def outside_modes(scenario: Scenario, rig: Rig) -> dict[str, Mode]:
    """The axes that the controller outside commands. Raises FileError."""
    if not (external := external_of(scenario)):
        return {}
    offered = [name for name, axis in rig.axes.items() if axis.role != "driven"]
    with scenario.document.locating("policy"):
        if not offered:
            fix = (
                "It needs a wire, so not `sim`."
                if rig.form == "sim"
                else "Give one `role: served`, gateway or observed."
            )
            raise ConfigError(f"is external, but twinrig itself drives every axis of the rig {rig.name}. {fix}", "kind")
        for name in set(external.axes or ()) - set(offered):
            raise ConfigError(
                f"names {name}, which is not served, relayed or observed. {suggest(name, offered)}", "axes"
            )
        # A link is forwarded whole, so every axis on it must be watched.
        chosen = {rig.axes[name].link for name in external.axes or offered}
        names = [name for name in offered if rig.axes[name].link in chosen]
        for name in external.load.keys() - {name for name in names if rig.axes[name].role == "served"}:
            raise ConfigError("is not a served axis. Only a second motor can load a real one.", "load", name)
    for key in ("authority", "shadow", "effects"):
        if getattr(scenario.keys, key):
            raise scenario.document.error((key,), "needs a policy inside twinrig, and this one is external. Delete it.")
    is_only_heard = all(rig.axes[name].role == "observed" for name in names)
    for index, fault in enumerate(scenario.faults):
        aims_at_heard = getattr(rig.axes.get(getattr(fault, "axis", "")), "role", None) == "observed"
        if (is_only_heard or aims_at_heard) and fault.stage is not InjectionPoint.RIG:
            raise scenario.document.error(("faults", index), "cannot act on a bus that is only observed. Delete it.")
        if what := _OUT_OF_REACH.get(fault.stage):
            words = f"acts on the {what} of a policy inside twinrig, and this one is external. Use a fault on frames."
            raise scenario.document.error(("faults", index), words)
    return dict.fromkeys(names, Mode[(external.mode or "velocity").upper()])
