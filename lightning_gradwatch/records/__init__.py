"""Plain data: options, statistics, rows, incidents, and the history that stores them."""
