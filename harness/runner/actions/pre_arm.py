"""Runs the rig's `before_arming` action, such as a firmware flash, with the rig locked and its ports still closed."""

import os
import re
from pathlib import Path

from twinrig.record.events import ActionDone
from twinrig.record.writer import RunWriter
from twinrig.runner.actions.command import RunningAction
from twinrig.runner.options import Options
from twinrig.schema.rig import Rig
from twinrig.util.errors import Blocked
from twinrig.util.reason_codes import ReasonCode

DONE_VARIABLE = "TWINRIG_PRE_ARM_RUN"  # set by a campaign for its later tests: the run before which it was done
_done: dict[tuple[int, Path, str], str] = {}  # by command and rig: flash memory wears, so a suite does it once


def run_pre_arm_action(rig: Rig, options: Options, writer: RunWriter) -> None:
    """Run the action, if the rig has one and it has not been run yet. Raises Blocked."""
    if not (name := rig.keys.before_arming):
        return
    action = rig.keys.actions[name]
    if rig.is_substituted or not (action.command or action.scpi):
        writer.add_note(f"the action {name} was NOT carried out before arming, since this is not a real bench")
        return
    if not options.arm:
        raise Blocked(
            f"not armed: this run would first carry out the rig's action {name}. Give --arm.",
            ReasonCode.ACTION_NOT_ARMED,
        )
    values = {f"PORT_{link}": str(keys.channel) for link, keys in rig.links.items() if keys.channel}
    values |= {f"LABEL_{key}": value for key, value in options.labels.items()}
    environment = {"TWINRIG_" + re.sub(r"\W", "_", label).upper(): value for label, value in values.items()}
    key = (options.began_ns, rig.document.path.resolve(), repr((action, environment)))
    if earlier := _done.get(key) or os.environ.get(DONE_VARIABLE):
        writer.add_note(f"the action {name} was carried out before the run {earlier}")
        return
    running = RunningAction(action, rig.document.path.resolve().parent, environment)
    try:
        succeeded, output = running.wait()
    except KeyboardInterrupt:
        running.wait()  # a flash that is cut short can leave a drive with no firmware
        raise
    writer.add_event(ActionDone(name=name, time_s=None, succeeded=succeeded, output=output))
    if not succeeded:
        raise Blocked(f"the action {name} failed before arming: {output}", ReasonCode.PRE_ARM_ACTION_FAILED)
    _done[key] = writer.path.name
