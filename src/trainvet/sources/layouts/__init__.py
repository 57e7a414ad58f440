"""Folders that hold a checkpoint or a run."""
