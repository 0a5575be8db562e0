// Numbers as words, as places on an axis, and as colours. The ranges themselves come from report/scale.py.

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function describe(value, digits = 4) {
  const size = Math.abs(value);
  if (size === 0 || (size >= 1e-3 && size < 1e4)) return String(Number(value.toPrecision(digits)));
  return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
}

/** Where a value lies on a scale, from 0 to 1. */
function level(scale, value) {
  const { kind, low, high, knee } = scale;
  if (kind === "log") return clamp(Math.log(value / low) / Math.log(high / low), 0, 1);
  if (kind === "signed") return clamp(0.5 + Math.asinh(value / knee) / Math.asinh(high / knee) / 2, 0, 1);
  const share = clamp((value - low) / (high - low), 0, 1);
  return kind === "root" ? Math.sqrt(share) : share;
}

/** The range for a part of a curve, as `Scale.of_curve` gives it for the whole. */
function curveScale(values, axis) {
  const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
  const smallest = values.reduce((least, value) => (value > 0 ? Math.min(least, value) : least), high);
  if (axis === "any" && low >= 0 && high > 30 * smallest) return { kind: "log", low: smallest, high };
  const slack = Math.max((Math.max(Math.abs(low), Math.abs(high)) / 5 || 2) - (high - low), 0) / 2;
  return { kind: "linear", low: low - slack, high: high + slack };
}

function evenTicks(low, high, most, smallest = 0) {
  const rough = Math.max((high - low) / most, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const stride = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / stride);
  return Array.from({ length: Math.floor(high / stride) - first + 1 }, (_, at) => (first + at) * stride + 0);
}

/** One tick would not tell the size of anything. */
function ticks(scale, most) {
  return [most, 2 * most].map((count) => roundValues(scale, count)).find((found, at) => at || found.length > 1);
}

function roundValues(scale, most) {
  const { kind, low, high, knee } = scale;
  const powers = (from, count) => evenTicks(Math.log10(from), Math.log10(high), count, 1).map((power) => 10 ** power);
  if (kind === "log") {
    const fine = powers(low / 10, 9).flatMap((tick) => [tick, 3 * tick]).filter((tick) => tick >= low && tick <= high);
    return high < 100 * low ? fine : powers(low, most);
  }
  if (kind !== "signed" || high < 10 * knee) return evenTicks(low, high, most);
  const above = powers(2 * knee, most / 2);
  return [...above.map((tick) => -tick), 0, ...above];
}

const rgb = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));

function palette(stops) {
  const colours = stops.split(" ").map(rgb);
  return Array.from({ length: 256 }, (_, shade) => {
    const place = (shade / 255) * (colours.length - 1);
    const at = Math.min(Math.floor(place), colours.length - 2);
    return colours[at].map((part, channel) => Math.round(part + (place - at) * (colours[at + 1][channel] - part)));
  });
}

// All three stay distinct under the common kinds of colour blindness, and none comes near the orange of an alarm.
const VIRIDIS = palette("#440154 #472d7b #3b528b #2c728e #21918c #28ae80 #5ec962 #addc30 #fde725");
const TWO_SIDED = palette("#40004b #8e5da2 #d3b8db #f7f7f7 #b9e3b3 #4a9f55 #00441b");
const TWO_SIDED_ON_DARK = palette("#f0c8ff #a869c0 #563566 #22262b #28573a #46a858 #c6f7bd");

function readTheme() {
  const style = getComputedStyle(document.documentElement);
  const names = ["ground", "panel", "text", "quiet", "rule", "accent", "alarm", "flag", "notice", "absent", "zero"];
  const theme = Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`).trim()]));
  return { ...theme, twoSided: style.colorScheme === "dark" ? TWO_SIDED_ON_DARK : TWO_SIDED };
}
