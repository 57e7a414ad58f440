"""What a source's index says, before any tensor is read."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from trainvet.conventions.checkpoint_structure import find_structure
from trainvet.core import collector
from trainvet.core.errors import TrainvetError
from trainvet.core.paths import is_within
from trainvet.core.secrets import MIN_LENGTH, masked, secrets_in
from trainvet.core.tensor import Absent, Tensor
from trainvet.core.tree import Blob, Document, Group, Items, Path
from trainvet.core.walk import Visit, set_tensors_apart, walk
from trainvet.findings import Skipped

_MAX_BLOB_BYTES = 1 << 20  # for all the long texts of one file, which stay on disk until now
_MAX_LIST_ITEMS = 1000  # a longer list is data, such as a vocabulary, and only its start is shown
_VALUE_HOLDERS = ("_val", "_value")  # the attributes in which config objects keep a value


class StoredSecret(NamedTuple):
    kind: str
    path: Path


class FileIndex:
    """Every node of a document, and the weights and optimizers found among them.

    Every report on a file is made from this tree, so its secrets are hidden here, before a value
    can be cut or wrapped. Only code that restores the values may pass `keeps_secrets`.
    """

    @collector.paused()
    def __init__(self, document: Document, *, keeps_secrets: bool = False) -> None:
        self.document = document
        self.root = document.root
        self.metadata = document.metadata
        # Every tensor, for what needs no paths.
        others, self.bare_tensors = set_tensors_apart(self.root)
        if any(_is_string(tensor) for tensor in self.bare_tensors if not tensor.shape):
            others = list(walk(self.root))
        encoded = dict(_encoded_texts(others))
        secrets: dict[str, StoredSecret] = {}
        in_metadata = ((("metadata", name), name, text) for name, text in self.metadata.items())
        for path, name, text in (*_named_texts(others, encoded), *in_metadata):
            for secret in secrets_in(text, name):
                secrets.setdefault(secret.value, StoredSecret(secret.kind, path))
        self.secrets = list(secrets.values())
        if secrets and not keeps_secrets:
            from trainvet.contents.hiding import hidden_tree

            self.root = hidden_tree(others, encoded, secrets)
            others, self.bare_tensors = set_tensors_apart(self.root)
            self.metadata = {name: masked(text, secrets) for name, text in self.metadata.items()}
        self.groups = [visit for visit in others if isinstance(visit.node, Group)]
        self.structure = find_structure(self.root, self.groups, document)

    @cached_property
    def visits(self) -> list[Visit]:
        with collector.paused():
            return list(walk(self.root))

    @cached_property
    def tensors(self) -> list[tuple[Path, Tensor]]:
        with collector.paused():
            return tensors_among(self.visits)

    @property
    def absent(self) -> list[tuple[Path, Absent]]:
        """Why each tensor that has no values has none."""
        if Absent not in {type(tensor.data) for tensor in self.bare_tensors}:
            return []
        return [(path, t.data) for path, t in self.tensors if isinstance(t.data, Absent)]

    def has_tensors_in(self, path: Path) -> bool:
        if any(is_within(weights.path, path) for weights in self.structure.weights):
            return True
        return any(is_within(inner, path) for inner, _ in self.tensors)


def _encoded_texts(visits: list[Visit]) -> Iterator[tuple[int, str]]:
    """Yield the id and the text of bytes, of long texts on disk, and of NumPy's single strings."""
    bytes_left = _MAX_BLOB_BYTES
    for _, node, _ in visits:
        if type(node) is bytes:
            yield id(node), node.decode("latin-1")
        elif type(node) is Blob and node.is_text and node.source.size <= bytes_left:
            bytes_left -= node.source.size
            yield id(node), str(node.read())
        elif type(node) is Tensor and _is_string(node) and node.element.size <= bytes_left:
            bytes_left -= node.element.size
            with suppress(TrainvetError):  # measuring it reports that
                yield id(node), node.read().tobytes().replace(b"\0", b"").decode("latin-1")


def _is_string(tensor: Tensor) -> bool:
    return not tensor.shape and "U" in tensor.element.raw_dtype


def _named_texts(visits: list[Visit], encoded: dict[int, str]) -> Iterator[tuple[Path, str, str]]:
    """Yield each text with its path, and the name that it is stored under."""
    for path, node, _ in visits:
        text = node if type(node) is str else encoded.get(id(node), "")
        if len(text) >= MIN_LENGTH:
            yield path, _name_at(path), text
        elif type(node) is Items and isinstance(node.nodes, list):
            items = node.nodes[:_MAX_LIST_ITEMS]
            option = ""  # in a command line, the word before a value is its name
            for index, item in enumerate(items) if str in map(type, items) else ():
                if type(item) is str:
                    yield (*path, index), option or _name_at(path), item
                    option = item if item.startswith("--") else ""


def _name_at(path: Path) -> str:
    return next((str(key) for key in path[::-1] if key not in _VALUE_HOLDERS), "")


def tensors_among(visits: list[Visit]) -> list[tuple[Path, Tensor]]:
    return [(path, node) for path, node, _ in visits if isinstance(node, Tensor)]


def unopened_files(document: Document) -> Iterator[Skipped]:
    """For a command that reads no values: yield the files of a folder that it did not even open."""
    if document.unopened:
        yield Skipped("values", document.unopened_text)


def skipped_by_reader(document: Document) -> Iterator[Skipped]:
    """Yield the parts that the format's reader left out, and its lack of checksums."""
    yield from (Skipped("values", what) for what in document.unread)
    if document.no_checksums:
        yield Skipped("checksum", document.no_checksums)
