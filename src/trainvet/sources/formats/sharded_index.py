"""A Hugging Face index, whose `weight_map` says which file holds each tensor."""

from trainvet.core.storage import ByteSource
from trainvet.core.tree import Document
from trainvet.sources.scope import Scope
from trainvet.sources.shards import read_shards, read_weight_map
from trainvet.sources.unsupported import unknown_format


def read(file: ByteSource, scope: Scope) -> Document:
    folder, scope.folder = scope.folder, None  # a shard cannot be another index
    if folder is None:
        raise unknown_format(file, scope.formats)
    return read_shards(folder, read_weight_map(file, scope), scope)
