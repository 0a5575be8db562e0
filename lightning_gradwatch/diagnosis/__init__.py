"""Rules that fold over rows in bounded state, the same live and offline."""
