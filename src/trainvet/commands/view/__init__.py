"""`trainvet view`"""
