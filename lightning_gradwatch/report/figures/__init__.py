"""The matplotlib figures that ``lightning_gradwatch.plot`` exports."""
