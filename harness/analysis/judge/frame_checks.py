"""Judges checks on frames from the frame log: period, jitter, latency, counter and checksum."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.judge.frame_log import LoggedFrames, Unjudged, choose_bus, frames_of
from twinrig.analysis.judge.temporal import EPSILON_S, Rows, Timeline, Values
from twinrig.config.units import show
from twinrig.loop.io.frames import STAMP_RESOLUTION_NS
from twinrig.record.plan import PlannedCheck, PlannedChecksum, PlannedMessage
from twinrig.record.reader import RunFolder
from twinrig.record.result import CheckResult
from twinrig.schema.frame_check import in_ms

Data = bytes | NDArray[np.int64]  # one frame's bytes, or `data[byte, frame]` for many frames of one length

_STOPPED_AFTER_GAPS = 3  # a message has stopped once it is silent for this many of its longest gaps
FRAMES_AT_ONCE = 2**14


def read_field(data: Data, bits: Sequence[int]) -> Any:
    """Read a field whose `bits` go from the least significant up. Return None if the frame is too short."""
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


def checksum_of(data: Data, bits: Sequence[int], recipe: PlannedChecksum, id_bytes: bytes) -> Any:
    """Compute a checksum over the frame's other bytes. In a shared byte, its own bits count as zeros.

    This is deliberately independent of the compiled code that makes checksums.
    """
    own = sum(1 << place for place in bits).to_bytes(len(data), "little")
    others = [data[index] & ~mask for index, mask in enumerate(own) if mask != 0xFF]
    covered = [*recipe.prefix, *(id_bytes if recipe.with_id else b"")]
    covered += reversed(others) if recipe.order == "backward" else others
    total = recipe.start
    if recipe.kind == "crc8":
        total = _crc8(covered, recipe.polynomial or 0, total, recipe.reflected)
    else:
        for byte in covered:
            total = total ^ byte if recipe.kind == "xor" else total + byte
    return (total ^ recipe.final_xor) % 2 ** len(bits)


@dataclass(frozen=True)
class Samples:
    """A margin for each interval, request or frame."""

    margins: Values
    at_s: Values
    found: str
    uncertainties: Values | float = 0.0  # how much of a violation could be time-stamp error
    missing: str | None = None  # why they cannot show that the check passed
    due_s: Values | float = 0.0  # from `at_s` to when a frame that failed to come was due


def _per_frame(frames: LoggedFrames, work: Callable[[NDArray[np.int64]], Any]) -> NDArray[np.int64]:
    """Apply `work` to `data[byte, frame]` for each frame length. Where it returns None, the result is -1."""
    results = np.full(len(frames), -1)
    for first in range(0, len(frames), FRAMES_AT_ONCE):
        lengths = frames.lengths[first : first + FRAMES_AT_ONCE]
        for length in np.unique(lengths):
            rows = first + np.flatnonzero(lengths == length)
            if (result := work(frames.padded[rows, :length].T.astype(np.int64, order="C"))) is not None:
                results[rows] = result
    return results


def pair_replies(times_s: Values, numbers: Rows, requests: int, limit_s: float) -> Rows:
    """Return, for each of the first `requests` frames, the index of the reply that ended its wait, or -1.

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

    reply_indices = np.searchsorted(np.fromiter(ended_so_far(), np.intp, len(replying)), np.arange(requests), "right")
    replies = np.empty(requests, np.intp)
    replies[asking] = np.append(replying - requests, -1)[reply_indices]
    return replies


