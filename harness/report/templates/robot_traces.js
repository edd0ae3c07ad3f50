// The time plots of a robot's run. They are drawn on canvases, since Plotly takes too long for a hundred plots.
const FAULT_COLOURS = {{ fault_colours | tojson }};
const ROLE_COLOURS = {
  readback: "#12284c", command: "#d9730d", sent: "#55a868", seen: "#2b9fd9", twin: "#c2338a", ahead: "#e6a3c8",
  low: "#f3d6e8", high: "#f3d6e8", margin: "#12284c", plain: "#14508f",
};
const MEMBER_COLOURS = ["#14508f", "#e4572e", "#17955a", "#8e5bd0", "#b8860b", "#009e8e", "#d5508a", "#5d6877"];
const MAX_LEGEND_ENTRIES = 8, MAX_READOUT_LINES = 20, MIN_DRAG_PX = 5;
const PAD = {left: 38, right: 1, top: 2, bottom: 15};

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const short = (value, digits = 4) => String(Number(value.toPrecision(digits)));
const faultColour = (number) => FAULT_COLOURS[number % FAULT_COLOURS.length];
const dataOf = (element) => JSON.parse(element.querySelector(":scope > script").textContent);

function decodeFloats(text) {
  const letters = atob(text), bytes = new Uint8Array(letters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = letters.charCodeAt(index);
  return new Float32Array(bytes.buffer);
}

// Text is only ever set as text, so that a user's names cannot become markup.
function addElement(parent, tag, className = "", textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), {className, textContent}));
}

// The index of the last value that is not above `wanted`, or 0.
function indexAt(sorted, wanted) {
  let low = 0, high = sorted.length - 1;
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (sorted[middle] <= wanted) low = middle; else high = middle - 1;
  }
  return low;
}

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least * 0.999);
}

function ticksBetween(low, high, most) {
  const step = roundStep((high - low) / most), first = Math.ceil(low / step);
  return Array.from({length: Math.floor(high / step) - first + 1}, (_, index) => (first + index) * step);
}

// Give a canvas the screen's resolution, clear it, and return its context in CSS pixels.
function blankContext(canvas) {
  const {clientWidth: width, clientHeight: height} = canvas, context = canvas.getContext("2d");
  const [wide, high] = [width, height].map((size) => Math.round(size * devicePixelRatio));
  if (canvas.width !== wide || canvas.height !== high) Object.assign(canvas, {width: wide, height: high});
  context.reset();
  context.scale(devicePixelRatio, devicePixelRatio);
  return {context, width, height};
}

// Call `onMove` from each press of the pointer until its release, and then `onEnd`.
function onDrag(element, onMove, onEnd = () => {}) {
  element.addEventListener("pointerdown", (start) => {
    if (start.button || start.target.closest("button")) return;
    const drag = new AbortController(), {signal} = drag;
    let last = start;
    onMove(start, start, start);
    addEventListener("pointermove", (event) => { onMove(event, start, last); last = event; }, {signal});
    for (const type of ["pointerup", "pointercancel"]) {
      addEventListener(type, (event) => { drag.abort(); onEnd(event, start); }, {signal});
    }
  });
}

class Trace {
  constructor(div, timeline) {
    Object.assign(this, dataOf(div), {div, timeline, isStale: true, isVisible: false});
    let member = 0;
    this.series = this.series.map((line) => {
      // An altered copy comes directly before its member, and has a paler form of the same colour.
      const own = MEMBER_COLOURS[(line.role === "member" ? member++ : member) % MEMBER_COLOURS.length];
      const colour = ROLE_COLOURS[line.role] ?? own + (line.role === "altered" ? "66" : "");
      return {...line, colour, x: decodeFloats(line.x), y: decodeFloats(line.y)};
    });
    this.canvas = addElement(div, "canvas");
    this.selection = addElement(div, "div", "selection");
    this.cursor = addElement(div, "div", "cursor");
    if (member > 1 || this.series.some(({role}) => role === "altered")) this.addLegend();
    this.listen();
  }

  addLegend() {
    const key = addElement(this.div.previousElementSibling, "span", "key");
    const members = this.series.filter(({role}) => role === "member"), altered = this.series.filter(({role}) => role === "altered");
    const entries = members.length <= MAX_LEGEND_ENTRIES ? members.map((line) => [line.name, [line]]) : [];
    for (const [name, lines] of altered.length ? [...entries, ["seen", altered]] : entries) {
      const button = addElement(key, "button");
      addElement(button, "i").style.background = lines[0].colour;
      button.append(name);
      button.onclick = () => {
        for (const line of lines) line.isHidden = !line.isHidden;
        button.ariaPressed = String(!lines[0].isHidden);
        this.draw();
      };
    }
  }

