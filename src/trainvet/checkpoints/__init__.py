"""The story of a checkpoint and of a run: info, compare and diff."""
