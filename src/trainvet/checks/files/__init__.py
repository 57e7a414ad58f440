"""Checks of one file or live object. A check's argument decides which commands run it.

- `Contents` (contents/measured.py): show, scan, trace and `compare --deep`. Each of its `entries`
  is a tensor with its `path` and `stats`.
- `Checkpoint` (checkpoints/checkpoint.py): info and compare. It has the epoch, metrics and
  settings, and no tensor is read.
- `FileIndex` (contents/index.py), the base class of both: all of these.
- `Extraction` (contents/extraction.py): extract.
"""

from trainvet.findings import CheckGroup

CHECKS = CheckGroup(
    __name__,
    "Files and checkpoints",
    subjects=("FileIndex", "Contents", "Checkpoint", "Extraction"),
    order=("damage", "weights", "non_finite", "optimizer_state", "best_weights", "pickle_safety"),
)
