"""Opening a target as a source of batches, changed only as the options say."""

import importlib.util
from collections.abc import Collection, Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from trainvet.conventions.frameworks import webdataset
from trainvet.conventions.frameworks.framework import Splits
from trainvet.core.errors import EmptyLoaderError, TargetError, TrainvetError
from trainvet.core.text import count
from trainvet.core.validation import require_torch
from trainvet.loaders import splits, wrappers
from trainvet.loaders.samplers import batch_sampler_of, index_sampler, samplers_restored
from trainvet.loaders.wrappers import length
from trainvet.tokens.live import tokenizers_in
from trainvet.user_code.calling import DEFAULT_BATCH_SIZE, BuiltTarget, build_target
from trainvet.user_code.target_options import TargetOptions
from trainvet.user_code.tracebacks import user_errors


@dataclass(frozen=True, slots=True)
class DataSource:
    """One split of a target: a DataLoader, or any other iterable of batches."""

    batches: Iterable[Any]  # what a training loop would iterate over
    built: BuiltTarget
    split: str | None  # None if the target has no splits and --split was not given
    loader: Any = None  # the DataLoader that `batches` is or wraps
    is_wrapped: bool = False  # the target gave a dataset, and trainvet made the loader
    original: Any = None  # the loader before the options changed it
    others: Splits = field(default_factory=dict)  # the target's other splits
    remarks: tuple[str, ...] = ()  # on options that could not take full effect
    unread_loaders: int = 0  # of this split, which has several

    @property
    def dataset(self) -> Any:
        return None if self.loader is None else self.loader.dataset

    @property
    def is_stream(self) -> bool:
        if self.dataset is None:
            return False
        from torch.utils.data import IterableDataset

        return isinstance(self.dataset, IterableDataset)

    @property
    def is_indexed(self) -> bool:
        return self.dataset is not None and not self.is_stream

    @property
    def workers(self) -> int:
        return int(getattr(self.loader, "num_workers", 0))

    @property
    def batch_size(self) -> int | None:
        size = getattr(self._batch_sampler, "batch_size", None)
        return size if type(size) is int else None

    @property
    def drops_last(self) -> bool:
        return bool(getattr(self._batch_sampler, "drop_last", False))

    @property
    def _batch_sampler(self) -> Any:
        return None if self.loader is None else batch_sampler_of(self.loader)

    @property
    def batches_itself(self) -> bool:
        """Whether the dataset is known to yield batches, which the loader only passes on."""
        is_passed_on = self.is_stream and self._batch_sampler is None
        is_unchanged = is_passed_on and not self.has_custom_collate
        return is_unchanged and webdataset.yields_batches(self.dataset)

    @property
    def may_hide_batches(self) -> bool:
        """Whether what counts as one sample may really be a batch."""
        return self.loader is not None and self._batch_sampler is None and not self.batches_itself

    @property
    def is_evaluation(self) -> bool:
        return splits.standard_name(self.split or "") in ("val", "test", "predict")

    @property
    def dataset_len(self) -> int | None:
        return length(self.dataset)

    @property
    def has_custom_collate(self) -> bool:
        if self.loader is None:
            return False
        return not getattr(self.loader.collate_fn, "__module__", "").startswith("torch.utils.data")

    @property
    def lacks_collate_fn(self) -> bool:
        """Whether it is a dataset without a loader or a collate function of its own."""
        return self.is_wrapped and not self.has_custom_collate

    def with_fallback_collate(self) -> Self:
        """Return a source that yields lists of samples, such as PIL images, if collating fails."""
        if not self.lacks_collate_fn or self.loader.batch_sampler is None:
            return self
        from trainvet.loaders.loader_copies import collate_or_list, copy_with

        return self.with_loader(copy_with(self.loader, collate_fn=collate_or_list))

    def with_loader(self, loader: Any) -> Self:
        return replace(self, batches=wrappers.rewrapped(self.batches, loader), loader=loader)

    def __iter__(self) -> Generator[Any, None, None]:
        """Yield the batches. An exception or an empty loader raises a usage error."""
        with samplers_restored(self.loader):
            yield from self._batches()

    def _batches(self) -> Iterator[Any]:
        number = 0
        with user_errors(f"starting {self.built.name}"):
            iterator = iter(self.batches)
        try:
            while True:
                with user_errors(f"loading batch {number:,}"):
                    batch = next(iterator, self)
                if batch is self:
                    break
                yield batch
                number += 1
                del batch
        finally:
            is_users = self.loader is self.original
            is_kept = self.loader is None or (is_users and self.loader.persistent_workers)
            if not is_kept and hasattr(iterator, "_shutdown_workers"):
                iterator._shutdown_workers()  # now, since a traceback may keep it alive
        if not number:
            raise self.empty_error()

    def empty_error(self) -> TrainvetError:
        why, hint = self._why_empty()
        where = f"the {self.split} split of " if self.split else ""
        return EmptyLoaderError(f"{where}{self.built.name} yields no batch: {why}", hint)

    def _why_empty(self) -> tuple[str, str]:
        loader, size = self.loader, self.dataset_len
        if loader is None:
            if hasattr(self.batches, "__next__"):
                return "the iterator is empty or used up", "Give a function that makes a new one."
            return "it is empty", "Check what fills it."
        if size == 0:
            return "its dataset has no samples", "Check its path, its filters and --split."
        drawn = length(index_sampler(loader)) if self.is_indexed else size
        if drawn == 0:
            return f"its sampler draws none of {count(size or 0, 'sample')}", "Check the sampler."
        if self.drops_last:
            few = "any samples that it has" if drawn is None else count(drawn, "sample")
            size = self._batch_sampler.batch_size
            why = f"{few} do not fill a batch of {size:,}, and drop_last drops them"
            return why, "Pass a smaller --batch-size, or set drop_last=False."
        if self.is_indexed:
            return "its batch sampler yields nothing", "Check the batch sampler."
        return "its dataset's iterator ends at once", "Check its path, its filters and --split."


