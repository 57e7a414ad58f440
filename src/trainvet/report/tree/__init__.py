"""The tree of a file or a batch, as text and as a table."""
