// What the user has chosen lives in the address. So Back undoes a choice, and a reload or a link shows the same view.

class Address {
  /** `host` is the window whose address the user sees. Keys without `prefix` belong to it, and are left alone. */
  constructor(host, prefix = "") {
    Object.assign(this, { host, prefix, listeners: [] });
    this.read();
    const reread = () => {
      this.lastTyped = null;
      this.read();
      this.tell();
    };
    for (const name of ["hashchange", "pageshow"]) host.addEventListener(name, reread);
  }

  read() {
    const pairs = [...new URLSearchParams(this.host.location.hash.slice(1))].filter(([key]) => key.startsWith(this.prefix));
    this.state = Object.fromEntries(pairs.map(([key, value]) => [key.slice(this.prefix.length), value]));
  }

  tell() {
    for (const listener of this.listeners) listener();
  }

  /** Each is one step for Back, and so is a whole text that is typed into the field `typed`. */
  change(changes, typed = null) {
    const { host, prefix } = this;
    const pairs = Object.entries({ ...this.state, ...changes }).filter(([, value]) => value);
    const foreign = host.location.hash.slice(1).split("&").filter((part) => !part.startsWith(prefix));
    const hash = [...foreign, ...pairs.map(([key, value]) => `${prefix}${key}=${encodeURIComponent(value)}`)].join("&");
    const url = Object.assign(new URL(host.location.href), { hash });
    if (url.href !== host.location.href) host.history[typed && typed === this.lastTyped ? "replaceState" : "pushState"](null, "", url);
    this.lastTyped = typed;
    this.read();
    this.tell();
  }

  /** Go to a view that keeps nothing of this one. */
  go(state) {
    this.state = {};
    this.change(state);
  }
}
