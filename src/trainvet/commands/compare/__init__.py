"""`trainvet compare`"""
