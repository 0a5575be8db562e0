// Starts the explorer in TensorBoard, and keeps it up to date while the run goes on.

const POLL_MS = 2000;
// A long run takes a while to read. This leaves most of the time, and the history's lock, to the training.
const REST_FACTOR = 4;

async function fetchText(address) {
  const response = await fetch(address);
  const text = await response.text();
  if (!response.ok) throw new Error(text);
  return text;
}

class Tab {
  constructor() {
    this.menu = element("select", { id: "run", oninput: () => this.update() });
    this.status = element("p", { id: "status", className: "quiet" }, "Reading the run…");
    document.body.append(element("header", {}, element("label", {}, "Run", this.menu), this.status));
  }

  async update() {
    clearTimeout(this.timer);
    const [start, turn] = [performance.now(), (this.turn = {})];
    try {
      if (!document.hidden && window.innerWidth > 0) await this.refresh(() => this.turn === turn);
    } catch (error) {
      this.say(`This could not be brought up to date. ${error.message}`);
    }
    if (this.turn === turn) this.timer = setTimeout(() => this.update(), POLL_MS + REST_FACTOR * (performance.now() - start));
  }

  async refresh(isWanted) {
    const runs = JSON.parse(await fetchText("runs"));
    const run = runs.find(({ name }) => name === this.menu.value) ?? runs[0];
    const names = runs.map(({ name }) => name).sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
    if (names.join() !== [...this.menu.options].map((option) => option.value).join()) {
      this.menu.replaceChildren(...names.map((name) => element("option", { value: name, selected: name === run.name }, name)));
    }
    const isOther = run?.name !== this.shown?.name;
    if (isOther && this.explorer) this.explorer.root.hidden = true;
    if (!run) return this.say("There is no GradWatch history in the log folder yet.");
    if (isOther) this.say("Reading the run…");
    if (isOther || run.version !== this.shown.version) {
      const text = await fetchText(`page?${new URLSearchParams({ run: run.name })}`);
      if (!isWanted() || this.explorer?.drag) return;
      this.show(new DOMParser().parseFromString(text, "text/html").querySelector("main"));
      this.shown = run;
    }
    this.explorer.root.hidden = false;
    this.say("");
  }

  /** Only the parts that hold data are replaced. The zoom, the opened layer and what was unfolded stay. */
  show(page) {
    if (this.explorer) {
      for (const fresh of page.querySelectorAll("[data-part]")) {
        const old = this.explorer.part(fresh.id);
        if (old.isEqualNode(fresh)) continue;
        const { scrollTop = 0, scrollLeft = 0 } = old.querySelector(".list") ?? {};
        for (const { id } of old.querySelectorAll("details[open]")) fresh.querySelector(`#${id}`)?.toggleAttribute("open");
        old.replaceWith(fresh);
        fresh.querySelector(".list")?.scrollTo(scrollLeft, scrollTop);
      }
    } else {
      document.body.append(page);
      this.explorer = new Explorer(page);
    }
    this.explorer.root.hidden = false;
    this.explorer.load();
  }

  say(words) {
    Object.assign(this.status, { textContent: words, hidden: !words });
  }

  followTheme(body) {
    const follow = () => {
      document.documentElement.dataset.theme = body.classList.contains("dark-mode") ? "dark" : "light";
      this.explorer?.draw();
    };
    new MutationObserver(follow).observe(body, { attributeFilter: ["class"] });
    follow();
  }
}

export async function render() {
  document.head.append(element("style", {}, await fetchText("page.css")));
  const tab = new Tab();
  tab.followTheme(parent.document.body);
  tab.update();
}
