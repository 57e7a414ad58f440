"""Checks of one file against the others of a scan."""

from trainvet.findings.catalogue import CheckGroup

CHECKS = CheckGroup(__name__, "Sets of files", subjects=())
