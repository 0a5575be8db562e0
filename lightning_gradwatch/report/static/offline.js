// Starts the explorer in a report file.

new Explorer(document.querySelector("main")).load();
