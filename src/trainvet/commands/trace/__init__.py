"""`trainvet trace`"""
