// Draws a robot on a 2D canvas. Every shape is convex, so shapes are painted from the furthest to the nearest.
const FOCAL_LENGTH = 2.4;  // in heights of the canvas
const ROUND_SIDES = 14, GRID_LINES = 14, SHADES = 6;

const plus = (a, b) => [a[0] + b[0], a[1] + b[1], a[2] + b[2]];
const minus = (a, b) => [a[0] - b[0], a[1] - b[1], a[2] - b[2]];
const scaled = (a, factor) => [a[0] * factor, a[1] * factor, a[2] * factor];
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const cross = (a, b) => [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]];
const unit = (a) => scaled(a, 1 / (Math.hypot(...a) || 1));
const counting = (length) => Array.from({length}, (_, index) => index);

function placed({position, orientation: [w, ...axis]}, point) {
  const twice = scaled(cross(axis, point), 2);
  return plus(plus(position, point), plus(scaled(twice, w), cross(axis, twice)));
}

// A solid made of rings around the z axis, from the bottom up. Each ring is [radius in x, radius in y, z].
function ringSolid(rings, sides) {
  const angles = counting(sides).map((side) => 2 * Math.PI * (side + 0.5) / sides);
  const vertices = rings.flatMap(([x, y, z]) => angles.map((angle) => [x * Math.cos(angle), y * Math.sin(angle), z]));
  const walls = counting(sides * (rings.length - 1)).map((corner) => {
    const next = corner - corner % sides + (corner + 1) % sides;
    return [corner, next, next + sides, corner + sides];
  });
  return {vertices, faces: [...walls, counting(sides).reverse(), counting(sides).map((side) => vertices.length - sides + side)]};
}

// Spheres and capsules are two points and a radius. All others are vertices and faces.
const SOLIDS = {
  sphere: ({size: [radius]}) => ({vertices: [[0, 0, 0], [0, 0, 0]], radius}),
  capsule: ({size: [radius, half]}) => ({vertices: [[0, 0, -half], [0, 0, half]], radius}),
  cylinder: ({size: [radius, half]}) => ringSolid([[radius, radius, -half], [radius, radius, half]], ROUND_SIDES),
  box: ({size: [x, y, z]}) => ringSolid([-z, z].map((end) => [x * Math.SQRT2, y * Math.SQRT2, end]), 4),
  ellipsoid: ({size: [x, y, z]}) => ringSolid(
    counting(7).map((ring) => Math.PI * (ring + 0.5) / 7).map((angle) => [x * Math.sin(angle), y * Math.sin(angle), -z * Math.cos(angle)]),
    ROUND_SIDES,
  ),
  hull: ({hull}, hulls) => hulls[hull],
};

// Colours are moved towards a light grey, so that shading shows on a black robot too.
const shade = (colour, light) => `rgb(${colour.map((part) => Math.round(light * (95 + 160 * part)))})`;

