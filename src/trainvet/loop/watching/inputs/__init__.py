"""Keeping the batch and the random state of each micro-step, in case it goes wrong."""
