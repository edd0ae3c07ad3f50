"""Synthetic run histories, in the form that pruning stores."""

import itertools
import json
from datetime import UTC, datetime, timedelta

from twinrig.analysis.history import NIGHT, PRUNED_FILE, PastRun

_numbers = itertools.count()


def night_name(night):
    return f"{datetime(2026, 1, 1, 2) + timedelta(days=night):%Y%m%dT%H%M%S}"


def past(night, margin=5.0, *, firmware="1.0", limit="25 rad/s", check="overspeed", settings=None, **changes):
    """Return a run of `hold` on the rig `bench`, which fails if its margin is negative."""
    number = next(_numbers)
    started = datetime(2026, 1, 1, 2, tzinfo=UTC) + timedelta(days=night, milliseconds=number + 1)
    timing = {"clock": "realtime", "ticks": 1000, "missed": 1, "emulator_missed": 0, "longest_gap_s": 0.002}
    result = {
        "format": 1,
        "scenario": "hold",
        "rig": "bench",
        "form": "bench",
        "source": "hardware",
        "sources": {"wheel": "hardware"},
        "seed": 0,
        "started": started.isoformat(),
        "labels": {NIGHT: night_name(night)},
        "verdict": "pass" if margin >= 0 else "fail",
        "reasons": [],
        "checks": [{"name": check, "margin": float(margin), "unit": "rad/s", "vacuous": False}],
        "timing": timing | {"late_p99_us": 4.0, "work_p50_us": 12.0},
    }
    kept = {"device.wheel.firmware": firmware, "scenario.checks[0].always": f"wheel.velocity < {limit}"}
    return PastRun(f"run-{number}", result | changes, None, kept | (settings or {}))


def blocked(night, **changes):
    """Return a blocked run. It identified no device, so its source and firmware are unknown."""
    unknown = {"source": "simulated", "timing": {"clock": "realtime", "ticks": 0}, "checks": []}
    return past(night, firmware="", verdict="blocked", reasons=["no such port"], **unknown, **changes)


def keep(runs, history):
    runs.mkdir(exist_ok=True)
    with (runs / PRUNED_FILE).open("a") as file:
        for one in history:
            entry = {"format": 1, "kind": "pruned", "name": one.name, "result": one.result, "settings": one.settings}
            file.write(json.dumps(entry) + "\n")
    return runs
