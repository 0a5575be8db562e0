"""What the figures, the page and the terminal share: a history cut down, scaled and arranged for the eye."""
