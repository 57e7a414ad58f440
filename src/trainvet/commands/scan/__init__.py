"""`trainvet scan`"""
