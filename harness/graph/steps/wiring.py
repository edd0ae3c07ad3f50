"""The wiring of a scenario's `steps`."""

import itertools
import math
from collections.abc import Iterator, Mapping

from twinrig.config.document import suggest
from twinrig.graph.authority.conditions import Conditions
from twinrig.graph.axis.rows import AxisRows, RowGroup
from twinrig.graph.axis.wiring import ISSUED_TIME
from twinrig.graph.control.components import check_mode
from twinrig.graph.steps import sequence, setpoints
from twinrig.loop.axis import SETPOINT, Mode
from twinrig.loop.instance import Memory
from twinrig.loop.jit.structs import names_of
from twinrig.loop.layout import Phase, Row
from twinrig.loop.program import RUN_ROWS, Program
from twinrig.models.policies.waveform import Oscillation
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario
from twinrig.schema.steps import STEP_SIGNALS, Procedure, mode_of_field
from twinrig.sdk.driver import NOT_CARRIED, Driver
from twinrig.sdk.fault import Fault
from twinrig.util.errors import ConfigError

STEP = RowGroup("step.")
_IS_MET = "step:is_met"
_CATCH_UP_FRACTION = 0.2  # of the velocity limit


def check_axes(scenario: Scenario, rig: Rig, commanded: Mapping[str, Mode]) -> None:
    """Raise FileError unless the rig can follow each step. `commanded` are the axes that a world commands."""
    if scenario.procedure and "step" in rig.members:
        raise scenario.document.error(("steps",), f"cannot run on {rig.name}, which has a `step` too. Rename that.")
    for step in scenario.procedure.steps if scenario.procedure else ():
        for name in step.commands:
            with scenario.document.locating(*step.path, "command"):
                if name not in rig.axes:
                    raise ConfigError(f"names {name}, which the rig {rig.name} lacks. {suggest(name, rig.axes)}")
                if name in commanded:
                    raise ConfigError(f"names {name}, which the world commands. Delete one of the two.")
                check_mode(rig, name, step.mode_of(name))


def clamp_warnings(scenario: Scenario, rig: Rig) -> Iterator[str]:
    """Yield a message for each step whose own values exceed a limit of the rig."""
    for step in scenario.procedure.steps if scenario.procedure else ():
        for name, field in itertools.product(step.commands, ("velocity", "torque")):
            setpoint, limit = step.commands[name].get(field), getattr(rig.axes[name].limits, field)
            peaks = [abs(value) for _, value in setpoint.wave.points] if setpoint else []
            if setpoint and max(peaks) + abs(setpoint.wave.parameters["amplitude"]) > limit:
                problem = f"takes the {field} of {name} beyond the rig's limit, so it would be clamped. Lower it."
                yield str(scenario.document.error((*step.path, "command"), problem))


def gain_warnings(scenario: Scenario) -> Iterator[str]:
    """Yield a message for each step in impedance mode that gives a setpoint, but not the gain through which it acts."""
    for step in scenario.procedure.steps if scenario.procedure else ():
        for field, gain in (("position", "kp"), ("velocity", "kd")):
            axes = [name for name, given in step.commands.items() if field in given and gain not in given]
            if axes := [name for name in axes if step.mode_of(name) is Mode.IMPEDANCE]:
                problem = (
                    f"gives {', '.join(axes)} a {field} but no `{gain}`, which is then 0, so the {field} is ignored."
                )
                yield str(scenario.document.error((*step.path, "command"), f"{problem} Add `{gain}`."))


def wire_sequence(program: Program, procedure: Procedure) -> None:
    """Choose the step. This comes first in the tick, so that a fault's window opens together with its step."""
    steps = procedure.steps
    cycle_starts = {loop.first for step in steps for loop in step.loops if loop.depth == 1}
    entries, loops, size = list[float](), list[float](), len(names_of(sequence.StepEntry)) * len(steps)
    for number, step in enumerate(steps):
        entries += [step.length_s, bool(step.until), step.last_start_s, number in cycle_starts]
        entries += [size + len(loops), len(step.loops)]
        loops += [value for loop in step.loops for value in (loop.first, loop.times, loop.depth)]
    writes = {name: program.signal(STEP.row(name), unit) for name, unit in STEP_SIGNALS.items()}
    writes |= {"finished": RUN_ROWS[Row.FINISHED], "is_met": _IS_MET}
    table = [program.values(entries + loops)]
    program.add("step:advance", sequence.advance, "", writes, {"steps": len(steps)}, table, phases=Phase.RUNNING)
    for name in procedure.axes:
        rows, modes = AxisRows(name), [_mode_table(program, procedure, name)]
        reads = STEP.wiring(names_of(sequence.Position)) | rows.wiring(["is_following"]) | {"is_clamped": rows.clamped}
        program.add(
            rows.label("lost"), sequence.count_lost_steps, reads, STEP.prefix, None, modes, phases=Phase.RUNNING
        )
    for name, unit in procedure.units.items():
        values = [step.variables[name].value if name in step.variables else math.nan for step in steps]
        writes, table = {"value": program.signal(STEP.row(name), unit, math.nan)}, [program.values([*values, math.nan])]
        program.add(f"step:variable.{name}", sequence.look_up, STEP.prefix, writes, None, table, phases=Phase.RUNNING)


