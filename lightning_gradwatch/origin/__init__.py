"""Replays a failing step, finds where its bad value was born, and words the message."""
