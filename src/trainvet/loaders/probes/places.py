"""Naming the file that a sample comes from, or the folder of its frames."""

import os
from typing import Any

from trainvet.loaders.probes.asking import ask
from trainvet.loaders.sample_pass.index_reader import IndexReader
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samples.source_files import file_of_sample


def place_of(sample_pass: SamplePass, index: Any) -> str | None:
    if not sample_pass.source.is_indexed:
        return None
    return ask(sample_pass.settings, _PlaceReader, index) or None


class _PlaceReader(IndexReader):
    def __call__(self, index: Any) -> Any:
        self._begin_fetch(0, 0, [index])
        (leaves,) = self._leaves([index])
        first = next((leaf for leaf in leaves if leaf.role == "input"), None)
        file = file_of_sample(self._parts.data, index, leaves, self._opened, first)
        folders = {os.path.dirname(opened) for opened in self._opened}
        return file or (folders.pop() if len(folders) == 1 else "")
