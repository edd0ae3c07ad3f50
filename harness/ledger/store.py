"""The ledger's SQLite file.

The entries form a hash chain: each entry's hash covers its own fields and the hash of the previous entry. The file is
created by the first entry or by `Ledger.create`, and never by reading.
"""

import contextlib
import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

from twinrig.util.documents import plain
from twinrig.util.errors import FileError

FORMAT = 1
_NO_PREVIOUS_HASH = "0" * 64  # the `previous` of the first entry
_APPLICATION_ID = int.from_bytes(b"twrg")
_LOCK_TIMEOUT_S = 30.0  # how long to wait for another writer
_ABORT = "BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END"
# With AUTOINCREMENT, SQLite keeps the highest number that it has used, so a deleted last row can be detected.
_SCHEMA = {
    "entries": "CREATE TABLE entries (number INTEGER PRIMARY KEY AUTOINCREMENT, time TEXT NOT NULL, "
    "kind TEXT NOT NULL, subject TEXT NOT NULL, body TEXT NOT NULL, previous TEXT NOT NULL, hash TEXT NOT NULL)",
    "by_subject": "CREATE INDEX by_subject ON entries (subject)",
    "by_kind": "CREATE INDEX by_kind ON entries (kind)",
    "no_update": f"CREATE TRIGGER no_update BEFORE UPDATE ON entries {_ABORT}",
    "no_delete": f"CREATE TRIGGER no_delete BEFORE DELETE ON entries {_ABORT}",
    "only_at_the_end": "CREATE TRIGGER only_at_the_end BEFORE INSERT ON entries "
    f"WHEN NEW.number != 1 + (SELECT coalesce(max(number), 0) FROM entries) {_ABORT}",
}


# The JSON content of an entry. Its keys depend on the kind of entry, and on the release that wrote it.
Body = dict[str, Any]


class Entry(NamedTuple):
    number: int
    time: str
    kind: str
    subject: str
    body: Body
    hash: str


class Row(NamedTuple):
    """An entry as it is stored. In a damaged ledger, every field except the number may have any type."""

    number: int
    time: str
    kind: str
    subject: str
    body: str
    previous: str
    hash: str

    def compute_hash(self) -> str:
        return hashlib.sha256(json.dumps(list(self[:-1]), separators=(",", ":"), default=repr).encode()).hexdigest()

    def parse(self) -> Entry | None:
        """Return the entry, or None if the row is unreadable."""
        try:
            body = json.loads(self.body)
        except (ValueError, TypeError, RecursionError):
            return None
        if not isinstance(body, dict) or not all(isinstance(field, str) for field in self[1:]):
            return None
        return Entry(self.number, self.time, self.kind, self.subject, body, self.hash)

    def describe(self) -> str:
        return f"entry {self.number} ({self.kind!s:.40} of {self.subject!s:.120})"


def _chain_errors(rows: Iterable[Row], last_number: int) -> Iterator[str]:
    """Describe each break in the hash chain. `last_number` is the highest entry number that was ever used."""
    expected_number, previous_hashes = 1, {_NO_PREVIOUS_HASH}
    for row in rows:
        if row.number > expected_number:
            yield _describe_deleted(expected_number, row.number - 1)
        if row.number < expected_number:
            yield f"{row.describe()} was added by hand, as entry numbers start at 1"
            continue
        if row.hash != row.compute_hash() or row.parse() is None:
            yield f"{row.describe()} was changed or added: its hash does not match its content"
        elif row.number == expected_number and row.previous not in previous_hashes:
            yield f"{row.describe()} does not link to entry {row.number - 1}: one of them was replaced"
        expected_number, previous_hashes = row.number + 1, {row.hash, row.compute_hash()}
    if last_number >= expected_number:
        yield _describe_deleted(expected_number, last_number)


def _describe_deleted(first: int, last: int) -> str:
    return f"entry {first} was deleted" if first == last else f"entries {first} to {last} were deleted"


