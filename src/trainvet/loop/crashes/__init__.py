"""A crash of the script: where it came, and why, if the layer and its input leave no doubt.

A wrong explanation is worse than none, so a rule that is not sure returns None.
"""
