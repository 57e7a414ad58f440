"""Reading pickles without running them.

`machine` turns opcodes into inert records, and `converter` turns records into the tree. Nothing
that a pickle names is ever imported or called.
"""
