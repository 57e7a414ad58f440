"""Checks of a run's checkpoints together."""

from trainvet.findings.catalogue import CheckGroup

CHECKS = CheckGroup(__name__, "Runs", subjects=())
