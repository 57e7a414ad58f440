"""The table of file formats. To add one, write its module in `formats/` and add a row here."""

import importlib
from collections.abc import Callable, Set

from trainvet.core.errors import errors_in
from trainvet.core.tree import Document
from trainvet.core.urls import parent
from trainvet.sources.file_format import Format, FormatTable
from trainvet.sources.opening import Reader, read_any_format, read_file
from trainvet.sources.scope import Scope

# Logs, configs and code.
TEXT_SUFFIXES = (".jsonl", ".md", ".txt", ".csv", ".yaml", ".yml", ".log", ".html", ".py")
_TORCH_RECORDS = ("version", ".data/version", ".format_version", "byteorder", "data/0")


def _lazy(module: str, function: str = "read") -> Callable[..., Document]:
    """Return a reader that imports its module when it is first called."""

    def read(source: object, scope: Scope) -> Document:
        imported = importlib.import_module(f"trainvet.sources.formats.{module}")
        document: Document = getattr(imported, function)(source, scope)
        return document

    return read


def _is_torch_save(names: Set[str], records: Set[str]) -> bool:
    if "data.pkl" in records:
        return len(names) == 1 or any(record in records for record in _TORCH_RECORDS)
    # A save that failed leaves only the small records.
    return "version" in records and all(r.startswith((".", *_TORCH_RECORDS)) for r in records)


FORMATS = FormatTable(
    # This is first because it starts with a length, which can look like any other format.
    Format(
        "safetensors",
        rb"....\0\0\0\0\s*\{",
        _lazy("safetensors"),
        suffixes=(".safetensors",),
        role="checkpoint",
    ),
    # Zip files. Their members choose the reader. `head` lets `compare` spot one without opening it.
    Format(
        "torch.export",
        None,
        _lazy("torch_export"),
        has_members=lambda names, records: "archive_format" in records,
    ),
    Format(
        "TorchScript",
        None,
        _lazy("torchscript"),
        has_members=lambda names, records: {"data.pkl", "constants.pkl"} <= records,
    ),
    Format(
        "stable-baselines3",
        rb"PK\x03\x04.{22}\x04\0\0\0data",
        _lazy("zip_of_files"),
        has_members=lambda names, records: {"data", "policy.pth"} <= names,
        shared_suffixes=(".zip",),
        role="fallback",
    ),
    Format(
        "Keras",
        None,
        _lazy("zip_of_files"),
        has_members=lambda names, records: {"config.json", "model.weights.h5"} <= names,
        suffixes=(".keras",),
        role="checkpoint",
    ),
    Format(
        "torch.save",
        rb"PK\x03\x04.*/(data\.pkl|byteorder|version)",
        _lazy("torch_zip"),
        has_members=_is_torch_save,
        suffixes=(".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar"),
        shared_suffixes=(".bin",),
        role="checkpoint",
    ),
    Format(
        "npz",
        None,
        _lazy("npy", "read_npz"),
        has_members=lambda names, records: all(name.endswith(".npy") for name in names),
        suffixes=(".npz",),
        role="fallback",
    ),
    Format(
        "zip",
        rb"PK\x03\x04|PK\x05\x06",
        _lazy("zip_of_files"),
        has_members=lambda names, records: True,
        role="fallback",
    ),
    Format("gzip", rb"\x1f\x8b\x08", _lazy("compressed"), suffixes=(".gz",), role="compression"),
    Format("xz", rb"\xfd7zXZ\0", _lazy("compressed"), suffixes=(".xz",), role="compression"),
    Format("bzip2", rb"BZh[1-9]", _lazy("compressed"), suffixes=(".bz2",), role="compression"),
    Format("npy", rb"\x93NUMPY", _lazy("npy"), suffixes=(".npy",)),
    Format(
        "torch.save",  # before torch 1.6: a pickled magic number, in binary or as text
        rb".{0,14}\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19|L%dL\n" % 0x1950A86A20F9469CFC6C,
        _lazy("torch_legacy"),
        role="checkpoint",
    ),
    Format(
        "sharded index",
        rb"(\xef\xbb\xbf)?\s*\{",
        _lazy("sharded_index"),
        suffixes=(".json",),
        role="index",
    ),
    Format("pickle", rb"\x80[\x02-\x05]", _lazy("plain_pickle"), role="fallback"),
    Format(
        "pickle",  # protocols 0 and 1
        rb"[(\]})]|c[\w.]+\n[\w.]+\n",
        _lazy("plain_pickle"),
        suffixes=(".pkl", ".pickle"),
        looks_like_text=True,
    ),
    Format(
        "HDF5",
        rb"(.{512})?\x89HDF\r\n\x1a\n",  # MATLAB puts a block first
        _lazy("hdf5"),
        suffixes=(".h5", ".hdf5"),
        role="fallback",
    ),
)


def open_file(path: str, read: Reader = read_any_format) -> Document:
    """Open a file in a new scope."""
    with errors_in(path):
        return read_file(path, Scope(FORMATS, parent(path)), read)
