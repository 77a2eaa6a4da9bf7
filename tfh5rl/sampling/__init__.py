"""Index arithmetic: which windows to draw, in which order, and their rows. Nothing here reads a row."""
