// The controls and the timeline of a robot's playback. The scene and the plots' cursors follow its time.
const MAX_FAULT_LANES = 6, MAX_LABELLED_MARKS = 15, MAX_MARK_LANES = 3;
const KEY_STEP_S = 0.01;

function fillTrack(track, timeline, failures) {
  const percent = (time_s) => `${100 * time_s / timeline.end_s}%`;
  const place = (element, time_s) => {
    element.style.left = percent(time_s);
    element.classList.toggle("before", time_s > 0.8 * timeline.end_s && element.textContent !== "");
    return element;
  };
  const addLane = (className = "") => addElement(track, "div", `lane ${className}`);
  // A mark goes into the first lane in which its label has room, or else into the one that is free soonest.
  for (const [marks, tone] of [[failures, "failed"], [timeline.marks, "aborted"]]) {
    const lanes = [];
    for (const {name, at_s} of marks) {
      const button = addElement(track, "button", tone, marks.length > MAX_LABELLED_MARKS ? "" : name);
      button.ariaLabel = button.title = `${name} at ${short(at_s, 6)} s`;
      button.onclick = () => timeline.seek(at_s);
      const width = place(button, at_s).offsetWidth;
      const left = track.clientWidth * at_s / timeline.end_s - width * button.classList.contains("before");
      if (lanes.length < MAX_MARK_LANES && lanes.every(({end}) => end > left)) lanes.push({div: addLane(), end: -Infinity});
      const lane = lanes.find(({end}) => end <= left) ?? lanes.reduce((a, b) => a.end <= b.end ? a : b);
      lane.div.append(button);
      lane.end = left + width;
    }
  }
  const faultLanes = counting(Math.min(timeline.faults.length, MAX_FAULT_LANES)).map(() => addLane());
  timeline.faults.forEach(({name, windows}, number) => {
    const lane = faultLanes[number % MAX_FAULT_LANES];
    for (const [from, to] of windows) {
      const bar = place(addElement(lane, "div", "window"), from);
      Object.assign(bar.style, {width: percent(to - from), background: faultColour(number)});
      bar.title = `${name}, ${short(from, 6)} s to ${short(to, 6)} s`;
    }
    if (timeline.faults.length <= MAX_FAULT_LANES) {
      place(addElement(lane, "span", "", windows.length ? name : `${name}: never active`), windows[0]?.[0] ?? 0);
    }
  });
  const scale = addLane("scale");
  for (const time_s of ticksBetween(0, 0.96 * timeline.end_s, 12)) {
    addElement(scale, "span", "", `${short(time_s, 8)} s`).style.left = percent(time_s);
  }
  const cursor = addElement(track, "div", "cursor");
  timeline.followers.push((time_s) => { cursor.style.left = percent(time_s); });
}

function startPlayer(player, timeline) {
  const data = dataOf(player), scene = new Scene(player.querySelector(".scene"), data);
  const [button, speed, clock, track] = [".play", "select", "output", ".track"].map((part) => player.querySelector(part));
  let request = 0;
  const pause = () => { cancelAnimationFrame(request); request = 0; button.textContent = "Play"; };
  const advance = (last_ms) => {
    request = requestAnimationFrame((now_ms) => {
      // A hidden tab gets no frames, and must not jump ahead when it is shown again.
      timeline.seek(timeline.time_s + speed.value * Math.min((now_ms - (last_ms ?? now_ms)) / 1000, 0.25));
      if (timeline.time_s < timeline.end_s) advance(now_ms); else pause();
    });
  };
  button.onclick = () => {
    if (request) return pause();
    if (timeline.time_s >= timeline.end_s) timeline.seek(0);
    button.textContent = "Pause";
    advance();
  };
  fillTrack(track, timeline, data.failures);
  onDrag(track, (event) => {
    const {left, width} = track.getBoundingClientRect();
    timeline.seek((event.clientX - left) / width * timeline.end_s);
  });
  Object.assign(track, {ariaValueMin: 0, ariaValueMax: timeline.end_s});
  track.onkeydown = (event) => {
    const step_s = KEY_STEP_S * (event.shiftKey ? 10 : 1);
    const by_s = {ArrowLeft: -step_s, ArrowRight: step_s, Home: -Infinity, End: Infinity}[event.key];
    if (by_s) timeline.seek(timeline.time_s + by_s);
    else if (event.key === " " && event.target === track) button.click();
    else return;
    event.preventDefault();
  };
  timeline.followers.push((time_s) => {
    clock.value = `${(track.ariaValueNow = time_s.toFixed(3))} s`;
    scene.draw(time_s);
  });
  timeline.seek(data.failures[0]?.at_s ?? 0);
}

for (const section of document.querySelectorAll("section.robot")) {
  const timeline = JSON.parse(section.parentElement.querySelector(":scope > script.timeline").textContent);
  Object.assign(timeline, {range: [0, timeline.end_s], time_s: 0, followers: []});
  timeline.seek = (time_s) => {
    timeline.time_s = clamp(time_s, 0, timeline.end_s);
    for (const follow of timeline.followers) follow(timeline.time_s);
  };
  startTraces(section, timeline);
  section.querySelectorAll(".player").forEach((player) => startPlayer(player, timeline));
}
