"""The files beside a model's weights, read on demand. `FolderFiles` describes the methods."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from trainvet.core.errors import TrainvetError, errors_in
from trainvet.core.file_names import TRAINING_ARGUMENTS
from trainvet.core.tree import Document
from trainvet.sources.io.locations import open_location
from trainvet.sources.json_data import read_json
from trainvet.sources.layouts import hf_model
from trainvet.sources.layouts.layout import Folder
from trainvet.sources.layouts.other_files import comparable
from trainvet.sources.registry import FORMATS
from trainvet.sources.scope import Scope
from trainvet.sources.shards import INDEX_NAME, SHARD_NAME

_TEXT_FILE = (
    r"(?i).*\.(json|ya?ml|toml|ini|cfg|conf|env|txt|md|log|out|err|py|sh|slurm|ipynb|jinja|pem)"
    r"|\.env\..*|\.netrc|readme|token|dockerfile|makefile"
)
# Large, and written by a library from the vocabulary or the tensors' names.
_GENERATED = rf"tokenizer\.json|vocab\.\w+|merges\.txt|normalizer\.json|{INDEX_NAME}"
_MAX_SUBFOLDERS = 32


class SideFiles:
    def __init__(self, folder: Folder, opened: set[str]) -> None:
        self._folder = folder
        self._opened = opened  # the files that the checkpoint was read from

    @property
    def names(self) -> list[str]:
        return self._folder.names

    def subfolder(self, name: str) -> "SideFiles | None":
        is_there = self._folder.is_subfolder.get(name)
        return SideFiles(self._folder.subfolder(name), self._opened) if is_there else None

    def read_config(self, name: str) -> dict[str, Any]:
        with errors_in(path := self._folder.path_of(name)):
            # Given bytes, json would also accept UTF-16 and a byte order mark.
            return read_json(open_location(path), Scope(FORMATS), parse=_parse_utf8)

    def read_text(self, name: str, max_bytes: int) -> tuple[str, bool]:
        with errors_in(path := self._folder.path_of(name)):
            file = open_location(path)
            data = file.read(0, min(file.size, max_bytes))
        return data.decode("utf-8", "replace"), file.size <= max_bytes

    def settings_files(self) -> Iterator[str]:
        folders = [("", self._folder)]
        for prefix, folder in folders:  # which grows, so the nearest come first
            is_save = prefix[:-1] in self._folder.saves
            for name, is_subfolder in folder.is_subfolder.items():
                if not is_subfolder:
                    # Each checkpoint of a run has a copy of the configs, which would only repeat.
                    if name == TRAINING_ARGUMENTS or (_is_text(name) and not is_save):
                        yield prefix + name
                elif name in folder.names and not is_save and len(folders) <= _MAX_SUBFOLDERS:
                    with suppress(TrainvetError):  # it is listed among what was not opened
                        folders.append((f"{prefix}{name}/", folder.subfolder(name)))

    def open(self, name: str) -> Document:
        return hf_model.read_weights(self._folder, name)

    def loaded_weights(self) -> str | None:
        return hf_model.usual_weights(self._folder)

    def other_formats(self) -> list[str]:
        loaded = self.loaded_weights() or ""
        if ".safetensors" not in loaded:
            return []
        stem = loaded.partition(".")[0]
        stem = "pytorch_model" if stem == "model" else stem
        return [name for name in (f"{stem}.bin", f"{stem}.bin.index.json") if name in self.names]

    def leftover_shards(self) -> list[str]:
        folder = self._folder
        # Those of a variant, such as model.fp16-00001-of-00002.safetensors, are a model apart.
        shards = [name for name in folder.matching(SHARD_NAME) if name.count(".") == 1]
        if (loaded := self.loaded_weights()) in shards:
            return []
        indexes = folder.matching(INDEX_NAME)
        if loaded in indexes:  # It has listed those that were opened, and is slow to read again.
            shards = [s for s in shards if comparable(folder.path_of(s)) not in self._opened]
        if not shards:
            return []
        listed = {shard for index in indexes for shard in hf_model.shards_of(folder, index)}
        return [name for name in shards if name not in listed]


def _parse_utf8(data: bytearray) -> Any:
    return json.loads(data.decode("utf-8"))


def _is_text(name: str) -> bool:
    return bool(re.fullmatch(_TEXT_FILE, name)) and not re.fullmatch(_GENERATED, name)
