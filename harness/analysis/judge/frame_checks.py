"""Judges checks on frames from the frame log: period, jitter, latency, counter and checksum.

Counters and checksums, worked out apart from the compiled code that makes them.

`data` is one frame's bytes, or an array of integers `data[byte, frame]` for many frames of one length.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.judge.frame_log import Sightings, Unjudged, choose_bus, sightings
from twinrig.analysis.judge.temporal import EPSILON_S, Rows, Timeline, Values
from twinrig.config.units import show
from twinrig.loop.io.frames import STAMP_RESOLUTION_NS
from twinrig.record.reader import RunFolder
from twinrig.schema.frame_check import in_ms

Data = bytes | NDArray[np.int64]

_STOPPED_AFTER_GAPS = 3  # a message has stopped once it is silent for this many of its longest gaps
_FRAMES_AT_ONCE = 2**14


def read_field(data: Data, bits: Sequence[int]) -> Any:
    """`bits` go from the least significant up. None if the frame is too short to have them."""
    if max(bits) >= 8 * len(data):
        return None
    return sum((data[place // 8] >> place % 8 & 1) << index for index, place in enumerate(bits))


def _reflect(byte: Any) -> Any:
    return sum((byte >> place & 1) << 7 - place for place in range(8))


def _crc8(data: Sequence[Any], polynomial: int, start: int, is_reflected: bool) -> Any:
    crc = start
    for byte in data:
        crc = crc ^ (_reflect(byte) if is_reflected else byte)
        for _ in range(8):
            crc = (crc << 1 ^ polynomial * (crc >> 7)) & 0xFF
    return _reflect(crc) if is_reflected else crc


def checksum_of(data: Data, bits: Sequence[int], recipe: Mapping[str, Any], id_bytes: bytes) -> Any:
    """Over the frame's other bytes. Where it shares a byte, its own bits count as zeros."""
    own = sum(1 << place for place in bits).to_bytes(len(data), "little")
    others = [data[index] & ~mask for index, mask in enumerate(own) if mask != 0xFF]
    covered = [*recipe["prefix"], *(id_bytes if recipe["with_id"] else b"")]
    covered += reversed(others) if recipe["order"] == "backward" else others
    total = recipe["start"]
    if recipe["kind"] == "crc8":
        total = _crc8(covered, recipe["polynomial"], total, recipe["reflected"])
    else:
        for byte in covered:
            total = total ^ byte if recipe["kind"] == "xor" else total + byte
    return (total ^ recipe["final_xor"]) % 2 ** len(bits)


@dataclass(frozen=True)
class Samples:
    """A margin for each interval, request or frame."""

    margins: Values
    at_s: Values
    found: str
    doubts: Values | float = 0.0  # how much of a breach could be the stamps' own
    missing: str | None = None  # why they cannot show that the check held
    due_s: Values | float = 0.0  # from `at_s` to when a frame that failed to come was due


def _per_frame(frames: Sightings, work: Callable[[NDArray[np.int64]], Any]) -> NDArray[np.int64]:
    """`work` is given `data[byte, frame]` of frames of one length. Where it gives None, the result is -1."""
    results = np.full(len(frames), -1)
    for first in range(0, len(frames), _FRAMES_AT_ONCE):
        lengths = frames.lengths[first : first + _FRAMES_AT_ONCE]
        for length in np.unique(lengths):
            rows = first + np.flatnonzero(lengths == length)
            if (result := work(frames.padded[rows, :length].T.astype(np.int64, order="C"))) is not None:
                results[rows] = result
    return results


def pair_replies(times_s: Values, numbers: Rows, requests: int, limit_s: float) -> Rows:
    """For each of the first `requests` frames, which of the others ended its wait, or -1.

    A reply answers the oldest request that is still in time, and no other. Older ones wait no longer.
    """
    order = np.lexsort((numbers, times_s))
    is_request = order < requests
    asking, replying = order[is_request], order[~is_request]
    asked_before = np.flatnonzero(~is_request) - np.arange(len(replying))
    overdue = np.searchsorted(times_s[asking], times_s[replying] - limit_s - EPSILON_S)

    def ended_so_far() -> Iterator[int]:
        ended = 0
        for asked, too_old in zip(asked_before.data, overdue.data, strict=True):
            ended = too_old if too_old > ended else ended
            ended = ended + 1 if ended < asked else asked
            yield ended

    enders = np.searchsorted(np.fromiter(ended_so_far(), np.intp, len(replying)), np.arange(requests), "right")
    replies = np.empty(requests, np.intp)
    replies[asking] = np.append(replying - requests, -1)[enders]
    return replies


