"""A folder's models, each with the files that lie beside its weights."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from trainvet.checkpoints.models.adapters import Adapter, find_adapter
from trainvet.checkpoints.models.config import ModelConfig
from trainvet.checkpoints.models.shapes import Shapes
from trainvet.contents.index import FileIndex
from trainvet.conventions.checkpoint_structure import Weights
from trainvet.core.errors import TrainvetError
from trainvet.core.secrets import Hidden, redacted
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Document, FolderFiles
from trainvet.stats.summary import Summary

SummaryOf = Callable[[Tensor], Summary | None]
_CONFIGS = (
    "config.json generation_config.json adapter_config.json tokenizer_config.json "
    "special_tokens_map.json added_tokens.json preprocessor_config.json processor_config.json"
)


class SideConfigs:
    """The JSON files of one folder. One that cannot be read is empty, and is in `errors`."""

    def __init__(self, files: FolderFiles, prefix: str) -> None:
        self.files = files
        self.prefix = prefix  # of its files' names in messages, such as "unet/"
        self.errors: dict[str, TrainvetError] = {}
        self._read: dict[str, dict[str, Any]] = {}

    def __getitem__(self, name: str) -> dict[str, Any]:
        if name not in self._read:
            self._read[name] = {}
            try:
                if name in self.files.names:
                    self._read[name] = self.files.read_config(name)
            except TrainvetError as error:
                if error.is_fatal:
                    raise
                self.errors[name] = error
        return self._read[name]

    def read_all(self) -> list[dict[str, Any]]:
        return [self[name] for name in _CONFIGS.split()]


class SavedModel:
    """One model's weights, and what its folder says about them, if it has one."""

    def __init__(
        self, index: FileIndex, weights: Weights, summary_of: SummaryOf | None = None
    ) -> None:
        self.weights = weights
        self.summary_of = summary_of  # None for a command that reads no values
        self._index = index
        self.configs = _configs_beside(index, weights)

    @cached_property
    def adapter(self) -> Adapter | None:
        files = self.configs.files if self.configs else None
        is_own = files and (files.loaded_weights() or "adapter").startswith("adapter")
        config = self.configs["adapter_config.json"] if self.configs and is_own else {}
        config = {key: _without_secrets(key, value) for key, value in config.items()}
        return find_adapter(self.weights, config, self._index.metadata)

    @cached_property
    def config(self) -> ModelConfig:
        """It is empty for an adapter, beside which a config.json is that of the base model."""
        is_own = self.configs and not (self.adapter and self.adapter.config)
        return ModelConfig(self.configs["config.json"] if self.configs and is_own else {})

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(self.weights)

    def file(self, name: str) -> str:
        """Return the name for messages of a file beside the weights."""
        return self.configs.prefix + name if self.configs else name

    @cached_property
    def tokenizer_configs(self) -> SideConfigs | None:
        """A pipeline keeps the tokenizer of text_encoder_2/ in tokenizer_2/."""
        files, prefix = self._index.document.folder, self.file("")
        if files and prefix.startswith("text_encoder"):
            name = prefix[:-1].replace("text_encoder", "tokenizer")
            if inner := files.subfolder(name):
                return SideConfigs(inner, f"{name}/")
        return self.configs

    @property
    def is_complete(self) -> bool:
        """Whether all its weights are there. If not, another finding says why they do not fit."""
        document = self._index.document
        return not (document.unreadable or document.missing or self.weights.is_ungathered)


def _without_secrets(key: str, value: Any) -> Any:
    shown = redacted(value, key) if isinstance(value, str) else value
    return Hidden(shown, value) if isinstance(value, str) and shown != value else value


def _configs_beside(index: FileIndex, weights: Weights) -> SideConfigs | None:
    files, path = index.document.folder, weights.path
    if files is None or path not in (index.document.model_paths or ()):
        return None
    name = str(path[0]) if len(path) == 1 else ""
    inner = files.subfolder(name)
    if inner and inner.loaded_weights():
        return SideConfigs(inner, f"{name}/")
    return SideConfigs(files, "") if path in ((), ("model",)) else None


class ModelFolder(NamedTuple):
    """A folder that was opened as one checkpoint."""

    document: Document
    files: FolderFiles
