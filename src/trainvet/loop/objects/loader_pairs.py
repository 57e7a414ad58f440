"""What the script's use of its loaders says about them."""

import math
import re
from collections.abc import Sequence

from trainvet.loaders.samplers import index_sampler
from trainvet.loaders.wrappers import length
from trainvet.loop.last_batch import may_leave_out_batches
from trainvet.loop.recording.loaders import ScriptLoader
from trainvet.loop.recording.names import Names
from trainvet.loop.recording.recorder import Recorder
from trainvet.setups.wrappers import has_batch_norm

_MIN_SAMPLES_COMPARED = 8  # fewer could come in the same order by chance


def rereads_training_set(train: ScriptLoader, other: ScriptLoader, names: Names) -> bool:
    """Whether it evaluates on the training data on purpose, so that an overlap is no leak."""
    name, dataset = (other.name or "").lower().replace("trainer", ""), other.loader.dataset
    if "train" in name:
        return True
    is_named_train = any("train" in found.lower() for found in names.of(dataset))
    # Samplers may split one dataset between them.
    draws_all = length(index_sampler(other.loader)) in (length(dataset), None)
    is_same = draws_all and dataset is train.loader.dataset
    if re.search("(?<!e)val|test", name):  # `val_loader = DataLoader(train_set)` is a slip
        return is_same and not is_named_train
    # Such as the memory bank of a kNN monitor, which has the same files with other transforms.
    is_alike = draws_all and "eval" not in name and other.dataset_len == train.dataset_len
    return is_same or is_named_train or (is_alike and bool(other.name and other.dataset_len))


def may_be_of_other_fold(
    train: ScriptLoader, other: ScriptLoader, loaders: Sequence[ScriptLoader]
) -> bool:
    """Whether they may be of two folds of a cross-validation, and so rightly overlap."""

    def namesakes(loader: ScriptLoader) -> list[ScriptLoader]:
        return [each for each in loaders if (each.name, each.split) == (loader.name, loader.split)]

    trains = namesakes(train)
    is_rebuilt = len({id(pass_.loader) for each in trains for pass_ in each.passes}) > 1
    if is_rebuilt and any(x.loader is not namesakes(x)[0].loader for x in (train, other)):
        return True
    # After the folds, a last model may be trained on all of the data.
    start = min((pass_.first_step for pass_ in train.passes), default=0)
    return bool(start and other.passes) and all(p.first_step <= start for p in other.passes)


def has_repeated_order(loader: ScriptLoader, recorder: Recorder) -> bool | None:
    """Whether its first two epochs began with the same samples, or None if that was not seen."""
    orders: dict[object, dict[object, None]] = {p: {} for p in loader.passes if p.is_training}
    for batch in (batch for backward in recorder.backwards for batch in backward.batches):
        if batch.of in orders:
            orders[batch.of].update(dict.fromkeys(batch.samples or ()))
    pairs = list(zip(*list(orders.values())[:2], strict=False)) if len(orders) > 1 else []
    if any(a != b for a, b in pairs):
        return False
    return True if len(pairs) >= _MIN_SAMPLES_COMPARED else None


def samples_trained_on(loader: ScriptLoader, recorder: Recorder) -> set[object]:
    """Return the indices of its samples that were in a batch with a finite loss."""
    finite = (b for b in recorder.backwards if b.loss is not None and math.isfinite(b.loss))
    batches = (batch for backward in finite for batch in backward.batches)
    return {s for batch in batches if batch.of in loader.passes for s in batch.samples or ()}


def meets_batch_norm(loader: ScriptLoader, recorder: Recorder) -> bool:
    """Whether its last batch, whatever its size, will train such a layer."""
    if any(may_leave_out_batches(pass_.site) for pass_ in loader.passes if pass_.is_training):
        return False
    return any(map(has_batch_norm, filter(recorder.is_updated, recorder.parts.models)))
