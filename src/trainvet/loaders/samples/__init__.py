"""One sample: its leaves with their roles and kinds, its file, and the statistics of its fields."""
