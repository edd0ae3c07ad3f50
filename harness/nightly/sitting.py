"""Works a night through, with a thread for each lane. Its pages are true at every moment, in case it is killed."""

import os
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from twinrig.bench.interrupts import deferring_signals, describe_interruption
from twinrig.bench.wording import HARNESS_FAILED
from twinrig.evidence.nights.publishing import point_latest_at, publish
from twinrig.files.errors import FileError
from twinrig.nightly.archive import Archive
from twinrig.nightly.choosing import Wish, campaign_lock, choose_night
from twinrig.nightly.lane import Lane
from twinrig.nightly.morning import tidy_up
from twinrig.nightly.schedule import Schedule
from twinrig.nightly.shift import Shift
from twinrig.nightly.stations import Station, in_lanes
from twinrig.nightly.tries import close_orphans

Say = Callable[[str], None]
_POLL_S = 0.2
_PUBLISHING_SHARE = 0.05  # of the time, at most
_CORES_OF_A_LANE = 2


def sit(schedule: Schedule, wish: Wish, out: Path | None, tell: Say, show_progress: Say) -> dict[str, Any]:
    """Returns the night's account, also if it was interrupted. Raises FileError and Blocked."""
    with campaign_lock(schedule) as lock:
        night, left_s = choose_night(schedule, wish, tell)
        shift = Shift(schedule, night, Archive(night.runs), lock, time.monotonic() + left_s, tell)
        night.record("sitting")
        point_latest_at(night)
        closing: dict[str, Any] = {"interruption": None, "flags": [], "pruned": [], "remarks": []}
        try:
            publish(night, out)
            close_orphans(shift)
            _work(shift, out, show_progress)
            show_progress("looking for trends, and pruning")
            closing |= tidy_up(schedule, shift.archive.history())
        except KeyboardInterrupt as interruption:
            closing["interruption"] = describe_interruption(interruption)
        except Exception as error:
            if not night.events("began", of_last_sitting=True) and isinstance(error, FileError):
                raise
            traceback.print_exception(error)
            closing["interruption"] = f"{HARNESS_FAILED}: {type(error).__name__}: {error}"
        with deferring_signals():
            night.record("closed", **closing)
            return publish(night, out)


def _work(shift: Shift, out: Path | None, show_progress: Say) -> None:
    """No lane is going on return, however that comes."""
    lanes, working = in_lanes(shift.schedule.stations), []
    threads = ThreadPoolExecutor(len(lanes), "twinrig lane")
    try:
        for number, stations in enumerate(lanes):
            working.append(threads.submit(_work_lane, shift, stations, _cores_of(number, len(lanes))))
        _watch(shift, working, out, show_progress)
    finally:
        with deferring_signals():
            shift.interrupted.set()
            threads.shutdown()
    for lane in working:
        lane.result()


def _work_lane(shift: Shift, stations: Sequence[Station], cores: Sequence[int]) -> None:
    for station in stations:
        Lane(shift, station, cores).work()


def _cores_of(lane: int, lanes: int) -> list[int]:
    """Every engine pins itself to its last core. So where there are enough, each lane gets its own."""
    cores = sorted(os.sched_getaffinity(0))
    each = len(cores) // lanes
    return cores[lane * each : (lane + 1) * each] if lanes > 1 and each >= _CORES_OF_A_LANE else []


def _watch(shift: Shift, working: Sequence[Future[None]], out: Path | None, show_progress: Say) -> None:
    night, published, due_s = shift.night, 0, 0.0
    while wait(working, _POLL_S).not_done:
        doing = "; ".join(f"{rig}: {words}" for rig, words in dict(shift.doing).items())
        show_progress(f"{len(night.tries())} of {len(shift.schedule.jobs)}  {doing}")
        if night.length != published and time.monotonic() >= due_s:
            published, began_s = night.length, time.monotonic()
            publish(night, out)
            due_s = began_s + (time.monotonic() - began_s) / _PUBLISHING_SHARE
