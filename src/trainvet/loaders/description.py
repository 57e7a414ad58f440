"""The header of every report on a loader: its target, config and settings."""

import enum
import os
from dataclasses import dataclass
from typing import Any, Self

from trainvet.findings import json_value
from trainvet.loaders.data_source import DataSource
from trainvet.loaders.samplers import outer_sampler
from trainvet.loaders.wrappers import length
from trainvet.user_code.config_fields import flat_fields
from trainvet.user_code.configs import name_of
from trainvet.user_code.target_options import TargetOptions

_COUNT_NAMES = ("total_vids", "num_videos", "num_samples", "num_rows", "n_samples", "n_events")


@dataclass(frozen=True, slots=True, kw_only=True)
class LoaderDescription:
    target: str
    config_source: str | None
    config: dict[str, Any] | None  # by dotted name
    split: str | None
    dataset: str | None  # the class
    dataset_len: int | None
    count_attribute: tuple[str, int] | None  # its name and value, for a dataset without `len`
    loader: dict[str, Any]
    remarks: tuple[str, ...]

    @classmethod
    def of(cls, source: DataSource, options: TargetOptions) -> Self:
        config, remarks = source.built.config, source.remarks
        if config is not None and not source.built.uses_config:
            remarks += ("it takes no `config`; --arg NAME=@ passes it by another name",)
        counts = ((name, getattr(source.dataset, name, None)) for name in _COUNT_NAMES)
        return cls(
            target=source.built.name,
            config_source=name_of(options.config),
            config=None if config is None else {n: _plain(v) for n, v in flat_fields(config)},
            split=source.split,
            dataset=None if source.dataset is None else _class_name(source.dataset),
            dataset_len=source.dataset_len,
            count_attribute=next(((name, n) for name, n in counts if type(n) is int), None),
            loader=_settings(source),
            remarks=remarks,
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "target": self.target,
            "config": json_value(self.config),
            "config_source": self.config_source,
            "split": self.split or "train",
            "dataset": self.dataset,
            "dataset_len": self.dataset_len,
            "dataset_count": self.count_attribute[1] if self.count_attribute else self.dataset_len,
            "loader": self.loader,
            "remarks": list(self.remarks),
        }


def _class_name(dataset: Any) -> str:
    """Return the class's name, looking through the wrapper that a DataLoader gives a DataPipe."""
    is_hidden = type(dataset).__name__.endswith("DataPipeSerializationWrapper")
    return type(dataset._datapipe if is_hidden else dataset).__name__


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return getattr(value, "__qualname__", None) or str(value)[:200]


def _settings(source: DataSource) -> dict[str, Any]:
    loader = source.loader
    settings = {"type": type(source.batches).__name__, "batches": length(source.batches)}
    if loader is None:
        return settings
    sampler = outer_sampler(loader)
    sampler = sampler.sampler if type(sampler).__name__ == "BatchSampler" else sampler
    collate = loader.collate_fn
    return settings | {
        "wrapped": source.is_wrapped,
        "batch_size": source.batch_size,
        "workers": loader.num_workers,
        "sampler": type(sampler).__name__ if source.is_indexed else None,
        "collate": getattr(collate, "__name__", type(collate).__name__),
        "drop_last": source.drops_last,
    }
