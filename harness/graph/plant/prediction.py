"""The prediction of a robot's joints: further instances of the plant, on the commands that were sent."""

import math
from collections.abc import Mapping, Sequence

from twinrig.graph.axis.rows import AxisRows
from twinrig.graph.emulation import twins
from twinrig.graph.plant.wiring import PlantWiring, monitor_plant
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
        label, feedback = f"{name}.{instance}", AxisRows(name).feedback.prefix
        restarts = {"horizon": getattr(rig.twins[name], "horizon", math.inf) if instance == "ahead" else math.inf}
        joint = {field: plant.rows.joint(field, name) for field in ("position", "velocity")}
        for step, motion in (("restart", twins.model_rows(label).wiring(joint)), ("restart_joint", joint)):
            program.add(f"{label}:{step}", prediction.restart, feedback, motion, restarts, phases=Phase.RUNNING)
        twins.follow_mode_gains(program, rig, name, label, axis_modes)
