"""Changes a drive's settings and PDO map for a run, and puts them back from the journal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from twinrig.drivers.cia402.description import parse_key
from twinrig.drivers.cia402.layout import ESSENTIAL, PDO_NAMES, Pdo, describe_entries, mapping_key, settings_key
from twinrig.drivers.cia402.objects import EVERY_SYNC, PDO_ID_MASK, PDO_OFF, Abort
from twinrig.drivers.cia402.sdo import Aborted, Client
from twinrig.drivers.cia402.wording import describe_object
from twinrig.loop.procedure import Procedure, Refusal, Remember

_NO_REMOTE_REQUESTS = 1 << 30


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
            raise Refusal(f"it has no {describe_object(key)}. {or_else}")
        try:
            if found is not None:
                yield from self._client.write(key, size, value)
        except Aborted as abort:
            if found != value and (or_else or abort.code != Abort.READ_ONLY):
                raise Refusal(f"{abort} {or_else or 'Check its manual for that object.'}") from abort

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
            raise Refusal(f"its {name.upper()} cannot be mapped: {abort} {fix}") from abort

    def check_pdos(self, pdos: Sequence[Pdo]) -> Procedure[None]:
        """That the map which is to be kept is the one that the rig describes."""
        fix = "Correct `pdos` or the DCF, or the drive's map."
        on_sync: set[int] = set()
        for pdo in pdos:
            found = yield from self._read(pdo.name)
            if found.entries != pdo.entries:
                actual, described = describe_entries(found.entries), describe_entries(pdo.entries)
                raise Refusal(f"its {pdo.name.upper()} holds {actual}, but the rig says {described}. {fix}")
            if found.identifier & (PDO_OFF | PDO_ID_MASK) != pdo.can_id:
                actual = "is off" if found.identifier & PDO_OFF else f"has the id {found.identifier & PDO_ID_MASK:#x}"
                raise Refusal(f"its {pdo.name.upper()} {actual}, but the rig expects it on {pdo.can_id:#x}. {fix}")
            on_sync.update(pdo.keys if found.transmission == EVERY_SYNC else ())
        for key in ESSENTIAL:
            if key not in on_sync:
                raise Refusal(f"it does not send {describe_object(key)} at every SYNC. Give that TPDO the type 1.")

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
