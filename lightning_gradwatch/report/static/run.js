// The data of report/payload.py. A statistic is decoded when it is first drawn.

function bytesOf(text) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = characters.charCodeAt(at);
  return bytes;
}

const floatsOf = (text) => new Float32Array(bytesOf(text).buffer);

/** The place in sorted `steps` that is nearest to `step`. */
function nearest(steps, step) {
  let [low, high] = [0, steps.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (step > (steps[middle] + steps[middle + 1]) / 2) low = middle + 1;
    else high = middle;
  }
  return low;
}

class Stat {
  #values;
  #medians = new Map();

  constructor(fields) {
    Object.assign(this, fields);
    this.rowOf = new Map(this.layers.map((layer, row) => [layer, row]));
  }

  /** A layer's value at each of `steps`: NaN where it is absent, and Infinity where it was not finite. */
  values(layer) {
    const [row, width] = [this.rowOf.get(layer), this.steps.length];
    this.#values ??= floatsOf(this.cells);
    return row === undefined ? new Float32Array(width).fill(NaN) : this.#values.subarray(row * width, (row + 1) * width);
  }

  median(layer) {
    if (!this.#medians.has(layer)) {
      const sizes = this.values(layer).filter((value) => Number.isFinite(value) && value !== 0).map(Math.abs).sort();
      this.#medians.set(layer, sizes[sizes.length >> 1]);
    }
    return this.#medians.get(layer);
  }

  /** The stretches of steps in which a layer was not finite. */
  badStretches(layer) {
    const row = this.rowOf.get(layer);
    return this.patches.filter(([, , first, last]) => first <= row && row <= last);
  }

  /** The steps at which a layer's line stops, in order. */
  breaks(layer) {
    return this.badStretches(layer).map(([start]) => start + 0.5).sort((a, b) => a - b);
  }

  describeCell(layer, step, slack) {
    const bad = this.badStretches(layer).find(([start, end]) => start - slack <= step && step <= end + slack);
    if (bad) return `step ${Math.round(clamp(step, bad[0] + 0.5, bad[1] - 0.5))}: not finite`;
    const values = this.values(layer);
    const at = shownColumn(values, nearest(this.steps, step));
    const value = Number.isNaN(values[at]) ? "absent" : values[at] === Infinity ? "not finite" : describe(values[at]);
    const isAfterBad = ([start]) => start > (this.steps[at - 1] ?? -1) && start < this.steps[at];
    const isFloor = this.name === "grad_l2_peak" && Number.isFinite(values[at]) && this.badStretches(layer).some(isAfterBad);
    return `${this.thinned ? "around " : ""}step ${this.steps[at]}: ${isFloor ? "at least " : ""}${value}`;
  }
}

/** A bad step is drawn only as wide as it was. The rest of its cell shows the step before it, or else after. */
function shownColumn(values, at) {
  if (values[at] !== Infinity) return at;
  return [at - 1, at + 1].find((other) => Number.isFinite(values[other])) ?? at;
}

class Run {
  constructor(fields) {
    Object.assign(this, fields);
    this.stats = new Map(fields.stats.map((stat) => [stat.name, new Stat(stat)]));
    this.layerNamed = new Map(this.layers.map((layer, at) => [layer.name, at]));
    for (const line of this.curves.flatMap((chart) => chart.lines)) {
      for (const part of ["mean", "low", "high"]) line[part] = floatsOf(line[part]);
    }
  }

  /** The layers of a kind of finding, or those whose name or type holds every word. A number matches only whole. */
  find(text) {
    if (Object.hasOwn(this.flagged, text.trim())) return this.flagged[text.trim()].layers;
    const patterns = text.split(/\s+/).map((word) => {
      const literal = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
      // A number on its own is that of a block, and not the 2 of "Conv2d" or of "fc2".
      const before = /^\d+$/.test(word) && this.layers.some(({ name }) => name.split(".").includes(word)) ? "(?<![^.])" : "(?<!\\d)";
      return new RegExp(`${/^\d/.test(word) ? before : ""}${literal}${/\d$/.test(word) ? "(?!\\d)" : ""}`, "i");
    });
    const matches = ({ name, type }) => patterns.every((pattern) => pattern.test(`${name} ${type}`));
    return this.layers.flatMap((layer, at) => (matches(layer) ? [at] : []));
  }

  /** The layers with the same role in every block, or the terms of the loss. This one is among them. */
  siblings(layer) {
    const terms = this.stats.get("term_value")?.layers ?? [];
    if (terms.includes(layer)) return terms;
    for (const { cells } of this.stacks) {
      const role = cells.find((block) => block.includes(layer))?.indexOf(layer);
      if (role !== undefined) return cells.map((block) => block[role]).filter((other) => other >= 0);
    }
    return [layer];
  }
}
