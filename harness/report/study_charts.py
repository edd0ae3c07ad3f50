"""The charts of a tuning's page and of the experiments' pages."""

import math

import numpy as np

from twinrig.record.analyses.experiment import EqualErrorDocument, HypothesisDocument, TwinResult, label_of
from twinrig.record.analyses.tuning import TuningDocument
from twinrig.report import charts
from twinrig.report.charts import Chart


def convergence(tuning: TuningDocument, check: str | None = None) -> Chart:
    """Draw each seed's best training score by generation: the tail margin of a check, or else the objective."""
    unit = tuning.check_units[check] if check else tuning.unit_of(tuning.objective.name, tuning.objective.unit)
    traces = []
    for number, seed in enumerate(tuning.seeds):
        tails = [score.tail_margins[check] if check else score.tail_objective for score in seed.history]
        values = np.array(tails, float) / unit.scale
        line = charts.curve(f"seed {number + 1}", list(range(len(values))), values, charts.colour_of(number))
        traces.append(line | {"mode": "lines+markers", "marker": {"size": 4}})
    if check:
        ends, reserve = [0, max(len(seed.history) for seed in tuning.seeds) - 1], tuning.checks[check].reserve
        traces.append(charts.curve("reserve", ends, [reserve / unit.scale] * 2, charts.RED, dash="dash"))
    return charts.chart(traces, charts.axis("generation", tickformat="d"), {})


def clearances(result: EqualErrorDocument, twin: TwinResult) -> Chart:
    """Draw clearance against friction in a twin and in the reference model, on the same scale as the other twins."""
    values = [value for other in result.twins.values() for value in (*other.sample.twin_m, *other.sample.reference_m)]
    traces = [
        charts.dots("twin", twin.sample.friction, twin.sample.twin_m, charts.ORANGE, size=4),
        charts.dots("reference model", twin.sample.friction, twin.sample.reference_m, charts.NAVY, size=4),
    ]
    y_axis = charts.axis("clearance", "m", range=[min(values) - 0.2, max(values) + 0.2])
    return charts.chart(traces, charts.axis("friction"), y_axis, shapes=[charts.rule("y", 0)])


def roc_areas(result: HypothesisDocument) -> Chart:
    """Draw each predictor's area under the ROC curve with its interval, in a row for each group of pairs."""
    traces = []
    for number, name in enumerate(result.predictors):
        areas, colour = [group.areas[name] for group in result.groups.values()], charts.colour_of(number)
        rows = [row + 0.22 * (number - (len(result.predictors) - 1) / 2) for row in range(len(areas))]
        ends = [end for area in areas for end in (area.low, area.high, math.nan)]
        traces.append(charts.curve("", ends, np.repeat(rows, 3), colour) | {"hoverinfo": "x"})
        estimates = [area.estimate for area in areas]
        traces.append(charts.dots(label_of(name), estimates, rows, colour, size=8) | {"hoverinfo": "x"})
    y_axis = charts.rows_axis([label_of(name) for name in result.groups]) | {"showgrid": False}
    return charts.chart(
        traces, charts.axis("area under the ROC curve"), y_axis, shapes=[charts.rule("x", 0.5, charts.GREY)]
    )
