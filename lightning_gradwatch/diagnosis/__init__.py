"""Rules that fold over a run's moments in bounded state, the same live and offline."""
