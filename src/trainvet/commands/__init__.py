"""A folder per command, named in `trainvet.__all__`. For a command `show` it holds:

run.py     `show()`, and the `ShowResult` that it returns
layout.py  `layout(result)`, the report as blocks, which are written as text and as HTML
cli.py     `command`, with the options and the help of `trainvet show`
"""
