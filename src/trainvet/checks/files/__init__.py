"""Checks of one file or live object. A check's argument decides which commands run it.

- `Contents`, with the statistics of its tensors: show, scan, trace and `compare --deep`.
- `Checkpoint`, with its epoch, metrics and settings, and no tensor read: info and compare.
- `FileIndex`, the base class of both: all of these.
- `Extraction`: extract.
"""

from trainvet.findings import CheckGroup

CHECKS = CheckGroup(
    __name__,
    "Files and checkpoints",
    subjects=("FileIndex", "Contents", "Checkpoint", "Extraction"),
    order=("damage", "non_finite", "optimizer_state", "best_weights", "pickle_safety"),
)
