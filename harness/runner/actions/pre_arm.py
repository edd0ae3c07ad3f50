"""Lends a rig's ports to a tool before arming, such as one that flashes a drive. The rig stays locked meanwhile."""

import os
import re
from pathlib import Path

from twinrig.record.writer import RunWriter
from twinrig.runner.actions.command import RunningAction
from twinrig.runner.options import Options
from twinrig.schema.rig import Rig
from twinrig.util.errors import Blocked
from twinrig.util.reason_codes import ReasonCode

LENT_VARIABLE = "TWINRIG_LENT_BEFORE"  # a campaign tells its later tests the run before which it was done
_done: dict[tuple[int, Path, str], str] = {}  # by command and rig: flash memory wears, so a suite does it once


def run_pre_arm_action(rig: Rig, options: Options, writer: RunWriter) -> None:
    """Raises Blocked."""
    if not (name := rig.keys.before_arming):
        return
    action = rig.keys.actions[name]
    if rig.is_substituted or not (action.command or action.scpi):
        writer.event("note", text=f"the action {name} was NOT carried out before arming, since this is no real bench")
        return
    if not options.arm:
        raise Blocked(
            f"not armed: this run would first carry out the rig's action {name}. Give --arm.",
            ReasonCode.ACTION_NOT_ARMED,
        )
    told = {f"PORT_{link}": str(keys.channel) for link, keys in rig.links.items() if keys.channel}
    told |= {f"LABEL_{key}": value for key, value in options.labels.items()}
    environment = {"TWINRIG_" + re.sub(r"\W", "_", key).upper(): value for key, value in told.items()}
    occasion = (options.began_ns, rig.document.path.resolve(), repr((action, environment)))
    if earlier := _done.get(occasion) or os.environ.get(LENT_VARIABLE):
        writer.event("note", text=f"the action {name} was carried out before the run {earlier}")
        return
    running = RunningAction(action, rig.document.path.resolve().parent, environment)
    try:
        worked, output = running.wait()
    except KeyboardInterrupt:
        running.wait()  # a flash that is cut short can leave a drive with no firmware
        raise
    writer.event("action", name=name, axis=None, number=None, time_s=None, ended_s=None, worked=worked, output=output)
    if not worked:
        raise Blocked(f"the action {name} failed before arming: {output}", ReasonCode.PRE_ARM_ACTION_FAILED)
    _done[occasion] = writer.path.name
