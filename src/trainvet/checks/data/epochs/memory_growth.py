"""Lists of Python objects that are copied into each worker as an epoch reads them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainvet.core.text import count, size_text
from trainvet.findings import FindingType, Outcomes, check

if TYPE_CHECKING:
    from trainvet.loaders.probed_loader import ProbedLoader

MEMORY_GROWTH = FindingType(
    "memory-growth",
    "warning",
    cause="Losses or outputs are summed or listed with their graphs, or a hidden state is never "
    "detached, so that memory grows with each step. `watch` also sees tensors pile up without "
    "a graph. Or a dataset keeps a large list of Python objects, which each worker copies as it "
    "reads them.",
    cure="Keep `loss.item()` or `tensor.detach()` in place of the tensor.",
    note="the list is emptied every few steps, or no variable of the script holds them; a "
    "dataset's list is under 50 MB, is a library's own, or no loader was given",
)
_NOTED_BYTES, _WARNED_BYTES = 10**7, 5 * 10**7
_LIBRARIES = ("torchvision", "torchaudio", "timm", "torch_geometric")
_USE_ARRAYS = (
    "Reading a Python object writes its reference count, so the system copies its page. Keep the "
    "data in a NumPy array that is not of dtype object, a tensor or an Arrow table."
)


@check
def copied_into_workers(probed: ProbedLoader) -> Outcomes:
    from trainvet.loaders.inspection.object_lists import object_lists

    source, settings = probed.source, probed.sample_pass.settings
    # A script's loader is read with fewer workers than it has.
    workers = source.workers if settings.has_options else source.original.num_workers
    if not (workers or settings.tries_workers):
        return
    lists = object_lists(source.dataset)
    if (size := sum(found.size for found in lists)) < _NOTED_BYTES:
        return
    largest = lists[0]
    name = f"{largest.dataset.__name__}.{largest.attribute}" if largest.attribute else "the dataset"
    message = f"{name} holds {count(largest.items, 'Python object')}, so each worker grows by "
    message += f"about {size_text(size)} during an epoch"
    if workers > 1:
        message += f": {size_text(size * workers)} in {workers} workers"
    is_users = largest.dataset.__module__.partition(".")[0] not in _LIBRARIES
    is_serious = workers and is_users and size >= _WARNED_BYTES
    yield MEMORY_GROWTH(message, severity="warning" if is_serious else "note", hint=_USE_ARRAYS)
