"""Checks of a model, its optimizer and its scheduler."""
