"""The contents of a file or a live object: its index, its statistics, and copying it."""
