"""Telling a file's format from its content, never from its name."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Callable

from trainvet.core.errors import errors_in
from trainvet.core.storage import ByteSource
from trainvet.core.tensor import Absent
from trainvet.core.tree import Document, Missing
from trainvet.core.urls import is_url, without_secrets
from trainvet.sources.io.locations import is_folder, open_place
from trainvet.sources.scope import Scope

TRAINER_STATE = "trainer_state.json"
_PART_OF_A_FOLDER = re.compile(r"trainer_state\.json|(__[0-9]+)?\.metadata|__[0-9_]+\.distcp")
_HEAD = 520
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|[(\]})]|c[\w.]+\n[\w.]+\n")

# The module that opens each format, and its test of the first bytes. The order matters: a
# safetensors file starts with a length, which can look like the start of any other format.
_FORMATS: tuple[tuple[str, Callable[[bytes], object]], ...] = (
    ("safetensors", lambda head: head[4:8] == bytes(4) and head[8:].lstrip()[:1] == b"{"),
    ("zip_files", lambda head: head[:4] in (b"PK\x03\x04", b"PK\x05\x06")),
    ("compressed", re.compile(rb"\x1f\x8b\x08|\xfd7zXZ\0|BZh[1-9]").match),
    ("npy", lambda head: head.startswith(b"\x93NUMPY")),
    (
        "torch_legacy",
        lambda head: (
            _LEGACY_MAGIC.to_bytes(10, "little") in head[:24]
            or head.startswith(b"L%dL\n" % _LEGACY_MAGIC)
        ),
    ),
    ("sharded_index", lambda head: head.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] == b"{"),
    ("plain_pickle", _PICKLE_START.match),
    ("hdf5", lambda head: _HDF5_MAGIC in (head[:8], head[512:])),  # MATLAB puts a block first
)

IS_CUT = Missing("is cut off")
CUT = Absent("the file ends before its data does", "truncated")


def open_path(path: str) -> Document:
    if _PART_OF_A_FOLDER.fullmatch(os.path.basename(path)) and (
        is_url(path) or os.path.isfile(path)
    ):
        path = (os.path.dirname(path) or ".") + "/" * is_url(
            path
        )  # it means nothing without its folder
    if is_folder(path):
        from trainvet.sources.layouts.folders import open_folder

        return open_folder(path)
    return open_file(path)


def open_file(path: str, index: Scope | None = None) -> Document:
    """A shard is opened in the scope of its `index`."""
    with errors_in(path):
        scope, file = index or Scope(), open_place(path)
        scope.folder = None if index else os.path.dirname(path)
        scope.add_stored(file.size)
        try:
            document = open_bytes(file, scope)
        finally:
            file.check_unchanged()
    document.file = without_secrets(path)
    document.size = (document.size or 0) + file.size
    document.files.append(file)
    return document


def head_of(file: ByteSource) -> bytes:
    return bytes(file.read(0, min(_HEAD, file.size)))


def sniff(head: bytes) -> str | None:
    """The module that reads a file which starts like this."""
    return next((module for module, recognises in _FORMATS if recognises(head)), None)


def open_bytes(file: ByteSource, scope: Scope) -> Document:
    module = sniff(head_of(file))
    if module is None or (module == "sharded_index" and scope.folder is None):
        from trainvet.sources.unsupported import unknown_format

        raise unknown_format(file)
    opened: Document = importlib.import_module(
        "trainvet.sources.zips.reader"
        if module == "zip_files"
        else f"trainvet.sources.formats.{module}"
    ).read(file, scope)
    return opened
