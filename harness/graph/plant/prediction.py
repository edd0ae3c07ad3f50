"""The prediction of a robot's joints: further instances of the plant, on the commands that were sent."""

import math
from collections.abc import Mapping, Sequence

from twinrig.graph.axis.rows import AxisRows
from twinrig.graph.emulation import twins
from twinrig.graph.plant.wiring import PlantRows, PlantWiring, monitor_plant
from twinrig.loop.axis import SENT, Mode
from twinrig.loop.layout import Phase
from twinrig.loop.program import Program
from twinrig.models.plants import prediction
from twinrig.schema.rig import Rig

INSTANCES = ("twin", "ahead")


def wire_prediction(program: Program, rig: Rig, instance: str, modes: Mapping[str, Sequence[Mode]]) -> None:
    """Add the signals `AXIS.twin.*` or `AXIS.ahead.*` of the commanded joints. The other joints are limp."""
    plant = PlantWiring(program, rig, list(modes), f"plant.{instance}", Phase.RUNNING)
    for name, axis_modes in modes.items():
        label, rows = f"{name}.{instance}", AxisRows(name)
        twins.record_outputs(program, rig, name, label)
        watchdog_s, gains = rig.axes[name].watchdog or math.inf, twins.drive_gains(rig, name, max(axis_modes))
        delayed = twins.wire_delay(program, rig, name, label, rows.sent.wiring(SENT), watchdog_s, None, Phase.RUNNING)
        plant.drive(name, twins.actuator_of(rig, name, label, delayed, gains))
    plant.close()
    monitor_plant(program, plant.rows)
    for name, axis_modes in modes.items():
        label = f"{name}.{instance}"
        horizon_s = getattr(rig.twins[name], "horizon", math.inf) if instance == "ahead" else math.inf
        wire_joint_restart(program, plant.rows, name, label, "restart", horizon_s)
        twins.follow_mode_gains(program, rig, name, label, axis_modes)


def wire_joint_restart(program: Program, rows: PlantRows, axis: str, label: str, step: str, restart_s: float) -> None:
    """Add the steps that reset an actuator and its joint to the axis's feedback."""
    twins.wire_restart(program, axis, label, step, restart_s)
    joint, feedback = {field: rows.joint(field, axis) for field in ("position", "velocity")}, AxisRows(axis).feedback
    program.add(
        f"{label}:{step}_joint",
        prediction.restart,
        feedback.prefix,
        joint,
        {"horizon": restart_s},
        phases=Phase.RUNNING,
    )
