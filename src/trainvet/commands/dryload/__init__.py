"""`trainvet dryload`"""
