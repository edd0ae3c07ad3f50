"""Sets a CiA 402 drive up for a run, while it is disabled."""

from twinrig.drivers.cia402 import encoder, parameters
from twinrig.drivers.cia402.keys import NO_WATCHDOG_FIX, Cia402Keys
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
from twinrig.drivers.cia402.wording import describe_mode, describe_object
from twinrig.files.link import Finding
from twinrig.loop.procedure import Procedure, Refusal

_FAULT_ON_LOST_CONNECTION, _KEEP_NMT_STATE, _QUICK_STOP_AND_HOLD = 1, 1, 6
_MOST_WATCHED = 127
_NO_LIMIT_FIX = "The drive must hold the rig's torque limit: check `limit_by` and `limits.torque`."


def prepare(axis: Cia402Keys, client: Client) -> Procedure[None]:
    settings = Settings(client)
    yield from client.command(Nmt.PRE_OPERATIONAL)
    yield from client.write(Obj.CONTROLWORD, 2, Word.DISABLE_VOLTAGE)
    yield from (settings.check_pdos if axis.mapping == "keep" else settings.map_pdos)(axis.layout)
    yield from settings.change(Obj.POSITION_OFFSET, 4, 0)
    yield from _make_targets_neutral(axis, client)
    yield from settings.remember(Obj.MODE, 1)
    for mode in sorted(axis.modes, reverse=True):  # which ends with the neutral one
        yield from _try_mode(client, MODE_CODE_SUM - mode)
    yield from _set_limits(axis, settings)
    yield from _set_communication(axis, settings)
    if axis.watchdog:
        watched = axis.heartbeat_node << 16 | round(1000 * axis.watchdog)
        yield from settings.change((yield from _heartbeat_entry(axis, client)), 4, watched, or_else=NO_WATCHDOG_FIX)
    yield from client.command(Nmt.START)


def check_settings(axis: Cia402Keys, client: Client) -> Procedure[list[Finding]]:
    configured = {parameters.Parameter.named(name, axis.entries).key: value for name, value in axis.configure.items()}
    findings = []
    for key, needed in _limits_of(axis).items():
        content = yield from client.read_if_present(key)
        own = int(configured[key], 0) if key in configured else int.from_bytes(content or b"", "little")
        if content is None and key != Obj.MAX_SPEED:
            findings.append(Finding("problem", "torque limit", f"it has no {describe_object(key)}", _NO_LIMIT_FIX))
        elif 0 < own < needed or (own == 0 and key != Obj.MAX_SPEED):  # a speed limit of 0 usually means none
            found = f"its own {describe_object(key)} is {own}, and the rig's limits need {needed}"
            findings.append(
                Finding("problem", "limits", found, "Lower the rig's, or raise it in the drive or under `configure:`.")
            )
    if axis.watchdog and (yield from client.read_if_present(Obj.WATCHED_HEARTBEAT)) is None:
        findings.append(
            Finding("problem", "watchdog", f"it has no {describe_object(Obj.WATCHED_HEARTBEAT)}", NO_WATCHDOG_FIX)
        )
    return findings or [Finding("ok", "settings", "its limits and its heartbeat consumer suit the rig")]


def _make_targets_neutral(axis: Cia402Keys, client: Client) -> Procedure[None]:
    """Also those that no PDO carries, since a drive adds its offsets to whatever it is sent."""
    position = yield from client.read(Obj.POSITION_ACTUAL)
    for key in (*TARGETS.values(), Obj.VELOCITY_OFFSET, Obj.TORQUE_OFFSET):
        size = entry.size if (entry := (axis.entries or {}).get(key)) else 0
        try:
            yield from client.write(key, size or COMMANDS[key], position if key == Obj.TARGET_POSITION else 0)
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


def _limits_of(axis: Cia402Keys) -> dict[Obj, int]:
    return {
        axis.limit_key: encoder.torque_limit_counts(axis.limits.torque / axis.gear_ratio, axis.steps["torque_step_nm"]),
        Obj.MAX_SPEED: encoder.speed_limit_rpm(axis.limits.velocity * axis.gear_ratio),
    }


def _set_limits(axis: Cia402Keys, settings: Settings) -> Procedure[None]:
    limits = _limits_of(axis)
    yield from settings.change(axis.limit_key, 2, limits[axis.limit_key], or_else=_NO_LIMIT_FIX)
    yield from settings.change(Obj.MAX_SPEED, 4, limits[Obj.MAX_SPEED])
    if axis.stop.has_load:
        fix = "A quick stop must hold the load if the host's process dies. Delete `stop.brake` and `stop.park`."
        yield from settings.change(Obj.QUICK_STOP_OPTION, 2, _QUICK_STOP_AND_HOLD, or_else=fix)


def _heartbeat_entry(axis: Cia402Keys, client: Client) -> Procedure[int]:
    """The entry that watches our node already, since a drive refuses a second; or else a free one, or the first."""
    count = int.from_bytes((yield from client.read_if_present(Obj.WATCHED_HEARTBEATS)) or b"", "little")
    free = []
    for key in range(Obj.WATCHED_HEARTBEAT, Obj.WATCHED_HEARTBEAT + min(count, _MOST_WATCHED)):
        entry = int.from_bytes((yield from client.read_if_present(key)) or b"", "little")
        if entry >> 16 & 0x7F == axis.heartbeat_node:
            return key
        free += [] if entry & 0xFFFF else [key]
    return min(free, default=Obj.WATCHED_HEARTBEAT)


def _set_communication(axis: Cia402Keys, settings: Settings) -> Procedure[None]:
    yield from settings.remember(Obj.CYCLE_TIME, 1)
    yield from settings.remember(Obj.CYCLE_EXPONENT, 1)
    yield from settings.change(Obj.SYNC_ID, 4, Id.SYNC)
    yield from settings.change(Obj.SYNC_OVERFLOW, 1, 0)
    yield from settings.change(Obj.ERROR_BEHAVIOUR, 1, _KEEP_NMT_STATE)
    yield from settings.change(Obj.ON_LOST_CONNECTION, 2, _FAULT_ON_LOST_CONNECTION)
    yield from settings.change(Obj.SYNC_PERIOD, 4, 0)  # or the pauses in SYNC while arming would be a fault
