"""Telling a file's format from its content, never from its name."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Callable

from trainvet.core.errors import TrainvetError, about
from trainvet.core.storage import ByteSource
from trainvet.core.tree import Document
from trainvet.sources.files import LocalFile

TRAINER_STATE = "trainer_state.json"
_HEAD = 512
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|[(\]})]|c[\w.]+\n[\w.]+\n")

# The module that opens each format, and its test of the first bytes. The order matters: a
# safetensors file starts with a length, which can look like the start of any other format.
_FORMATS: tuple[tuple[str, Callable[[bytes], object]], ...] = (
    ("safetensors", lambda head: head[4:8] == bytes(4) and head[8:].lstrip()[:1] == b"{"),
    ("zips", lambda head: head[:4] in (b"PK\x03\x04", b"PK\x05\x06")),
    ("npy", lambda head: head.startswith(b"\x93NUMPY")),
    (
        "torch_legacy",
        lambda head: (
            _LEGACY_MAGIC.to_bytes(10, "little") in head[:24]
            or head.startswith(b"L%dL\n" % _LEGACY_MAGIC)
        ),
    ),
    ("sharded", lambda head: head.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] == b"{"),
    ("plain_pickle", _PICKLE_START.match),
)

# Files that people mistake for data: how they start, what they are, and what to do.
_MISTAKES = (
    (rb"\Z", "it is empty", "The save or the download failed. Do it again."),
    (
        rb"version https://git-lfs",
        "it is a Git LFS pointer, not the data",
        "Run `git lfs pull` in its repository.",
    ),
    (
        rb"(?i)\s*<(!doctype html|html)",
        "it is an HTML page, not the data",
        "The download gave an error or a login page. Check the address and download it again.",
    ),
)
FORMAT_HINT = "trainvet reads torch.save files, pickles, safetensors, sharded indexes, npy and npz."


def open_path(path: str) -> Document:
    if os.path.basename(path) == TRAINER_STATE and os.path.isfile(path):
        path = os.path.dirname(path) or "."  # it means nothing without its folder
    if os.path.isdir(path):
        from trainvet.sources.folders import open_folder

        return open_folder(path)
    return open_file(path)


def open_file(path: str, *, is_shard: bool = False) -> Document:
    with about(path):
        file = LocalFile(path)
        try:
            document = _open(file, is_shard)
        finally:
            file.check_unchanged()
    document.file = path
    document.size = (document.size or 0) + file.size
    document.files.append(file)
    return document


def head_of(file: ByteSource) -> bytes:
    return bytes(file.read(0, min(_HEAD, file.size)))


def sniff(head: bytes) -> str | None:
    """The module that reads a file which starts like this."""
    return next((module for module, recognises in _FORMATS if recognises(head)), None)


def _open(file: ByteSource, is_shard: bool) -> Document:
    head = head_of(file)
    module = sniff(head)
    if module and not (is_shard and module == "sharded"):
        opened: Document = importlib.import_module(f"trainvet.sources.{module}").read(file)
        return opened
    for start, what, hint in _MISTAKES:
        if re.match(start, head):
            raise TrainvetError("not-data", what, hint)
    raise unknown_format(file)


def unknown_format(file: ByteSource) -> TrainvetError:
    start = bytes(file.read(0, min(file.size, 16)))
    message = f"it has no header of a known format: it starts with {start!r}"
    return TrainvetError("unknown-format", message, FORMAT_HINT)
