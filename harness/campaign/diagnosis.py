"""What helps to explain a red run: the frames around the moment when it went wrong, and what has changed."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from twinrig.analysis.history import PastRun
from twinrig.analysis.run import Run
from twinrig.campaign.results.changes import changes_since_last_pass
from twinrig.logs.frame_meanings import Decoder, describe_frame
from twinrig.record import streams
from twinrig.schema.rig import Rig

_BEFORE, _AFTER = 16, 8
_PRIMING = 400  # frames from the start of the log, and before those shown, that bring a decoder into its state
_MOST_SILENT = 5000


def diagnose(run: Run, rig: Rig, history: Sequence[PastRun]) -> dict[str, Any]:
    event, event_s = _event_of(run)
    last_pass = changes_since_last_pass(PastRun(run.path.name, run.result, run.path), history)
    frames = list(_frames_around(run, rig, event_s))
    return {"run": run.path.name, "event": event, "event_s": event_s, "frames": frames, "last_pass": last_pass}


def _event_of(run: Run) -> tuple[str, float]:
    """The first thing that went wrong."""
    result = run.result
    moments = [(f"the break of {one['name']}", one["first_broken_at_s"]) for one in result["checks"] if one["broken"]]
    moments += [("the end of a wait", wait["time_s"]) for wait in result["waits"] if not wait["held"]]
    moments += [
        (f"the measurement {taken['name']}", taken["at_s"])
        for taken in result["measurements"]
        if taken["broken"] and "at_s" in taken
    ]
    moments += [
        (f"the time for {expected['event']}", expected["at_s"] or expected["by_s"])
        for expected in result["expect"]
        if not expected["passed"] and run.record.ran_to_its_end and (expected["at_s"] or expected["by_s"])
    ]
    if moments and result["verdict"] != "aborted":
        return min(moments, key=lambda moment: moment[1])
    if run.signals.rows:
        return "the end of the run", run.signals.last()["time"]
    times_s = streams.column_values(run.frames, "time")
    return "the end of the set-up", float(times_s[-1]) if len(times_s) else 0.0


def _frames_around(run: Run, rig: Rig, event_s: float) -> Iterator[dict[str, Any]]:
    table = run.frames
    # The frames of the event's own tick led to it, and so come before the mark.
    times_s = np.maximum.accumulate(streams.column_values(table, "time"))
    middle = int(np.searchsorted(times_s, event_s + 1e-9))
    shown = range(max(middle - _BEFORE, 0), min(middle + _AFTER, len(times_s)))
    earlier = np.arange(max(shown.start - _MOST_SILENT, 0), middle)
    heard = [int(n) for n, row in zip(earlier, _rows(table, earlier), strict=True) if row["direction"] == "feedback"]
    last_heard = [number for number in heard[-1:] if number < shown.start]  # of a drive that has fallen silent
    first = min([*last_heard, shown.start])
    numbers = {*range(min(_PRIMING, first)), *range(max(first - _PRIMING, 0), first), *last_heard, *shown}
    decoders: dict[str, dict[str, Decoder]] = {}
    for number, row in zip(sorted(numbers), _rows(table, np.array(sorted(numbers))), strict=True):
        if row["link"] not in decoders:
            decoders[row["link"]] = {
                axis: Decoder(rig, axis) for axis in _axes_on(run, row["link"]) if axis in rig.axes
            }
        meaning = describe_frame(row, decoders[row["link"]])
        if number in shown or number in last_heard:
            yield {
                **{key: row[key] for key in ("link", "direction", "id", "fate", "fault")},
                "time_s": row["time"],
                "bytes": _spell(row["data"]),
                "meaning": meaning,
                "is_first_after": number == middle,
                "is_apart": number in last_heard,
            }


def _rows(table: Any, numbers: Any) -> list[dict[str, Any]]:
    return streams.take_rows(table, np.asarray(numbers, np.intp))


def _axes_on(run: Run, link: str) -> list[str]:
    """A simulated axis has a link of its own, with its name."""
    bus = (run.record.plan.buses or {}).get(link)
    return list(bus.axes) if bus else [link.partition(":")[0]]


def _spell(data: bytes) -> str:
    """A line of a text protocol stays text."""
    text = data.decode("latin-1").rstrip("\r\n")
    return text if len(data) > 8 and text.isascii() and text.isprintable() else data.hex(" ")
