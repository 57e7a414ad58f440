"""Checks of one file or live object."""
