// The whole network over time: one row for each layer, or folded into a grid of block by role.

const LABEL_HEIGHT = 13;
const LEAST_ROLE_WIDTH = 64;
const CHANGE_SCALE = { kind: "log", low: 0.01, high: 100, beyond: "" };
const [NOTHING, ZERO] = [-2, -1];
// Widening bad steps, so that they can be seen, may cover at most this share of a chart.
const MOST_WIDENED = 0.05;

/** How the values of a statistic become colours: as they are, or against each layer's own median. */
function colouring(stat, mode, theme) {
  if (mode === "change" && stat.scale.kind === "log" && !stat.isRatio) {
    const title = `${stat.meaning} over the layer's median`;
    return { scale: CHANGE_SCALE, colours: theme.twoSided, twoSided: true, title, divisor: (layer) => stat.median(layer) };
  }
  const twoSided = stat.scale.kind === "signed" || stat.isRatio;
  return { scale: stat.scale, colours: twoSided ? theme.twoSided : VIRIDIS, twoSided, title: stat.meaning, divisor: () => 1 };
}

/** Where cells share a pixel, it shows the most extreme, so that no spike is lost. */
function drawCells(chart, stat, layers, { scale, colours, twoSided, divisor }) {
  const [width, height] = [Math.ceil(chart.width), Math.min(layers.length, Math.floor(chart.height))];
  const levels = new Float32Array(width * height).fill(NOTHING);
  const weight = (shade) => (twoSided && shade >= 0 ? Math.abs(shade - 0.5) : shade);
  const { steps } = stat;
  // The outer cells reach one interval further, so nothing is drawn where a run was no longer measured.
  const ends = steps.length > 1 ? [2 * steps[0] - steps[1], 2 * steps.at(-1) - steps.at(-2)] : [-Infinity, Infinity];
  const edges = [ends[0], ...steps.slice(1).map((step, at) => (step + steps[at]) / 2), ends[1]].map((step) => chart.x(step) - chart.left);
  layers.forEach((layer, row) => {
    const [values, unit, start] = [stat.values(layer), divisor(layer), Math.floor((row * height) / layers.length) * width];
    for (let at = 0; at < values.length; at++) {
      const value = values[shownColumn(values, at)];
      if (!Number.isFinite(value) || edges[at + 1] <= 0 || edges[at] >= width) continue;
      const shade = value === 0 && scale.kind === "log" ? ZERO : level(scale, value / unit);
      const from = clamp(Math.round(edges[at]), 0, width - 1);
      for (let x = from; x < clamp(Math.round(edges[at + 1]), from + 1, width); x++) {
        if (weight(shade) > weight(levels[start + x])) levels[start + x] = shade;
      }
    }
  });
  const special = { [NOTHING]: rgb(chart.view.theme.absent), [ZERO]: rgb(chart.view.theme.zero) };
  chart.picture(width, height, (at) => (levels[at] < 0 ? special[levels[at]] : colours[Math.round(255 * levels[at])]));
  drawPatches(chart, stat, layers);
  const rowAt = (y) => clamp(Math.floor(((y - chart.top) / chart.height) * layers.length), 0, layers.length - 1);
  chart.layerAt = (y) => layers[rowAt(y)];
  chart.describe = (x, y) => {
    const [layer, step] = [chart.view.run.layers[chart.layerAt(y)], chart.stepAt(x)];
    const slack = (1.5 * (chart.view.steps[1] - chart.view.steps[0])) / chart.width;
    return layer && `${layer.name} (${layer.type})\n${stat.name} at ${stat.describeCell(chart.layerAt(y), step, slack)}`;
  };
}

function drawPatches(chart, stat, layers) {
  const [from, to] = chart.view.steps;
  const patches = stat.patches.filter(([start, end]) => end > from && start < to);
  const least = Math.min(2.5, (MOST_WIDENED * chart.width) / new Set(patches.map(([start]) => start)).size);
  const [rows, tall] = [layers.map((layer) => stat.rowOf.get(layer)), chart.height / layers.length];
  chart.clipped(() => {
    for (const [start, end, first, last] of patches) {
      const wide = Math.max(chart.x(end) - chart.x(start), least);
      for (let row = 0; row < rows.length; row++) {
        const top = row;
        while (rows[row] >= first && rows[row] <= last) row++;
        if (row === top) continue;
        const x = chart.x((start + end) / 2) - wide / 2;
        chart.box(chart.view.theme.alarm, x, chart.top + top * tall, wide, Math.max((row - top) * tall, 2));
      }
    }
  });
}

/** As many rows as have room for a label, those that matter first. */
function labelledRows(layers, tall, important) {
  const rows = [];
  for (const row of [...important.map((layer) => layers.indexOf(layer)), ...layers.keys()]) {
    if (row >= 0 && rows.every((other) => Math.abs(row - other) * tall >= LABEL_HEIGHT - 1e-6)) rows.push(row);
  }
  return rows.sort((a, b) => a - b);
}

