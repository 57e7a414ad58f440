"""Finding the fields of a batch, and which of them hold images or text."""
