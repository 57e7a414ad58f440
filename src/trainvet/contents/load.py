"""`trainvet.load`: opening a source without reading its tensors."""

import os
from typing import Any

from trainvet.core.tree import read_blob
from trainvet.sources import open_source


def load(path: str | os.PathLike[str]) -> Any:
    """Open a saved file lazily, without torch and without running any code from it.

    >>> tree = load("examples/checkpoint.pt")
    >>> tree["epoch"], tree["model"]["fc.weight"].numpy().shape
    (12, (10, 16))

    Args:
        path: A file, checkpoint folder or URL that `show` can read.

    Returns:
        What was saved, with a lazy `Tensor` for each tensor. Mappings and objects act as
        read-only mappings, and lists, tuples and sets as sequences.
    """
    document = open_source(os.fspath(path))
    # A tree with unreadable parts would look complete to the caller.
    document.require_readable()
    return read_blob(document.root)
