"""A rig that the first release locked out is still locked out after an upgrade."""

import os
import shutil

from support.lab import SAMPLES
from twinrig.runner.rig_lock import UnconfirmedStops
from twinrig.schema.rig import load_rig


def test_a_stored_mark_is_found_and_only_its_own_drive_clears_it():
    shutil.copytree(SAMPLES / "state-1", os.environ["TWINRIG_STATE"], dirs_exist_ok=True)
    own, other = (
        UnconfirmedStops(
            load_rig("emulated-odrive-socketcan", overrides=["links.can0.channel=sample0", *more]), ["can0"]
        )
        for more in ([], ["axes.wheel.node=9"])
    )
    other.clear("wheel")
    assert other.reason() == own.reason() == "a run's stop was not confirmed, for wheel (odrive 3)"
    own.clear("wheel")
    assert own.reason() is None
