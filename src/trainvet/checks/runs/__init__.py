"""Checks of a run's checkpoints together. Each takes a `Run`, and `compare` runs it."""

from trainvet.findings import CheckGroup

CHECKS = CheckGroup(__name__, "Runs", subjects=("Run",))
