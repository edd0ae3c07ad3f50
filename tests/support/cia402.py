"""Reads the SDO transfers of a CiA 402 run, and runs a procedure during one."""

from support.lab import frames_with_id
from twinrig.drivers.cia402.objects import Obj


def sdo_downloads(run, node=1):
    """Return each SDO download as (object key, value)."""
    requests = [frame["data"] for frame in frames_with_id(run, 0x600 + node) if frame["data"][0] & 0xE0 == 0x20]
    return [(d[2] << 16 | d[1] << 8 | d[3], int.from_bytes(d[4:], "little")) for d in requests]


def first_uploads(run):
    """Return the first value that was read from each object."""
    replies = [frame["data"] for frame in reversed(frames_with_id(run, 0x581)) if frame["data"][0] & 0xE2 == 0x42]
    return {d[2] << 16 | d[1] << 8 | d[3]: int.from_bytes(d[4:], "little") for d in replies}


def run_procedure(live, procedure, axis="wheel"):
    task = live.session.executor.procedures.add(procedure, axis)
    while not task.done:
        live.session.executor.step()
    return task


def assert_restored(run):
    """Assert that every written setting ends at its original value, and return those settings."""
    before, after = first_uploads(run), dict(sdo_downloads(run))
    transient = {Obj.CONTROLWORD, Obj.TARGET_TORQUE, Obj.TARGET_VELOCITY, Obj.TARGET_POSITION}
    transient |= {Obj.TORQUE_OFFSET, Obj.VELOCITY_OFFSET, Obj.VL_TARGET_VELOCITY}
    unused_entries = {key for key in after if 0x1600 <= key >> 8 < 0x1C00 and key not in before}
    settings = {key: value for key, value in after.items() if key not in transient | unused_entries}
    assert settings == {key: before[key] for key in settings}
    return settings
