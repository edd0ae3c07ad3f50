"use strict";
const FAULT_COLOURS = {{ fault_colours | tojson }};
const STYLES = {
  readback: {color: "#12284c", width: 1.5},
  twin: {color: "#e4572e", width: 2.4, dash: "6px,3px"},
  ahead: {color: "#f2a65a", width: 1},
  seen: {color: "#2b9fd9", width: 1},
  sent: {color: "#55a868", width: 1, shape: "hv"},
  command: {color: "#8a94a3", width: 1.2, dash: "2px,2px", shape: "hv"},
  margin: {color: "#12284c", width: 1.4},
  plain: {color: "#14508f", width: 1.3},
  limit: {color: "#bb1f26", width: 1.5},
  low: {width: 0},
  high: {width: 0},
};
// A band is two lines. The high one must come directly after the low one, because it fills down to the previous trace.
const BAND = {low: {showlegend: false}, high: {fill: "tonexty", fillcolor: "rgba(228,87,46,0.2)"}};
const LEGEND = {orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", bgcolor: "rgba(0,0,0,0)", traceorder: "normal"};
const LABELS = new Set(["name", "text", "hovertext", "ticktext", "ticksuffix"]);
const MAX_MARK_LABELS = 15;
const AXIS = {gridcolor: "#e9ecf0", linecolor: "#aab2bd", zeroline: false, showline: true, mirror: true, exponentformat: "SI"};

// Plotly interprets labels as HTML, so they must be escaped.
const escapeHtml = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const decodeFloats = (text) => new Float64Array(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);
const faultColour = (number) => FAULT_COLOURS[number % FAULT_COLOURS.length];
const boxes = (windows, low, high) => windows.map(([from, to]) => `M${from},${low}H${to}V${high}H${from}Z`).join("");
const timeAxis = (timeline) => ({...AXIS, range: [...timeline.range], ticksuffix: " s", exponentformat: "none"});

function escapeLabels(value, isLabel = false) {
  if (typeof value === "string") return isLabel ? escapeHtml(value) : value;
  if (Array.isArray(value)) return value.map((item) => escapeLabels(item, isLabel));
  if (value === null || typeof value !== "object") return value;
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, escapeLabels(item, LABELS.has(key))]));
}

function faultShapes(timeline, styleOf) {
  return timeline.faults.flatMap((fault, number) => fault.windows.length
    ? [{type: "path", fillcolor: faultColour(number), line: {width: 0}, layer: "below", ...styleOf(fault, number)}] : []);
}

// Label each fault at the start of its first visible window.
function faultLabels({faults, range: [left, right]}) {
  return faults.flatMap((fault, number) => fault.windows.filter(([, to]) => to > left).slice(0, 1).map(([from]) => ({
    text: escapeHtml(fault.name), x: Math.max(from, left), y: number + 0.5, showarrow: false,
    xanchor: from > right - 0.12 * (right - left) ? "right" : "left",
  })));
}

// Plotly is slow with many shapes and labels, so all event marks share one path and only the first few have labels.
function markLabels({marks, range: [left, right]}) {
  return marks.filter(({at_s}) => at_s >= left && at_s <= right).slice(0, MAX_MARK_LABELS).map((mark, number) => ({
    text: escapeHtml(mark.name), x: mark.at_s, xanchor: "left", yref: "paper", y: 1, yshift: -13 * (number % 5),
    showarrow: false, font: {color: "#7a1f6e"}, bgcolor: "rgba(255,255,255,0.75)",
  }));
}

const labelsFor = (div, timeline) =>
  div.dataset.kind === "faults" ? faultLabels(timeline) : div.classList.contains("wide") ? markLabels(timeline) : [];

