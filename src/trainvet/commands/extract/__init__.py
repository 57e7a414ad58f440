"""`trainvet extract`"""
