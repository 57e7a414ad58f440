"""The files of a folder that were not read: known to hold no tensors, or listed as not checked."""

import os
import re
from collections.abc import Iterator

from trainvet.core.errors import TrainvetError
from trainvet.core.tree import Document
from trainvet.core.urls import is_url, without_secrets
from trainvet.sources.layouts.layout import Folder
from trainvet.sources.registry import TEXT_SUFFIXES

_MAX_SUBFOLDERS = 32  # that are looked into, since one of them may be a whole dataset
_SUFFIXES = (
    *TEXT_SUFFIXES,
    *(".json", ".tsv", ".toml", ".ini", ".cfg", ".out", ".err", ".sh", ".ipynb", ".jinja", ".lock"),
    *(".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".pdf", ".mp4", ".wav", ".tiktoken"),
)
_NAMES = r"""(?ix) events\.out\.tfevents\..* | training_args\.bin | __pycache__
    | (tokenizer|spiece|sentencepiece(\.bpe)?)\.model | latest | last_checkpoint
    | licen[cs]e | notice | readme | done | _success"""


def holds_no_tensors(name: str) -> bool:
    """Return whether the name is that of a log, a config, a picture, a tokenizer or the like."""
    return name.lower().endswith(_SUFFIXES) or re.fullmatch(_NAMES, name) is not None


def add_other_files(document: Document, folder: Folder, *, is_run: bool) -> None:
    """Record each file that the document was not read from.

    In a run's folder the search for checkpoints does that, except inside the model's subfolders.
    """
    document.unopened = list(_Rest(document, opened_paths(document)).unopened(folder))
    if is_run:
        document.unopened = [name for name in document.unopened if "/" in name.rstrip("/")]
    if document.unopened:
        document.unread.append(document.unopened_text)


def opened_paths(document: Document) -> set[str]:
    return {comparable(getattr(file, "path", "")) for file in document.files}


def comparable(path: str) -> str:
    path = without_secrets(path)
    return path.rstrip("/") if is_url(path) else os.path.normpath(path).replace(os.sep, "/")


class _Rest:
    def __init__(self, document: Document, opened: set[str]) -> None:
        self._document, self._opened = document, opened
        self._subfolders_left = _MAX_SUBFOLDERS

    def unopened(self, folder: Folder) -> Iterator[str]:
        """Yield what may hold tensors. A subfolder of which nothing was read is one entry."""
        for name in folder.names:
            path = comparable(folder.path_of(name))
            if not folder.is_subfolder[name]:
                if path in self._opened:
                    continue
                if holds_no_tensors(name):
                    self._document.other_files.append(folder.path_of(name))
                else:
                    yield name
            elif any(file.startswith(f"{path}/") for file in self._opened):
                yield from (f"{name}/{inner}" for inner in self.unopened(folder.subfolder(name)))
            elif self._may_hold_tensors(folder, name):
                yield f"{name}/"

    def _may_hold_tensors(self, folder: Folder, name: str) -> bool:
        if not folder.is_subfolder[name] or name == "__pycache__":
            return not holds_no_tensors(name)
        self._subfolders_left -= 1
        if self._subfolders_left < 0:
            return True
        try:
            inner = folder.subfolder(name)
        except TrainvetError:
            return True
        return any(self._may_hold_tensors(inner, entry) for entry in inner.names)
