"""Results as text and as web pages.

A command's layout describes its report with the blocks of blocks.py. The writers, text/ and html/,
know blocks and no command. They add the findings, the verdict and what was not checked.
"""
