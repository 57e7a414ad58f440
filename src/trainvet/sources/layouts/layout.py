"""A folder's listing, and a row of the table of folder layouts. The rows are in `folders`."""

import os
from collections.abc import Callable
from typing import NamedTuple

from trainvet.core.tree import Document
from trainvet.core.urls import is_web
from trainvet.sources.io.locations import list_folder


class Folder:
    """A local or remote folder, listed once."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.is_subfolder = list_folder(path)  # by name, including hidden ones
        self.names = [name for name in self.is_subfolder if not name.startswith(".")]

    def path_of(self, name: str) -> str:
        path = os.path.join(self.path, name)
        return f"{path}/" if self.is_subfolder.get(name) and is_web(path) else path


class Layout(NamedTuple):
    """A way to save one checkpoint or model as a folder."""

    # It should accept a half-written folder too, so that `read` can report what is missing.
    matches: Callable[[Folder], bool]
    # The document's `files` must list every file that was read. Others are reported as unchecked.
    read: Callable[[Folder], Document]
    # Whether a matching folder is one of a run's checkpoints. If not, its files are searched.
    is_checkpoint: Callable[[Folder], bool] = lambda folder: True
    # A regular expression for files, without a tensor suffix, that stand for their whole folder.
    key_files: str = ""
    part_suffixes: tuple[str, ...] = ()  # of files that cannot be read without their folder
    # A regular expression for subfolders. In any run that has some, they are the only checkpoints,
    # whatever is in them. Leave it empty unless no other program uses such names.
    step_folders: str = ""
