"""`trainvet audit`"""