class Scene {
  constructor(canvas, {shapes, hulls, base, parents, times, poses}) {
    Object.assign(this, {canvas, base, bodyCount: parents.length, times: decodeFloats(times), poses: decodeFloats(poses), time_s: 0});
    this.floor = shapes.find(({kind}) => kind === "plane");
    const isInRobot = (body) => body > 0 && (!base || body === base || isInRobot(parents[body]));
    this.solids = shapes.filter(({kind}) => kind !== "plane").map((shape) => {
      const solid = SOLIDS[shape.kind](shape, hulls);
      return {radius: 0, ...shape, ...solid, vertices: solid.vertices.map((vertex) => placed(shape, vertex)), isInRobot: isInRobot(shape.body)};
    });
    this.frameRobot();
    this.resetCamera();
    onDrag(canvas, (event, _, last) => {
      this.yaw -= 0.008 * (event.clientX - last.clientX);
      this.pitch = clamp(this.pitch + 0.008 * (event.clientY - last.clientY), 0, 1.55);
      this.draw();
    });
    canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;  // the wheel alone scrolls the page
      event.preventDefault();
      this.distance = clamp(this.distance * Math.exp(clamp(event.deltaY, -30, 30) / 200), 2 * this.reach, 60 * this.reach);
      this.draw();
    }, {passive: false});
    canvas.ondblclick = () => { this.resetCamera(); this.draw(); };
    new ResizeObserver(() => this.draw()).observe(canvas);
  }

  resetCamera() {
    Object.assign(this, {yaw: -1.05, pitch: 0.3, distance: 2.3 * FOCAL_LENGTH * this.reach});
  }

  // Find the space that the robot takes up around its base. With a fixed base, that is all that it reaches in the run.
  frameRobot() {
    const samples = counting(41).map((step) => this.posesAt(this.times.at(-1) * step / 40));
    const origins = samples.map((poses) => poses[this.base].position);
    const isFixed = origins.every((origin) => Math.hypot(...minus(origin, origins[0])) < 1e-6);
    const hasShapes = this.solids.some((solid) => solid.isInRobot);
    const low = counting(3).fill(hasShapes ? Infinity : 0), high = scaled(low, -1);
    for (const poses of isFixed ? samples : samples.slice(0, 1)) {
      for (const {body, vertices, radius} of this.solids.filter((solid) => solid.isInRobot)) {
        for (const vertex of vertices) {
          minus(placed(poses[body], vertex), origins[0]).forEach((value, axis) => {
            low[axis] = Math.min(low[axis], value - radius);
            high[axis] = Math.max(high[axis], value + radius);
          });
        }
      }
    }
    this.reach = Math.hypot(...minus(high, low)) / 2 || 1;
    this.offset = isFixed ? scaled(plus(low, high), 0.5) : [0, 0, (low[2] + high[2]) / 2];
    this.startHeight = origins[0][2];
    this.floor ??= {body: 0, position: [0, 0, Math.min(this.startHeight + low[2] - 0.1 * this.reach, 0)], orientation: [1, 0, 0, 0]};
  }

  // The camera follows small changes of height only in part, so that bounces and falls show.
  targetFor([x, y, z]) {
    const slack = 0.3 * this.reach;
    return plus([x, y, z - slack * Math.tanh((z - this.startHeight) / slack)], this.offset);
  }

  posesAt(time_s) {
    const {times, poses, bodyCount} = this, before = indexAt(times, time_s), after = Math.min(before + 1, times.length - 1);
    const share = clamp((time_s - times[before]) / (times[after] - times[before] || 1), 0, 1);
    return counting(bodyCount).map((body) => {
      const [from, to] = [before, after].map((frame) => [...poses.subarray(7 * (frame * bodyCount + body), 7 * (frame * bodyCount + body + 1))]);
      const sign = dot(from.slice(4), to.slice(4)) + from[3] * to[3] < 0 ? -1 : 1;  // q and -q are the same rotation
      const pose = from.map((value, index) => value + share * ((index < 3 ? 1 : sign) * to[index] - value));
      const length = Math.hypot(...pose.slice(3));
      return {position: pose.slice(0, 3), orientation: pose.slice(3).map((value) => value / length)};
    });
  }

  draw(time_s = this.time_s) {
    this.time_s = time_s;
    const {context, width, height} = blankContext(this.canvas), poses = this.posesAt(time_s), {yaw, pitch} = this;
    const base = poses[this.base].position, target = this.targetFor(base);
    const back = [Math.cos(pitch) * Math.cos(yaw), Math.cos(pitch) * Math.sin(yaw), Math.sin(pitch)];
    const right = [-Math.sin(yaw), Math.cos(yaw), 0], up = cross(back, right), eye = plus(target, scaled(back, this.distance));
    const depthOf = (point) => dot(minus(eye, point), back), near = 0.05 * this.distance;
    const project = (point) => {
      const offset = minus(point, eye), scale = FOCAL_LENGTH * height / Math.max(depthOf(point), near / 2);
      return [width / 2 + scale * dot(offset, right), height / 2 - scale * dot(offset, up), scale];
    };
    const view = {context, eye, depthOf, near, project, light: unit(plus(plus(back, scaled(right, -0.5)), [0, 0, 1.3]))};
    Object.assign(context, {lineCap: "round", lineJoin: "round"});
    const solids = this.solids.map((solid) => {
      const points = solid.vertices.map((vertex) => placed(poses[solid.body], vertex));
      // Scenery that lies below the robot, such as a table, is large and must not be sorted by its centre.
      const isUnder = !solid.isInRobot && points.every((point) => point[2] + solid.radius < base[2] + 1e-3);
      return {...solid, points, isUnder, depth: depthOf(scaled(points.reduce(plus), 1 / points.length))};
    }).sort((a, b) => b.isUnder - a.isUnder || b.depth - a.depth);
    this.drawFloor(view, poses[this.floor.body], base, solids);
    for (const solid of solids) (solid.faces ? drawFaces : drawCapsule)(view, solid);
  }

  drawFloor(view, pose, base, solids) {
    const {context, depthOf, near, project} = view, onFloor = (point) => placed(pose, placed(this.floor, point));
    const origin = onFloor([0, 0, 0]), [along, across, normal] = [[1, 0, 0], [0, 1, 0], [0, 0, 1]].map((axis) => minus(onFloor(axis), origin));
    const step = roundStep(this.distance / 16), centre = [along, across].map((axis) => dot(minus(base, origin), axis) / step);
    // The grid is drawn cell by cell, and fades with the distance from the robot.
    const corner = (i, j) => plus(origin, plus(scaled(along, i * step), scaled(across, j * step)));
    const [rows, columns] = centre.map((middle) => counting(2 * GRID_LINES + 1).map((index) => Math.round(middle) + index - GRID_LINES));
    const levels = counting(6).map(() => new Path2D());
    for (const i of rows) for (const j of columns) {
      const path = levels[Math.floor(levels.length * Math.hypot(i - centre[0], j - centre[1]) / GRID_LINES)];
      const points = [corner(i + 1, j), corner(i, j), corner(i, j + 1)];
      if (path && points.every((point) => depthOf(point) > near)) addPolyline(path, points.map(project));
    }
    levels.forEach((path, level) => Object.assign(context, {strokeStyle: `rgba(93,104,119,${0.36 - 0.06 * level})`, lineWidth: 1}).stroke(path));
    // Shadows fall straight down, which shows whether a foot is on the floor. They are opaque, so that they merge.
    const flattened = (point) => minus(point, scaled(normal, dot(minus(point, origin), normal)));
    context.globalCompositeOperation = "destination-over";
    context.fillStyle = context.strokeStyle = "#dde2e9";
    for (const {points, faces, radius} of solids.filter((solid) => solid.isInRobot)) {
      const shadow = new Path2D(), flat = points.map(flattened);
      if (flat.some((point) => depthOf(point) < near)) continue;
      if (faces) {
        addPolyline(shadow, outline(flat.map(project)));
      } else {
        const length = minus(flat[1], flat[0]), start = Math.atan2(dot(length, across), dot(length, along)) + Math.PI / 2;
        addPolyline(shadow, flat.flatMap((end, half) => counting(7).map((index) => start + Math.PI * (half + index / 6)).map(
          (angle) => project(plus(end, plus(scaled(along, radius * Math.cos(angle)), scaled(across, radius * Math.sin(angle))))),
        )));
      }
      context.fill(shadow);
    }
    context.globalCompositeOperation = "source-over";
    Object.assign(context, {fillStyle: "#5d6877", font: `11px ${getComputedStyle(this.canvas).fontFamily}`});
    // A model in which only the feet collide falls through the floor, which the picture alone does not show.
    const depth = dot(minus(origin, base), normal);
    context.fillText(`grid ${short(step)} m${depth > 0.01 ? `; the base is ${depth.toFixed(2)} m below the floor` : ""}`, 8, 16);
  }
}

