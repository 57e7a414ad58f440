"""Reading a few samples again and again, to tell randomness from a change to what is stored.

Each read starts from a chosen state of the global generators. A field that differs under one and
the same state is either drawn from a generator of the dataset's own, or changed in place. It is the
latter if the stored row changes too, or if the reads follow one rule, which no generator does.
"""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from trainvet.conventions.field_roles import words_of
from trainvet.conventions.name_words import vocabulary
from trainvet.core.tree import Path
from trainvet.loaders.sample_pass.index_reader import IndexReader
from trainvet.loaders.sample_pass.readers import END, StreamReader, ask
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samples.kinds import numbers
from trainvet.loaders.samples.leaves import Leaf, fingerprint, leaves_of
from trainvet.loaders.samples.sample import SampleOptions
from trainvet.loaders.wrappers import length
from trainvet.user_code.dataset_wrappers import inner_row, only_slices_tensors
from trainvet.user_code.random_state import fork_random_state
from trainvet.user_code.tracebacks import Failure

_MIN_SAMPLES, _MAX_SAMPLES = 2, 8
_SECONDS_PER_ROUND = 0.1  # in which each sample is read once
_MAX_SECONDS_PER_SAMPLE_OF_SCRIPT = 0.1
_READS = 5  # of a sample that differs under one seed
_OTHER_SEEDS = 2
_MAX_VALUES_KEPT = 1 << 16
_MAX_STORED_LEAVES = 1000
_TOLERANCE = 1e-3


class Mutation(NamedTuple):
    sample: Any
    change: Literal["factor", "offset", "length", "removed", "raises", "other"]
    amount: Any = None  # the factor, the offset, the change of length or the error
    attribute: str | None = None  # of the dataset, in which it is stored


@dataclass
class Rereads:
    mutated: dict[Path, Mutation] = field(default_factory=dict)
    overwritten: list[Path] = field(default_factory=list)  # by the read of the next sample
    # The fields that are drawn at random, and whether that looks like augmentation.
    random: dict[Path, bool] = field(default_factory=dict)
    random_in_batch: dict[Path, bool] = field(default_factory=dict)  # by the collate function
    ignores_index: bool = False  # it draws a sample at random, whichever is asked for


def read_again(sample_pass: SamplePass) -> Rereads | None:
    settings, source = sample_pass.settings, sample_pass.source
    is_slow = sample_pass.seconds_per_sample > _MAX_SECONDS_PER_SAMPLE_OF_SCRIPT
    if is_slow and not settings.has_options:
        return None
    found: Rereads | None = None
    if only_slices_tensors(source.dataset) and not source.has_custom_collate:
        found = Rereads()
    elif source.is_stream:
        is_batched = (source.batch_size or 1) > 1
        found = ask(settings, _StreamRereader, None) if is_batched else Rereads()
    elif not sample_pass.has_crashed or sample_pass.valid_batch:
        number = sample_pass.samples_within(_SECONDS_PER_ROUND, _MIN_SAMPLES, _MAX_SAMPLES)
        if indices := sample_pass.spread_indices(number):
            found = ask(settings, _Rereader, indices) or None
    return found


class _Value(NamedTuple):
    """A copy of what one read gave for one leaf."""

    field: Path
    fingerprint: int
    shape: tuple[int, ...]  # of a text, its length
    values: Any  # the first of them, as float64
    is_tag: bool
    is_mask: bool
    is_signal: bool  # an input such as an image, as opposed to a label or to tokens

    @classmethod
    def of(cls, leaf: Leaf) -> "_Value":
        values: Any = numbers(leaf)
        if values is not None:
            values = values.flat[:_MAX_VALUES_KEPT].astype("float64")
        shape = (len(leaf.node),) if isinstance(leaf.node, str) else leaf.shape or (1,)
        is_text = leaf.values is None or (leaf.is_integer and leaf.kind not in _SIGNALS)
        is_signal = leaf.role == "input" and not is_text and not _is_random_by_design(leaf)
        is_tag, is_mask = leaf.role == "tag", leaf.kind == "class-mask"
        return cls(leaf.field, fingerprint([leaf]), shape, values, is_tag, is_mask, is_signal)


_SIGNALS = ("image", "video", "audio")
_RANDOM_BY_DESIGN = vocabulary(
    "noise noisy noised timestep timesteps t z latent negative negatives neg"
)
_Read = dict[Path, _Value]


