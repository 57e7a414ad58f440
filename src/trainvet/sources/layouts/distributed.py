"""A torch.distributed.checkpoint folder. `distributed_reader` reads it."""

import re

from trainvet.core.errors import TruncatedFileError
from trainvet.core.tree import Document
from trainvet.sources.layouts.layout import Folder, Layout


def has_shards(folder: Folder) -> bool:
    return any(name.endswith(".distcp") for name in folder.names)


def _metadata_files(folder: Folder) -> list[str]:
    if folder.is_subfolder.get(".metadata") is False:
        return [".metadata"]
    # Ranks that save without talking to each other write one each.
    return [name for name in folder.names if re.fullmatch(r"__[0-9]+\.metadata", name)]


def _read(folder: Folder) -> Document:
    from trainvet.sources.layouts.distributed_reader import read_folder

    if names := _metadata_files(folder):
        return read_folder(folder.path, names)
    message = "this distributed checkpoint has no .metadata, the only file that names its tensors"
    hint = "It is written last, and copying with * omits it. Copy it, or use an earlier checkpoint."
    raise TruncatedFileError(message, hint, folder.path)


LAYOUT = Layout(
    matches=lambda folder: has_shards(folder) or bool(_metadata_files(folder)),
    read=_read,
    is_checkpoint=has_shards,
    key_files=r"(__[0-9]+)?\.metadata|__[0-9_]+\.distcp",
    part_suffixes=(".metadata", ".distcp"),
)
