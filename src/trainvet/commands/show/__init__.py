"""`trainvet show`"""
