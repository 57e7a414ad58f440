"""A torch.distributed.checkpoint folder. `distributed_reader` reads it."""

import re
from functools import partial

from trainvet.core.errors import TrainvetError, TruncatedFileError
from trainvet.core.tree import Document, Fields
from trainvet.sources.io.locations import open_location
from trainvet.sources.layouts.layout import Folder, Layout
from trainvet.sources.parts import add_part
from trainvet.sources.registry import FORMATS, open_file

_LIGHTNING_STATE = "meta.pt"  # the rest of Lightning's checkpoint: its epoch, callbacks and so on
_NO_METADATA_HINT = (
    "It is written last, and copying with * omits it. Copy it, or use an earlier checkpoint."
)


def has_shards(folder: Folder) -> bool:
    return any(name.endswith(".distcp") for name in folder.names)


def _metadata_files(folder: Folder) -> list[str]:
    if folder.is_subfolder.get(".metadata") is False:
        return [".metadata"]
    # Ranks that save without talking to each other write one each.
    return [name for name in folder.names if re.fullmatch(r"__[0-9]+\.metadata", name)]


def _read(folder: Folder) -> Document:
    from trainvet.sources.layouts.distributed_reader import read_folder

    if not (names := _metadata_files(folder)):
        message = (
            "this distributed checkpoint has no .metadata, the only file that names its tensors"
        )
        raise TruncatedFileError(message, _NO_METADATA_HINT, folder.path)
    document = read_folder(folder.path, names)
    if _LIGHTNING_STATE in folder.names and isinstance(root := document.root, Fields):
        open_state = partial(open_file, folder.path_of(_LIGHTNING_STATE))
        part = add_part(document, _LIGHTNING_STATE, open_state)
        for key, node in part.root.entries() if part and isinstance(part.root, Fields) else ():
            root.add(f"{_LIGHTNING_STATE}:{key!s}" if key in root else key, node)
    return document


def _is_checkpoint(folder: Folder) -> bool:
    """Other programs write a .metadata too, but not as a pickle."""
    if has_shards(folder):
        return True
    try:
        row = FORMATS.identify(open_location(folder.path_of(_metadata_files(folder)[0])))
    except TrainvetError as error:
        if error.is_fatal:
            raise
        return False
    return row is not None and row.name == "pickle"


LAYOUT = Layout(
    matches=lambda folder: has_shards(folder) or bool(_metadata_files(folder)),
    read=_read,
    is_checkpoint=_is_checkpoint,
    key_files=r"(__[0-9]+)?\.metadata|__[0-9_]+\.distcp",
    part_suffixes=(".metadata", ".distcp"),
)
