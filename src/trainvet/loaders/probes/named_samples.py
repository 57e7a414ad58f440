"""Loading the samples that a finding names again, for their files and their pictures."""

import os
from typing import Any

from trainvet.core.dtypes import decode
from trainvet.core.tree import Path
from trainvet.loaders.sample_pass.index_reader import IndexReader
from trainvet.loaders.sample_pass.readers import ask
from trainvet.loaders.sample_pass.totals import PassSettings
from trainvet.loaders.samples.source_files import file_of_sample

_MAX_ARRAY_BYTES = 1 << 25
Arrays = dict[Path, Any]


def file_or_folder_of(settings: PassSettings, index: Any) -> str | None:
    """Return the file of a sample, or the folder of its frames."""
    return ask(settings, _FileReader, index) if settings.source.is_indexed else None


def load_again(settings: PassSettings, indices: list[Any]) -> dict[Any, tuple[str | None, Arrays]]:
    """Return the file of each of these samples, and its arrays and strings."""
    return ask(settings, _ArrayReader, indices) or {}


class _FileReader(IndexReader):
    def __call__(self, index: Any) -> Any:
        (leaves,) = self._leaves([index])
        first = next((leaf for leaf in leaves if leaf.role == "input"), None)
        file = file_of_sample(self._parts.data, index, leaves, self._opened, first)
        folders = {os.path.dirname(opened) for opened in self._opened}
        return file or (folders.pop() if len(folders) == 1 else "")


class _ArrayReader(IndexReader):
    def __call__(self, indices: Any) -> Any:
        return {index: self._file_and_arrays(index) for index in indices}

    def _file_and_arrays(self, index: Any) -> tuple[str | None, Arrays]:
        (leaves,) = self._leaves([index])
        arrays = {
            leaf.path: leaf.node if leaf.values is None else decode(leaf.element, leaf.values)
            for leaf in leaves
            if isinstance(leaf.node, str)
            or (leaf.values is not None and leaf.values.nbytes < _MAX_ARRAY_BYTES)
        }
        first = next((leaf for leaf in leaves if leaf.path in arrays and len(leaf.shape) > 1), None)
        return file_of_sample(self._parts.data, index, leaves, self._opened, first), arrays
