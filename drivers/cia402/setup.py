"""Configuration of a disabled CiA 402 drive for a run: its PDO map, modes, limits and heartbeat consumer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from twinrig.drivers.cia402 import encoder, parameters
from twinrig.drivers.cia402.config import NO_WATCHDOG_FIX, Cia402Config
from twinrig.drivers.cia402.description import parse_key
from twinrig.drivers.cia402.objects import (
    COMMANDS,
    EVERY_SYNC,
    MODE_CODE_SUM,
    PDO_ID_MASK,
    PDO_INVALID,
    AbortCode,
    CobId,
    Controlword,
    Nmt,
    NodeState,
    Obj,
    describe_mode,
    describe_object,
)
from twinrig.drivers.cia402.pdo import (
    ESSENTIAL,
    PDO_NAMES,
    TARGETS,
    Pdo,
    communication_key,
    describe_entries,
    mapping_key,
)
from twinrig.drivers.cia402.sdo import SdoAbortError, SdoClient
from twinrig.sdk import DeviceError, Finding, Message, Procedure, Remember, Send

_NO_REMOTE_REQUESTS = 1 << 30

_FAULT_ON_LOST_CONNECTION, _KEEP_NMT_STATE, _QUICK_STOP_AND_HOLD = 1, 1, 6
_MAX_CONSUMER_ENTRIES = 127
_NO_LIMIT_FIX = "The drive must enforce the rig's torque limit: check `limit_by` and `limits.torque`."


@dataclass(frozen=True)
class _PdoParameters:
    cob_id: int
    transmission_type: int
    entries: tuple[int, ...]


def _key_and_size(name: str) -> tuple[int, int] | None:
    """Parse a journal name such as `0x6072:0/16` as an object key and a size in bytes."""
    number, _, bits = name.partition("/")
    return (key, int(bits) // 8) if bits.isdecimal() and (key := parse_key(number)) else None


class Settings:
    """Journalled changes to a drive's objects and PDO map, and their restoration."""

    def __init__(self, client: SdoClient) -> None:
        self._client = client

    def remember(self, key: int, size: int, *written: int) -> Procedure[int | None]:
        """Journal an object's current value and return it, or return None if the drive lacks the object."""
        current = yield from self._client.read_if_present(key)
        if current is None:
            return None
        value = int.from_bytes(current[:size], "little")
        yield Remember(f"0x{key >> 8:04X}:{key & 0xFF}/{8 * size}", str(value), tuple(map(str, written)))
        return value

    def change(self, key: int, size: int, value: int, *, fix: str | None = None) -> Procedure[None]:
        """Journal an object's value, and write a new one.

        Giving `fix` makes the change mandatory, and is the advice shown if it fails. Otherwise an object that is absent
        or read-only is skipped.
        """
        current = yield from self.remember(key, size, value)
        if current is None and fix:
            raise DeviceError(f"the drive has no {describe_object(key)}. {fix}")
        try:
            if current is not None:
                yield from self._client.write(key, size, value)
        except SdoAbortError as abort:
            if current != value and (fix or abort.code != AbortCode.READ_ONLY):
                raise DeviceError(f"{abort} {fix or 'Look that object up in the manual.'}") from abort

    def map_pdos(self, pdos: Sequence[Pdo]) -> Procedure[None]:
        """Write the PDO map, and disable the other TPDOs so that they do not load the bus."""
        by_name = {pdo.name: pdo for pdo in pdos}
        try:
            for name in PDO_NAMES:
                if name in by_name:
                    yield from self._map(by_name[name])
                elif name.startswith("t") and (cob_id := (yield from self.remember(communication_key(name, 1), 4))):
                    yield from self._write_if_changed(communication_key(name, 1), 4, cob_id | PDO_INVALID)
        except SdoAbortError as abort:
            fix = "Give the drive's `eds`, or list a map that it accepts under `pdos`, or use `mapping: keep`."
            raise DeviceError(f"{name.upper()} cannot be mapped: {abort} {fix}") from abort

    def check_pdos(self, pdos: Sequence[Pdo]) -> Procedure[None]:
        """Verify that the drive's existing map is the one that the rig describes."""
        fix = "Correct `pdos` or the DCF, or the drive's map."
        on_sync: set[int] = set()
        for pdo in pdos:
            current = yield from self._read(pdo.name)
            if current.entries != pdo.entries:
                actual, described = describe_entries(current.entries), describe_entries(pdo.entries)
                raise DeviceError(f"{pdo.name.upper()} maps {actual}, but the rig says {described}. {fix}")
            if current.cob_id & (PDO_INVALID | PDO_ID_MASK) != pdo.can_id:
                actual = (
                    "is disabled"
                    if current.cob_id & PDO_INVALID
                    else f"has the COB-ID {current.cob_id & PDO_ID_MASK:#x}"
                )
                raise DeviceError(f"{pdo.name.upper()} {actual}, but the rig expects it on {pdo.can_id:#x}. {fix}")
            on_sync.update(pdo.keys if current.transmission_type == EVERY_SYNC else ())
        for key in ESSENTIAL:
            if key not in on_sync:
                raise DeviceError(
                    f"{describe_object(key)} is not sent on every SYNC. Set its TPDO's transmission type to 1."
                )

    def read(self, name: str) -> Procedure[str | None]:
        """Read a journalled object, or return None if `remember` did not produce the name."""
        if not (key_and_size := _key_and_size(name)):
            return None
        return str((yield from self._client.read(key_and_size[0])) % (1 << 8 * key_and_size[1]))

    def restore(self, name: str, value: str) -> Procedure[bool]:
        """Restore a journalled object or PDO. Return False if this class did not produce the name."""
        if name in PDO_NAMES:
            cob_id, transmission_type, *entries = map(int, value.split())
            yield from self._write(name, _PdoParameters(cob_id, transmission_type, tuple(entries)))
        elif key_and_size := _key_and_size(name):
            yield from self._write_if_changed(*key_and_size, int(value))
        else:
            return False
        return True

    def _write_if_changed(self, key: int, size: int, value: int) -> Procedure[None]:
        if (yield from self._client.read(key)) % (1 << 8 * size) != value:
            yield from self._client.write(key, size, value)

    def _map(self, pdo: Pdo) -> Procedure[None]:
        current = yield from self._read(pdo.name)
        yield Remember(pdo.name, " ".join(map(str, (current.cob_id, current.transmission_type, *current.entries))))
        cob_id = current.cob_id & _NO_REMOTE_REQUESTS | pdo.can_id
        yield from self._write(pdo.name, _PdoParameters(cob_id, EVERY_SYNC, pdo.entries), current)

    def _read(self, name: str) -> Procedure[_PdoParameters]:
        read = self._client.read
        current = _PdoParameters(
            (yield from read(communication_key(name, 1))), (yield from read(communication_key(name, 2))), ()
        )
        for number in range((yield from read(mapping_key(name, 0))) & 0xFF):
            current = replace(current, entries=(*current.entries, (yield from read(mapping_key(name, number + 1)))))
        return current

    def _write(self, name: str, target: _PdoParameters, current: _PdoParameters | None = None) -> Procedure[None]:
        """Write a PDO's parameters in the order that CiA 301 requires.

        Disable the PDO, set its transmission type, clear the entry count, write the entries, set the count, and enable
        it.
        """
        current = current or (yield from self._read(name))
        if current == target:
            return
        write = self._client.write
        yield from write(communication_key(name, 1), 4, current.cob_id | PDO_INVALID)
        yield from write(communication_key(name, 2), 1, target.transmission_type)
        if current.entries != target.entries:
            yield from write(mapping_key(name, 0), 1, 0)
            for number, entry in enumerate(target.entries, 1):
                yield from write(mapping_key(name, number), 4, entry)
            yield from write(mapping_key(name, 0), 1, len(target.entries))
        yield from write(communication_key(name, 1), 4, target.cob_id)


