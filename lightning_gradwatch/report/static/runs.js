// The list with which the TensorBoard tab opens.

class RunList {
  constructor(parent, address) {
    /** For each run's name: its row, and the version of the history that the row tells of. */
    this.entries = new Map();
    this.picked = [];
    const compare = () => address.go({ run: this.picked[0], other: this.picked[1] });
    this.button = element("button", { id: "compare", type: "button", disabled: true, onclick: compare }, "Compare");
    this.body = element("tbody");
    const headings = ["", "run", "state", "last step", "verdict"].map((words) => element("th", {}, words));
    const table = element("table", {}, element("thead", {}, element("tr", {}, ...headings)), this.body);
    const hint = element("p", { className: "quiet" }, this.button, " Tick two runs to compare them.");
    this.root = element("div", { id: "runs", hidden: true }, hint, table);
    this.address = address;
    parent.append(this.root);
  }

  /** The names show at once, and each verdict when it has been read. */
  async show(runs, isWanted) {
    const rows = runs.map(({ name }) => this.entry(name).row);
    if (rows.length !== this.body.rows.length || rows.some((row) => !row.isConnected)) this.body.replaceChildren(...rows);
    this.pick(this.picked.filter((name) => runs.some((run) => run.name === name)));
    for (const run of runs) {
      const entry = this.entry(run.name);
      if (entry.version !== run.version) {
        const failed = (error) => ({ verdict: error.message, needsAttention: true, isUnreadable: true });
        entry.summary = await fetchText(`summary?${new URLSearchParams({ run: run.name })}`).then(JSON.parse).catch(failed);
        entry.version = entry.summary.isUnreadable ? null : run.version;
      }
      if (!isWanted()) return;
      const { verdict, needsAttention, isHalted, isUnreadable, lastStep } = entry.summary;
      const state = isUnreadable ? "" : isHalted ? "halted" : run.isRunning ? "running" : "ended";
      [state, lastStep?.toLocaleString("en") ?? "", verdict].forEach((words, at) => {
        const cell = entry.row.cells[at + 2];
        if (cell.textContent !== words) cell.textContent = words;
      });
      entry.row.cells[4].classList.toggle("flag", needsAttention);
    }
  }

  entry(name) {
    if (!this.entries.has(name)) {
      const others = () => this.picked.filter((other) => other !== name);
      const box = element("input", { type: "checkbox", ariaLabel: `Compare ${name}` });
      box.onchange = () => this.pick(box.checked ? [...others(), name].slice(-2) : others());
      const link = element("button", { className: "link", onclick: () => this.address.go({ run: name }) }, name);
      const row = element("tr", {}, ...[box, link, "", "", "Reading…"].map((content) => element("td", {}, content)));
      this.entries.set(name, { row, box });
    }
    return this.entries.get(name);
  }

  pick(names) {
    this.picked = names;
    for (const [name, { box }] of this.entries) box.checked = names.includes(name);
    this.button.disabled = names.length < 2;
  }
}
