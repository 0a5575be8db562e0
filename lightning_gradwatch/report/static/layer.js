// One layer, opened: its curves and histograms beside those of its siblings in the other blocks.

const MAIN_STATS = ["grad_l2", "act_rms", "weight_update_ratio", "act_dead", "attn_logit_max", "term_value", "term_grad_l2", "term_cosine"];
const MOST_HISTOGRAMS = 10;
// In per cent of a step's values.
const BIN_SCALE = { kind: "root", low: 0, high: 20, beyond: "" };

function layerButton(name, isOpen = false, words = name) {
  const button = element("button", { type: "button", title: name }, words);
  button.dataset.layer = name;
  if (isOpen) button.ariaCurrent = "true";
  return button;
}

/** What tells the siblings apart: their names without the parts that all of them share. */
function shortNames(names) {
  const parts = names.map((name) => name.split("."));
  return parts.map((own) => own.filter((part, at) => parts.some((other) => other[at] !== part)).join(".") || own.join("."));
}

function drawLayer(parent, view, chosenStat) {
  const { run, opened } = view;
  const siblings = run.siblings(opened);
  const names = siblings.map((layer) => run.layers[layer].name);
  const { name, type } = run.layers[opened];
  const close = Object.assign(layerButton("", false, "Close"), { className: "link" });
  parent.append(element("h2", {}, `${name} (${type})`, close));
  if (siblings.length > 1) {
    const buttons = shortNames(names).map((short, at) => layerButton(names[at], siblings[at] === opened, short));
    parent.append(element("div", { className: "chips quiet" }, "Its siblings, drawn in grey:", ...buttons));
  }
  const stats = [...new Set([chosenStat.name, ...MAIN_STATS])].map((each) => run.stats.get(each));
  stats.filter((stat) => stat?.rowOf.has(opened)).forEach((stat, at, all) => {
    drawAmongSiblings(parent, view, stat, siblings, { height: 110, withSteps: at === all.length - 1 });
  });
  if (!run.histograms) return;
  for (const histograms of run.histograms.filter((each) => each.layers.includes(opened))) {
    drawHistograms(parent, view, histograms, siblings.filter((layer) => histograms.layers.includes(layer)));
  }
  if (!run.histograms.length) parent.append(element("p", { className: "quiet" }, "A run with histograms=True also has histograms here."));
}

/** The statistic's scale, narrowed to these layers and the steps in sight, but never so far that their noise fills it. */
function scaleAround(view, stat, layers) {
  const { scale } = stat;
  let [low, high] = [Infinity, 0];
  for (const value of layers.flatMap((layer) => inSight(view, stat.steps, stat.values(layer)))) {
    if (value !== 0) [low, high] = [Math.min(low, Math.abs(value)), Math.max(high, Math.abs(value))];
  }
  if (scale.kind === "linear" || high === 0) return scale;
  if (scale.kind === "signed") return { ...scale, low: -Math.max(high, scale.knee), high: Math.max(high, scale.knee) };
  if (high > scale.low && !stat.isRatio) low = Math.max(low, scale.low);
  const slack = Math.sqrt(Math.max((10 * low) / high, 1));
  return { kind: "log", low: low / slack, high: high * slack };
}

function drawAmongSiblings(parent, view, stat, siblings, size) {
  const { run, opened, theme } = view;
  const chart = titledChart(parent, view, `${stat.name}: ${stat.meaning}`, size);
  const y = chart.valueAxis(scaleAround(view, stat, siblings));
  chart.events();
  const isOffScale = (value) => value === 0 && stat.scale.kind === "log";
  const drawn = (layer) => stat.values(layer).map((value) => (isOffScale(value) ? NaN : value));
  chart.clipped(() => {
    for (const layer of siblings) chart.line(stat.steps, drawn(layer), y, `${theme.quiet}77`, 1, stat.breaks(layer));
    chart.line(stat.steps, drawn(opened), y, theme.accent, 2.2, stat.breaks(opened));
    for (const step of stat.steps.filter((_, at) => isOffScale(stat.values(opened)[at]))) {
      chart.text("0", chart.x(step), chart.bottom - 6, { align: "center", colour: theme.accent, bold: true });
    }
    const within = stat.steps.filter((_, at) => stat.values(opened)[at] === Infinity);
    chart.crosses([...stat.breaks(opened), ...within]);
  });
  const slack = (3 * (view.steps[1] - view.steps[0])) / chart.width;
  chart.describe = (x) => `${run.layers[opened].name}\n${stat.name} at ${stat.describeCell(opened, chart.stepAt(x), slack)}`;
}

/** Each has its own range, since siblings can differ by decades. */
function drawHistograms(parent, view, histograms, siblings) {
  const { noun, steps, size } = histograms;
  const first = clamp(siblings.indexOf(view.opened) - MOST_HISTOGRAMS / 2, 0, Math.max(siblings.length - MOST_HISTOGRAMS, 0));
  const layers = siblings.slice(first, first + MOST_HISTOGRAMS);
  const names = layers.map((layer) => view.run.layers[layer].name);
  const figures = names.map((name, at) => (
    element("figure", { className: layers[at] === view.opened ? "opened" : "" }, element("figcaption", {}, name))
  ));
  const which = layers.length < siblings.length ? `, in the nearest ${layers.length} of ${siblings.length} blocks` : "";
  parent.append(element("h3", {}, `Distribution of ${noun}s${which}`), element("div", { className: "multiples" }, ...figures));
  drawColourBar(parent, view, { scale: BIN_SCALE, colours: VIRIDIS, title: "% of the step's values in a bin" }, parent.clientWidth);
  histograms.decoded ??= bytesOf(histograms.bins);
  layers.forEach((layer, place) => {
    const row = histograms.layers.indexOf(layer);
    const [low, high] = histograms.ranges[row];
    const bin = (column, at) => histograms.decoded[(row * steps.length + column) * size + at];
    const known = [...steps.keys()].filter((column) => bin(column, 0) !== 255);
    const knownSteps = known.map((column) => steps[column]);
    const chart = new Chart(figures[place], view, { height: 130, left: 46, right: 2, top: EVENT_STRIP, bottom: STEP_STRIP });
    const columnAt = (x) => known[nearest(knownSteps, chart.stepAt(x))];
    const [width, absent] = [Math.ceil(chart.width), rgb(view.theme.absent)];
    chart.valueAxis({ kind: "linear", low, high }, 0);
    chart.picture(width, size, (at) => {
      if (!known.length) return absent;
      const root = bin(columnAt(chart.left + (at % width)), size - 1 - Math.floor(at / width)) / 254;
      return VIRIDIS[Math.round(255 * level(BIN_SCALE, 100 * root ** 2))];
    });
    chart.events({ lines: false });
    chart.stepAxis();
    chart.canvas.ariaLabel = `Distribution of ${noun}s in ${names[place]}`;
    chart.describe = (x, y) => {
      if (!known.length) return "no finite value";
      const at = clamp(Math.floor(((chart.bottom - y) / chart.height) * size), 0, size - 1);
      const share = Math.round(100 * (bin(columnAt(x), at) / 254) ** 2);
      return `${names[place]}\nstep ${steps[columnAt(x)]}: ${share}% near ${describe(low + ((at + 0.5) / size) * (high - low), 2)}`;
    };
  });
}
