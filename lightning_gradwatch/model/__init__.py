"""What the core knows about a model and its trainer."""
