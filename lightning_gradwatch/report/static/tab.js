// The tab of TensorBoard: the list of runs, one run or a comparison, kept up to date while the runs go on.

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
    this.address = new Address(parent, "gw-");
    this.address.listeners.push(() => (this.wanted() === this.shown?.query ? this.explorer.draw() : this.update()));
    this.menu = element("select", { id: "run", oninput: () => this.address.go({ run: this.menu.value }) });
    const back = element("button", { id: "all", className: "link", onclick: () => this.address.go({}) }, "‹ All runs");
    this.bar = element("nav", { hidden: true }, back, element("label", {}, "Run", this.menu));
    this.status = element("p", { id: "status", className: "quiet" }, "Looking for runs…");
    const header = element("header", {}, this.bar, this.status);
    this.list = new RunList(header, this.address);
    document.body.append(header);
  }

  /** The query for the page that the address asks for. For the list it is empty. */
  wanted() {
    const { run, other } = this.address.state;
    return run ? String(new URLSearchParams({ run, ...(other && { other }) })) : "";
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
    const [query, { run, other }] = [this.wanted(), this.address.state];
    if (query !== this.shown?.query) {
      this.shown = null;
      if (this.explorer) this.explorer.root.hidden = true;
      if (query) this.say("Reading the run…");
    }
    this.bar.hidden = !query;
    if (query) this.list.root.hidden = true;
    const runs = JSON.parse(await fetchText("runs"));
    if (!isWanted()) return;
    if (!query) {
      this.say(runs.length ? "" : "There is no GradWatch history in the log folder yet.");
      this.list.root.hidden = !runs.length;
      return this.list.show(runs, isWanted);
    }
    this.offer(runs.map(({ name }) => name), other ? "" : run);
    const version = runs.filter(({ name }) => name === run || name === other).map((each) => each.version).join();
    if (version !== this.shown?.version) {
      const text = await fetchText(`page?${query}`);
      if (!isWanted() || this.explorer?.drag) return;
      this.say("");
      this.show(new DOMParser().parseFromString(text, "text/html").querySelector("main"));
      this.shown = { query, version };
    }
    this.say("");
  }

  /** Replacing the options would close the menu under the user's hand. */
  offer(names, chosen) {
    names.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
    if (names.join() !== [...this.menu.options].map((option) => option.value).join()) {
      this.menu.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
    }
    if (this.menu.value !== chosen) this.menu.value = chosen;
    this.menu.parentElement.hidden = !chosen;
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
      this.explorer = new Explorer(page, this.address);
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
