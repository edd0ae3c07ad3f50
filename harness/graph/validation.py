"""Refuses what a scenario and a rig each allow, but cannot do together."""

import math
from typing import TYPE_CHECKING

from twinrig.config.document import suggest
from twinrig.config.units import dimension_of
from twinrig.graph.emulation import wiring
from twinrig.graph.external.modes import external_of
from twinrig.graph.faults.wiring import choose_axis
from twinrig.graph.link.wiring import link_load
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import REARM
from twinrig.sdk.fault import RigFault, Stage
from twinrig.sdk.link import MAX_LOAD
from twinrig.util.errors import Problem

if TYPE_CHECKING:
    from twinrig.graph.build import Assembly


def check_assembly(assembly: "Assembly") -> None:
    """Raises FileError."""
    _check_setpoint_faults(assembly)
    _check_external(assembly)
    _check_actions(assembly)
    _check_links(assembly)


def check_action(rig: Rig, name: str) -> None:
    """Raises Problem unless the action would really do something on this form of the rig."""
    if name not in rig.keys.actions:
        raise Problem(f"is {name}, which the rig {rig.name} lacks. {suggest(name, [REARM, *rig.keys.actions])}")
    action = rig.keys.actions[name]
    if rig.stands_in and not action.emulate:
        raise Problem(
            f"is {name}, and with --as no real command is run. Say what it does to an emulator, under the "
            f"rig's actions.{name}.emulate."
        )
    if rig.form == "bench" and not (action.command or action.scpi):
        raise Problem(f"is {name}, which acts only on emulators. Give it a command in the rig {rig.name}.")


def _check_setpoint_faults(assembly: "Assembly") -> None:
    driving = [part.design for part in assembly.test.components if part.key != "shadow"]
    commanded = {design.connect.get(field) for design in driving for field in design.writes}
    for placed in assembly.test.faults:
        mode = getattr(placed.fault, "mode", None) if placed.fault.stage is Stage.ACTUATOR else None
        if mode and (signal := f"{placed.axes[0]}.command.{mode.name.lower()}") not in commanded:
            raise assembly.scenario.document.error(
                ("faults", placed.number), f"acts on {signal}, by its unit, and nothing commands that. Change the unit."
            )


def _check_external(assembly: "Assembly") -> None:
    signals = assembly.program.signals
    if external := external_of(assembly.scenario):
        with assembly.scenario.document.locating("policy", "start"):
            if external.start:
                check_action(assembly.rig, external.start)
        for axis, signal in external.load.items():
            if signal not in signals or dimension_of(signals[signal]) != dimension_of("N*m"):
                torques = [name for name, unit in signals.items() if unit == "N*m"]
                fix = suggest(signal, torques)
                raise assembly.scenario.document.error(
                    ("policy", "load", axis), f"is {signal}, which is no torque. {fix}"
                )


def _check_actions(assembly: "Assembly") -> None:
    for name in assembly.test.modes:
        for key in ("engage", "release") if (brake := assembly.rig.axes[name].stop.brake) else ():
            with assembly.rig.document.locating("axes", name, "stop", "brake", key):
                check_action(assembly.rig, getattr(brake, key))
    for index, fault in enumerate(assembly.scenario.faults):
        if isinstance(fault, RigFault):
            with assembly.scenario.document.locating("faults", index, "action"):
                check_action(assembly.rig, fault.action)
    for index, timed in enumerate(assembly.scenario.keys.actions):
        with assembly.scenario.document.locating("actions", index):
            if timed.do == REARM:
                choose_axis(timed.axis, assembly.test.modes.keys() - set(assembly.parts.left))
            elif timed.axis:
                raise Problem("goes only with `do: rearm`. Delete it.", "axis")
        if timed.do != REARM:
            with assembly.scenario.document.locating("actions", index, "do"):
                check_action(assembly.rig, timed.do)


def _check_links(assembly: "Assembly") -> None:
    rig, document = assembly.rig, assembly.scenario.document
    for name, axis in assembly.parts.axes.items():
        if axis.link and (axis.role == "served" or not rig.links[axis.link].channel):
            wiring.emulator_settings(rig, name)
        if not axis.is_ours_to_stop:
            continue
        if name in assembly.test.modes and assembly.period_s > (axis.watchdog or math.inf) / 2:
            raise document.error(
                ("rate",),
                f"is too low to feed the {axis.watchdog:g} s watchdog of {name}. "
                f"Make it at least {2 / (axis.watchdog or 1):g} Hz.",
            )
        if not axis.may_stream_feedback and (blinding := assembly.blinding_fault(name)):
            raise document.error(("faults", blinding[0].number), describe_blinding(name, blinding[1]))
    for name in rig.links_of(assembly.parts.members):
        is_ours = all(axis.is_ours_to_stop for axis in rig.axes_on(name).values())
        if is_ours and (load := link_load(rig, name, assembly.parts.axes, assembly.period_s)) > MAX_LOAD:
            raise document.error(
                ("rate",),
                f"would take {load:.0%} of the link {name}, and at most {MAX_LOAD:.0%} "
                "fits. Lower it, or the axes' feedback_rate, or raise the link's bit rate.",
            )


def describe_blinding(axis: str, silence_s: float) -> str:
    return (
        f"would hold back the polls of {axis} for up to {silence_s:.3g} s, and it sends no feedback unasked, so its "
        "limits could not be watched. Turn on its cyclic feedback, soften the fault, or raise limits.readback_age."
    )
