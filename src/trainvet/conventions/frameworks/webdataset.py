"""WebDataset's pipelines. A WebLoader is one whose first stage is a DataLoader."""

import sys
from collections.abc import Iterator
from typing import Any


def stages_of(data: Any) -> list[Any]:
    """Return the stages of a pipeline, or none for any other object."""
    module = sys.modules.get("webdataset")
    return list(data.pipeline) if module and isinstance(data, module.DataPipeline) else []


def _stage_names(data: Any) -> Iterator[str]:
    for stage in stages_of(data):
        yield from _stage_names(stage)
        function = getattr(stage, "f", stage)  # a filter keeps its function there
        yield getattr(function, "__name__", type(function).__name__).strip("_")


def yields_batches(data: Any) -> bool:
    batching = [name for name in _stage_names(data) if name in ("batched", "unbatched")]
    return batching[-1:] == ["batched"]


def resamples(data: Any) -> bool:
    """Whether it draws its shards with replacement, so that samples repeat by design."""
    return any(name.lower().startswith("resampled") for name in _stage_names(data))
