"""Logs that the first release imported or exported still open."""

import numpy as np
import pytest

from support.lab import ODRIVE, SAMPLES
from twinrig.logs.reading import Decoding, read_log

EXPORTS = SAMPLES / "exports-1"


def test_an_imported_log():
    log = read_log(SAMPLES / "imported-1.csv")
    assert (log.source, log.started, log.time_s.tolist()) == ("imported", "2025-06-30T14:03:07+00:00", [0, 0.25, 0.5])
    values, unit = log.column("Moment")
    assert (values.tolist(), unit) == (pytest.approx([0.25, np.nan, -0.5], nan_ok=True), "Nm")


@pytest.mark.parametrize("name", ["signals.csv", "bus.log", "bus.asc", "bus.blf"])
def test_an_export(name):
    log = read_log(EXPORTS / name, decoding=Decoding(rig=ODRIVE))
    speeds, unit = log.column("wheel.velocity")
    assert (log.source, log.started[:10], unit) == ("emulated", "2026-12-25", "rad/s")
    assert np.isclose(speeds, 20.08964307).any()
