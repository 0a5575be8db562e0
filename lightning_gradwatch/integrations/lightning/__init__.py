"""The callback, and what connects a Watcher to a Lightning Trainer."""
