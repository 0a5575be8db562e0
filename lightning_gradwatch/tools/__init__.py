"""Public tools that need no Trainer: ``track``, ``observe``, ``grad_norms``, ``find_nonfinite`` and ``GradNorms``."""
