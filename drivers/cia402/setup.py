"""Sets a CiA 402 drive up for a run, while it is disabled.

Changes a drive's settings and PDO map for a run, and puts them back from the journal.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from twinrig.drivers.cia402 import encoder, parameters
from twinrig.drivers.cia402.config import NO_WATCHDOG_FIX, Cia402Config
from twinrig.drivers.cia402.description import parse_key
from twinrig.drivers.cia402.layout import (
    ESSENTIAL,
    PDO_NAMES,
    TARGETS,
    Pdo,
    describe_entries,
    mapping_key,
    settings_key,
)
from twinrig.drivers.cia402.messages import describe_mode, describe_object
from twinrig.drivers.cia402.objects import (
    COMMANDS,
    EVERY_SYNC,
    MODE_CODE_SUM,
    PDO_ID_MASK,
    PDO_OFF,
    Abort,
    Id,
    Nmt,
    Obj,
    Word,
)
from twinrig.drivers.cia402.sdo import Aborted, Client
from twinrig.loop.procedure import DeviceError, Procedure, Remember
from twinrig.sdk.link import Finding

_NO_REMOTE_REQUESTS = 1 << 30

_FAULT_ON_LOST_CONNECTION, _KEEP_NMT_STATE, _QUICK_STOP_AND_HOLD = 1, 1, 6
_MOST_WATCHED = 127
_NO_LIMIT_FIX = "The drive must hold the rig's torque limit: check `limit_by` and `limits.torque`."


@dataclass(frozen=True)
class _Mapped:
    identifier: int
    transmission: int
    entries: tuple[int, ...]


def _key_and_size(name: str) -> tuple[int, int] | None:
    number, _, bits = name.partition("/")
    return (key, int(bits) // 8) if bits.isdecimal() and (key := parse_key(number)) else None


class Settings:
    def __init__(self, client: Client) -> None:
        self._client = client

    def remember(self, key: int, size: int, *written: int) -> Procedure[int | None]:
        """For an object that something else will change. None if the drive lacks it."""
        found = yield from self._client.read_if_present(key)
        if found is None:
            return None
        value = int.from_bytes(found[:size], "little")
        yield Remember(f"0x{key >> 8:04X}:{key & 0xFF}/{8 * size}", str(value), tuple(map(str, written)))
        return value

    def change(self, key: int, size: int, value: int, *, or_else: str | None = None) -> Procedure[None]:
        """With `or_else`, the fix for a drive that will not have it. Without, one that lacks it is left as it is."""
        found = yield from self.remember(key, size, value)
        if found is None and or_else:
            raise DeviceError(f"it has no {describe_object(key)}. {or_else}")
        try:
            if found is not None:
                yield from self._client.write(key, size, value)
        except Aborted as abort:
            if found != value and (or_else or abort.code != Abort.READ_ONLY):
                raise DeviceError(f"{abort} {or_else or 'Check its manual for that object.'}") from abort

    def map_pdos(self, pdos: Sequence[Pdo]) -> Procedure[None]:
        """The other TPDOs are turned off, so that they do not fill the link."""
        wanted = {pdo.name: pdo for pdo in pdos}
        try:
            for name in PDO_NAMES:
                if name in wanted:
                    yield from self._map(wanted[name])
                elif name.startswith("t") and (identifier := (yield from self.remember(settings_key(name, 1), 4))):
                    yield from self._put_back(settings_key(name, 1), 4, identifier | PDO_OFF)
        except Aborted as abort:
            fix = "Give its `eds`, or list a map that it accepts under `pdos`, or use `mapping: keep`."
            raise DeviceError(f"its {name.upper()} cannot be mapped: {abort} {fix}") from abort

    def check_pdos(self, pdos: Sequence[Pdo]) -> Procedure[None]:
        """That the map which is to be kept is the one that the rig describes."""
        fix = "Correct `pdos` or the DCF, or the drive's map."
        on_sync: set[int] = set()
        for pdo in pdos:
            found = yield from self._read(pdo.name)
            if found.entries != pdo.entries:
                actual, described = describe_entries(found.entries), describe_entries(pdo.entries)
                raise DeviceError(f"its {pdo.name.upper()} holds {actual}, but the rig says {described}. {fix}")
            if found.identifier & (PDO_OFF | PDO_ID_MASK) != pdo.can_id:
                actual = "is off" if found.identifier & PDO_OFF else f"has the id {found.identifier & PDO_ID_MASK:#x}"
                raise DeviceError(f"its {pdo.name.upper()} {actual}, but the rig expects it on {pdo.can_id:#x}. {fix}")
            on_sync.update(pdo.keys if found.transmission == EVERY_SYNC else ())
        for key in ESSENTIAL:
            if key not in on_sync:
                raise DeviceError(f"it does not send {describe_object(key)} at every SYNC. Give that TPDO the type 1.")

    def read(self, name: str) -> Procedure[str | None]:
        """Returns None if the name is not that of an object that was remembered here."""
        if not (place := _key_and_size(name)):
            return None
        return str((yield from self._client.read(place[0])) % (1 << 8 * place[1]))

    def restore(self, name: str, value: str) -> Procedure[bool]:
        """Returns False if the name is not one that was remembered here."""
        if name in PDO_NAMES:
            identifier, transmission, *entries = map(int, value.split())
            yield from self._write(name, _Mapped(identifier, transmission, tuple(entries)))
        elif place := _key_and_size(name):
            yield from self._put_back(*place, int(value))
        else:
            return False
        return True

    def _put_back(self, key: int, size: int, value: int) -> Procedure[None]:
        if (yield from self._client.read(key)) % (1 << 8 * size) != value:
            yield from self._client.write(key, size, value)

    def _map(self, pdo: Pdo) -> Procedure[None]:
        found = yield from self._read(pdo.name)
        yield Remember(pdo.name, " ".join(map(str, (found.identifier, found.transmission, *found.entries))))
        identifier = found.identifier & _NO_REMOTE_REQUESTS | pdo.can_id
        yield from self._write(pdo.name, _Mapped(identifier, EVERY_SYNC, pdo.entries), found)

    def _read(self, name: str) -> Procedure[_Mapped]:
        read = self._client.read
        found = _Mapped((yield from read(settings_key(name, 1))), (yield from read(settings_key(name, 2))), ())
        for number in range((yield from read(mapping_key(name, 0))) & 0xFF):
            found = replace(found, entries=(*found.entries, (yield from read(mapping_key(name, number + 1)))))
        return found

    def _write(self, name: str, wanted: _Mapped, found: _Mapped | None = None) -> Procedure[None]:
        """In the order that CiA 301 demands: off, type, no entries, entries, their number, on."""
        found = found or (yield from self._read(name))
        if found == wanted:
            return
        write = self._client.write
        yield from write(settings_key(name, 1), 4, found.identifier | PDO_OFF)
        yield from write(settings_key(name, 2), 1, wanted.transmission)
        if found.entries != wanted.entries:
            yield from write(mapping_key(name, 0), 1, 0)
            for number, entry in enumerate(wanted.entries, 1):
                yield from write(mapping_key(name, number), 4, entry)
            yield from write(mapping_key(name, 0), 1, len(wanted.entries))
        yield from write(settings_key(name, 1), 4, wanted.identifier)


def prepare(axis: Cia402Config, client: Client) -> Procedure[None]:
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


def check_settings(axis: Cia402Config, client: Client) -> Procedure[list[Finding]]:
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


def _make_targets_neutral(axis: Cia402Config, client: Client) -> Procedure[None]:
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
        raise DeviceError(f"it has no {describe_mode(asked)} mode: {abort} {fix}") from abort
    actual = (yield from client.read_until(Obj.MODE_DISPLAY, lambda shown: shown & 0xFF == asked)) & 0xFF
    if actual != asked:
        raise DeviceError(f"it was asked for {describe_mode(asked)}, but stays in {describe_mode(actual)}. {fix}")


def _limits_of(axis: Cia402Config) -> dict[Obj, int]:
    return {
        axis.limit_key: encoder.torque_limit_counts(axis.limits.torque / axis.gear_ratio, axis.steps["torque_step_nm"]),
        Obj.MAX_SPEED: encoder.speed_limit_rpm(axis.limits.velocity * axis.gear_ratio),
    }


def _set_limits(axis: Cia402Config, settings: Settings) -> Procedure[None]:
    limits = _limits_of(axis)
    yield from settings.change(axis.limit_key, 2, limits[axis.limit_key], or_else=_NO_LIMIT_FIX)
    yield from settings.change(Obj.MAX_SPEED, 4, limits[Obj.MAX_SPEED])
    if axis.stop.has_load:
        fix = "A quick stop must hold the load if the host's process dies. Delete `stop.brake` and `stop.park`."
        yield from settings.change(Obj.QUICK_STOP_OPTION, 2, _QUICK_STOP_AND_HOLD, or_else=fix)


def _heartbeat_entry(axis: Cia402Config, client: Client) -> Procedure[int]:
    """The entry that watches our node already, since a drive refuses a second; or else a free one, or the first."""
    count = int.from_bytes((yield from client.read_if_present(Obj.WATCHED_HEARTBEATS)) or b"", "little")
    free = []
    for key in range(Obj.WATCHED_HEARTBEAT, Obj.WATCHED_HEARTBEAT + min(count, _MOST_WATCHED)):
        entry = int.from_bytes((yield from client.read_if_present(key)) or b"", "little")
        if entry >> 16 & 0x7F == axis.heartbeat_node:
            return key
        free += [] if entry & 0xFFFF else [key]
    return min(free, default=Obj.WATCHED_HEARTBEAT)


def _set_communication(axis: Cia402Config, settings: Settings) -> Procedure[None]:
    yield from settings.remember(Obj.CYCLE_TIME, 1)
    yield from settings.remember(Obj.CYCLE_EXPONENT, 1)
    yield from settings.change(Obj.SYNC_ID, 4, Id.SYNC)
    yield from settings.change(Obj.SYNC_OVERFLOW, 1, 0)
    yield from settings.change(Obj.ERROR_BEHAVIOUR, 1, _KEEP_NMT_STATE)
    yield from settings.change(Obj.ON_LOST_CONNECTION, 2, _FAULT_ON_LOST_CONNECTION)
    yield from settings.change(Obj.SYNC_PERIOD, 4, 0)  # or the pauses in SYNC while arming would be a fault
