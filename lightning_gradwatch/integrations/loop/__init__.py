"""The same watch, around a plain PyTorch or Fabric loop."""

from lightning_gradwatch.integrations.loop.watch import LoopWatch, watch_loop

__all__ = ["LoopWatch", "watch_loop"]
