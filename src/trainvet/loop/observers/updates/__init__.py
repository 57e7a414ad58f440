"""The observers of gradients and weights, from a backward pass to its update."""