function drawHeatmap(parent, view, stat, layers, look) {
  const { run, theme } = view;
  const tall = Math.min(clamp(300 / layers.length, LABEL_HEIGHT, 28), 720 / layers.length);
  const height = Math.round(tall * layers.length + 0.49) + EVENT_STRIP + STEP_STRIP;
  const chart = new Chart(parent, view, { height, top: EVENT_STRIP, bottom: STEP_STRIP });
  drawCells(chart, stat, layers, look);
  chart.events();
  chart.stepAxis();
  Object.assign(chart, { zoomsLayers: true, labels: [] });
  const rows = labelledRows(layers, tall, [view.opened, ...stat.notable]);
  const middle = (row) => chart.top + ((row + 0.5) * chart.height) / layers.length;
  for (const row of rows) {
    const [isOpen, isBlamed] = [layers[row] === view.opened, run.blamed.includes(layers[row])];
    const colour = isOpen ? theme.accent : isBlamed ? theme.flag : theme.quiet;
    const style = { align: "right", colour, bold: isOpen || isBlamed, room: chart.left - 8 };
    chart.labels.push({ text: chart.text(run.layers[layers[row]].name, chart.left - 6, middle(row), style), colour });
    chart.box(colour, chart.left - 4, middle(row) - 0.5, 4, 1);
  }
  chart.labelAt = (y) => layers[rows[nearest(rows.map(middle), y)]];
  chart.canvas.ariaLabel = `${stat.name} of ${rows.map((row) => run.layers[layers[row]].name).join(", ")}`;
}

/** Roles that do not fit side by side go on in another strip below. */
function drawBlocks(parent, view, stat, layers, look) {
  const [shown, labelWidth] = [new Set(layers), Math.floor(view.margin * 0.7)];
  const room = parent.clientWidth - labelWidth;
  for (const stack of view.run.stacks) {
    const roles = [...stack.roles.keys()].filter((role) => stack.cells.some((block) => shown.has(block[role])));
    const strips = Math.ceil(roles.length / Math.max(Math.floor(room / (LEAST_ROLE_WIDTH + 3)), 1));
    const across = Math.ceil(roles.length / strips);
    const layout = { shown, labelWidth, width: Math.floor(room / across) - 3 };
    for (let at = 0; at < roles.length; at += across) drawStrip(parent, view, stat, look, stack, roles.slice(at, at + across), layout);
  }
}

function drawStrip(parent, view, stat, look, stack, roles, { shown, labelWidth, width }) {
  const tall = clamp(Math.floor(640 / stack.blocks.length), 3, 26);
  const size = { height: tall * stack.blocks.length + EVENT_STRIP + STEP_STRIP, top: EVENT_STRIP, bottom: STEP_STRIP };
  const strip = element("div", { className: "stack" });
  const column = (caption, wide) => {
    const figure = element("figure", {}, element("figcaption", {}, caption.replace(/[._]/g, "$&\u200b")));
    figure.style.width = `${wide}px`;
    strip.append(figure);
    return new Chart(figure, view, { ...size, width: wide, left: 0, right: 0 });
  };
  parent.append(strip);
  const labels = column("", labelWidth);
  for (const row of labelledRows(stack.blocks, tall, [])) {
    labels.text(stack.blocks[row], labels.width - 4, labels.top + (row + 0.5) * tall, { align: "right", room: labels.width - 4 });
  }
  labels.canvas.chart = null;
  for (const role of roles) {
    const [chart, members] = [column(stack.roles[role], width), stack.cells.map((block) => block[role])];
    drawCells(chart, stat, members.map((layer) => (shown.has(layer) ? layer : -1)), look);
    members.forEach((layer, row) => {
      if (tall > 8) chart.box(view.theme.ground, 0, chart.top + (row + 1) * tall - 2, width, 2);
      if (layer !== view.opened && !view.run.blamed.includes(layer)) return;
      Object.assign(chart.pen, { strokeStyle: layer === view.opened ? view.theme.text : view.theme.alarm, lineWidth: 2 });
      chart.pen.strokeRect(1, chart.top + row * tall + 1, width - 2, tall - 4);
    });
    chart.events({ lines: false });
    chart.text(String(Math.ceil(view.steps[0])), 0, chart.bottom + 8);
    if (width > 90) chart.text(String(Math.floor(view.steps[1])), width - 4, chart.bottom + 8, { align: "right" });
    chart.canvas.ariaLabel = `${stat.name} of ${stack.name}.${stack.roles[role]}`;
  }
}

function drawColourBar(parent, view, { scale, colours, title }, room) {
  const width = Math.min(340, room);
  const chart = new Chart(parent, view, { width, height: 44, left: 14, right: 14, top: 16, bottom: 18 });
  chart.picture(256, 1, (at) => colours[at]);
  chart.text(title + (scale.beyond && ` (values go ${scale.beyond})`), 14, 8);
  for (const tick of ticks(scale, 6)) {
    const x = chart.left + level(scale, tick) * chart.width;
    chart.box(view.theme.quiet, x - 0.5, chart.bottom, 1, 3);
    chart.text(describe(tick, 3), x, chart.bottom + 11, { align: "center" });
  }
  Object.assign(chart.canvas, { chart: null, className: "", ariaLabel: title });
}
