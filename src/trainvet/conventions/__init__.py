"""What the parts of a tree are for: weights, optimizer state, settings, metrics."""
