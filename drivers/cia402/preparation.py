"""Sets a CiA 402 drive up for a run, while it is disabled."""

from twinrig.drivers.cia402 import encoder
from twinrig.drivers.cia402.keys import Cia402Keys
from twinrig.drivers.cia402.layout import TARGETS
from twinrig.drivers.cia402.objects import (
    COMMANDS,
    MODE_CODE_SUM,
    Id,
    Nmt,
    Obj,
    Word,
)
from twinrig.drivers.cia402.sdo import Aborted, Client
from twinrig.drivers.cia402.settings import Settings
from twinrig.drivers.cia402.wording import describe_mode
from twinrig.loop.procedure import Procedure, Refusal

_FAULT_ON_LOST_CONNECTION, _KEEP_NMT_STATE = 1, 1


def prepare(axis: Cia402Keys, client: Client) -> Procedure[Procedure[None]]:
    """Returns what undoes it."""
    settings = Settings(client)
    yield from client.command(Nmt.PRE_OPERATIONAL)
    try:
        yield from client.write(Obj.CONTROLWORD, 2, Word.DISABLE_VOLTAGE)
        yield from (settings.check_pdos if axis.mapping == "keep" else settings.map_pdos)(axis.layout)
        yield from settings.change(Obj.POSITION_OFFSET, 4, 0)
        yield from _make_targets_neutral(client)
        yield from settings.remember(Obj.MODE, 1)
        for mode in sorted(axis.modes, reverse=True):  # which ends with the neutral one
            yield from _try_mode(client, MODE_CODE_SUM - mode)
        yield from _set_limits(axis, settings)
        yield from _set_communication(axis, settings)
    except Refusal as refusal:
        raise (yield from settings.abandon(refusal)) from None
    yield from client.command(Nmt.START)
    return settings.restore()


def _make_targets_neutral(client: Client) -> Procedure[None]:
    """Also those that no PDO carries, since a drive adds its offsets to whatever it is sent."""
    position = yield from client.read(Obj.POSITION_ACTUAL)
    for key in (*TARGETS.values(), Obj.VELOCITY_OFFSET, Obj.TORQUE_OFFSET):
        try:
            yield from client.write(key, COMMANDS[key], position if key == Obj.TARGET_POSITION else 0)
        except Aborted as abort:
            if not abort.is_absent:
                raise


def _try_mode(client: Client, asked: int) -> Procedure[None]:
    fix = "List the modes that it has under `use_modes`, or give its `eds`."
    try:
        yield from client.write(Obj.MODE, 1, asked)
    except Aborted as abort:
        raise Refusal(f"it has no {describe_mode(asked)} mode: {abort} {fix}") from abort
    actual = (yield from client.read_until(Obj.MODE_DISPLAY, lambda shown: shown & 0xFF == asked)) & 0xFF
    if actual != asked:
        raise Refusal(f"it was asked for {describe_mode(asked)}, but stays in {describe_mode(actual)}. {fix}")


def _set_limits(axis: Cia402Keys, settings: Settings) -> Procedure[None]:
    torque = encoder.torque_limit_counts(axis.limits.torque / axis.gear_ratio, axis.steps["torque_step_nm"])
    fix = "The drive must hold the rig's torque limit: check `limit_by` and `limits.torque`."
    yield from settings.change(axis.limit_key, 2, torque, or_else=fix)
    yield from settings.change(Obj.MAX_SPEED, 4, encoder.speed_limit_rpm(axis.limits.velocity * axis.gear_ratio))


def _set_communication(axis: Cia402Keys, settings: Settings) -> Procedure[None]:
    yield from settings.remember(Obj.CYCLE_TIME, 1)
    yield from settings.remember(Obj.CYCLE_EXPONENT, 1)
    yield from settings.change(Obj.SYNC_ID, 4, Id.SYNC)
    yield from settings.change(Obj.SYNC_OVERFLOW, 1, 0)
    yield from settings.change(Obj.ERROR_BEHAVIOUR, 1, _KEEP_NMT_STATE)
    yield from settings.change(Obj.ON_LOST_CONNECTION, 2, _FAULT_ON_LOST_CONNECTION)
    if axis.watchdog:
        watched = axis.heartbeat_node << 16 | round(1000 * axis.watchdog)
        fix = "That is its watchdog. To do without, delete `watchdog` and give a `watchdog_waiver`."
        yield from settings.change(Obj.WATCHED_HEARTBEAT, 4, watched, or_else=fix)
