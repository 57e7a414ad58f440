"""The observers of what a loss is given."""
