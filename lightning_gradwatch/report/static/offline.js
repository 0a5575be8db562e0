// Starts the explorer in a report file.

const explorer = new Explorer(document.querySelector("main"), new Address(window));
explorer.address.listeners.push(() => explorer.draw());
explorer.load();
