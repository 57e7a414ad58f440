"""The data model. Imports nothing else of trainvet, and NumPy only where values are read."""
