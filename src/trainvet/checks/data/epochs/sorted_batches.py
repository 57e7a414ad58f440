"""Training data that comes class by class."""

from typing import Any

from trainvet.core.text import rounded
from trainvet.findings import FindingType, Outcomes, check
from trainvet.loaders.probed_loader import ProbedLoader
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samplers import batch_sampler_of, is_shuffled, is_stock
from trainvet.loaders.samples.group_keys import CLASS_KEYS
from trainvet.user_code.dataset_wrappers import inner_datasets

SORTED_BATCHES = FindingType(
    "sorted-batches",
    "warning",
    cause="The training data is stored class by class and is not shuffled, so a batch has one "
    "class or few.",
    cure="The model then learns whichever class came last. Pass shuffle=True.",
    note="the labels only come in long runs, as in a time series, a sampler of the user's own "
    "chooses the order, or the loader is not known to be for training",
)
_MAX_COMPARED = 100_000  # samples
_MIN_EXPECTED_CHANGES = 6
_SHUFFLE_STREAM = "Shuffle its files or shards, and mix them through a buffer that spans classes."


@check
def sorted_batches(probed: ProbedLoader) -> Outcomes:
    import numpy as np

    source, sample_pass = probed.source, probed.sample_pass
    if source.is_evaluation or source.is_wrapped or not sample_pass.group_keys.classes:
        return
    is_chosen = source.is_indexed and _chooses_order(source.original)
    if is_chosen and not (sample_pass.follows_sampler and _chooses_order(source.loader)):
        return  # One of torch's samplers shuffles it, or --debug has turned the shuffling off.
    classes = _classes_in_order(sample_pass)
    shares = np.unique(classes, return_counts=True)[1] / len(classes)
    if len(shares) == 1 and not sample_pass.is_complete:
        yield SORTED_BATCHES.skipped("all samples that were read have one class")
    changes = int(np.count_nonzero(classes[1:] != classes[:-1]))
    expected = len(classes) * (1 - (shares**2).sum())  # under shuffling
    if expected < _MIN_EXPECTED_CHANGES or changes > expected / 3:
        return
    size = source.batch_size or 1
    effect = f"the label changes only {changes:,} times in {len(classes):,} samples"
    if size > 1:
        rows = np.sort(classes[: min(len(classes), _MAX_COMPARED) // size * size].reshape(-1, size))
        if len(rows) < 2:
            return
        found = 1 + np.count_nonzero(np.diff(rows)) / len(rows)
        if found - 1 > ((1 - (1 - shares) ** size).sum() - 1) / 2:
            return
        effect = "each batch has one class"
        if found > 1:
            effect = f"a batch of {size:,} has {rounded(found, 2)} classes on average"
    # Each class comes once in each joined dataset or stream's worker, but some share a key.
    parts = len(inner_datasets(source.dataset)) * max(len(sample_pass.tags), 1)
    is_sorted = changes < 1.5 * len(shares) * parts or len(shares) == CLASS_KEYS
    if is_chosen:
        cause = "its sampler keeps the classes apart"
    elif is_sorted:
        cause = "it is sorted by label and is not shuffled"
    else:
        cause = "its labels come in long runs"
    if is_sorted and source.split and not is_chosen:
        hint = SORTED_BATCHES.cure if source.is_indexed else _SHUFFLE_STREAM
        yield SORTED_BATCHES(f"{cause}, so {effect}", hint=hint)
    else:
        hint = "For training, and unless the order matters, mix the classes in each batch."
        yield SORTED_BATCHES(f"{cause}, so {effect}", severity="note", hint=hint)


def _chooses_order(loader: Any) -> bool:
    batcher = batch_sampler_of(loader)
    batcher = getattr(batcher, "batch_sampler", batcher)  # Accelerate wraps the user's.
    if batcher is None or is_stock(batcher, "BatchSampler"):
        return is_shuffled(getattr(batcher, "sampler", loader.sampler))
    return True


def _classes_in_order(sample_pass: SamplePass) -> Any:
    """Return the samples' classes in the dataset's order, or worker by worker for a stream."""
    import numpy as np

    classes = np.asarray(sample_pass.group_keys.classes)
    is_by_index = sample_pass.source.is_indexed and not sample_pass.follows_sampler
    keys = np.asarray(sample_pass.samples if is_by_index else sample_pass.worker_ids)
    # A whole pass over a large dataset is nearly in order, and sorting it would take memory.
    if len(keys) == len(classes) <= _MAX_COMPARED:
        classes = classes[np.argsort(keys, kind="stable")]
    return classes