  listen() {
    const {div, timeline, selection} = this, zoom = (detail) => div.dispatchEvent(new CustomEvent("zoom", {detail, bubbles: true}));
    const span = (...events) => events.map((event) => this.timeAt(event)).sort((a, b) => a - b);
    onDrag(div, (event, start) => {
      const [left, right] = span(event, start).map((time_s) => this.xOf(time_s));
      Object.assign(selection.style, {left: `${left}px`, width: `${right - left}px`});
    }, (event, start) => {
      selection.style.width = 0;
      if (event.type !== "pointerup") return;
      const [from, to] = span(event, start);
      if (Math.abs(event.clientX - start.clientX) < MIN_DRAG_PX) timeline.seek(this.timeAt(event));
      else if (to - from > 1e-6 * timeline.end_s) zoom([from, to]);
    });
    div.ondblclick = () => zoom([0, timeline.end_s]);
    div.onpointerleave = () => { readout.hidden = true; };
    div.onpointermove = (event) => {
      const time_s = this.timeAt(event);
      const values = this.shown.slice(0, MAX_READOUT_LINES).map(({name, x, y}) => `${name}: ${short(y[indexAt(x, time_s)], 5)}`);
      Object.assign(readout, {hidden: false, textContent: [`${time_s.toFixed(3)} s`, ...values].join("\n")});
      readout.style.left = `${Math.min(event.clientX + 14, innerWidth - readout.offsetWidth - 20)}px`;
      readout.style.top = `${Math.min(event.clientY + 14, innerHeight - readout.offsetHeight)}px`;
    };
  }

  get shown() { return this.series.filter((line) => !line.isHidden); }

  xOf(time_s) {
    const [from, to] = this.timeline.range;
    return PAD.left + (time_s - from) / (to - from) * this.plotWidth;
  }

  timeAt(event) {
    const [from, to] = this.timeline.range, x = event.clientX - this.div.getBoundingClientRect().left;
    return from + clamp((x - PAD.left) / this.plotWidth, 0, 1) * (to - from);
  }

  // The first and last points of a line that the time range needs.
  extentOf({x}) {
    const [from, to] = this.timeline.range;
    return [indexAt(x, from - 1e-6), Math.min(indexAt(x, to) + 1, x.length - 1)];
  }

  valueRange() {
    let [low, high] = this.worst ? [0, 0] : [Infinity, -Infinity];
    for (const line of this.shown) {
      const [first, last] = this.extentOf(line);
      for (const value of line.y.subarray(first, last + 1)) {
        if (Number.isFinite(value)) { low = Math.min(low, value); high = Math.max(high, value); }
      }
    }
    if (low > high) return [-1, 1];
    const margin = Math.max(0.07 * (high - low), 1e-4 * Math.abs(high)) || 1;
    return [low - margin, high + margin];
  }

