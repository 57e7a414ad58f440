"""The lazy tree, for use from Python."""

from __future__ import annotations

import os
from typing import Any

from trainvet.core.tree import read_blob
from trainvet.sources import open_source


def load(path: str | os.PathLike[str]) -> Any:
    """Read a file's index, and give what was saved, with lazy tensors in place of tensors.

    >>> tree = load("examples/checkpoint.pt")
    >>> tree["epoch"], tree["model"]["fc.weight"].numpy().shape
    (12, (10, 16))

    Mappings and objects act as read-only mappings, and lists, tuples and sets as sequences.
    """
    document = open_source(os.fspath(path))
    # The tree would look complete, and has no place to say that it is not.
    document.require_readable()
    return read_blob(document.root)
