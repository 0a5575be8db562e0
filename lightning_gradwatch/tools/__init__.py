"""Public tools that need no Trainer: ``track``, ``grad_norms``, ``find_nonfinite`` and ``GradNorms``."""
