"""Comparing the values of two tensors."""
