"""`trainvet plan`"""
