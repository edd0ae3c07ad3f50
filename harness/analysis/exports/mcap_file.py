"""Exports signals as MCAP: `wheel.sent.torque` is the field `torque` of JSON messages on the topic `/wheel/sent`."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.exports.tables import describe, started_s
from twinrig.analysis.run import Run
from twinrig.record.selection import split_index
from twinrig.record.streams import column_values

_BATCH_ROWS = 4096
_NUMBER: dict[str, Any] = {"type": "number"}
_ARRAY: dict[str, Any] = {"type": "array", "items": {"type": ["number", "null"]}}
_Field = dict[int | None, str]  # the signal at each index of a vector, or at None that of a scalar


def write_mcap(run: Run, path: Path, names: Sequence[str]) -> int:
    from mcap.writer import Writer

    signals = run.signals
    topics: dict[str, dict[str, _Field]] = defaultdict(dict)
    for name in names:
        vector, index = split_index(name)
        owner, _, field = vector.rpartition(".")
        topics["/" + (owner.replace(".", "/") or "run")].setdefault(field, {})[index] = name
    origin_ns, sequence = round(started_s(run) * 1e6) * 1000, 0
    with path.open("wb") as file:
        writer = Writer(file)
        writer.start(library="twinrig")
        writer.add_metadata("twinrig", describe(run))
        channels = []
        for topic, fields in topics.items():
            units = {
                field: ", ".join(dict.fromkeys(signals.units[name] for name in members.values()))
                for field, members in fields.items()
            }
            properties = {
                field: (_NUMBER if None in fields[field] else _ARRAY) | {"description": unit}
                for field, unit in units.items()
            }
            schema = json.dumps({"type": "object", "properties": properties}).encode()
            schema_id = writer.register_schema("twinrig" + topic.replace("/", "."), "jsonschema", schema)
            metadata = {"source": run.source} | {f"unit.{field}": unit for field, unit in units.items()}
            channels.append(writer.register_channel(topic, "json", schema_id, metadata))
        for rows in _few_rows_at_a_time(run):
            times_ns = origin_ns + np.round(column_values(rows, "tick.rig_time") * 1e9).astype(np.int64)
            texts = [_messages(rows, fields) for fields in topics.values()]
            for time_ns, *messages in zip(times_ns.tolist(), *texts, strict=True):
                for channel, message in zip(channels, messages, strict=True):
                    writer.add_message(channel, time_ns, message, time_ns, sequence)
                sequence += 1
        writer.finish()  # type: ignore[no-untyped-call]
    return signals.rows


def _few_rows_at_a_time(run: Run) -> Iterator[Any]:
    for piece in run.signal_pieces():
        yield from (piece.slice(first, _BATCH_ROWS) for first in range(0, piece.num_rows, _BATCH_ROWS))


def _messages(rows: Any, fields: Mapping[str, _Field]) -> list[bytes]:
    members = [_members(rows, f",{json.dumps(key)}:", field) for key, field in fields.items()]
    return [f"{{{''.join(row)[1:]}}}".encode() for row in zip(*members, strict=True)]


def _members(rows: Any, prefix: str, field: _Field) -> list[str]:
    """Return a field's text in each row. A NaN scalar has none, and a NaN or missing element is null."""
    if None in field:
        return _texts(column_values(rows, field[None]), prefix, "")
    columns = [
        _texts(column_values(rows, field[index]), "", "null") if index in field else ["null"] * rows.num_rows
        for index in range(max(index or 0 for index in field) + 1)
    ]
    return [f"{prefix}[{','.join(row)}]" for row in zip(*columns, strict=True)]


def _texts(values: NDArray[np.float64], prefix: str, for_nan: str) -> list[str]:
    """Format each value. Each distinct one is formatted only once."""
    bits, places = np.unique(values.view(np.int64), return_inverse=True)
    texts = [for_nan if value != value else prefix + _number(value) for value in bits.view(np.float64).tolist()]
    return [texts[place] for place in places.tolist()]


def _number(value: float) -> str:
    """JSON has no infinity, but its readers parse 1e999 as that."""
    return repr(value).replace("inf", "1e999")