class Ledger:
    """A ledger file, which several processes may use at once. SQLite errors are raised as FileError."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._connection: sqlite3.Connection | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def create(self) -> None:
        with self.writing():
            pass

    def append(self, kind: str, subject: str, body: Mapping[str, object]) -> Entry:
        text = json.dumps(plain(body), separators=(",", ":"), allow_nan=False)
        with self.writing() as database:
            last = database.execute("SELECT number, hash FROM entries ORDER BY number DESC LIMIT 1").fetchone()
            number, previous = last or (0, _NO_PREVIOUS_HASH)
            if number < _last_number(database):  # a new entry would reuse the number and hide the deletion
                raise FileError(f"{self.path}: entry {number + 1} was deleted. Restore the ledger from a backup.")
            time = datetime.now(UTC).isoformat(timespec="milliseconds")
            row = Row(number + 1, time, kind, subject, text, previous, "")
            row = row._replace(hash=row.compute_hash())
            database.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        return Entry(row.number, time, kind, subject, json.loads(text), row.hash)

    def entries(self, kind: str | None = None, subject: str | None = None) -> list[Entry]:
        """Return the matching entries, oldest first. Unreadable rows are skipped; `damage` reports them."""
        return [entry for row in self.rows(kind, subject) if (entry := row.parse())]

    def rows(self, kind: str | None = None, subject: str | None = None) -> list[Row]:
        filters = {column: value for column, value in (("kind", kind), ("subject", subject)) if value is not None}
        where = " AND ".join(f"{column} = :{column}" for column in filters) or "1"
        with self._reading() as database:
            query = f"SELECT * FROM entries WHERE {where} ORDER BY number"
            return [Row(*row) for row in database.execute(query, filters)] if database else []

    def damage(self) -> list[str]:
        """Describe all damage that the file alone reveals. `audit` also compares the file with the run folders."""
        try:
            with self._reading() as database:
                if not database:
                    return []
                errors = list(_chain_errors(self.rows(), _last_number(database)))
                # An index that disagrees with the table would hide entries from a search.
                (state,) = database.execute("PRAGMA integrity_check(1)").fetchone()
                return errors if state == "ok" else [*errors, f"the file is corrupt: {state}"]
        except FileError as error:
            return [str(error).removeprefix(f"{self.path}: ")]

    def copy_to(self, path: Path) -> None:
        """Write a consistent snapshot to `path`, even while other processes append."""
        with self._reading() as database, contextlib.closing(sqlite3.connect(path)) as copy:
            if database:
                database.backup(copy)

    @contextlib.contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """Open a write transaction: entries appended in it are committed together, with no others between them."""
        with self._transaction("BEGIN IMMEDIATE") as database:
            if not self._has_schema(database):
                for statement in _SCHEMA.values():
                    database.execute(statement)
                database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {FORMAT}")
            yield database

    @contextlib.contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection | None]:
        if not self.path.exists():
            yield None
            return
        with self._transaction("BEGIN") as database:
            yield database if self._has_schema(database) else None

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        try:
            database = self._connection = self._connection or self._connect()
            if database.in_transaction:
                yield database
                return
            database.execute(begin)
            with database:
                yield database
        except (sqlite3.Error, OSError, UnicodeError) as error:
            raise FileError(f"{self.path}: cannot be used as a ledger: {error}.") from error

    def _connect(self) -> sqlite3.Connection:
        # SQLite's default journal keeps the ledger in one file, which can be copied, and read on a read-only disk.
        self.path.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_S, isolation_level=None)
        database.text_factory = lambda raw: raw.decode(errors="replace")
        database.execute("PRAGMA trusted_schema = OFF")
        return database

    def _has_schema(self, database: sqlite3.Connection) -> bool:
        """Return False for an empty database, and raise FileError for any schema except the ledger's own.

        An unknown schema is never queried, because its views and triggers would run as code.
        """
        found = dict(database.execute("SELECT name, sql FROM sqlite_master WHERE substr(name, 1, 7) != 'sqlite_'"))
        identity, version = (database.execute(f"PRAGMA {n}").fetchone()[0] for n in ("application_id", "user_version"))
        if not found and not identity:
            return False
        if identity != _APPLICATION_ID:
            raise FileError(f"{self.path}: is an SQLite database, but not a ledger. Move it elsewhere.")
        if version != FORMAT:
            raise FileError(f"{self.path}: is in format {version}, and this twinrig reads {FORMAT}. Upgrade twinrig.")
        altered = [name for name in found if found[name] != _SCHEMA.get(name)] or {"entries"} - set(found)
        if altered:
            raise FileError(f"{self.path}: its schema was changed ({', '.join(altered)}). Restore it from a backup.")
        return True


def _last_number(database: sqlite3.Connection) -> int:
    query = "SELECT coalesce(max(CAST(seq AS INTEGER)), 0) FROM sqlite_sequence WHERE name = 'entries'"
    return int(database.execute(query).fetchone()[0])
