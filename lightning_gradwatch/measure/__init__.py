"""Turns tensors into a row of statistics, and has the public tools that need no Trainer."""
