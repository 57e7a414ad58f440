"""The table of folder layouts, and opening a path. To add a layout, write a module and a row."""

import os
import re
from collections.abc import Iterator

from trainvet.core.errors import FolderError
from trainvet.core.text import listing
from trainvet.core.tree import Document
from trainvet.core.urls import is_url, without_secrets
from trainvet.sources.io.locations import is_folder
from trainvet.sources.layouts import distributed, hf_model, hf_trainer, tf_saved_model
from trainvet.sources.layouts.layout import Folder, Layout
from trainvet.sources.registry import FORMATS, open_file

# The first row that matches is chosen.
LAYOUTS = [
    hf_trainer.LAYOUT,
    hf_model.LAYOUT,
    distributed.LAYOUT,
    tf_saved_model.LAYOUT,
]


def layout_of(folder: Folder) -> Layout | None:
    return next((layout for layout in LAYOUTS if layout.matches(folder)), None)


def open_path(path: str) -> Document:
    """Open a file or a folder. A layout's key file opens the folder that it is in."""
    parent, name = os.path.split(path)
    is_key_file = name and any(re.fullmatch(layout.key_files, name) for layout in LAYOUTS)
    if is_key_file and is_url(path):
        path = f"{parent}/"
    elif is_key_file and os.path.isfile(path):
        path = parent or "."
    return _open_folder(Folder(path)) if is_folder(path) else open_file(path)


def _open_folder(folder: Folder) -> Document:
    layout = layout_of(folder)
    if layout is None:
        files = listing(hf_model.weight_files(folder) or folder.names)
        hint = f"Name one of its files: {files}. For a run try `compare`, and for batches `scan`."
        message = "it is a folder, and not a checkpoint layout that trainvet knows"
        raise FolderError(message, hint if folder.names else "It is empty.", folder.path)
    document = layout.read(folder)
    opened = {os.path.normpath(getattr(file, "path", "")) for file in document.files}
    if unchecked := list(_unchecked_files(folder, opened)):
        document.unread.append(f"the folder also holds {listing(unchecked)}")
    return document


def _unchecked_files(folder: Folder, opened: set[str]) -> Iterator[str]:
    """Yield the unopened files that may hold tensors, here and in the subfolders that were read."""
    for name in folder.names:
        path = os.path.normpath(without_secrets(folder.path_of(name)))
        if folder.is_subfolder[name] and any(file.startswith(path + os.sep) for file in opened):
            inner = _unchecked_files(Folder(folder.path_of(name)), opened)
            yield from (f"{name}/{file}" for file in inner)
        elif path not in opened and _may_hold_tensors(name):
            yield name


def _may_hold_tensors(name: str) -> bool:
    rows = [row for row in FORMATS.rows if row.role == "checkpoint"]
    has_shared_suffix = any(name.endswith(row.shared_suffixes) for row in rows)
    return has_shared_suffix or FORMATS.is_named_like(name, "checkpoint")
