"""`trainvet diff`"""