def _is_random_by_design(leaf: Leaf) -> bool:
    return bool(words_of(leaf.field) & _RANDOM_BY_DESIGN) or leaf.element.kind == "bool"


def _values(options: SampleOptions, item: Any, is_batch: bool = False) -> _Read:
    # The text of an unknown object may hold its address.
    leaves = (x for x in options.leaves(item, is_batch)[0] if x.values is not None or _is_text(x))
    return {leaf.path: _Value.of(leaf) for leaf in leaves}


def _is_text(leaf: Leaf) -> bool:
    return isinstance(leaf.node, str)


def _differing(first: _Read, second: _Read) -> list[Path]:
    return [
        p for p, v in first.items() if p not in second or second[p].fingerprint != v.fingerprint
    ]


def _overwritten(before: _Read, after: _Read, following: _Read) -> list[Path]:
    """Return the fields of a sample that have become those of the following one."""
    paths = set(_differing(before, after)).difference(_differing(following, after))
    return list(dict.fromkeys(value.field for path, value in before.items() if path in paths))


class _StreamRereader(StreamReader):
    def __call__(self, task: None) -> Any:
        options, found = self._parts.options, Rereads()
        with suppress(Exception, SystemExit):  # The pass has reported it.
            self._status.begin(1, 0, timeouts=2)
            before = _values(options, first := self._next())
            if (second := self._next()) is not END:
                after, following = _values(options, first), _values(options, second)
                found.overwritten = _overwritten(before, after, following)
        return found


class _Rereader(IndexReader):
    def __call__(self, indices: Any) -> Any:
        self._found = found = Rereads()
        changes: dict[Path, list[Mutation | None]] = {}
        examined = 0
        for seed, (index, other) in enumerate(pairwise([*indices, indices[0]])):
            with suppress(Exception, SystemExit):  # A sample may fail now and then.
                for path, mutation in self._examine(index, other, seed):
                    changes.setdefault(path, []).append(mutation)
                examined += 1
        if not examined:
            return False
        # An error on some second reads may be the network's.
        failures = [each for each in changes.get((), ()) if each and each.change == "raises"]
        if 0 < len(failures) < examined:
            del changes[()]
        for path, of_samples in changes.items():
            # A coin that is tossed for one sample may fall as a rule would have it.
            ruled = [mutation for mutation in of_samples if mutation]
            is_stored = any(mutation.attribute for mutation in ruled)
            if is_stored or len(ruled) >= max(0.75 * len(of_samples), min(2, len(indices))):
                found.mutated[path] = ruled[0]
                found.random.pop(path, None)
        with suppress(Exception, SystemExit):
            self._compare_samples(indices[0], indices[-1])
        return found

    def _item(self, index: Any, seed: int) -> Any:
        self._begin_fetch(0, 0, [index])
        with fork_random_state(seed):
            return self._get(index)

    def _read(self, index: Any, seed: int) -> _Read:
        parts = self._parts
        values = _values(parts.options, item := self._item(index, seed))
        # A collate function may change what is stored too, which only a worker can afford to see.
        if parts.has_custom_collate and self._status.is_shared and not parts.fetches_batches:
            with suppress(Exception), fork_random_state(seed):
                parts.collate_list([item])
        return values

    def _examine(self, index: Any, other: Any, seed: int) -> Iterator[tuple[Path, Mutation | None]]:
        """Yield each field that differs under one seed, and note those that differ under others."""
        first = self._read(index, seed)
        stored = _stored_row(self._parts.data, index)
        try:
            reads = [first, self._read(index, seed)]
        except Exception as error:
            self._read(other, seed)  # or else nothing can be read any more
            yield (), Mutation(index, "raises", Failure.of(error).text)
            return
        if _differing(*reads):
            while len(reads) < _READS:
                if len(reads) == 2:  # A count of all reads then follows no rule.
                    self._item(other, seed)
                reads.append(self._read(index, seed))
            yield from _mutations(reads, index, self._changed_attribute(index, stored))
        # The first read is left out, since it may differ from those that come from a cache.
        later = [self._read(index, (seed + 1) * 1000 + n) for n in range(_OTHER_SEEDS)]
        for read in (*reads[2:], *later):
            _note_random(self._found.random, reads[1], read)
        # Erasing a patch in place changes nothing more until another seed chooses another patch.
        if len(reads) == 2 and (attribute := self._changed_attribute(index, stored)):
            for path in _differing(first, self._read(index, seed)):
                if not first[path].is_tag:
                    yield first[path].field, Mutation(index, "other", None, attribute)

    def _changed_attribute(self, index: Any, stored: dict[str, int]) -> str | None:
        now = _stored_row(self._parts.data, index)
        return next((name for name in stored if stored[name] != now.get(name)), None)

    def _compare_samples(self, index: Any, other: Any) -> None:
        parts, found = self._parts, self._found
        if index == other:
            return
        before = _values(parts.options, first := self._item(index, 0))
        following = _values(parts.options, self._item(other, 0))
        found.overwritten = _overwritten(before, _values(parts.options, first), following)
        found.ignores_index = all(before[path].is_tag for path in _differing(before, following))
        if parts.has_custom_collate and not parts.indexes_by_batch and not found.mutated:
            batches = []
            for seed in range(_READS):
                items = [self._item(index, 0), self._item(other, 0)]
                with fork_random_state(seed):
                    batch = parts.collate_list(copy.deepcopy(items))
                batches.append(_values(parts.options, batch, is_batch=True))
                _note_random(found.random_in_batch, batches[0], batches[-1])