def prepare(axis: Cia402Config, client: SdoClient) -> Procedure[None]:
    """Configure the drive for a run, and start the node."""
    settings = Settings(client)
    yield from client.command(Nmt.PRE_OPERATIONAL)
    yield from client.write(Obj.CONTROLWORD, 2, Controlword.DISABLE_VOLTAGE)
    yield from (settings.check_pdos if axis.mapping == "keep" else settings.map_pdos)(axis.layout)
    yield from settings.change(Obj.POSITION_OFFSET, 4, 0)
    yield from _make_targets_neutral(axis, client)
    yield from settings.remember(Obj.MODE, 1)
    for mode in sorted(axis.modes, reverse=True):  # the neutral mode comes last
        yield from _verify_mode(client, MODE_CODE_SUM - mode)
    yield from _set_limits(axis, settings)
    yield from _set_communication(axis, settings)
    if axis.watchdog:
        consumer_entry = axis.heartbeat_node << 16 | round(1000 * axis.watchdog)
        yield from settings.change((yield from _heartbeat_entry(axis, client)), 4, consumer_entry, fix=NO_WATCHDOG_FIX)
        # Monitoring starts with the next heartbeat, which must not come after the drive is enabled.
        yield Send(Message(CobId.HEARTBEAT + axis.heartbeat_node, bytes([NodeState.OPERATIONAL])))
    yield from client.command(Nmt.START)