class FrameJudging:
    """Raises Unjudged."""

    def __init__(self, record: RunFolder, check: Mapping[str, Any]) -> None:
        self._keys = keys = check["frames"]
        self._record, self._label, timeline = record, keys["message"]["label"], Timeline.of(record)
        if not len(rows := timeline.rows(check["between_s"])):
            raise Unjudged("its window has no data")
        if record.closing.get("lost", {}).get("frames"):
            raise Unjudged("frames are missing from the log")
        self._start_s, self._end_s, self._last_s = timeline.times[[rows[0], rows[-1], -1]]
        self.link = choose_bus(record.plan, keys["axis"], keys["side"])
        self._all = sightings(record, self.link, keys["message"], keys["direction"])
        self.frames = self._all.between(self._start_s, self._end_s)
        self._replies = self._find_replies() if "reply" in keys else self.frames
        timed = np.append(self.frames.stamps_s, self._replies.between(self._start_s, math.inf).stamps_s)
        self.stamps = "kernel" if len(timed) and not np.isnan(timed).any() else "tick"
        self.resolution_s = STAMP_RESOLUTION_NS / 1e9 if self.stamps == "kernel" else record.plan["period_s"]

    def samples(self) -> Samples:
        rules = {"period": self._period, "jitter": self._period, "latency": self._latency}
        return rules.get(self._keys["rule"], self._contents)()

    def _find_replies(self) -> Sightings:
        keys = self._keys
        is_same = keys["reply"]["id"] == keys["message"]["id"] and not keys["message"]["remote"]
        back = {"command": "feedback", "feedback": "command"}[keys["direction"]] if is_same else None
        return sightings(self._record, self.link, keys["reply"], back)

    def _times(self, frames: Sightings) -> Values:
        if self.stamps == "tick":
            return frames.ticks_s
        return np.where(np.isnan(frames.stamps_s), frames.ticks_s, frames.stamps_s)

    def _timed(self, margins: Values, at_s: Values, late_s: Values, found: str, missing: str | None) -> Samples:
        """A tick that ran late stamps its frames wrongly, which proves nothing about their sender."""
        low_s, high_s = self._keys["limits_s"]
        leeway_s = (high_s - low_s) / 2 if self._keys["rule"] == "period" else high_s
        doubts = late_s * (self.stamps == "tick")
        if leeway_s < self.resolution_s - EPSILON_S:
            doubts = doubts + self.resolution_s - 2 * EPSILON_S
            fix = "Raise the scenario's rate, or widen the limit" if self.stamps == "tick" else "Widen the limit"
            missing = f"its leeway of {in_ms(leeway_s)} is finer than the {self.describe_stamps()}. {fix}"
        return Samples(np.round(margins, 9) + 0.0, at_s, found, doubts, missing)

    def describe_stamps(self) -> str:
        return f"{self.stamps}'s stamps, which resolve {in_ms(self.resolution_s)}"

    def _period(self) -> Samples:
        """The silences at the window's two ends can only be too long."""
        (low_s, high_s), times = self._keys["limits_s"], self._times(self.frames)
        gaps_s = np.diff(times, prepend=self._start_s, append=self._end_s)
        intervals_s = gaps_s[1:-1]
        if self._keys["rule"] == "jitter":
            if len(intervals_s) < 2:
                raise Unjudged(self._describe_count())
            low_s, high_s = intervals_s.mean() - high_s, intervals_s.mean() + high_s
        margins = high_s - gaps_s
        margins[1:-1] = np.minimum(margins[1:-1], intervals_s - low_s)
        late_s = np.concatenate([[0.0], self.frames.late_s, [0.0]])
        found = [f"intervals of {in_ms(intervals_s.min())} to {in_ms(intervals_s.max())}"] if len(intervals_s) else []
        if len(times) and gaps_s[0] > high_s:
            found.append(f"none until {show(times[0], 's')}")
        if len(times) and gaps_s[-1] > high_s:
            found.append(f"none after {show(times[-1], 's')}")
        at_s = np.append(self.frames.ticks_s, self._end_s)
        missing = None if len(intervals_s) else self._describe_count()
        words = ", and ".join(found) or self._describe_count()
        samples = self._timed(margins, at_s, np.maximum(late_s[:-1], late_s[1:]), words, missing)
        return replace(samples, due_s=np.minimum(high_s - gaps_s, 0.0))

    def _latency(self) -> Samples:
        requests, replies, limit_s = self._all, self._replies, self._keys["limits_s"][1]
        times_s = np.append(self._times(requests), self._times(replies))
        enders = pair_replies(times_s, np.append(requests.numbers, replies.numbers), len(requests), limit_s)
        waits_s = np.append(times_s[len(requests) :], self._last_s)[enders] - times_s[: len(requests)]
        late_s = np.maximum(requests.late_s, np.append(replies.late_s, -np.inf)[enders])
        # The last requests of a run may still be in time when it ends.
        judged = requests.are_between(self._start_s, self._end_s) & ((enders >= 0) | (waits_s > limit_s + EPSILON_S))
        if not judged.any():
            raise Unjudged("the run ended before it was decided" if len(self.frames) else self._describe_count())
        overdue = np.count_nonzero(waits_s[judged] > limit_s + EPSILON_S)
        found = f"{overdue} of {judged.sum()} requests with no reply in time"
        found = found if overdue else f"replies after {in_ms(waits_s[judged].max())} at most"
        samples = self._timed(limit_s - waits_s[judged], requests.ticks_s[judged], late_s[judged], found, None)
        return replace(samples, due_s=limit_s)

    def _contents(self) -> Samples:
        """The margin is how many more frames may be wrong."""
        keys, frames = self._keys, self.frames
        values = _per_frame(frames, lambda data: read_field(data, keys["bits"]))
        if keys["rule"] == "counter":
            is_wrong = (values[:-1] < 0) | (values[1:] != (values[:-1] + 1) % keys["modulus"])
        else:
            is_wrong = (values < 0) | (values != _per_frame(frames, self._checksums))
        if not len(is_wrong):
            raise Unjudged(self._describe_count())
        longest_s = max(np.diff(frames.ticks_s, prepend=self._start_s).max(), self._record.plan["period_s"])
        has_stopped = self._end_s - frames.ticks_s[-1] > _STOPPED_AFTER_GAPS * longest_s + EPSILON_S
        margins = keys["tolerate"] - np.cumsum(is_wrong, dtype=np.float64)
        missing = f"{self._label} stopped at {show(frames.ticks_s[-1], 's')}" if has_stopped else None
        found = f"{is_wrong.sum()} of {len(is_wrong)} wrong"
        return Samples(margins, frames.ticks_s[-len(is_wrong) :], found, missing=missing)

    def _checksums(self, data: NDArray[np.int64]) -> Any:
        keys = self._keys
        if max(keys["bits"]) >= 8 * len(data):
            return None
        id_bytes = keys["message"]["id"].to_bytes(4 if self.frames.is_extended else 2)
        return checksum_of(data, keys["bits"], keys["checksum"], id_bytes)

    def _describe_count(self) -> str:
        came = {0: "never came", 1: "came only once", 2: "came only twice"}[min(len(self.frames), 2)]
        return f"{self._label} {came} on {self.link}"


