"""Measurements, against responses whose figures are known in closed form."""

import math
import re

import numpy as np
import pytest

from support.traces import PERIOD_S, planned, trace
from twinrig.analysis.judge.measurements import take_measurement
from twinrig.analysis.summary import summarise
from twinrig.report.run_page import write_report
from twinrig.schema.measurement import Measurement
from twinrig.util.errors import FileError

NAN = np.nan
SINCE_STEP_S = np.maximum(PERIOD_S * np.arange(2000) - 1, 0)
FASTEST = {"name": "fastest", "highest": "wheel.command.velocity"}


def taken(keys, x, **more):
    record = trace(x=x, **more)
    return take_measurement(record, planned(Measurement, record, keys)).to_json()


@pytest.mark.parametrize(("initial", "target"), [(0, 4), (3, -5)])
def test_a_first_order_step(initial, target):
    x = target + (initial - target) * np.exp(-SINCE_STEP_S / 0.5)
    step = {"target": f"{target} m", "between": ["1 s", "20 s"]}
    assert taken({"rise_time": "x"} | step, x)["value"] == pytest.approx(0.5 * math.log(9), abs=1e-4)
    assert taken({"overshoot": "x"} | step, x)["value"] == 0
    for band, share in ({}, 0.02), ({"band": "5 %"}, 0.05), ({"band": "10 cm"}, 0.1 / abs(target - initial)):
        late_s = taken({"settling_time": "x"} | step | band, x)["value"] + 0.5 * math.log(share)
        assert 0 <= late_s <= PERIOD_S


@pytest.mark.parametrize("sign", [1, -1])
def test_a_second_order_step_overshoots_and_settles_only_when_it_stays(sign):
    x = sign * (1 - np.exp(-SINCE_STEP_S) * (np.cos(3 * SINCE_STEP_S) + np.sin(3 * SINCE_STEP_S) / 3))
    step = {"target": f"{sign} m", "between": ["1 s", "20 s"]}
    assert taken({"overshoot": "x"} | step, x)["value"] == pytest.approx(math.exp(-math.pi / 3), abs=1e-4)
    # Its peaks are exp(-n pi / 3) from the target, at n pi / 3. The third is the last outside 2 %.
    assert math.pi < taken({"settling_time": "x"} | step, x)["value"] < 4 * math.pi / 3


@pytest.mark.parametrize(
    ("keys", "value", "unit"),
    [
        ({"mean": "x"}, (1 + 7 * 3 - 2 + 5) / 10, "m"),
        ({"mean": "x", "between": ["0 s", "30 ms"]}, (1 + 3 * 3) / 4, "m"),
        ({"rms": "x / 2 s"}, math.sqrt((1 + 7 * 9 + 4 + 25) / 10) / 2, "m/s"),
        ({"percentile": "x", "rank": "50 %"}, 3, "m"),
        ({"percentile": "x", "rank": "100 %"}, 5, "m"),
        ({"lowest": "x"}, -2, "m"),
        ({"highest": "x", "between": ["0 s", "80 ms"]}, 3, "m"),
        ({"value": "x", "at": "70 ms"}, 3, "m"),
        ({"value": "x", "at": "80 ms"}, -2, "m"),
        ({"value": "time", "when": "x > 2 m"}, 0.01, "s"),
        ({"value": "x", "when": "x > 2 m", "between": ["20 ms", "1 s"]}, 5, "m"),
        ({"time_from": "x > 2 m", "to": "x < 2 m"}, 0.07, "s"),
        ({"overshoot": "x", "initial": "0 m", "target": "4 m"}, 0.25, ""),
    ],
)
def test_figures_count_time_and_not_rows(keys, value, unit):
    found = taken(keys, [1, 3, -2, 5], ticks=[0, 1, 8, 9])
    assert (found["value"], found["unit"], found["passed"], found["margin"]) == (pytest.approx(value), unit, None, None)


@pytest.mark.parametrize(
    ("limits", "passed", "margin"),
    [({"max": "2 m"}, True, 0), ({"max": "150 cm"}, False, -0.5), ({"min": "1 m", "max": "9 m"}, True, 1)],
)
def test_limits_give_a_signed_margin(limits, passed, margin):
    found = taken({"highest": "x"} | limits, [0, 2])
    assert (found["passed"], found["broken"], found["margin"]) == (passed, not passed, margin)


