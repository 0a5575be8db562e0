// Canvases that share the step axis, and the line charts on them.

const FONT = "11px system-ui, sans-serif";
const EVENT_STRIP = 14;
const STEP_STRIP = 20;

/** Text only ever enters the page through here and through `fillText`, so markup in a name stays text. */
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** The end of a layer's name says more than its start, of which only the numbers of the blocks are kept. */
function shortName(name, kept) {
  const cut = name.length - kept;
  const numbers = [...name.matchAll(/\d+(?=\.|$)/g)].filter(({ index }) => index < cut);
  const end = Math.max(cut, ...numbers.map((number) => number.index + number[0].length));
  return `${numbers.join(".")}…${name.slice(end).replace(/^\./, "")}`;
}

/** A canvas with a plotting area. `view` has the run, the theme, the steps in sight and the width for labels. */
class Chart {
  constructor(parent, view, { height, width = parent.clientWidth, left = view.margin, right = 8, top = 0, bottom = 0 }) {
    const ratio = window.devicePixelRatio;
    this.canvas = element("canvas", { width: Math.round(width * ratio), height: Math.round(height * ratio), role: "img" });
    Object.assign(this.canvas.style, { width: `${width}px`, height: `${height}px` });
    this.canvas.chart = this;
    this.canvas.className = "timed";
    parent.append(this.canvas);
    this.pen = this.canvas.getContext("2d");
    this.pen.scale(ratio, ratio);
    Object.assign(this, { view, left, top, width: Math.max(width - left - right, 1), height: height - top - bottom });
    this.bottom = top + this.height;
    this.isSmall = parent.tagName === "FIGURE";
  }

  x(step) {
    const [from, to] = this.view.steps;
    return this.left + ((step - from) / (to - from)) * this.width;
  }

  stepAt(x) {
    const [from, to] = this.view.steps;
    return from + clamp((x - this.left) / this.width, 0, 1) * (to - from);
  }

  text(words, x, y, { align = "left", colour = this.view.theme.quiet, bold = false, room = Infinity } = {}) {
    const font = bold ? `600 ${FONT}` : FONT;
    Object.assign(this.pen, { font, textAlign: align, textBaseline: "middle", fillStyle: colour });
    let shown = words;
    for (let kept = Math.min(words.length, 80); kept > 1 && this.pen.measureText(shown).width > room; kept--) {
      shown = shortName(words, kept - 1);
    }
    this.pen.fillText(shown, x, y);
    return shown;
  }

  box(colour, x, y, width, height) {
    this.pen.fillStyle = colour;
    this.pen.fillRect(x, y, width, height);
  }

  clipped(draw) {
    this.pen.save();
    this.pen.beginPath();
    this.pen.rect(this.left, this.top, this.width, this.height);
    this.pen.clip();
    draw();
    this.pen.restore();
  }

  /** Stretch an image, given as one colour for each of its pixels, over the plotting area. */
  picture(width, height, colourAt) {
    const image = new ImageData(width, height);
    for (let at = 0; at < width * height; at++) {
      const colour = colourAt(at);
      for (let channel = 0; channel < 3; channel++) image.data[4 * at + channel] = colour[channel];
      image.data[4 * at + 3] = 255;
    }
    const source = element("canvas", { width, height });
    source.getContext("2d").putImageData(image, 0, 0);
    this.pen.imageSmoothingEnabled = false;
    this.pen.drawImage(source, this.left, this.top, this.width, this.height);
  }

  stepAxis() {
    for (const step of evenTicks(...this.view.steps, Math.max(this.width / 80, 2.5), 1)) {
      const [x, words] = [this.x(step), step.toLocaleString("en")];
      this.box(this.view.theme.quiet, x - 0.5, this.bottom, 1, 3);
      this.text(words, x, this.bottom + 11, { align: x + 3.5 * words.length > this.left + this.width ? "right" : "center" });
    }
    if (this.left > 80) this.text("step", this.left - 24, this.bottom + 11, { align: "right" });
  }

  /** Returns the function that gives a value's height. */
  valueAxis(scale, inset = 5) {
    this.scale = scale;
    const y = (value) => this.bottom - inset - level(scale, value) * (this.height - 2 * inset);
    for (const tick of ticks(scale, Math.max(this.height / 24, 3))) {
      this.box(this.view.theme.rule, this.left, Math.round(y(tick)), this.width, 1);
      this.text(describe(tick, 3), this.left - 5, y(tick), { align: "right" });
    }
    return y;
  }

  /** Markers in a strip of their own above the plotting area, and lines through it while they are few. */
  events({ markers = true, lines = true } = {}) {
    const { run, theme, steps } = this.view;
    const looks = [["finding", theme.notice, "◆"], ["rollback", theme.alarm, "◀"], ["incident", theme.alarm, "▼"]];
    for (const [type, colour, symbol] of looks) {
      const events = run.events.filter((event) => event.type === type && event.step >= steps[0] && event.step <= steps[1]);
      const few = events.length <= Math.max(this.width / 30, 5);
      for (const x of events.map((event) => this.x(event.step))) {
        if (markers && few) this.text(symbol, x, this.top - 6, { align: "center", colour });
        else if (markers) this.box(colour, x - 0.25, this.top - 10, 0.5, 8);
        if (lines && few) for (let y = this.top; y < this.bottom - 2; y += 7) this.box(colour, x - 0.5, y, 1, 3);
      }
    }
    this.hasMarkers = markers;
  }

