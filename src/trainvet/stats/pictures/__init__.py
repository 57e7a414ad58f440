"""Measurements of pictures and masks."""
