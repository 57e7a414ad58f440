"""A checkpoint's epoch, metrics, settings and optimizers, and the ranking of a run's files."""