@pytest.mark.parametrize(
    ("keys", "x", "words"),
    [
        ({"mean": "x"}, [1, NAN], "not numbers"),
        ({"lowest": "1 m / x"}, [1, 0], "not numbers"),
        ({"mean": "x", "between": ["0 s", "1 s"]}, [1, 1], "ended before its window"),
        ({"mean": "x", "between": ["1 s", "2 s"]}, [1, 1], "no data"),
        ({"value": "x", "at": "1 s"}, [1, 1], "no data at 1 s"),
        ({"value": "x", "when": "x > 0 m"}, [NAN, 1], "not numbers"),
        ({"time_from": "x > 0 m", "to": "x > 5 m"}, [0, 1], "`x > 5 m` never turns true"),
        ({"rise_time": "x", "target": "2 m"}, [0, 1], "never gets 90 %"),
        ({"rise_time": "x", "initial": "0 m", "target": "2 m"}, [1, 2], "past 10 %"),
        ({"overshoot": "x", "target": "2 m"}, [2, 3], "no step"),
        ({"settling_time": "x", "target": "2 m"}, [0, 2, 3], "outside its band"),
    ],
)
def test_what_cannot_be_taken_says_why(keys, x, words):
    found = taken(keys, x)
    assert (found["value"], found["passed"], found["broken"], words in found["missing"]) == (None, False, False, True)


def test_an_aborted_run_gives_only_what_was_complete():
    assert "missing" in taken({"mean": "x"}, [1, 3], aborted=True)
    assert taken({"mean": "x", "between": ["0 s", "10 ms"]}, [1, 3], aborted=True)["value"] == 2


@pytest.mark.parametrize(
    ("measurement", "verdict", "words"),
    [
        (FASTEST | {"max": "21 rad/s"}, "pass", "20 rad/s, margin +1 rad/s (at most 21 rad/s)"),
        (FASTEST | {"max": "19 rad/s"}, "fail", "fastest is 20 rad/s, and must be at most 19 rad/s"),
        (FASTEST, "invalid", "has no checks"),
        (FASTEST | {"between": ["0 s", "5 s"], "max": "21 rad/s"}, "invalid", "fastest could not be taken"),
        ({"name": "x", "rms": "wheel.velocity - wheel.twin.velocity", "max": "1 rad/s"}, "invalid", "with itself"),
    ],
)
def test_a_limit_counts_as_a_check(lab, measurement, verdict, words):
    run = lab.run(lab.scenario(checks=None, measurements=[measurement]), form="sim")
    assert (run.verdict, words in summarise(run.evaluation)) == (verdict, True), run.reasons


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, "measurements[0] needs exactly one of value, time_from"),
        ({"value": "wheel.velocity"}, "needs exactly one of `at`"),
        ({"value": "time", "at": "1 s", "between": ["0 s", "1 s"]}, "between cannot be used with `at`"),
        ({"mean": "3 m"}, "mean names no signal"),
        ({"mean": "time > 0 s"}, "mean is a condition"),
        ({"mean": "time", "target": "1 s"}, "target cannot be used with mean"),
        ({"mean": "time", "min": "2 s", "max": "1 s"}, "min is above `max`"),
        ({"percentile": "time", "rank": 99}, "Write 99 %"),
        ({"time_from": "time > 0 s", "to": "time"}, "to is a number"),
        ({"rise_time": "wheel.velocity"}, "target is missing"),
        ({"rise_time": "wheel.velocity", "target": "1 m"}, "target is 1 m, which does not convert to rad/s"),
        (
            {"rise_time": "wheel.velocity", "target": "1 rpm", "max": "1 rpm"},
            "max is 1 rpm, which does not convert to s",
        ),
        ({"overshoot": "time", "target": "1 s", "initial": "1 s"}, "initial equals `target`"),
        ({"settling_time": "wheel.velocity", "target": "1 rpm", "band": 2}, "band is 2; it needs a unit"),
    ],
)
def test_a_bad_measurement_names_its_key(lab, keys, words):
    with pytest.raises(FileError, match=re.escape(words)):
        lab.prepare(lab.scenario(measurements=[{"name": "x"} | keys]), form="sim")


def test_commissioning_finds_a_sluggish_drive_and_reports_it(lab):
    run = lab.run("commissioning", changes={"axes.wheel.emulator.inertia": "2e-3 kg*m^2"})
    rise = run.result["measurements"][0]
    assert (run.verdict, rise["passed"], rise["margin"]) == ("fail", False, pytest.approx(0.08 - rise["value"]))
    page = write_report([run], lab.folder / "report.html").read_text(encoding="utf-8")
    for words in (f"{1000 * rise['value']:.4g} ms", "rise_time: wheel.velocity", "margin of stops-when-told"):
        assert words in page
