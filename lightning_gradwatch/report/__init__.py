"""What is shown of a history: figures, the page, the TensorBoard tab and the terminal's tables. It needs no torch."""