def judge_frames(record: RunFolder, check: Mapping[str, Any]) -> dict[str, Any]:
    """What it adds to the result of a check that has neither passed nor broken."""
    result: dict[str, Any] = {"unit": "s" if "limits_s" in check["frames"] else "", "vacuous": False}
    try:
        judging = FrameJudging(record, check)
        result |= {"link": judging.link, "count": len(judging.frames)}
        result |= {"stamps": judging.stamps, "resolution_s": judging.resolution_s}
        samples = judging.samples()
    except Unjudged as why:
        return result | {"missing": str(why)}
    worst, is_proved = int(np.argmin(samples.margins)), samples.margins + samples.doubts < 0
    stamped = f", by the {judging.describe_stamps()}" if "limits_s" in check["frames"] else ""
    result["expression"] = f"{check['expression']} (found: {samples.found}{stamped})"
    if not is_proved.any() and (samples.missing or samples.margins[worst] < 0):
        excuse = f"twinrig's own tick was too late near {show(samples.at_s[worst], 's')} to time the frame"
        return result | {"missing": samples.missing or excuse}
    worst_at_s = float(samples.at_s[worst])
    result |= {"margin": float(samples.margins[worst]), "worst_at_s": worst_at_s}
    result["values_at_worst"] = {"time": worst_at_s}
    if not is_proved.any():
        return result | {"passed": True}
    broken_at_s = max(float((samples.at_s + samples.due_s)[is_proved][0]), 0.0)
    return result | {"broken": True, "first_broken_at_s": broken_at_s}


def frame_margins(record: RunFolder, check: Mapping[str, Any]) -> Values:
    """For each running row. A sample stands from the one before it."""
    times = record.running["time"]
    try:
        samples = FrameJudging(record, check).samples()
    except Unjudged:
        return np.full(len(times), np.nan)
    margins = np.append(samples.margins, np.nan)[np.searchsorted(samples.at_s, times - EPSILON_S)]
    np.fmin.at(margins, np.searchsorted(times, samples.at_s - EPSILON_S), samples.margins)
    return np.where(times >= (check["between_s"] or (0.0,))[0] - EPSILON_S, margins, np.nan)