class FrameEvaluator:
    """Evaluates one check on frames. Raises Unjudged if the log cannot decide it."""

    def __init__(self, record: RunFolder, check: PlannedCheck) -> None:
        assert check.frames
        self._keys = keys = check.frames
        self._record, self._label, timeline = record, keys.message.label, Timeline.of(record)
        self._limits_s = keys.limits_s or (0.0, 0.0)
        if not len(rows := timeline.rows(check.between_s)):
            raise Unjudged("its window has no data")
        if record.closing.lost and record.closing.lost.frames:
            raise Unjudged("frames are missing from the log")
        self._start_s, self._end_s, self._last_s = timeline.times[[rows[0], rows[-1], -1]]
        self.link = choose_bus(record.plan, keys.axis, keys.side)
        self._all = frames_of(record, self.link, keys.message, keys.direction)
        self.frames = self._all.between(self._start_s, self._end_s)
        self._replies = self._find_replies(keys.reply) if keys.reply else self.frames
        timed = np.append(self.frames.stamps_s, self._replies.between(self._start_s, math.inf).stamps_s)
        self.stamps = "kernel" if len(timed) and not np.isnan(timed).any() else "tick"
        self.resolution_s = STAMP_RESOLUTION_NS / 1e9 if self.stamps == "kernel" else record.plan.period_s

    def samples(self) -> Samples:
        rules = {"period": self._period, "jitter": self._period, "latency": self._latency}
        return rules.get(self._keys.rule, self._contents)()

    def _find_replies(self, reply: PlannedMessage) -> LoggedFrames:
        keys = self._keys
        is_same = reply.id == keys.message.id and not keys.message.remote
        back = {"command": "feedback", "feedback": "command"}[str(keys.direction)] if is_same else None
        return frames_of(self._record, self.link, reply, back)

    def _times(self, frames: LoggedFrames) -> Values:
        if self.stamps == "tick":
            return frames.ticks_s
        return np.where(np.isnan(frames.stamps_s), frames.ticks_s, frames.stamps_s)

    def _timed(self, margins: Values, at_s: Values, late_s: Values, found: str, missing: str | None) -> Samples:
        """Add the time stamps' uncertainty. A late tick stamps frames wrongly, which is not their sender's fault."""
        low_s, high_s = self._limits_s
        tolerance_s = (high_s - low_s) / 2 if self._keys.rule == "period" else high_s
        uncertainties = late_s * (self.stamps == "tick")
        if tolerance_s < self.resolution_s - EPSILON_S:
            uncertainties = uncertainties + self.resolution_s - 2 * EPSILON_S
            fix = "Raise the scenario's rate, or widen the limit" if self.stamps == "tick" else "Widen the limit"
            missing = f"its tolerance of {in_ms(tolerance_s)} is finer than the {self.describe_stamps()}. {fix}"
        return Samples(np.round(margins, 9) + 0.0, at_s, found, uncertainties, missing)

    def describe_stamps(self) -> str:
        return f"{self.stamps}'s time stamps, which resolve {in_ms(self.resolution_s)}"

    def _period(self) -> Samples:
        """Return a margin for each interval. The gaps at the window's two ends can only be too long."""
        (low_s, high_s), times = self._limits_s, self._times(self.frames)
        gaps_s = np.diff(times, prepend=self._start_s, append=self._end_s)
        intervals_s = gaps_s[1:-1]
        if self._keys.rule == "jitter":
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
        summary = ", and ".join(found) or self._describe_count()
        samples = self._timed(margins, at_s, np.maximum(late_s[:-1], late_s[1:]), summary, missing)
        return replace(samples, due_s=np.minimum(high_s - gaps_s, 0.0))

    def _latency(self) -> Samples:
        requests, replies, limit_s = self._all, self._replies, self._limits_s[1]
        times_s = np.append(self._times(requests), self._times(replies))
        reply_indices = pair_replies(times_s, np.append(requests.numbers, replies.numbers), len(requests), limit_s)
        waits_s = np.append(times_s[len(requests) :], self._last_s)[reply_indices] - times_s[: len(requests)]
        late_s = np.maximum(requests.late_s, np.append(replies.late_s, -np.inf)[reply_indices])
        # The last requests of a run may still be in time when it ends.
        judged = requests.are_between(self._start_s, self._end_s) & (
            (reply_indices >= 0) | (waits_s > limit_s + EPSILON_S)
        )
        if not judged.any():
            raise Unjudged("the run ended before it was decided" if len(self.frames) else self._describe_count())
        overdue = np.count_nonzero(waits_s[judged] > limit_s + EPSILON_S)
        found = f"{overdue} of {judged.sum()} requests with no reply in time"
        found = found if overdue else f"replies after {in_ms(waits_s[judged].max())} at most"
        samples = self._timed(limit_s - waits_s[judged], requests.ticks_s[judged], late_s[judged], found, None)
        return replace(samples, due_s=limit_s)

    def _contents(self) -> Samples:
        """Check counters or checksums. The margin is how many more frames may be wrong."""
        keys, frames = self._keys, self.frames
        values = _per_frame(frames, lambda data: read_field(data, keys.bits))
        if keys.rule == "counter":
            is_wrong = (values[:-1] < 0) | (values[1:] != (values[:-1] + 1) % keys.modulus)
        else:
            is_wrong = (values < 0) | (values != _per_frame(frames, self._checksums))
        if not len(is_wrong):
            raise Unjudged(self._describe_count())
        longest_s = max(np.diff(frames.ticks_s, prepend=self._start_s).max(), self._record.plan.period_s)
        has_stopped = self._end_s - frames.ticks_s[-1] > _STOPPED_AFTER_GAPS * longest_s + EPSILON_S
        margins = keys.tolerate - np.cumsum(is_wrong, dtype=np.float64)
        missing = f"{self._label} stopped at {show(frames.ticks_s[-1], 's')}" if has_stopped else None
        found = f"{is_wrong.sum()} of {len(is_wrong)} wrong"
        return Samples(margins, frames.ticks_s[-len(is_wrong) :], found, missing=missing)

    def _checksums(self, data: NDArray[np.int64]) -> Any:
        keys = self._keys
        if not keys.checksum or max(keys.bits) >= 8 * len(data):
            return None
        id_bytes = keys.message.id.to_bytes(4 if self.frames.is_extended else 2)
        return checksum_of(data, keys.bits, keys.checksum, id_bytes)

    def _describe_count(self) -> str:
        came = {0: "never came", 1: "came only once", 2: "came only twice"}[min(len(self.frames), 2)]
        return f"{self._label} {came} on {self.link}"


