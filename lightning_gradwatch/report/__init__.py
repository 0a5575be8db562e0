"""A history as a terminal table, an offline page or a TensorBoard tab."""
