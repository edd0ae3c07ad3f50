"""Builds run records from arrays, so that checks can be evaluated without a run."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from twinrig.loop.layout import TIMING_COLUMNS, Phase
from twinrig.record import streams
from twinrig.record.plan import RunPlan
from twinrig.record.reader import RunFolder

PERIOD_S = 0.01


def plan_with(**fields):
    names = {"scenario": "test", "rig": "test", "form": "sim", "realtime": False, "seed": 0, "signals": {}}
    return RunPlan.of(**names, timing={"max_missed": 0.0, "max_gap": 0.0}, **fields)


def trace(ticks=None, aborted=False, **signals):
    """Return a record of signals in metres, at 100 Hz. `ticks` lists the ticks that ran, by default all."""
    rows = len(next(iter(signals.values())))
    times = PERIOD_S * np.array(range(rows) if ticks is None else ticks)
    units = TIMING_COLUMNS | {"time": "s"} | dict.fromkeys(signals, "m")
    columns = {"time": times, "tick.phase": np.full(rows, Phase.RUNNING), **signals}
    plan = plan_with(period_s=PERIOD_S, duration_s=times[-1] + PERIOD_S + aborted)
    record, schema = RunFolder(Path(), plan, []), streams.signal_schema(units)
    arrays = [np.array(columns.get(name, np.zeros(rows)), float) for name in schema.names]
    record.signal_table = pa.Table.from_arrays(arrays, schema=schema)
    return record


def planned(model, record, keys):
    item = model.model_validate({"name": "it", **keys})
    item.check_signals(record.running.units)
    return item.planned()
