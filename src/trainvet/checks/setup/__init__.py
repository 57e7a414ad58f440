"""Checks of a model, its optimizer and its scheduler."""

from trainvet.findings.catalogue import CheckGroup

CHECKS = CheckGroup(__name__, "Set-up", subjects=())
