"""Checks of samples, loaders and splits."""
