// Draws the view that the address holds, and turns what the user does into a new address.

const MOST_MATCHES = 12;
const LEAST_DRAG = 8;

class Explorer {
  constructor(root, address) {
    Object.assign(this, { root, address });
    this.part = (id) => root.querySelector(`#${id}`);
    this.listen();
  }

  /** Read the page's data, at first and whenever it has been replaced. */
  load() {
    this.run = new Run(JSON.parse(this.part("data").textContent));
    const stats = [...this.run.stats.values()];
    const menu = this.part("stat");
    // Replacing the options would close the menu under the user's hand.
    if ([...menu.options].map((option) => option.value).join() !== stats.map((stat) => stat.name).join()) {
      menu.replaceChildren(...stats.map(({ name, meaning }) => element("option", { value: name }, `${name}: ${meaning}`)));
    }
    this.draw();
  }

  get state() {
    return this.address.state;
  }

  draw() {
    const { run, state, part } = this;
    if (!run || this.root.hidden) return;
    const stat = run.stats.get(state.stat) ?? run.stats.get(run.opening);
    const [from, to] = [Number(state.from), Number(state.to)];
    const found = run.find(state.find ?? "");
    part("explorer").hidden = !stat && !run.curves.length;
    this.width = this.root.clientWidth;
    const longest = run.layers.reduce((most, layer) => Math.max(most, layer.name.length), 0);
    const view = {
      run,
      theme: readTheme(),
      steps: from < to && Number.isFinite(to - from) ? [from, to] : run.span,
      opened: run.layerNamed.get(state.layer),
      margin: Math.round(clamp(16 + 6.2 * longest, 60, Math.min(300, 0.34 * this.width))),
    };
    // Emptying the charts must not make the page jump. For the same reason, the style turns scroll anchoring off.
    this.root.style.minHeight = `${this.root.offsetHeight}px`;
    for (const id of ["curves", "matches", "network", "colours", "layer"]) part(id).replaceChildren();
    drawCurves(part("curves"), view);
    part("controls").hidden = part("key").hidden = !stat;
    part("rollback").hidden = !run.events.some((event) => event.type === "rollback");
    part("layer").hidden = !stat || view.opened === undefined;
    if (stat) this.drawNetwork(view, stat, found);
    if (!part("layer").hidden) drawLayer(part("layer"), view, stat);
    const table = part("table").querySelector("table");
    if (table) arrangeTable(table, new Set(found.map((layer) => run.layers[layer].name)), this.sorting);
    this.root.style.minHeight = "";
  }

  drawNetwork(view, stat, found) {
    const { run, state, part } = this;
    const [top, bottom] = [run.layerNamed.get(state.top) ?? 0, run.layerNamed.get(state.bottom) ?? Infinity];
    const layers = found.filter((layer) => stat.rowOf.has(layer) && layer >= top && layer <= bottom);
    const folded = state.view === "blocks" && run.stacks.length > 0;
    const look = colouring(stat, state.colour, view.theme);
    part("stat").value = stat.name;
    part("colour").value = look.scale === CHANGE_SCALE ? "change" : "value";
    part("colour").disabled = stat.scale.kind !== "log" || Boolean(stat.isRatio);
    part("view").value = folded ? "blocks" : "layers";
    part("view").disabled = !run.stacks.length;
    part("find").value = state.find ?? "";
    part("reset").disabled = !state.from && !state.top;
    if (state.find) {
      const names = found.slice(0, MOST_MATCHES).map((layer) => run.layers[layer].name);
      const more = found.length > names.length ? [`and ${found.length - names.length} more`] : [];
      part("matches").append(...names.map((name) => layerButton(name, name === state.layer)), ...more);
    }
    if (layers.length) (folded ? drawBlocks : drawHeatmap)(part("network"), view, stat, layers, look);
    if (!part("network").children.length) {
      const words = `No layer that has ${stat.name}${folded ? " and is in a block" : ""} matches.`;
      part("network").append(element("p", { className: "quiet" }, words));
    }
    drawColourBar(part("colours"), view, look, part("key").clientWidth);
    const thinned = stat.thinned ? " Each cell shows the most extreme value of the steps around it." : "";
    part("hint").textContent = `Drag to zoom, and click a layer to open it.${thinned}`;
  }

  open(name) {
    this.address.change({ layer: name });
    const { top } = this.part("layer").getBoundingClientRect();
    if (name && (top < 0 || top > innerHeight / 2)) this.part("layer").scrollIntoView({ behavior: "smooth" });
  }

  /** Show the layers of a finding, in the statistic that it rests on, or else in any that they have. */
  showLayersOf(kind) {
    const { layers, stats } = this.run.flagged[kind];
    const shows = (name) => layers.some((layer) => this.run.stats.get(name)?.rowOf.has(layer));
    const stat = [...stats, this.part("stat").value, ...this.run.stats.keys()].find(shows);
    this.address.change({ find: kind, stat, view: "", top: "", bottom: "" });
    this.part("controls").scrollIntoView({ behavior: "smooth" });
  }

  /** Bring up the words for a marker. A lone incident stands with the verdict, and of very many some are not listed. */
  showCard({ type, id }) {
    const unlisted = this.part("incidents").querySelector("p") ?? this.part("main-incident") ?? this.part("verdict");
    const card = this.part(`${type === "finding" ? type : "incident"}-${id}`) ?? unlisted;
    this.root.querySelector(".chosen")?.classList.remove("chosen");
    card.classList.add("chosen");
    card.open = true;
    card.scrollIntoView({ behavior: "smooth", block: card.offsetHeight < innerHeight ? "center" : "start" });
  }