const normalOf = ([a, b, c], points) => cross(minus(points[b], points[a]), minus(points[c], points[a]));

function addPolyline(path, points) {
  points.forEach(([x, y], index) => index ? path.lineTo(x, y) : path.moveTo(x, y));
  return path;
}

// The convex hull of points on the screen: its lower chain from left to right, and then its upper one back.
function outline(points) {
  const turnsLeft = (a, b, c) => (b[0] - a[0]) * (c[1] - a[1]) > (b[1] - a[1]) * (c[0] - a[0]);
  const sorted = points.toSorted((a, b) => a[0] - b[0] || a[1] - b[1]);
  return [sorted, sorted.toReversed()].flatMap((sequence) => {
    const chain = [];
    for (const point of sequence) {
      while (chain.length > 1 && !turnsLeft(chain.at(-2), chain.at(-1), point)) chain.pop();
      chain.push(point);
    }
    return chain;
  });
}

function drawFaces({context, eye, depthOf, near, project, light}, {points, faces, colour}) {
  // Faces of like brightness share a path, since each fill is slow. The outline behind them closes their seams.
  const isCut = points.some((point) => depthOf(point) <= near), onScreen = points.map(project), paths = new Map();
  context.fillStyle = shade(colour, 0.8);
  if (!isCut) context.fill(addPolyline(new Path2D(), outline(onScreen)));
  for (const face of faces.filter((face) => face.length > 2)) {
    const normal = normalOf(face, points);
    if (dot(normal, minus(eye, points[face[0]])) <= 0) continue;
    // Cut off the part of the face that is behind the camera.
    const corners = !isCut ? face.map((index) => onScreen[index]) : face.flatMap((index, number) => {
      const from = points[index], to = points[face[(number + 1) % face.length]], [a, b] = [from, to].map((point) => depthOf(point) - near);
      return [...a > 0 ? [from] : [], ...a * b < 0 ? [plus(from, scaled(minus(to, from), a / (a - b)))] : []];
    }).map(project);
    const level = Math.round(SHADES * dot(unit(normal), light)) / SHADES;
    paths.set(level, addPolyline(paths.get(level) ?? new Path2D(), corners));
  }
  for (const [level, path] of paths) Object.assign(context, {fillStyle: shade(colour, 0.72 + 0.32 * level)}).fill(path);
}

function drawCapsule({context, depthOf, near, project}, {points, radius, colour}) {
  if (points.some((point) => depthOf(point) < near)) return;
  const [from, to] = points.map(project), pixels = radius * (from[2] + to[2]) / 2;
  // Ever narrower and lighter strokes, each a little further towards the light, make it look round.
  for (const [share, light] of [[1, 0.55], [0.82, 0.72], [0.58, 0.87], [0.3, 1]]) {
    const shift = 0.4 * pixels * (1 - share);
    Object.assign(context, {lineWidth: Math.max(2 * pixels * share, 0.5), strokeStyle: shade(colour, light)});
    context.stroke(addPolyline(new Path2D(), [[from[0] - shift, from[1] - shift], [to[0] - shift + 0.01, to[1] - shift]]));
  }
}
