"""The table of folder layouts, and opening a path. To add a layout, write a module and a row."""

import os
import re

from trainvet.core.errors import FolderError
from trainvet.core.text import listing
from trainvet.core.tree import Document
from trainvet.core.urls import file_name, is_url, parent
from trainvet.sources.io.locations import is_folder
from trainvet.sources.layouts import (
    deepspeed,
    diffusers_pipeline,
    distributed,
    hf_model,
    incident,
    tf_saved_model,
    training_state,
)
from trainvet.sources.layouts.layout import Folder, Layout
from trainvet.sources.layouts.other_files import add_other_files, holds_no_tensors, opened_paths
from trainvet.sources.layouts.side_files import SideFiles
from trainvet.sources.registry import open_file

# The first row that matches is chosen.
LAYOUTS = [
    incident.LAYOUT,
    training_state.TRAINER,
    training_state.ACCELERATE,
    diffusers_pipeline.LAYOUT,
    deepspeed.LAYOUT,
    hf_model.LAYOUT,
    distributed.LAYOUT,
    tf_saved_model.LAYOUT,
]


def layout_of(folder: Folder) -> Layout | None:
    return next((layout for layout in LAYOUTS if layout.matches(folder)), None)


def open_path(path: str, *, is_run: bool = False) -> Document:
    """Open a file or a folder. A layout's key file opens the folder that it is in."""
    if not is_folder(path):
        name = file_name(path)
        is_key_file = name and any(re.fullmatch(layout.key_files, name) for layout in LAYOUTS)
        if not (is_key_file and (is_url(path) or os.path.isfile(path))):
            return open_file(path)
        path = parent(path) or "."
    folder = Folder(path)
    if (layout := layout_of(folder)) is None:
        raise _unknown_layout(folder)
    document = layout.read(folder)
    add_other_files(document, folder, is_run=is_run)
    document.folder = SideFiles(folder, opened_paths(document))
    return document


def _unknown_layout(folder: Folder) -> FolderError:
    message = "it is a folder, and not a checkpoint layout that trainvet knows"
    if saves := [name for name in folder.saves if folder.is_subfolder[name]]:
        hint = f"Name one of its folders: {listing(saves)}. For the whole run try `compare`."
    elif not any(folder.is_subfolder[name] or not holds_no_tensors(name) for name in folder.names):
        message = "it is a folder with no weights in it"
        hint = f"It has only {listing(folder.names)}." if folder.names else "It is empty."
    else:
        names = [name for name in folder.names if not holds_no_tensors(name)]
        names = [f"{name}/" if folder.is_subfolder[name] else name for name in names]
        files = listing(hf_model.weight_files(folder) or names)
        hint = f"Name one of these: {files}. For a run try `compare`, and for batches `scan`."
    return FolderError(message, hint, folder.path)
