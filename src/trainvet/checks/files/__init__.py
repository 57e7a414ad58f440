"""Checks of one file or live object."""

from trainvet.findings.catalogue import CheckGroup

CHECKS = CheckGroup(__name__, "Files and checkpoints", subjects=())
