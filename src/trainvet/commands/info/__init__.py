"""`trainvet info`"""