  listen() {
    const { root, part, address } = this;
    for (const id of ["stat", "colour", "view"]) part(id).addEventListener("input", () => address.change({ [id]: part(id).value }));
    part("find").addEventListener("input", () => address.change({ find: part("find").value, top: "", bottom: "" }, "find"));
    part("controls").addEventListener("submit", (event) => {
      event.preventDefault();
      part("matches").querySelector("button")?.click();
    });
    part("reset").addEventListener("click", () => address.change({ from: "", to: "", top: "", bottom: "" }));
    root.addEventListener("click", ({ target }) => this.onClick(target));
    root.addEventListener("pointerdown", (event) => {
      this.drag = event.button === 0 ? this.pointAt(event) : null;
      this.onMove(event);
    });
    window.addEventListener("pointermove", (event) => this.onMove(event));
    window.addEventListener("pointerup", (event) => this.onRelease(event));
    for (const name of ["pointercancel", "scroll"]) window.addEventListener(name, () => this.endDrag());
    new ResizeObserver(() => root.clientWidth !== this.width && requestAnimationFrame(() => this.draw())).observe(root);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
  }

  onClick(target) {
    if (target.dataset.layer !== undefined) this.open(target.dataset.layer);
    if (target.dataset.find) this.showLayersOf(target.dataset.find);
    if (target.matches("th button")) {
      const heading = target.parentElement;
      this.sorting = { column: heading.cellIndex, descending: heading.ariaSort === "ascending" };
      this.draw();
    }
  }

  pointAt(event, chart = event.target.chart) {
    if (!chart) return null;
    const box = chart.canvas.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    const marker = chart.hasMarkers && y < chart.top ? chart.eventAt(x) : undefined;
    return { chart, box, x, y, marker, layer: (x < chart.left ? chart.labelAt : chart.layerAt)?.(y) };
  }

  /** The corners of what is being dragged over, once that is more than a click. */
  selection(event) {
    const { chart, x, y } = this.drag;
    const end = this.pointAt(event, chart);
    const [across, down, isMouse] = [Math.abs(end.x - x), Math.abs(end.y - y), event.pointerType === "mouse"];
    // A finger zooms only with a level stroke over a chart that spans the page. Any other is meant to scroll.
    const wide = isMouse ? across >= LEAST_DRAG : !chart.isSmall && across >= Math.max(4 * LEAST_DRAG, 3 * down);
    const tall = chart.zoomsLayers && isMouse && down >= 3 * LEAST_DRAG;
    const between = (a, b, low, high) => [Math.min(a, b), Math.max(a, b)].map((each) => clamp(each, low, high));
    return (wide || tall) && {
      wide,
      tall,
      xs: between(...(wide ? [x, end.x] : [-Infinity, Infinity]), chart.left, chart.left + chart.width),
      ys: between(...(tall ? [y, end.y] : [-Infinity, Infinity]), chart.top, chart.bottom),
    };
  }

  onMove(event) {
    const [tip, brush] = [this.part("tip"), this.part("brush")];
    const [selection, point] = [this.drag && this.selection(event), this.pointAt(event)];
    const place = (node, sides) => Object.entries(sides).forEach(([side, size]) => (node.style[side] = `${size}px`));
    brush.hidden = !selection;
    if (selection) {
      const [{ xs, ys }, { box }] = [selection, this.drag];
      place(brush, { left: box.left + xs[0], top: box.top + ys[0], width: xs[1] - xs[0], height: ys[1] - ys[0] });
    }
    tip.textContent = (!selection && point && this.describe(point)) || "";
    tip.hidden = !tip.textContent;
    const above = event.clientY - tip.offsetHeight - 12;
    const left = clamp(event.clientX + 12, 0, document.documentElement.clientWidth - tip.offsetWidth - 4);
    place(tip, { left, top: above < 0 ? event.clientY + 20 : above });
  }

  describe({ chart, x, y, marker, layer }) {
    if (marker) return `Step ${marker.step}: ${marker.text}`;
    if (y < chart.top || y > chart.bottom) return "";
    return x < chart.left ? this.run.layers[layer]?.name : chart.describe?.(x, y);
  }

  onRelease(event) {
    if (!this.drag) return;
    const [{ chart, marker, layer, x, y }, selection] = [this.drag, this.selection(event)];
    const end = this.pointAt(event, chart);
    const name = (each) => this.run.layers[each]?.name;
    this.drag = null;
    if (selection) {
      const [from, to] = selection.xs.map((x) => Math.round(chart.stepAt(x)));
      const [top, bottom] = selection.tall ? selection.ys.map((each) => name(chart.layerAt(each))) : [];
      this.endDrag();
      this.address.change({ ...(selection.wide && { from: from - 0.5, to: to + 0.5 }), ...(selection.tall && { top, bottom }) });
    } else if (Math.hypot(end.x - x, end.y - y) >= 3 * LEAST_DRAG) {
      this.endDrag();
    } else if (marker) {
      this.showCard(marker);
    } else if (name(layer) && y >= chart.top && y <= chart.bottom) {
      this.open(name(layer));
    }
  }

  endDrag() {
    this.drag = null;
    this.part("brush").hidden = this.part("tip").hidden = true;
  }
}