  eventAt(x) {
    const distance = (event) => Math.abs(this.x(event.step) - x);
    return this.view.run.events.filter((event) => distance(event) < 7).sort((a, b) => distance(a) - distance(b))[0];
  }

  /** A line over the finite values, which stops at each of the sorted `breaks`. A lone value becomes a dot. */
  line(steps, values, y, colour, width, breaks = []) {
    const { pen } = this;
    const pieces = [[]];
    let passed = 0;
    steps.forEach((step, at) => {
      for (; breaks[passed] <= step; passed++) pieces.push([]);
      if (Number.isFinite(values[at])) pieces.at(-1).push([this.x(step), y(values[at])]);
    });
    const dot = pieces.length > this.width / 10 ? width : Math.min(2.5 * width, 5);
    for (const piece of pieces.filter(({ length }) => length)) {
      pen.beginPath();
      for (const point of piece.length === 1 ? [piece[0], piece[0].map((part) => part + 0.1)] : piece) pen.lineTo(...point);
      Object.assign(pen, { strokeStyle: colour, lineWidth: piece.length === 1 ? dot : width, lineJoin: "round", lineCap: "round" });
      pen.stroke();
    }
  }

  crosses(steps) {
    for (const step of steps) this.text("×", this.x(step), this.top + 6, { align: "center", colour: this.view.theme.alarm, bold: true });
  }
}

/** The finite values at the steps in sight. If those are too few for a line, also the nearest on each side. */
function inSight({ steps: [from, to] }, steps, values) {
  const known = [...steps.keys()].filter((at) => Number.isFinite(values[at]));
  const within = known.filter((at) => steps[at] >= from && steps[at] <= to);
  const around = within.length > 1 ? [] : [known.findLast((at) => steps[at] < from), known.find((at) => steps[at] > to)];
  return [...within, ...around].filter((at) => at !== undefined).map((at) => values[at]);
}

function titledChart(parent, view, title, { height, withSteps }) {
  const bottom = withSteps ? STEP_STRIP : 2;
  const chart = new Chart(parent, view, { height: height + 2 * EVENT_STRIP + bottom, top: 2 * EVENT_STRIP, bottom });
  chart.canvas.ariaLabel = title;
  chart.box(view.theme.panel, chart.left, chart.top, chart.width, chart.height);
  chart.text(title, view.margin > 200 ? chart.left : 0, 9, { colour: view.theme.text, bold: true });
  if (withSteps) chart.stepAxis();
  return chart;
}

function drawCurves(parent, view) {
  const colours = [view.theme.accent, "#e69f00", "#009e73", "#cc79a7"];
  view.run.curves.forEach(({ title, scale, axis, lines, spiking }, place) => {
    const withSteps = place === view.run.curves.length - 1;
    const chart = titledChart(parent, view, title, { height: place < 2 ? 76 : 44, withSteps });
    const values = lines.flatMap((line) => [line.low, line.high].flatMap((part) => inSight(view, line.steps, part)));
    const y = chart.valueAxis(view.steps === view.run.span || axis === "share" || !values.length ? scale : curveScale(values, axis));
    chart.events({ markers: place === 0 });
    let right = chart.left + chart.width;
    for (let at = lines.length - 1; at >= 0 && lines.length > 1; at--) {
      const name = chart.text(`— ${lines[at].name}`, right, 9, { align: "right", colour: colours[at % colours.length], bold: true });
      right -= chart.pen.measureText(name).width + 10;
    }
    chart.clipped(() => lines.forEach((line, at) => {
      const colour = colours[at % colours.length];
      line.steps.forEach((step, point) => {
        const [top, bottom] = [y(line.high[point]), y(line.low[point])];
        chart.box(`${colour}66`, chart.x(step) - 0.75, top, 1.5, bottom - top);
      });
      chart.line(line.steps, line.mean, y, colour, at < lines.length - 1 ? 2.8 : 1.4, line.nonfinite); // an equal line hides none
      chart.crosses(line.nonfinite);
    }));
    const spikes = spiking ? view.run.spikes : [];
    chart.clipped(() => spikes.forEach(({ step }) => chart.text("▲", chart.x(step), chart.bottom - 4, { align: "center" })));
    const spikeAt = (x, height) => height > chart.bottom - 12 && spikes.find(({ step }) => Math.abs(chart.x(step) - x) < 5);
    chart.describe = (x, height) => spikeAt(x, height)?.text || lines.map((line) => {
      const bad = line.nonfinite.find((step) => Math.abs(chart.x(step) - x) < 3);
      if (bad !== undefined || !line.steps.length) return `${line.name} at step ${bad ?? line.nonfinite[0]}: not finite`;
      const at = nearest(line.steps, chart.stepAt(x));
      if (line.low[at] === line.high[at]) return `${line.name} at step ${line.steps[at]}: ${describe(line.mean[at])}`;
      return `${line.name} around step ${line.steps[at]}: ${describe(line.low[at])} to ${describe(line.high[at])}`;
    }).join("\n");
  });
}
