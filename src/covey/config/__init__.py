"""The options of a run. Nothing here imports torch."""
