"""The axes that an external controller commands, and the checks of a scenario that has one."""

from twinrig.config.document import suggest
from twinrig.loop.arrays import port_of
from twinrig.loop.axis import Mode, original_signal
from twinrig.models.policies.external import External
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario
from twinrig.sdk.fault import Fault, InjectionPoint
from twinrig.util.errors import ConfigError

OPEN = "outside:open"  # the row that is 1 once the external controller's frames take effect
_POLICY_FAULT_TARGETS = {
    InjectionPoint.CLOCK: "clock",
    InjectionPoint.ACTUATOR: "commands",
    InjectionPoint.SENSOR: "inputs",
}


def external_of(scenario: Scenario | None) -> External | None:
    """Return the scenario's policy if it is an external controller."""
    policy = scenario.policy if scenario else None
    return policy if isinstance(policy, External) else None


def _alters_served_sensor(fault: Fault, rig: Rig) -> bool:
    """Whether it is a sensor fault on a value that is sent to the external controller."""
    name = port_of(original_signal(str(getattr(fault, "signal", ""))))
    is_sent = name.partition(".")[0] in rig.served_sensors or (
        rig.served_sensors and name in map(port_of, rig.suppliers)
    )
    return fault.injection_point is InjectionPoint.SENSOR and bool(is_sent)


def external_modes(scenario: Scenario, rig: Rig) -> dict[str, Mode]:
    """Return the mode of each axis that the external controller commands. Raise FileError if the rig does not fit."""
    if not (external := external_of(scenario)):
        return {}
    available = [name for name, axis in rig.axes.items() if axis.role != "driven"]
    with scenario.document.locating("policy"):
        if not available:
            fix = (
                "It needs a link, so it cannot run as `sim`."
                if rig.form == "sim"
                else "Set an axis's `role` to served, gateway or observed."
            )
            raise ConfigError(f"is external, but twinrig itself drives every axis of the rig {rig.name}. {fix}", "kind")
        listed = [axis for name in external.axes or () for axis in rig.vectors.axes(name)]
        for name in set(listed) - set(available):
            raise ConfigError(
                f"names {name}, which is not served, relayed or observed. {suggest(name, available)}", "axes"
            )
        # A link is forwarded whole, so every axis on it must be monitored.
        links = {rig.axes[name].link for name in listed or available}
        names = [name for name in available if rig.axes[name].link in links]
        for name in external.load.keys() - {name for name in names if rig.axes[name].role == "served"}:
            raise ConfigError("is not a served axis. A real axis can be loaded only by a second motor.", "load", name)
        for name in filter(rig.is_in_plant, external.load):
            raise ConfigError("is a joint of the rig's plant, which gives its load. Delete it.", "load", name)
    for key in ("authority", "shadow", "effects"):
        if getattr(scenario.keys, key):
            raise scenario.document.error((key,), "needs a policy inside twinrig, and this one is external. Delete it.")
    is_only_observed = all(rig.axes[name].role == "observed" for name in names)
    for index, fault in enumerate(scenario.faults):
        targets_observed = getattr(rig.axes.get(getattr(fault, "axis", "")), "role", None) == "observed"
        if (is_only_observed or targets_observed) and fault.injection_point is not InjectionPoint.RIG:
            raise scenario.document.error(("faults", index), "cannot act on a bus that is only observed. Delete it.")
        if (target := _POLICY_FAULT_TARGETS.get(fault.injection_point)) and not _alters_served_sensor(fault, rig):
            problem = (
                f"acts on the {target} of a policy inside twinrig, and this one is external. Use a fault on frames."
            )
            raise scenario.document.error(("faults", index), problem)
    return dict.fromkeys(names, Mode[(external.mode or "velocity").upper()])
