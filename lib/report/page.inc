R"page(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'">
<title>graphopt report</title>
<style>
  body { font: 14px/1.45 system-ui, sans-serif; color: #1d2733; background: white; max-width: 1100px; margin: 24px auto; padding: 0 16px }
  h1 { font-size: 20px; margin: 0; overflow-wrap: break-word }
  h2 { font-size: 15px; margin: 26px 0 6px }
  h3 { font-size: 13px; margin: 8px 0 0 }
  h3::first-letter { text-transform: uppercase }
  p { margin: 4px 0; color: #556270; overflow-wrap: break-word }
  #warnings p { color: #6b4e00; background: #fff8e1; border-left: 4px solid #d9a400; padding: 8px 12px; margin: 10px 0 }
  #failures p { color: #8e2418; background: #fdecea; border-left: 4px solid #c0392b; padding: 8px 12px; margin: 10px 0 }
  #proof { white-space: pre-wrap; max-height: 9em; overflow-y: auto }
  #before, #after { cursor: crosshair; touch-action: pan-y }
  canvas { width: 100%; height: 190px; display: block }
  #curve, #scaling { height: 240px }
  #figures { display: flex; flex-wrap: wrap; gap: 6px 40px; margin: 14px 0 }
  #figures b { display: block; font-size: 19px }
  #legend span { margin-right: 18px; border-left: 12px solid; padding-left: 5px }
  table { border-collapse: collapse; width: 100% }
  td, th { text-align: left; padding: 2px 14px 2px 0; border-bottom: 1px solid #e6eaee; vertical-align: top }
  .scrolls { overflow-x: auto }
  #alive td:nth-child(1), #alive td:nth-child(3), #layers td:nth-child(n+2):nth-child(-n+5) { white-space: nowrap }
</style>
<h1 id="title"></h1>
<div id="failures"></div>
<div id="warnings"></div>
<p id="proof"></p>
<div id="figures"></div>
<p id="basis"></p>
<section id="placement"><h2>GPU and host</h2><div class="scrolls"><table id="tiers"></table></div><p id="link"></p></section>
<h2>Memory over the step</h2>
<p id="legend"></p>
<p>Drag across a chart to zoom in. Click to zoom out, or to switch between the shared scale and the chart's own.</p>
<h3 id="before-title"></h3><canvas id="before"></canvas>
<h3 id="after-title"></h3><canvas id="after"></canvas>
<h2 id="moment"></h2>
<p id="place"></p>
<div class="scrolls"><table id="alive"></table></div>
<section id="trade"><h2>Peak against time</h2><p>Blue: what fit alone can reach on the input. Red: this result, which includes the time of other passes, such as dgc.</p><canvas id="curve"></canvas></section>
<section id="dgc"><h2>Exchange of gradients</h2><p id="sent"></p><canvas id="scaling"></canvas></section>
<h2>Decisions by module</h2>
<div class="scrolls"><table id="layers"></table></div>
<script id="data" type="application/json">@DATA@</script>
<script>
"use strict";
const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const USES = ["activations", "recomputed", "gradients", "temporaries"];
const COLOURS = ["#4c78a8", "#f2a23c", "#54a24b", "#b9c2cc"];
const PHASES = ["forward", "backward", "update"], PHASE_COLOURS = ["#8fb4d9", "#d9a06b", "#9b8fd0"];
const STACK = [2, 0, 1, 3], LEFT = 78, EDGE = 22;

function scaled(value, base, units) {
  let unit = 0;
  for (; value >= base && unit + 1 < units.length; unit++) value /= base;
  return `${+value.toPrecision(3)} ${units[unit]}`;
}
const bytes = size => scaled(size, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const seconds = time => scaled(Math.round(time * 1e8) / 100, 1000, ["µs", "ms", "s"]);
const change = (from, to) => from > 0 ? ` (${to >= from ? "+" : ""}${(100 * (to / from - 1)).toFixed(1)}%)` : "";

const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const times = (scope, instances) => (scope || "(no module)") + (instances > 1 ? ` x${instances}` : "");

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

// A long path may wrap after a separator, and nowhere else.
function addWrapping(parent, tag, text) {
  const element = add(parent, tag);
  for (const part of String(text).split(/(?<=\/|[a-z]\.)/)) element.append(part, document.createElement("wbr"));
  element.lastChild.remove();
}

function fill(id, heading, rows) {
  byId(id).replaceChildren();
  for (const cells of [heading, ...rows]) {
    const row = add(byId(id), "tr");
    for (const cell of cells) addWrapping(row, cells === heading ? "th" : "td", cell);
  }
}

// Clears a canvas and draws its y axis. Both `x` and `y` of the result take a share of their axis.
function frame(id, label) {
  const canvas = byId(id), width = canvas.clientWidth, height = canvas.clientHeight;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  const plot = {pen, width: width - LEFT - EDGE, y: share => height - EDGE - share * (height - 2 * EDGE)};
  plot.x = share => LEFT + share * plot.width;
  plot.text = (text, x, y, align, colour = "#556270") => {
    Object.assign(pen, {fillStyle: colour, textAlign: align});
    pen.fillText(text, x, y);
  };
  for (const share of [0, 0.25, 0.5, 0.75, 1]) {
    pen.fillStyle = "#e6eaee";
    pen.fillRect(LEFT, plot.y(share), plot.width, 1);
    plot.text(label(share), LEFT - 6, plot.y(share) + 4, "right");
  }
  return plot;
}

function line(plot, points, colour) {
  const pen = plot.pen;
  pen.strokeStyle = pen.fillStyle = colour;
  pen.beginPath();
  for (const [x, y] of points) pen.lineTo(plot.x(x), plot.y(y));
  pen.stroke();
  for (const [x, y] of points) pen.fillRect(plot.x(x) - 3, plot.y(y) - 3, 6, 6);
}

function dashes({pen, x, y}, ...ends) {
  pen.strokeStyle = "#1d2733";
  pen.setLineDash([6, 4]);
  pen.beginPath();
  for (const end of ends) pen.lineTo(x(end[0]), y(end[1]));
  pen.stroke();
  pen.setLineDash([]);
}

function addUp(step) {
  step.byUse = USES.map(() => new Float64Array(step.ops.length + 2));
  for (const [defined_at, last, size, use] of step.lives) {
    step.byUse[use][defined_at] += size;
    step.byUse[use][last + 1] -= size;
  }
  for (const sums of step.byUse) for (let at = 1; at < sums.length; at++) sums[at] += sums[at - 1];
  step.inUse = step.ops.map((_, at) => step.byUse.reduce((sum, sums) => sum + sums[at], 0));
  step.peakAt = highest(step, 0, step.ops.length);
  zoom(step, 0, step.ops.length, false);
}

function zoom(step, begin, end, hasOwnScale) {
  Object.assign(step, {begin, end, hasOwnScale});
}

function highest(step, begin, end) {
  let best = begin;
  for (let at = begin; at < end; at++) if (step.inUse[at] > step.inUse[best]) best = at;
  return best;
}

// A column of pixels stands for the highest of its ops, so no peak is lost.
function opAt(step, column, width) {
  const edge = x => step.begin + Math.floor(x / width * (step.end - step.begin));
  return highest(step, edge(column), edge(column + 1));
}

// A strip under the axis. A plan may interleave the phases, so each is named in the middle of its columns.
function drawPhases(step, plot) {
  const columns = PHASES.map(() => []);
  for (let column = 0; column < plot.width && step.ops.length; column++) {
    const phase = step.ops[opAt(step, column, plot.width)][3];
    plot.pen.fillStyle = PHASE_COLOURS[phase];
    plot.pen.fillRect(LEFT + column, plot.y(0) + 2, 1, 4);
    columns[phase].push(column);
  }
  let free = 0;
  columns.forEach((own, phase) => {
    if (!own.length) return;
    const x = Math.max(free, LEFT + own[own.length >> 1]);
    plot.text(PHASES[phase], x, plot.y(0) + 18, "center", "#1d2733");
    free = x + 64;
  });
}

function drawStep(step) {
  const peakAt = highest(step, step.begin, step.end), peak = step.inUse[peakAt] ?? 0;
  const top = Math.max(1, ...step.hasOwnScale ? [peak] : [...data.steps.map(each => each.peak), showsBudget ? data.budget : 0]);
  const plot = frame(step.name, share => bytes(share * top));
  for (let column = 0; column < plot.width && step.ops.length; column++) {
    const at = opAt(step, column, plot.width);
    let below = 0;
    for (const use of STACK) {
      const above = below + step.byUse[use][at] / top;
      plot.pen.fillStyle = COLOURS[use];
      plot.pen.fillRect(LEFT + column, plot.y(above), 1, plot.y(below) - plot.y(above));
      below = above;
    }
  }
  drawPhases(step, plot);
  if (showsBudget && data.budget <= 1.02 * top) {
    dashes(plot, [0, data.budget / top], [1, data.budget / top]);
    plot.text(`budget ${bytes(data.budget)}`, plot.x(1), plot.y(data.budget / top) + (data.budget > 0.2 * top ? 14 : -5), "right", "#1d2733");
  }
  const share = (peakAt - step.begin + 0.5) / Math.max(1, step.end - step.begin);
  line(plot, [[share, peak / top]], "#c0392b");
  plot.text(`peak ${bytes(peak)}`, plot.x(share), plot.y(peak / top) - 7, share > 0.9 ? "right" : "center", "#c0392b");
  const shown = step.end - step.begin < step.ops.length ? `${step.end - step.begin} of ` : "";
  byId(`${step.name}-title`).textContent = `${step.name}: ${shown}${count(step.ops.length, "op")} in order`;
  follow(step, plot);
}

function follow(step, plot) {
  const canvas = byId(step.name);
  const columnOf = event => Math.max(0, Math.min(plot.width - 1, Math.floor(event.clientX - canvas.getBoundingClientRect().left - LEFT)));
  let start = null;
  canvas.onpointermove = event => showAlive(step, opAt(step, columnOf(event), plot.width));
  canvas.onpointerdown = event => start = columnOf(event);
  canvas.onpointerup = event => {
    if (start === null) return;
    const [left, right] = [start, columnOf(event)].sort((a, b) => a - b);
    if (right - left > 4) zoom(step, opAt(step, left, plot.width), opAt(step, right, plot.width) + 1, true);
    else zoom(step, 0, step.ops.length, !step.hasOwnScale);
    drawStep(step);
  };
}

// Modules that differ only in their numbers share a row.
function showAlive(step, at) {
  if (!step.ops[at]) return;
  const alive = step.lives.filter(([defined_at, last]) => defined_at <= at && at <= last).sort((a, b) => b[2] - a[2]);
  const groups = new Map();
  for (const [defined_at, , size, use, label] of alive) {
    const [op, scope, , , pattern] = step.ops[defined_at];
    if (!groups.has(pattern)) groups.set(pattern, {pattern, size: 0, values: 0, scopes: new Set(), uses: new Set(), largest: [label, op, size]});
    const group = groups.get(pattern);
    group.size += size;
    group.values++;
    group.scopes.add(scope);
    group.uses.add(USES[use]);
  }
  const [name, scope, number, phase] = step.ops[at];
  byId("moment").textContent = `Alive ${at === step.peakAt ? "at the peak" : "under the pointer"}, ${step.name}: ` +
      `${bytes(step.inUse[at])} in ${count(alive.length, "value")}`;
  byId("place").textContent = `op ${number}, ${PHASES[phase]}: ${data.texts[name]} ${data.texts[scope]}`;
  fill("alive", ["Size", "Module", "Values", "Kind", "The largest"], [...groups.values()].sort((a, b) => b.size - a.size).slice(0, 10).map(
      ({pattern, size, values, scopes, uses, largest: [label, op, most]}) => [
        bytes(size), times(data.texts[scopes.size > 1 ? pattern : [...scopes][0]], scopes.size), values, [...uses].join(", "),
        `${data.texts[label]}, ${bytes(most)}, from ${data.texts[op]}`]));
}

function drawCurve([before, after]) {
  const overhead = time => time / before.seconds - 1;
  const top = Math.max(0.01, overhead(after.seconds), ...data.curve.map(([, time]) => overhead(time)));
  const widest = Math.max(1, before.peak, after.peak), plot = frame("curve", share => `+${(100 * share * top).toFixed(1)}%`);
  const point = (peak, time) => [peak / widest, Math.max(0, overhead(time)) / top];
  for (const share of [0, 0.25, 0.5, 0.75, 1]) plot.text(bytes(share * widest), plot.x(share), plot.y(0) + 16, share < 1 ? "center" : "right");
  line(plot, data.curve.map(([peak, time]) => point(peak, time)), COLOURS[0]);
  if (data.budget !== null && data.budget <= widest) {
    dashes(plot, [data.budget / widest, 0], [data.budget / widest, 1]);
    plot.text("budget", plot.x(data.budget / widest), plot.y(1) - 6, "center", "#1d2733");
  }
  const [x, y] = point(after.peak, after.seconds);
  line(plot, [[x, y]], "#c0392b");
  plot.text("this result", plot.x(x) + (x > 0.9 ? -8 : 8), plot.y(y) - 6, x > 0.9 ? "right" : "left", "#c0392b");
}

function drawScaling({scaling}) {
  const logs = scaling.flatMap(point => [point.dense_seconds, point.gathered_seconds]).map(Math.log10);
  const low = Math.min(...logs), span = Math.max(...logs) - low || 1;
  const plot = frame("scaling", share => seconds(10 ** (low + share * span)));
  const share = i => i / (scaling.length - 1);
  scaling.forEach((point, i) => plot.text(i ? point.ranks : `${point.ranks} ranks`, plot.x(share(i)), plot.y(0) + 16, "center"));
  for (const [name, colour] of [["dense", "#7d8894"], ["gathered", COLOURS[0]]]) {
    const points = scaling.map((point, i) => [share(i), (Math.log10(point[`${name}_seconds`]) - low) / span]);
    line(plot, points, colour);
    plot.text(name, plot.x(points[2][0]), plot.y(points[2][1]) - 9, "center", colour);
  }
}

function draw() {
  data.steps.forEach(drawStep);
  if (!byId("trade").hidden) drawCurve(data.steps);
  if (!byId("dgc").hidden) drawScaling(data.exchange);
}

const [before, after] = data.steps, exchange = data.exchange;
// One far above both peaks would flatten the charts.
const showsBudget = data.budget !== null && data.budget <= 2 * Math.max(before.peak, after.peak);
before.name = "before";
after.name = "after";
data.steps.forEach(addUp);
after.hasOwnScale = 8 * after.peak < before.peak;  // or it would be a thin line
byId("title").textContent = data.title;
for (const failure of data.failures) addWrapping(byId("failures"), "p", failure);
for (const warning of data.warnings) addWrapping(byId("warnings"), "p", warning);
byId("proof").textContent = data.proof.trim();
const sizes = Object.entries(data.sizes).map(([name, size]) => `${name}=${size}`).join(", ");
byId("basis").textContent = `Times are modelled for ${data.gpu ? `the GPU ${data.gpu}` : "no particular GPU; --hardware names one"}.` +
    (sizes && ` Figures are for the sizes ${sizes}.`);
for (const [name, key, show] of [["Peak memory", "peak", bytes], ["Modelled time", "seconds", seconds],
    ["Resident: parameters, state and data", "resident", bytes], ["Total memory", "total", bytes]]) {
  const [from, to] = [before[key], after[key]];
  add(add(byId("figures"), "div", name), "b", from === to ? show(to) : `${show(from)} → ${show(to)}${change(from, to)}`);
}
if (data.budget !== null) add(add(byId("figures"), "div", "Budget for the peak"), "b", bytes(data.budget));
USES.forEach((name, use) => add(byId("legend"), "span", name).style.borderColor = COLOURS[use]);
byId("placement").hidden = !after.link;
fill("tiers", ["", "GPU before, at the peak", "GPU after, at the peak", "Host after"],
    ["Weights", "Gradients", "Optimizer state", "Activations and the rest"].map((name, row) =>
        [name, ...[before.on_gpu, after.on_gpu, after.on_host].map(sizes => bytes(sizes[row]))]));
byId("link").textContent = `A step moves ${bytes(after.link)} over the link to the host.`;
byId("trade").hidden = data.curve.length < 2;
byId("dgc").hidden = !exchange?.selected_bytes;
if (exchange?.selected_bytes) {
  byId("sent").textContent = `Dense, a rank would send ${bytes(exchange.dense_bytes)} a step. ` +
      (exchange.collectives ? `With DGC it sends ${exchange.stage_bytes.map(bytes).join(", then ")}. ` : "") +
      `Compressed, the gradients are ${exchange.compression.toFixed(0)} times smaller. ` +
      (exchange.break_even_bytes_per_second ? `That saves time on a network slower than ${+(exchange.break_even_bytes_per_second * 8e-9).toPrecision(3)} Gbit/s. ` : "") +
      `Gathering moves fewer bytes below ${exchange.break_even_ranks} ranks. The modelled time of the exchange:`;
}
fill("layers", ["Module", "Change", "Ops", "Size", "Time", "Which"], data.layers.sort((a, b) => b.bytes - a.bytes).map(layer => [
  times(layer.scope, layer.instances), layer.change, layer.ops, bytes(layer.bytes), (layer.seconds < 0 ? "-" : "+") + seconds(Math.abs(layer.seconds)),
  layer.types.slice(0, 4).map(([name, calls]) => `${name.split(".")[1] ?? name} ×${calls}`).join(", ") +
    (layer.detail && `: ${layer.detail}`)]));
draw();
showAlive(after, after.peakAt);
onresize = draw;
</script>
</html>
)page"
