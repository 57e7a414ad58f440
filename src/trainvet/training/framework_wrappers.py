"""What accelerate and Fabric do to the loaders and schedules that they wrap.

Neither tells the sampler. accelerate splits its batches among the ranks in any case, and both
set its epoch from a count of their own, which starts at 0 again after a resume. The same sampler
must go on serving other callers, so it finds these wrappers on the call stack.
"""

import inspect
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

_SPLITTING_CLASSES = ("BatchSamplerShard.", "DataLoaderDispatcher.")
_PREPARED_PASSES = ("DataLoaderShard.__iter__", "DataLoaderDispatcher.__iter__")
_FABRIC_PASS = "_FabricDataLoader.__iter__"
_PREPARING = "DataLoaderAdapter.__init__"


def _callers(*qualified_names: str) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_qualname.startswith(qualified_names):
            yield frame
        frame = frame.f_back


def caller_splits_batches() -> bool:
    return any(_callers(*_SPLITTING_CLASSES))


def caller_counts_passes() -> bool:
    return any(_callers(*_PREPARED_PASSES, _FABRIC_PASS))


def caller_is_preparing() -> bool:
    """With `use_stateful_dataloader`, `prepare` itself draws the first indices."""
    return any(_callers(_PREPARING))


def is_stepped_by_accelerate() -> bool:
    return any(_callers("AcceleratedScheduler.step"))


@dataclass(frozen=True, eq=False)
class PreparedPass:
    """A pass of accelerate's loader, which reads ahead and does not say how far the loop is."""

    loader: weakref.ref[Any]  # which holds the sampler: a cycle would keep its workers alive
    number: int

    @property
    def is_finished(self) -> bool:
        loader = self.loader()
        return loader is None or loader.iteration > self.number


def calling_pass() -> PreparedPass | None:
    loaders = (frame.f_locals["self"] for frame in _callers(*_PREPARED_PASSES))
    loader = next(loaders, None)
    return None if loader is None else PreparedPass(weakref.ref(loader), loader.iteration)


def is_at_last_prepared_batch(loader: Any) -> bool:
    is_last = getattr(loader, "end_of_dataloader", False)  # which stays set after the pass
    return is_last and loader.gradient_state.active_dataloader is loader


def unwrap_loader(loader: Any) -> Any:
    """Return the DataLoader inside Fabric's wrapper, or else the loader itself."""
    return loader._dataloader if type(loader).__name__ == "_FabricDataLoader" else loader


def prepared_batch_sampler(loader: Any) -> Any:
    """Return the batch sampler that `accelerator.prepare` was given, or None for other loaders."""
    batcher = getattr(getattr(loader, "base_dataloader", None), "batch_sampler", None)
    while hasattr(batcher, "batch_sampler"):
        batcher = batcher.batch_sampler  # type: ignore[union-attr]
    return batcher
