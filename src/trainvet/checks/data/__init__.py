"""Checks of samples, loaders and splits."""

from trainvet.findings.catalogue import CheckGroup

CHECKS = CheckGroup(__name__, "Loaders", subjects=())