def import_torch() -> None:
    """Import torch before the user's code, so that its RNG can be seeded and restored."""
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch")


def open_data_source(
    target: Any,
    options: TargetOptions,
    stage_args: Collection[str] = (),
    default_split: str = "train",
) -> DataSource:
    """Build the target. `default_split` is used if it has splits and the options name none."""
    split = options.split or default_split
    built = build_target(
        target, replace(options, split=split), stage_args=stage_args, keep=tokenizers_in
    )
    if (found := splits.splits_of(built.value, built.name)) is not None:
        is_only = len(found) == 1 and not options.split
        chosen = next(iter(found)) if is_only else split
        return open_split(built, found, replace(options, split=chosen))
    if "split" in built.given:
        return _source_of(built.value, built, split, options)
    source = _source_of(built.value, built, options.split, options)
    if options.split:
        remark = f"{built.name} has no splits and takes no `split`, so --split only names it"
        return replace(source, remarks=(*source.remarks, remark))
    return source


def open_split(built: BuiltTarget, found: Splits, options: TargetOptions) -> DataSource:
    split = splits.choose(found, options.split or "train", built.name)
    value, remarks, unread = found[split](), [], 0
    if inner := splits.splits_of(value, built.name):  # Lightning allows several loaders per split
        value = next(iter(inner.values()))()
        if unread := len(inner) - 1:
            remarks.append(f"{split} has {len(inner)} loaders, and this is the first")
    source = _source_of(value, built, split, options)
    others = {name: make for name, make in found.items() if name != split}
    return replace(
        source, others=others, unread_loaders=unread, remarks=(*source.remarks, *remarks)
    )


def _source_of(
    value: Any, built: BuiltTarget, split: str | None, options: TargetOptions
) -> DataSource:
    original = wrappers.loader_in(value)
    if original is None and not splits.is_dataset(value):
        return _plain_source(value, built, split, options)
    require_torch("batching a dataset")
    from trainvet.loaders.loader_copies import apply_options, default_loader

    if original is None:
        workers = 0 if options.debug else options.workers or 0
        loader = default_loader(value, options.batch_size or DEFAULT_BATCH_SIZE, workers)
        source = DataSource(loader, built, split, loader, is_wrapped=True, original=loader)
        if source.is_indexed and source.dataset_len is None:
            hint = "Give the loader instead, whose sampler knows the indices."
            raise TargetError(f"{built.name} is a dataset without a length", hint)
        return source
    if "batch_size" in built.given:
        options = replace(options, batch_size=None)
    loader, remarks = apply_options(original, options)
    return DataSource(value, built, split, original=original, remarks=remarks).with_loader(loader)


def _plain_source(
    value: Any, built: BuiltTarget, split: str | None, options: TargetOptions
) -> DataSource:
    if splits.is_setup(value):
        hint = "Let it return the loaders too, or name the function that makes them."
        raise TargetError(f"{built.name} gave a model or an optimizer, and no data", hint)
    if splits.is_one_batch(value):
        value = [value]
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        hint = "It must give a dataset, a loader, an iterable of batches, or a mapping of them."
        gave = "None" if value is None else f"a {type(value).__name__}"
        raise TargetError(f"{built.name} gave {gave}", hint)
    is_given = {
        "--batch-size": options.batch_size and "batch_size" not in built.given,
        "--workers": options.workers is not None,
    }
    remarks = tuple(f"{o} has no effect without a DataLoader" for o in is_given if is_given[o])
    return DataSource(value, built, split, remarks=remarks)
