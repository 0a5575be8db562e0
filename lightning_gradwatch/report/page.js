"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const ALARM = "#D55E00";
const [ZERO, ABSENT, NON_FINITE] = [0, 1, 2];

function describe(value) {
  if (Number.isNaN(value)) return "absent";
  if (!Number.isFinite(value)) return value > 0 ? "inf" : "NaN";
  const size = Math.abs(value);
  return size !== 0 && (size < 1e-3 || size >= 1e4) ? value.toExponential(3) : String(Number(value.toPrecision(4)));
}

function specialKind(value, isShare) {
  if (Number.isNaN(value)) return ABSENT;
  if (!Number.isFinite(value)) return NON_FINITE;
  return value === 0 && !isShare ? ZERO : null;
}

function logTicks(levels) {
  const low = levels.reduce((a, b) => Math.min(a, b), Infinity);
  const high = levels.reduce((a, b) => Math.max(a, b), -Infinity);
  const stride = high - low > 2 ? Math.ceil((high - low) / 8) : (high - low) / 4 || 1;
  const tickvals = [];
  for (let level = high - low > 2 ? Math.ceil(low) : low; level <= high + 1e-9; level += stride) tickvals.push(level);
  return { tickvals, ticktext: tickvals.map((level) => describe(Number((10 ** level).toPrecision(2))).replace(/\.?0+e/, "e")) };
}

function draw(name) {
  const stat = data.stats.find((candidate) => candidate.name === name);
  const layers = Array.isArray(stat.layers) ? stat.layers : data.stats[stat.layers].layers;
  const cells = new Float32Array(Uint8Array.from(atob(stat.cells), (c) => c.charCodeAt(0)).buffer);
  const width = stat.steps.length;
  const rows = layers.map((_, at) => Array.from(cells.subarray(at * width, (at + 1) * width)));
  const special = rows.map((row) => row.map((value) => specialKind(value, stat.share)));
  const level = (value) => (stat.share ? value : Math.log10(Math.abs(value)));
  const z = rows.map((row, y) => row.map((value, x) => (special[y][x] === null ? level(value) : null)));
  const text = rows.map((row, y) => row.map((value, x) => `${layers[y]}<br>step ${stat.steps[x]}: ${describe(value)}`));
  const shared = { type: "heatmap", x: stat.steps, y: layers.map((_, at) => at), text, hoverinfo: "text", hoverongaps: false };
  const scale = stat.share ? { zmin: 0, zmax: 1 } : {};
  const ticks = stat.share ? {} : logTicks(z.flat().filter((value) => value !== null));
  const named = shared.y.filter((at) => at % Math.ceil(layers.length / 40) === 0);
  Plotly.react(
    "heatmap",
    [
      { ...shared, ...scale, z, colorscale: "Viridis", colorbar: { ...ticks, thickness: 14, title: { text: stat.meaning, side: "right" } } },
      { ...shared, z: special, zmin: ZERO, zmax: NON_FINITE, showscale: false, colorscale: [[0, "#fff"], [0.5, "#bbb"], [1, ALARM]] },
    ],
    {
      height: Math.min(Math.max(140 + 18 * layers.length, 320), 860),
      margin: { t: 30, r: 10 },
      xaxis: { title: { text: "step" }, showgrid: false, zeroline: false },
      yaxis: {
        title: { text: stat.prefix ? `layer (in ${stat.prefix})` : "layer" },
        tickvals: named, ticktext: named.map((at) => layers[at]),
        autorange: "reversed", automargin: true, showgrid: false, zeroline: false,
      },
      annotations: data.incidents.slice(0, 200).map((x) => (
        { x, y: 1, yref: "paper", yanchor: "bottom", text: "▼", font: { color: ALARM }, showarrow: false }
      )),
    },
    { responsive: true, displaylogo: false, showSendToCloud: false },
  );
  document.getElementById("thinned").hidden = !stat.thinned;
}

const table = document.getElementById("layers");
const body = table.tBodies[0];

function sortBy(heading) {
  const descending = heading.getAttribute("aria-sort") === "ascending";
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const textOf = (row) => row.cells[heading.cellIndex].textContent;
  // NaN and inf sort as the largest values.
  const numberOf = (row) => (Number.isNaN(Number(textOf(row))) ? Number.MAX_VALUE : Number(textOf(row)));
  const compare = heading.classList.contains("number")
    ? (a, b) => numberOf(a) - numberOf(b)
    : (a, b) => textOf(a).localeCompare(textOf(b), "en", { numeric: true });
  const emptyLast = (a, b) => (textOf(a) === "") - (textOf(b) === "");
  body.append(...Array.from(body.rows).sort((a, b) => emptyLast(a, b) || (descending ? compare(b, a) : compare(a, b))));
}

for (const button of table.querySelectorAll("th button")) {
  button.addEventListener("click", () => sortBy(button.parentElement));
}
document.getElementById("filter").addEventListener("input", (event) => {
  const wanted = event.target.value.trim().toLowerCase();
  for (const row of body.rows) {
    const words = row.querySelectorAll("td:not(.number, .trend)");
    row.hidden = !Array.from(words).some((cell) => cell.textContent.toLowerCase().includes(wanted));
  }
});
const choice = document.getElementById("stat");
choice.addEventListener("change", () => draw(choice.value));
draw(choice.value);
