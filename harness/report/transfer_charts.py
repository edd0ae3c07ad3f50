"""The charts of a transfer's page."""

import numpy as np

from twinrig.record.analyses import transfer as records
from twinrig.record.analyses.map import model_label
from twinrig.record.analyses.transfer import TransferDocument
from twinrig.report import charts
from twinrig.report.charts import Chart, Trace
from twinrig.report.map_charts import PlaneView

# For the template.
BAND_LABELS, CLASS_MEANINGS = records.BAND_LABELS, records.CLASS_MEANINGS

_CLASS_COLOURS = {"believable": "#9ccbe6", "doubtful": "#f9d98b", "contradicted": "#e58a80", "unknown": "#eceff3"}
_RUN_MARKS = {
    "passed": (charts.NAVY, "circle"),
    "predicted failure": (charts.NAVY, "x"),
    "missed failure": (charts.RED, "x"),
}


def classes(transfer: TransferDocument) -> Chart:
    """Draw the class of each node of the plane, with the runs and the targets."""
    assert transfer.plane
    plane, view = transfer.plane, PlaneView(transfer.plane, transfer.variable_units)
    colours, count = [_CLASS_COLOURS[name] for name in plane.classes], len(plane.classes)
    steps = [[(n + end) / count, colour] for n, colour in enumerate(colours) for end in (0, 1)]
    traces = [view.heat_map(plane.class_index, steps, zmin=-0.5, zmax=count - 0.5, showscale=False, hoverinfo="x+y")]
    traces += [charts.swatch(name, colour) for name, colour in zip(plane.classes, colours, strict=True)]
    traces += view.boundary(plane.margin, "simulated pass/fail boundary")
    traces += [view.numbered("to run next", transfer.targets)] if transfer.targets else []
    return view.chart([*traces, *_run_marks(transfer, view)])


def gap(transfer: TransferDocument) -> Chart:
    """Draw the predicted gap over the plane."""
    assert transfer.plane
    plane, view = transfer.plane, PlaneView(transfer.plane, transfer.variable_units)
    limit = float(np.nan_to_num(np.abs(np.array(plane.gap, float))).max()) or 1.0
    surface = view.heat_map(plane.gap, charts.RED_TO_BLUE, zmin=-limit, zmax=limit, hoverongaps=False)
    marks = [trace | {"showlegend": False} for trace in _run_marks(transfer, view)]
    return view.chart([surface, *view.boundary(plane.margin, ""), *marks])


def _run_marks(transfer: TransferDocument, view: PlaneView) -> list[Trace]:
    traces = []
    for number, (name, (colour, symbol)) in enumerate(_RUN_MARKS.items()):
        if runs := [run for run in transfer.runs if bool(run.failures) + bool(run.missed) == number]:
            x, y = view.locate([run.values for run in runs])
            hover, edge = [f"{run.scenario} ({run.source})" for run in runs], {"color": "#fff", "width": 1}
            traces.append(charts.dots(name, x, y, colour, hover, size=10, symbol=symbol, line=edge))
    return traces


def margins(transfer: TransferDocument) -> Chart:
    """Draw each run's margin on the rig against its margin in each model. A perfect model lies on the diagonal."""
    traces, shown = [], [0.0]
    for number, model in enumerate(transfer.models):
        runs = [run for run in transfer.runs if None not in (run.margin, run.margins[model])]
        x, y = np.array([run.margins[model] for run in runs], float), np.array([run.margin for run in runs], float)
        hover, symbol = [run.scenario for run in runs], "circle-open" if number else "circle"
        traces.append(charts.dots(model_label(model), x, y, charts.colour_of(number), hover, size=8, symbol=symbol))
        shown += [*x, *y]
    ends = [min(shown), max(shown)]
    return charts.chart(
        [charts.curve("", ends, ends, charts.GREY, dash="dot"), *traces],
        charts.axis("simulated margin"),
        charts.axis("margin on the rig"),
        shapes=[charts.rule(along, 0, width=1) for along in "xy"],
    )
