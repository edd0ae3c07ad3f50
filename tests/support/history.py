"""Synthetic run histories, in the form that pruning stores."""

import itertools
import json
from datetime import UTC, datetime, timedelta

from twinrig.analysis.history import NIGHT, PRUNED_FILE, PastRun, PrunedRun
from twinrig.record.result import RunResult
from twinrig.util.documents import stamped

_numbers = itertools.count()
_TIMING = {
    "clock": "realtime",
    "ticks": 1000,
    "missed": 1,
    "longest_gap_s": 0.002,
    "late_p99_us": 4.0,
    "work_p50_us": 12.0,
    "realtime_priority": False,
}
_UNUSED_FIELDS = {
    **{key: [] for key in ("requirements", "notes", "expect", "events", "actions", "faults")},
    **{key: {} for key in ("links", "clamps", "residuals", "final")},
    "path": "",
    "stop": {"confirmed": True, "axes": {}},
    "event_count": 0,
}


def night_name(night):
    return f"{datetime(2026, 1, 1, 2) + timedelta(days=night):%Y%m%dT%H%M%S}"


def past(night, margin=5.0, *, firmware="1.0", limit="25 rad/s", check="overspeed", settings=None, **changes):
    """Return a run of `hold` on the rig `bench`, which has failed if its margin is negative."""
    number, expression = next(_numbers), f"wheel.velocity < {limit}"
    started = datetime(2026, 1, 1, 2, tzinfo=UTC) + timedelta(days=night, milliseconds=number + 1)
    planned = {"name": check, "kind": "always", "expression": expression}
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
        "checks": [planned | {"passed": bool(margin >= 0), "margin": float(margin), "unit": "rad/s"}],
        "timing": _TIMING,
        **_UNUSED_FIELDS,
    }
    settings = {"device.wheel.firmware": firmware, "scenario.checks[0].always": expression} | (settings or {})
    return PastRun(f"run-{number}", RunResult.model_validate(result | changes), None, settings)


def blocked(night, **changes):
    """Return a run that reached no device, and so has no record of its source or its firmware."""
    unknown = {"source": "simulated", "timing": _TIMING | {"ticks": 0}, "checks": []}
    return past(night, firmware="", verdict="blocked", reasons=["no such port"], **unknown, **changes)


def store_history(runs, history):
    runs.mkdir(exist_ok=True)
    with (runs / PRUNED_FILE).open("a") as file:
        for one in history:
            entry = PrunedRun(name=one.name, result=one.result, settings=one.settings)
            file.write(json.dumps(stamped("pruned", entry.to_json())) + "\n")
    return runs
