"""Checks of one file against the others of a `scan`. Their subjects are in `stats.across_files`.

- `ScannedFile`: a file's `leaves`, and the `file_set` that it is in.
- `ScannedLeaf`: one `leaf` (path, dtype, shape, summary), and what is `usual` at its path.
- `FileSet`: the `count` of readable files and their merged `paths`. It is checked once, last.

`scan` adds the file's name to the findings of the first two, and flags the file.
"""

from trainvet.findings import CheckGroup

CHECKS = CheckGroup(
    __name__, "Sets of files", subjects=("ScannedFile", "ScannedLeaf", "FileSet"), order=("schema",)
)
