"""Stopping an import that changes files or trains, and seeing changes to files."""
