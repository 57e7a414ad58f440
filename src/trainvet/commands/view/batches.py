"""Opening the source of `view` as batches: a file, a live batch, or a loader."""

from __future__ import annotations

import os
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainvet.contents.index import FileIndex
from trainvet.conventions.dataset_attributes import class_names_of, declared_kinds, sample_rate_of
from trainvet.conventions.kinds.stated import StatedKind
from trainvet.core.errors import UsageError
from trainvet.core.tree import Document, Fields, Items, Node
from trainvet.loaders.batch_slots import lists_by_field, name_slots
from trainvet.sources import live_document, open_source
from trainvet.user_code.calling import BuiltTarget
from trainvet.user_code.importing import split_spec
from trainvet.user_code.target_options import TargetOptions

if TYPE_CHECKING:
    from trainvet.loaders.description import LoaderDescription


@dataclass(frozen=True, slots=True)
class Batches:
    name: str
    documents: Generator[Document, None, None]
    description: LoaderDescription | None = None  # for a loader
    class_names: tuple[str, ...] = ()
    sample_rate: float | None = None
    kinds: tuple[StatedKind, ...] = ()  # that the dataset declares
    loader: Any = None
    tokenizers: tuple[Any, ...] = ()  # that its factory had


def is_target(source: object) -> bool:
    """Return whether the source is the user's code or loader, and not a single batch."""
    if isinstance(source, str | os.PathLike):
        text = os.fsdecode(source)
        if text.endswith(".py"):
            return True
        may_be_spec = ":" in text and "://" not in text and not os.path.exists(text)
        return may_be_spec and split_spec(text)[1] is not None
    if isinstance(source, BuiltTarget):
        return True
    from trainvet.loaders import splits

    is_factory = callable(source) and not hasattr(source, "state_dict")
    return is_factory or splits.is_data(source) or splits.splits_of(source, "") is not None


def open_batches(source: Any, keywords: Mapping[str, Any], names: Any, stack: ExitStack) -> Batches:
    if is_target(source):
        return _open_target(source, keywords, names, stack)
    if used := [name for name, value in keywords.items() if value not in (None, False, ())]:
        option = {"args": "arg"}.get(used[0], used[0]).replace("_", "-")
        message = f"--{option} is for a loader, and this is one batch"
        raise UsageError(message, "Name your code as file.py:name, or leave it out.")
    if isinstance(source, str | os.PathLike):
        document = open_source(source)
        if document.batch is not None:
            document.root = document.batch
        document.root = FileIndex(document).root  # without its secrets
        if names:
            document.root = _named_slots(document.root, names)
    else:
        document = live_document(name_slots(source, names))
    return Batches(document.file or "", (one for one in [document]))


def _named_slots(root: Node, names: Any) -> Fields:
    if not isinstance(root, Items):
        message = "--names is for a tuple or a list, and the file holds neither"
        raise UsageError(message, "Leave it out.")
    fields = Fields("dict")
    for name, node in name_slots(list(root.nodes), names).items():
        fields.add(name, node)
    return fields


def _open_target(target: Any, keywords: Mapping[str, Any], names: Any, stack: ExitStack) -> Batches:
    from trainvet.loaders.data_source import import_torch, open_data_source
    from trainvet.loaders.description import LoaderDescription
    from trainvet.user_code.dataset_wrappers import inner_dataset
    from trainvet.user_code.random_state import fork_random_state

    options = TargetOptions.of(keywords)
    import_torch()
    stack.enter_context(fork_random_state(options.seed))
    feed = open_data_source(target, options)
    description = LoaderDescription.of(feed, options)
    dataset = inner_dataset(feed.dataset)
    batches = stack.enter_context(closing(iter(feed.with_fallback_collate())))
    documents = (live_document(name_slots(lists_by_field(batch), names)) for batch in batches)
    facts = class_names_of(dataset), sample_rate_of(dataset), declared_kinds(dataset)
    return Batches(description.target, documents, description, *facts, feed.loader, feed.built.kept)
