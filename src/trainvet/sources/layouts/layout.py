"""A folder's listing, and a row of the table of folder layouts. The rows are in `folders`."""

import os
import re
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from trainvet.core.file_names import NUMBERED_SAVE
from trainvet.core.tree import Document
from trainvet.core.urls import file_name, is_url, join
from trainvet.sources.io.locations import list_folder
from trainvet.sources.layouts.hub_cache import snapshot_of

_NUMBERED = rf"(.*[^a-z])?{NUMBERED_SAVE}.*|(pytorch_)?model[_-][0-9]+\.\w+"
_SAVE_FOLDER = r"checkpoints|checkpoint[_-].+|(best|final|last|merged)([_-](model|checkpoint))?"


class Folder:
    """A local or remote folder, listed once."""

    def __init__(self, path: str) -> None:
        self.path = path = (None if is_url(path) else snapshot_of(path)) or path
        self.name = file_name(path if is_url(path) else os.path.abspath(path))
        self.is_subfolder = list_folder(path)  # by name, including hidden ones
        self.names = [name for name in self.is_subfolder if not name.startswith(".")]
        self._subfolders: dict[str, Folder] = {}

    def path_of(self, name: str) -> str:
        return join(self.path, name, is_folder=self.is_subfolder.get(name, False))

    def subfolder(self, name: str) -> "Folder":
        if name not in self._subfolders:
            self._subfolders[name] = Folder(self.path_of(name))
        return self._subfolders[name]

    def matching(self, pattern: str) -> list[str]:
        """Return the names that match a regular expression in full."""
        return list(filter(re.compile(pattern).fullmatch, self.names))

    @cached_property
    def saves(self) -> list[str]:
        """The names that mark it as a run's folder, such as checkpoint-500, epoch_3.pt or best/."""
        folders = [name for name in self.matching(_SAVE_FOLDER) if self.is_subfolder[name]]
        return list(dict.fromkeys(self.matching(_NUMBERED) + folders))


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
    # The files and subfolders that `read` opens. A layout that gives them may share its folder
    # with other checkpoints, as a final model does with checkpoint-500.
    entries: Callable[[Folder], list[str]] = lambda folder: folder.names
    # A regular expression for files on seeing which `scan` checks that their folder is complete.
    marks: str = ""