def check_settings(axis: Cia402Config, client: SdoClient) -> Procedure[list[Finding]]:
    """Check that the drive's limits and heartbeat consumer suit the rig."""
    configured = {parameters.Parameter.named(name, axis.entries).key: value for name, value in axis.configure.items()}
    findings = []
    for key, required in _limits_of(axis).items():
        content = yield from client.read_if_present(key)
        actual = int(configured[key], 0) if key in configured else int.from_bytes(content or b"", "little")
        if content is None and key != Obj.MAX_SPEED:
            findings.append(
                Finding("problem", "torque limit", f"the drive has no {describe_object(key)}", _NO_LIMIT_FIX)
            )
        elif 0 < actual < required or (actual == 0 and key != Obj.MAX_SPEED):  # a speed limit of 0 usually means none
            found = f"the drive's {describe_object(key)} is {actual}, but the rig's limits need {required}"
            fix = "Lower the rig's limit, or raise the drive's limit in the drive or under `configure:`."
            findings.append(Finding("problem", "limits", found, fix))
    if axis.watchdog and (yield from client.read_if_present(Obj.CONSUMER_HEARTBEAT_TIME)) is None:
        findings.append(
            Finding(
                "problem",
                "watchdog",
                f"the drive has no {describe_object(Obj.CONSUMER_HEARTBEAT_TIME)}",
                NO_WATCHDOG_FIX,
            )
        )
    return findings or [Finding("ok", "settings", "the drive's limits and heartbeat consumer suit the rig")]


def _make_targets_neutral(axis: Cia402Config, client: SdoClient) -> Procedure[None]:
    """Set every target and offset to a neutral value. A drive applies even the offsets that no PDO carries."""
    position = yield from client.read(Obj.POSITION_ACTUAL)
    for key in (*TARGETS.values(), Obj.VELOCITY_OFFSET, Obj.TORQUE_OFFSET):
        size = entry.size if (entry := (axis.entries or {}).get(key)) else 0
        try:
            yield from client.write(key, size or COMMANDS[key], position if key == Obj.TARGET_POSITION else 0)
        except SdoAbortError as abort:
            if not abort.is_absent:
                raise


def _verify_mode(client: SdoClient, requested: int) -> Procedure[None]:
    """Select a mode of operation, and verify that the drive enters it."""
    fix = "List the supported modes under `use_modes`, or give the drive's `eds`."
    try:
        yield from client.write(Obj.MODE, 1, requested)
    except SdoAbortError as abort:
        raise DeviceError(f"the drive has no {describe_mode(requested)} mode: {abort} {fix}") from abort
    actual = (yield from client.read_until(Obj.MODE_DISPLAY, lambda display: display & 0xFF == requested)) & 0xFF
    if actual != requested:
        raise DeviceError(
            f"{describe_mode(requested)} was requested, but the drive stays in {describe_mode(actual)}. {fix}"
        )


def _limits_of(axis: Cia402Config) -> dict[Obj, int]:
    return {
        axis.limit_key: encoder.torque_limit_counts(axis.limits.torque / axis.gear_ratio, axis.steps["torque_step_nm"]),
        Obj.MAX_SPEED: encoder.speed_limit_rpm(axis.limits.velocity * axis.gear_ratio),
    }


def _set_limits(axis: Cia402Config, settings: Settings) -> Procedure[None]:
    limits = _limits_of(axis)
    yield from settings.change(axis.limit_key, 2, limits[axis.limit_key], fix=_NO_LIMIT_FIX)
    yield from settings.change(Obj.MAX_SPEED, 4, limits[Obj.MAX_SPEED])
    if axis.stop.has_load:
        fix = "A quick stop must hold the load if the host process dies. Delete `stop.brake` and `stop.park`."
        yield from settings.change(Obj.QUICK_STOP_OPTION, 2, _QUICK_STOP_AND_HOLD, fix=fix)


def _heartbeat_entry(axis: Cia402Config, client: SdoClient) -> Procedure[int]:
    """Choose the entry of 0x1016 to use.

    An entry that already monitors our node id comes first, since a drive rejects a duplicate. Next is a free entry, and
    then the first.
    """
    count = int.from_bytes((yield from client.read_if_present(Obj.CONSUMER_HEARTBEAT_COUNT)) or b"", "little")
    free = []
    for key in range(Obj.CONSUMER_HEARTBEAT_TIME, Obj.CONSUMER_HEARTBEAT_TIME + min(count, _MAX_CONSUMER_ENTRIES)):
        entry = int.from_bytes((yield from client.read_if_present(key)) or b"", "little")
        if entry >> 16 & 0x7F == axis.heartbeat_node:
            return key
        free += [] if entry & 0xFFFF else [key]
    return min(free, default=Obj.CONSUMER_HEARTBEAT_TIME)


def _set_communication(axis: Cia402Config, settings: Settings) -> Procedure[None]:
    yield from settings.remember(Obj.INTERPOLATION_PERIOD, 1)
    yield from settings.remember(Obj.INTERPOLATION_EXPONENT, 1)
    yield from settings.change(Obj.SYNC_ID, 4, CobId.SYNC)
    yield from settings.change(Obj.SYNC_OVERFLOW, 1, 0)
    yield from settings.change(Obj.ERROR_BEHAVIOUR, 1, _KEEP_NMT_STATE)
    yield from settings.change(Obj.ABORT_CONNECTION_OPTION, 2, _FAULT_ON_LOST_CONNECTION)
    yield from settings.change(Obj.SYNC_PERIOD, 4, 0)  # otherwise gaps in SYNC while arming are a fault