  draw() {
    const {context, width, height} = blankContext(this.canvas), [low, high] = this.valueRange();
    if (!width) return;
    this.isStale = false;
    this.plotWidth = width - PAD.left - PAD.right;
    const plotHeight = height - PAD.top - PAD.bottom, bottom = PAD.top + plotHeight, right = width - PAD.right;
    const yOf = (value) => clamp(bottom - (value - low) / (high - low) * plotHeight, -1e4, 1e4);
    const rule = (colour, x, y, wide, tall) => { context.fillStyle = colour; context.fillRect(Math.floor(x), Math.floor(y), wide, tall); };
    const label = (text, x, y, textAlign) => Object.assign(context, {fillStyle: "#5d6877", textAlign}).fillText(text, x, y, textAlign === "right" ? x : 99);
    Object.assign(context, {font: `9.5px ${getComputedStyle(this.div).fontFamily}`, textBaseline: "middle", lineJoin: "round"});
    for (const value of ticksBetween(low, high, plotHeight / 14)) {
      const isExtreme = value && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e6);
      rule("#e9ecf0", PAD.left, yOf(value), this.plotWidth, 1);
      label(isExtreme ? Number(short(value)).toExponential() : short(value, 6), PAD.left - 4, Math.max(yOf(value), 5), "right");
    }
    for (const time_s of ticksBetween(...this.timeline.range, this.plotWidth / 45)) {
      rule("#e9ecf0", this.xOf(time_s), PAD.top, 1, plotHeight);
      if (this.xOf(time_s) < right - 12) label(`${short(time_s, 8)} s`, this.xOf(time_s), bottom + 8, "center");
    }
    context.strokeStyle = "#aab2bd";
    context.strokeRect(PAD.left + 0.5, PAD.top + 0.5, this.plotWidth - 1, plotHeight - 1);
    context.save();
    context.rect(PAD.left, PAD.top, this.plotWidth, plotHeight);
    context.clip();
    this.timeline.faults.forEach(({windows}, number) => {
      for (const [from, to] of windows) rule(`${faultColour(number)}1c`, this.xOf(from), 0, Math.max(this.xOf(to) - this.xOf(from), 1), height);
    });
    for (const {at_s} of this.timeline.marks) rule("#7a1f6e55", this.xOf(at_s), 0, 1, height);
    if (this.worst) rule("#bb1f26", 0, yOf(0), width, 1);
    // What was sent is often the command again, which must stay visible.
    for (const line of this.shown.sort((a, b) => (b.role === "sent") - (a.role === "sent"))) this.drawLine(context, line, yOf);
    context.restore();
    if (this.worst && this.xOf(this.worst[0]) >= PAD.left) {
      context.beginPath();
      context.arc(this.xOf(this.worst[0]), yOf(this.worst[1]), 3.5, 0, 2 * Math.PI);
      Object.assign(context, {fillStyle: this.failed ? "#bb1f26" : "#17753a"}).fill();
    }
    this.moveCursor();
  }

  drawLine(context, line, yOf) {
    const [first, last] = this.extentOf(line), {x, y} = line;
    context.beginPath();
    for (let index = first; index <= last; index++) {
      if (Number.isNaN(y[index])) continue;
      // A line that starts with a short stroke also shows a single point between two gaps.
      if (index === first || Number.isNaN(y[index - 1])) context.moveTo(this.xOf(x[index]) - 1, yOf(y[index]));
      context.lineTo(this.xOf(x[index]), yOf(y[index]));
    }
    Object.assign(context, {strokeStyle: line.colour, lineWidth: 1}).stroke();
  }

  moveCursor() {
    const {time_s, range: [from, to]} = this.timeline;
    this.cursor.hidden = !(time_s > from && time_s <= to);
    this.cursor.style.transform = `translateX(${this.xOf(time_s)}px)`;
  }

  // Only plots near the viewport are drawn, so that the page stays quick with any number of joints.
  refresh() {
    if (this.isVisible) this.isStale ? this.draw() : this.moveCursor();
  }

  invalidate() {
    this.isStale = true;
    this.refresh();
  }
}

const readout = Object.assign(addElement(document.body, "div", "readout"), {hidden: true});

function startTraces(section, timeline) {
  const traces = new Map([...section.querySelectorAll(".trace")].map((div) => [div, new Trace(div, timeline)]));
  const nearby = new IntersectionObserver((entries) => {
    for (const {target, isIntersecting} of entries) Object.assign(traces.get(target), {isVisible: isIntersecting}).refresh();
  }, {rootMargin: "600px"});
  for (const div of traces.keys()) nearby.observe(div);
  const invalidate = () => traces.forEach((trace) => trace.invalidate());
  addEventListener("resize", invalidate);
  addEventListener("beforeprint", () => traces.forEach((trace, div) => div.closest("details:not([open])") || trace.draw()));
  section.parentElement.addEventListener("zoom", ({detail}) => { timeline.range = detail; invalidate(); });
  timeline.followers.push(() => traces.forEach((trace) => trace.refresh()));
  for (const button of section.querySelectorAll("button[data-role]")) {
    const roles = button.dataset.role === "high" ? ["low", "high"] : [button.dataset.role];
    button.firstElementChild.style.background = ROLE_COLOURS[roles[0]];
    button.onclick = () => {
      const isHidden = button.ariaPressed === "true";
      button.ariaPressed = String(!isHidden);
      for (const div of button.closest("h3").nextElementSibling.querySelectorAll(".trace")) {
        for (const line of traces.get(div).series) if (roles.includes(line.role)) line.isHidden = isHidden;
        traces.get(div).invalidate();
      }
    };
  }
}