def judge_frames(record: RunFolder, result: CheckResult) -> None:
    """Fill in the result of a check on frames, which so far has neither passed nor failed."""
    is_timed = bool(result.frames and result.frames.limits_s)
    result.unit, result.vacuous = "s" if is_timed else "", False
    try:
        evaluator = FrameEvaluator(record, result)
        result.link, result.count = evaluator.link, len(evaluator.frames)
        result.stamps, result.resolution_s = evaluator.stamps, evaluator.resolution_s
        samples = evaluator.samples()
    except Unjudged as reason:
        result.missing = str(reason)
        return
    worst, is_violated = int(np.argmin(samples.margins)), samples.margins + samples.uncertainties < 0
    stamped = f", by the {evaluator.describe_stamps()}" if is_timed else ""
    result.expression += f" (found: {samples.found}{stamped})"
    if not is_violated.any() and (samples.missing or samples.margins[worst] < 0):
        late_tick = f"twinrig's own tick was too late near {show(samples.at_s[worst], 's')} to time the frame"
        result.missing = samples.missing or late_tick
        return
    result.margin, result.worst_at_s = float(samples.margins[worst]), float(samples.at_s[worst])
    result.values_at_worst = {"time": result.worst_at_s}
    if is_violated.any():
        result.failed = True
        result.first_failed_at_s = max(float((samples.at_s + samples.due_s)[is_violated][0]), 0.0)
    else:
        result.passed = True


def frame_margins(record: RunFolder, check: PlannedCheck) -> Values:
    """Return the margin in each running row. A sample's margin applies from the previous sample on."""
    times = record.running["time"]
    try:
        samples = FrameEvaluator(record, check).samples()
    except Unjudged:
        return np.full(len(times), np.nan)
    margins = np.append(samples.margins, np.nan)[np.searchsorted(samples.at_s, times - EPSILON_S)]
    np.fmin.at(margins, np.searchsorted(times, samples.at_s - EPSILON_S), samples.margins)
    return np.where(times >= (check.between_s or (0.0,))[0] - EPSILON_S, margins, np.nan)
