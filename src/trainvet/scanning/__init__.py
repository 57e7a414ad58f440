"""`scan`: many files at once, their joint statistics, and the ones that stand out."""