def wire_fault_window(program: Program, procedure: Procedure, fault: Fault, label: str, active: str) -> None:
    spans, places = procedure.spans[str(fault.during)], [sequence.OUTSIDE] * (len(procedure.steps) + 1)
    for first, last in spans.numbers:
        places[first : last + 1] = [sequence.FIRST] + [sequence.INSIDE] * (last - first)
    window, table = {"start": fault.start, "duration": fault.duration, "depth": spans.depth}, [program.values(places)]
    writes = {"active": active} | STEP.wiring(["faults_cut_short"])
    program.add(label, sequence.open_in_pass, STEP.prefix, writes, window, table, phases=Phase.RUNNING)


def wire_commands(program: Program, rig: Rig, procedure: Procedure) -> None:
    """Set the mode and the setpoints of each axis."""
    for name in procedure.axes:
        rows, modes = AxisRows(name), procedure.modes_of(name)
        writes = {f"is_{mode.name.lower()}": rows.in_mode(mode) for mode in Mode if mode}
        writes |= {"mode": rows.command.mode, "previous_mode": rows.row("previous_mode"), "issued_time": ISSUED_TIME}
        writes |= rows.wiring(("is_following", "has_resumed"))
        reads = STEP.wiring(names_of(sequence.Position)) | {"requested_activity": rows.requested_activity}
        table = [_mode_table(program, procedure, name)]
        program.add(rows.label("mode"), setpoints.select_mode, reads, writes, None, table, phases=Phase.RUNNING)
        reads |= {key: writes[key] for key in ("mode", "previous_mode", "has_resumed")}
        for field in SETPOINT:
            is_motion = field not in ("kp", "kd")
            if rows.command.row(field) in procedure.commanded_signals or (is_motion and len(modes) > 1):
                measured = rows.feedback.row(field) if is_motion else rows.command.row(field)
                program.add(
                    rows.label(f"step.{field}"),
                    setpoints.play_setpoint,
                    reads | {"measured": measured},
                    {"value": rows.command.row(field)},
                    _transfer_rules(rig.axes[name], field, modes),
                    [program.values(_waveform_table(procedure, name, field))],
                    phases=Phase.RUNNING,
                )


def wire_conditions(program: Program, scenario: Scenario, procedure: Procedure, conditions: Conditions) -> None:
    """Evaluate each `until` on this tick's signals."""
    for index, (path, text) in enumerate(procedure.conditions.items()):
        row = f"step:until.{index}"
        with scenario.document.locating(*path, "until"):
            conditions.condition(text, row)
        reads = {"number": STEP.row("number"), "value": row}
        table = [program.values([*(step.path == path for step in procedure.steps), False])]
        program.add(f"{row}.apply", sequence.apply_until, reads, {"is_met": _IS_MET}, None, table, phases=Phase.RUNNING)


def _mode_table(program: Program, procedure: Procedure, axis: str) -> Memory:
    return program.values([*(step.mode_of(axis) for step in procedure.steps), Mode.NONE])


def _transfer_rules(axis: Driver, field: str, modes: list[Mode]) -> dict[str, float]:
    own_mode = Mode.NONE if field in ("kp", "kd") else mode_of_field(field)
    carrying = [mode for mode in modes if 0 < own_mode <= mode and axis.setpoint_fields(mode).get(field) != NOT_CARRIED]
    changes = [pair for pair in itertools.permutations(modes, 2) if axis.keeps_integral(*pair)]
    return {
        "field": own_mode,
        "catch_up_rad_s": _CATCH_UP_FRACTION * axis.limits.velocity,
        "carried_in": sum(1 << mode for mode in carrying),
        "keeps_integral": sum(1 << 8 * before + after for before, after in changes),
    }


def _waveform_table(procedure: Procedure, axis: str, field: str) -> list[float]:
    indices, entries, size = list[float](), list[float](), len(procedure.steps) + 1
    for step in procedure.steps:
        if not (setpoint := step.commands.get(axis, {}).get(field)):
            indices.append(setpoints.UNUSED if axis in step.commands else setpoints.HOLD)
            continue
        wave = setpoint.wave
        indices.append(size + len(entries))
        entries += [*map(wave.parameters.__getitem__, names_of(Oscillation)), *wave.present_weights, wave.centre]
        entries += [setpoint.is_step, len(wave.points), *itertools.chain.from_iterable(wave.points)]
    return [*indices, setpoints.HOLD, *entries]
