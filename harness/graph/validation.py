"""Checks of what a scenario and a rig each allow, but cannot do together."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from twinrig.config.document import suggest
from twinrig.config.expressions import names_in
from twinrig.config.units import dimension_of
from twinrig.graph.axis.rows import AxisRows
from twinrig.graph.emulation import wiring
from twinrig.graph.external.modes import external_of
from twinrig.graph.faults.wiring import choose_axis
from twinrig.graph.link.wiring import link_load, max_link_load
from twinrig.graph.plant.real_joint import loading_axes
from twinrig.graph.reduction import reduction_of
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import REARM
from twinrig.sdk.fault import InjectionPoint, RigFault
from twinrig.util.errors import ConfigError, KeyPath

if TYPE_CHECKING:
    from twinrig.graph.build import RunGraph


def check_graph(graph: "RunGraph") -> None:
    """Raise FileError if the scenario cannot run on the rig."""
    _check_setpoint_faults(graph)
    _check_fixed_gains(graph)
    _check_robot(graph)
    _check_external(graph)
    _check_actions(graph)
    _check_links(graph)
    reduction_of(graph)


def check_action(rig: Rig, name: str) -> None:
    """Raise ConfigError unless the action exists and has an effect on this form of the rig."""
    if name not in rig.keys.actions:
        raise ConfigError(f"is {name}, which the rig {rig.name} lacks. {suggest(name, [REARM, *rig.keys.actions])}")
    action = rig.keys.actions[name]
    if rig.is_substituted and not action.emulate:
        raise ConfigError(
            f"is {name}, and with --as no real command is run. Give its effect on an emulator under the "
            f"rig's actions.{name}.emulate."
        )
    if rig.form == "bench" and not (action.command or action.scpi):
        raise ConfigError(f"is {name}, which acts only on emulators. Give it a command in the rig {rig.name}.")


def _check_setpoint_faults(graph: "RunGraph") -> None:
    specs = [component.spec for component in graph.binding.components if component.key != "shadow"]
    commanded = {spec.connect.get(field) for spec in specs for field in spec.writes}
    commanded.update(graph.scenario.procedure.commanded_signals if graph.scenario.procedure else ())
    for placed in graph.binding.faults:
        mode = getattr(placed.fault, "mode", None) if placed.fault.injection_point is InjectionPoint.ACTUATOR else None
        signals = [AxisRows(axis).command.row(mode.name.lower()) for axis in placed.axes] if mode else []
        for signal in (signal for signal in signals if signal not in commanded):
            raise graph.scenario.document.error(
                ("faults", placed.number), f"has the unit of {signal}, and nothing commands that. Change the unit."
            )


def _check_fixed_gains(graph: "RunGraph") -> None:
    """Refuse a gain that would be clamped in every tick, since the policy was trained with another."""
    for part in graph.binding.components:
        for field, gain in part.spec.fixed_outputs.items():
            axis, _, name = part.spec.connect[field].split(".")
            if not 0 <= gain <= (most := graph.rig.axes[axis].greatest_gain(name)):
                problem = f"is {gain:g} for {axis}, whose drive and limits allow from 0 to {most:g}."
                fix = f"Lower it, or if the drive can take it raise the rig's limits.{name}."
                raise graph.scenario.document.error((*part.path, *part.spec.key_of(field)), f"{problem} {fix}")


def _check_robot(graph: "RunGraph") -> None:
    rig, document, parts = graph.rig, graph.scenario.document, graph.parts
    for name, axis in parts.axes.items():
        if axis.shaft and rig.is_in_plant(axis.shaft):
            raise document.error((), f"uses {name}, which can load {axis.shaft} only while that is a real joint.")
        is_left = name not in parts.modes or name in parts.external_axes
        if name in rig.start_positions and is_left and axis.link and not rig.is_in_plant(name):
            fix = "Command that axis too, or leave it out of the pose."
            raise document.error(("start", "pose"), f"has {name}, which this run does not drive, so cannot move. {fix}")
    for name in (name for name in rig.start_positions if name not in parts.axes):
        raise document.error(("start", "pose"), f"has {name}, which the scenario does not use. Leave it out.")
    for name in rig.plant.real if rig.plant and set(rig.joints) & parts.modes.keys() else ():
        if name not in parts.modes:
            raise document.error((), f"must command the real joint {name}, or the plant's load would not reach it.")
    for placed in (placed for placed in graph.binding.faults if placed.fault.limits_torque):
        for name in (name for name in placed.axes if name in loading_axes(rig)):
            problem = (
                f"limits the torque of {name}, whose command includes the plant's load, so the limit would be wrong."
            )
            raise document.error(("faults", placed.number), f"{problem} Limit only a joint that has a load motor.")
    if rig.is_real_robot:
        _check_supplied(graph)


def _check_supplied(graph: "RunGraph") -> None:
    """Refuse to arm a real robot for a scenario that reads a signal of the plant that no sensor measures."""
    scenario, rig = graph.scenario, graph.rig
    readers: list[tuple[KeyPath, Iterable[str]]] = [
        ((*part.path, *part.spec.key_of(field)), [signal])
        for part in graph.binding.components
        for field, signal in part.inputs.items()
    ]
    for key, items in scenario.keys.judged.items():
        readers += [((key, number), names_in(text)) for number, item in enumerate(items) for text in item.expressions]
    readers += [
        (("faults", number, "when"), names_in(one.when)) for number, one in enumerate(scenario.faults) if one.when
    ]
    for path, signals in [*readers, ((), sorted(graph.binding.named_signals))]:
        for signal in (one for one in signals if one.startswith("plant.") and not rig.supplier_of(one)):
            problem = f"reads {signal}, which nothing on the bench {rig.name} measures."
            raise scenario.document.error(path, f"{problem} Add a sensor that `supplies` it.")


def _check_external(graph: "RunGraph") -> None:
    signals = graph.program.signals
    if external := external_of(graph.scenario):
        with graph.scenario.document.locating("policy", "start"):
            if external.start:
                check_action(graph.rig, external.start)
        for axis, signal in external.load.items():
            required = graph.rig.vectors.command_unit(axis, "torque")
            if signal not in signals or dimension_of(signals[signal]) != dimension_of(required):
                torques = [name for name, unit in signals.items() if unit == required]
                fix = suggest(signal, torques)
                raise graph.scenario.document.error(
                    ("policy", "load", axis),
                    f"is {signal}, which is not a {'force' if required == 'N' else 'torque'}. {fix}",
                )


def _check_actions(graph: "RunGraph") -> None:
    for name in graph.binding.modes:
        for key in ("engage", "release") if (brake := graph.rig.axes[name].stop.brake) else ():
            with graph.rig.document.locating("axes", name, "stop", "brake", key):
                check_action(graph.rig, getattr(brake, key))
    for index, fault in enumerate(graph.scenario.faults):
        if isinstance(fault, RigFault):
            with graph.scenario.document.locating("faults", index, "action"):
                check_action(graph.rig, fault.action)
    for index, action in enumerate(graph.scenario.keys.actions):
        with graph.scenario.document.locating("actions", index):
            if action.do == REARM:
                choose_axis(action.axis, graph.binding.modes.keys() - set(graph.parts.external_axes))
            elif action.axis:
                raise ConfigError("goes only with `do: rearm`. Delete it.", "axis")
        if action.do != REARM:
            with graph.scenario.document.locating("actions", index, "do"):
                check_action(graph.rig, action.do)


def _check_links(graph: "RunGraph") -> None:
    rig, document = graph.rig, graph.scenario.document
    for name, axis in graph.parts.axes.items():
        if axis.link and (axis.role == "served" or not rig.links[axis.link].channel):
            wiring.emulator_settings(rig, name)
        if not axis.is_controlled:
            continue
        if name in graph.binding.modes and graph.period_s > (axis.watchdog or math.inf) / 2:
            raise document.error(
                ("rate",),
                f"is too low to feed the {axis.watchdog:g} s watchdog of {name}. "
                f"Make it at least {2 / (axis.watchdog or 1):g} Hz.",
            )
        if not axis.may_stream_feedback and (blocking := graph.poll_blocking_fault(name)):
            raise document.error(("faults", blocking[0].number), describe_blocked_polls(name, blocking[1]))
    for name in rig.links_of(graph.parts.needed_members):
        is_controlled = all(axis.is_controlled for axis in rig.axes_on(name).values())
        max_load = max_link_load(rig, name)
        if is_controlled and (load := link_load(rig, name, graph.parts.axes, graph.period_s)) > max_load:
            raise document.error(
                ("rate",),
                f"would take {load:.0%} of the link {name}, and the limit is {max_load:.0%}. "
                "Lower it or the axes' feedback_rate, or raise the link's bit rate.",
            )


def describe_blocked_polls(axis: str, silence_s: float) -> str:
    """Return the message for a fault that `RunGraph.poll_blocking_fault` found."""
    return (
        f"would hold back the polls of {axis} for up to {silence_s:.3g} s, and it sends no feedback unless polled, "
        "so its limits could not be monitored. Turn on its cyclic feedback, lower the fault level, "
        "or raise limits.readback_age."
    )