const FIGURES = {
  // A plot without a shared time axis, given as Plotly traces and layout.
  chart(data) {
    const {traces, layout} = escapeLabels(data);
    for (const key of Object.keys(layout).filter((key) => /^[xy]axis/.test(key))) {
      layout[key] = {...AXIS, automargin: true, ...layout[key]};
    }
    return [traces, {legend: LEGEND, hovermode: "closest", margin: {l: 52, r: 24, t: layout.showlegend ? 28 : 6, b: 36}, ...layout}];
  },

  lines(data, timeline, div) {
    const hasLegend = div.classList.contains("wide") || data.lines.length > 1;
    const traces = data.lines.map((line, number) => ({
      name: escapeHtml(line.name), x: decodeFloats(line.x), y: decodeFloats(line.y), mode: "lines", line: STYLES[line.role],
      legendrank: -number, yhoverformat: ".5~g", legendgroup: line.role in BAND ? "band" : "", ...BAND[line.role],
    }));
    const shapes = faultShapes(timeline, (fault) => ({path: boxes(fault.windows, 0, 1), yref: "paper", opacity: 0.12}));
    if (timeline.marks.length) {
      const path = timeline.marks.map(({at_s}) => `M${at_s},0V1`).join(""), isCrowded = timeline.marks.length > MAX_MARK_LABELS;
      const line = {color: "#7a1f6e", width: 1, dash: isCrowded ? "solid" : "dot"};
      shapes.push({type: "path", path, yref: "paper", line, ...isCrowded && {layer: "below", opacity: 0.15}});
    }
    const annotations = labelsFor(div, timeline);
    if (data.worst) {
      const marker = {color: data.broken ? "#bb1f26" : "#17753a", size: 8};
      traces.push({name: "worst margin", x: [data.worst[0]], y: [data.worst[1]], mode: "markers", marker, cliponaxis: false});
      shapes.push({type: "line", xref: "paper", x0: 0, x1: 1, y0: 0, y1: 0, line: {color: "#bb1f26", width: 1.5}});
    }
    return [traces, {
      xaxis: timeAxis(timeline), yaxis: {...AXIS, rangemode: data.worst ? "tozero" : "normal"}, shapes, annotations,
      showlegend: hasLegend, legend: LEGEND,
      margin: {l: 52, r: 24, t: hasLegend ? 28 : 4, b: 20}, hovermode: "x unified",
    }];
  },

  faults(_, timeline, div) {
    const count = timeline.faults.length;
    div.style.height = `${16 * count + 2}px`;
    return [[], {
      xaxis: {...timeAxis(timeline), visible: false}, yaxis: {range: [count, 0], visible: false, fixedrange: true},
      shapes: faultShapes(timeline, (fault, number) => ({path: boxes(fault.windows, number + 0.06, number + 0.94), opacity: 0.4})),
      annotations: faultLabels(timeline),
      margin: {l: 52, r: 24, t: 1, b: 1},
    }];
  },

  histogram({edges, counts}) {
    const micro = (exponent) => Number((10 ** exponent).toPrecision(2)), powers = edges.filter(Number.isInteger);
    const bars = {
      type: "bar", x: edges.slice(0, -1), y: counts, offset: 0, width: 0.9 * (edges[1] - edges[0]), marker: {color: "#14508f"},
      hovertext: counts.map((count, bin) => `${count} ticks, ${bin ? micro(edges[bin]) : 0} to ${micro(edges[bin + 1])} µs`),
      hoverinfo: "text",
    };
    const ticktext = powers.map((power) => power < 3 ? `${power < 0 ? "≤" : ""}${micro(power)} µs` : `${micro(power - 3)} ms`);
    return [[bars], {
      xaxis: {...AXIS, tickvals: powers, ticktext, range: [edges[0], edges.at(-1)]},
      yaxis: {...AXIS, type: "log", dtick: 1, range: [-0.3, Math.log10(Math.max(...counts)) + 0.2]},
      margin: {l: 52, r: 24, t: 28, b: 20},
    }];
  },
};

function zoomTogether(div, timeline) {
  timeline.plots.push(div);
  div.on("plotly_relayout", (change) => {
    if (!("xaxis.range[0]" in change || "xaxis.range[1]" in change || "xaxis.autorange" in change)) return;
    const range = change["xaxis.autorange"] ? [timeline.start_s, timeline.end_s] : [...div.layout.xaxis.range];
    div.dispatchEvent(new CustomEvent("zoom", {detail: range, bubbles: true}));
  });
}

function draw(div) {
  const timeline = undrawn.get(div);
  if (!undrawn.delete(div)) return;
  const [traces, layout] = FIGURES[div.dataset.kind](JSON.parse(div.firstElementChild.textContent), timeline, div);
  const font = {family: getComputedStyle(div).fontFamily, size: 10.5, color: "#1b2430"};
  const config = {displayModeBar: false, doubleClick: "autosize", showTips: false, typesetMath: false};
  Plotly.newPlot(div, traces, {...layout, font, width: div.clientWidth, height: div.clientHeight}, config);
  if (["lines", "faults"].includes(div.dataset.kind)) zoomTogether(div, timeline);
}

// Draw each plot only when it nears the viewport, so that a page with many runs opens quickly.
const undrawn = new Map();
const observer = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => draw(entry.target)),
  {rootMargin: "3000px"},
);
const timelines = new Map();
for (const script of document.querySelectorAll("script.timeline")) {
  const timeline = {start_s: 0, faults: [], marks: [], ...JSON.parse(script.textContent), plots: []};
  timeline.range = [timeline.start_s, timeline.end_s];
  timelines.set(script.parentElement, timeline);
  // A robot's plots, which are not Plotly's, send and follow this event too.
  script.parentElement.addEventListener("zoom", (event) => {
    event.stopPropagation();
    timeline.range = event.detail;
    for (const plot of timeline.plots) {
      Plotly.relayout(plot, {"xaxis.range": [...timeline.range], annotations: labelsFor(plot, timeline)});
    }
  });
}
for (const div of document.querySelectorAll(".plot")) {
  undrawn.set(div, timelines.get(div.closest(":has(> script.timeline)")));
  observer.observe(div);
}
const printable = () => [...undrawn.keys()].filter((div) => !div.closest("details:not([open])"));
printable().filter((div) => div.closest("article") === document.querySelector(".plot").closest("article")).forEach(draw);
addEventListener("beforeprint", () => printable().forEach(draw));