def _note_random(random: dict[Path, bool], first: _Read, second: _Read) -> None:
    """Note the fields that differ. Only the sole input of its shape counts as augmented."""
    paths = _differing(first, second)
    arrays = ((path, value) for path, value in first.items() if not (value.is_tag or value.is_mask))
    shapes = Counter(value.shape for path, value in arrays if value.is_signal or path not in paths)
    for value in (first[path] for path in paths if not first[path].is_tag):
        random[value.field] = value.is_signal and shapes[value.shape] == 1


def _stored_row(dataset: Any, index: Any) -> dict[str, int]:
    """Fingerprint what the dataset keeps for this sample in each of its attributes."""
    found = {}
    with suppress(Exception):  # The index is not a position, or an attribute is not what it seems.
        dataset, row = inner_row(dataset, index)
        size = len(dataset)
        for name, rows in getattr(dataset, "__dict__", {}).items():
            is_held = isinstance(rows, list | tuple) or hasattr(rows, "__array_interface__")
            if (is_held or hasattr(rows, "data_ptr")) and length(rows) == size:
                leaves = leaves_of(rows[row])[0][:_MAX_STORED_LEAVES]
                # A single number may only count the reads.
                found[name] = fingerprint([leaf for leaf in leaves if leaf.is_content])
    return found


def _mutations(
    reads: Sequence[_Read], index: Any, attribute: str | None
) -> Iterator[tuple[Path, Mutation | None]]:
    for path in _differing(*reads[:2]):
        name, series = reads[0][path].field, [read[path] for read in reads if path in read]
        if len(series) == 1:
            yield name, Mutation(index, "removed", None, attribute)
        elif len({value.fingerprint for value in series[1:]}) > 1 and not series[0].is_tag:
            rule = _rule_of(series) if len(series) == len(reads) else None
            if rule:
                yield name, Mutation(index, rule[0], rule[1], attribute)
            else:
                yield name, Mutation(index, "other", None, attribute) if attribute else None


def _rule_of(series: Sequence[_Value]) -> tuple[Any, Any] | None:
    """Return the change and its amount, if each read is made from the last in the same way."""
    import numpy as np

    steps = Counter(later.shape[0] - earlier.shape[0] for earlier, later in pairwise(series))
    if len(steps) == 1 and 0 not in steps:
        return "length", next(iter(steps))
    if any(v.values is None or v.values.shape != series[0].values.shape for v in series):
        return None
    with np.errstate(all="ignore"):
        values = np.nan_to_num(np.stack([value.values for value in series]), posinf=0, neginf=0)
        # Under v -> a v + b, each difference is a times the one before it, whatever b is.
        deltas = np.diff(values, axis=0)
        for before, middle, after in zip(deltas, deltas[1:], deltas[2:], strict=False):
            if not middle.any() or not _is_close(before * after, middle**2):
                return None
        first, delta = values[0], deltas[0]
        if _is_close(delta[0], deltas):
            return "offset", float(delta[0])
        largest = np.abs(first).argmax()
        if _is_close(first * (growth := delta[largest] / first[largest]), delta):
            return "factor", float(1 + growth)
    return "other", None


def _is_close(found: Any, expected: Any) -> bool:
    return bool(abs(found - expected).max() <= _TOLERANCE * abs(expected).max())
