"""Labels and token ids, against the model's own head and embedding.

A limit holds for a field of the data only if that field reaches the op with its values unchanged:
labels from 1 to 10 are healthy where the loop takes `y - 1`.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainvet.core.tree import Path
from trainvet.loaders.index_limits import IndexLimit
from trainvet.loop.events import Batch, Op
from trainvet.loop.frames import Site
from trainvet.loop.observer import Observer
from trainvet.loop.observers.indexing_ops import limit_of
from trainvet.loop.observers.tokenizers import find_tokenizer
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import MAX_FIELDS, batch_fields, is_plain_data, tensor_marks, version_of
from trainvet.tokens.tokenizer import Tokenizer

_KEEP_VALUES = frozenset(
    "to cuda cpu pin_memory long int float type type_as clone detach data contiguous view "  # noqa: SIM905
    "view_as reshape flatten squeeze unsqueeze t T transpose permute pad __getitem__".split()
)
_MIN_SEQUENCE = 4  # a shorter axis holds columns, of which a slice picks some
_MAX_VALUES, _MAX_TOKENS = 100, 2000
_Key = tuple[int, str, Path, int | None]  # the dataset's id, the kind, the field and its column


class IndexOutOfRange(BaseException):
    """Ends the script before a device-side assert, after which no tensor could be read."""


class BadIndices(NamedTuple):
    limit: IndexLimit
    values: list[float]  # the lowest and the highest of those that are out of range, in order
    op: str
    site: Site
    step: int
    batch: Batch | None
    samples: tuple[Any, ...] | None  # to blame, if they can be told from the rest of the batch


class _Source(NamedTuple):
    batch: Batch
    path: Path
    field: Tensor  # a tensor of its own, since the marked one must be free to go
    version: int  # of the marked tensor, which any change in place raises
    column: int | None = None


class IndexRanges(Observer):
    codes = ("label-range", "token-range")

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._faults: dict[str, BadIndices] = {}  # the first of each kind
        self._sources = tensor_marks()  # a _Source for each marked tensor
        self._limits: dict[_Key, tuple[IndexLimit, Site]] = {}
        # Fields whose number of classes changes, as that of the places in a padded text does.
        self._varying: set[_Key] = set()
        self._embedded: set[int] = set()  # the datasets on whose batches an embedding has run
        self._vocabulary = 0  # the size of the largest embedding
        self._tokenizer: Tokenizer | None = None

    def on_batch(self, batch: Batch, value: Any) -> None:
        for path, tensor in batch_fields(value):
            if is_plain_data(tensor):
                self._sources[tensor] = _Source(batch, path, tensor.detach(), version_of(tensor))

    def after_op(self, op: Op, result: Any) -> None:
        source = self._source_of(op.args[0]) if op.name in _KEEP_VALUES and op.args else None
        if not (source and is_plain_data(result)):
            return
        if _keeps_field(op, result):
            self._sources[result] = source._replace(version=version_of(result))
        elif (column := _column_taken(op, source.field)) is not None:
            self._sources[result] = source._replace(version=version_of(result), column=column)

    def before_op(self, op: Op) -> None:
        if found := limit_of(op):
            indices, limit = found
            # An op that is no loss has many uses, so only a field is taken for its labels.
            if not limit.layer or self._source_of(indices):
                self._check(op, indices, limit)

    def _source_of(self, value: Any) -> _Source | None:
        source = self._sources.get(value) if type(value) is Tensor else None
        return source if source and source.version == version_of(value) else None

    def _check(self, op: Op, indices: Tensor, limit: IndexLimit) -> None:
        recorder, source = self.recorder, self._source_of(indices)
        batch = source.batch if source else next(iter(recorder.batches), None)
        if limit.kind == "token" and limit.size > self._vocabulary:
            self._vocabulary = limit.size
            self._tokenizer = find_tokenizer(batch and batch.of.loader)
        if limit.kind == "token" and batch:
            self._embedded.add(id(batch.of.loader.dataset))
        if source:
            limit = replace(limit, path=source.path, column=source.column)
            key = id(source.batch.of.loader.dataset), limit.kind, source.path, source.column
            known = self._limits[key][0].size if key in self._limits else None
            if limit.kind == "label" and known not in (None, limit.size):
                self._varying.add(key)
            if known is None or known < limit.size:
                self._limits[key] = limit, recorder.site()
        if not (is_wrong := limit.is_broken_by(indices)).any():
            return
        values: Tensor = torch.unique(indices[is_wrong])
        if limit.kind == "token" and _are_positions(indices, limit.size):
            limit, values = replace(limit, kind="position"), values[-1:]
        in_field = limit.is_broken_by(limit.part_of(source.field)) if source else is_wrong
        samples = _samples_with(in_field, batch)
        shown = [*values[:-1][:_MAX_VALUES].tolist(), values[-1].item()]
        fault = BadIndices(limit, shown, op.name, recorder.site(), recorder.step, batch, samples)
        self._faults.setdefault(limit.kind, fault)
        if not (indices.is_cpu or op.name.endswith("with_logits")):  # which asserts nothing
            raise IndexOutOfRange(f"{op.name} would fail on index {shown[0]} of {limit.size}")

    @property
    def faults(self) -> list[BadIndices]:
        return [f._replace(limit=self._described(f.limit, f.site)) for f in self._faults.values()]

    def limits_of(self, loader: Any) -> tuple[IndexLimit, ...]:
        own = (key for key in self._limits if key[0] == id(loader.dataset))
        return tuple(self._described(*self._limits[key]) for key in own if key not in self._varying)

    def feeds_embedding(self, loader: Any) -> bool:
        return id(loader.dataset) in self._embedded

    def _described(self, limit: IndexLimit, site: Site) -> IndexLimit:
        if limit.kind == "label":
            return limit
        limit = replace(limit, layer=self.recorder.origin(site, "forward").module)
        if self._tokenizer is None or limit.kind != "token" or limit.size < self._vocabulary:
            return limit
        tokenizer = self._tokenizer
        beyond = filter(tokenizer.has, range(limit.size, tokenizer.size)[-_MAX_TOKENS:])
        tokens = {id: tokenizer.token(id) for id in beyond}
        return replace(limit, tokenizer_size=tokenizer.size, tokens=tokens)


def _keeps_field(op: Op, result: Tensor) -> bool:
    """Whether the result still has all of the field's values, or all but one token of each row."""
    if op.name != "__getitem__":
        return True
    tensor, index = op.args
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is ... or part is None or isinstance(part, slice) for part in parts):
        return False
    if result.ndim != tensor.ndim:  # as by `y[:, None]`
        return bool(result.numel() == tensor.numel())
    sizes = zip(tensor.shape, result.shape, strict=True)
    return all(was == now or (was - now == 1 and was >= _MIN_SEQUENCE) for was, now in sizes)


def _column_taken(op: Op, field: Tensor) -> int | None:
    """Return 1 for `x[:, 1]`. Each column of a table may have its own embedding."""
    tensor, index = op.args
    is_whole = tensor.ndim == 2 and (tensor.shape, tensor.stride()) == (field.shape, field.stride())
    if not (is_whole and isinstance(index, tuple) and len(index) == 2):
        return None
    rows, column = index
    takes_all = rows is ... or (isinstance(rows, slice) and rows == slice(None))
    return column if takes_all and type(column) is int and 0 <= column < MAX_FIELDS else None


def _are_positions(indices: Tensor, size: int) -> bool:
    """Whether a row counts up past the size, from a start that RoBERTa puts at 2."""
    if not indices.ndim or indices.shape[-1] < _MIN_SEQUENCE:
        return False
    rows = indices.reshape(-1, indices.shape[-1])
    return bool(((rows.diff() == 1).all(1) & (rows[:, 0] <= 2) & (rows[:, -1] >= size)).any())


def _samples_with(is_wrong: Tensor, batch: Batch | None) -> tuple[Any, ...] | None:
    if not (batch and batch.samples) or is_wrong.shape[:1] != (len(batch.samples),):
        return None
    rows = is_wrong.reshape(len(batch.samples), -1).any(1).tolist()
    return tuple(sample for sample, is_bad in zip(batch.samples, rows, strict=True) if is_bad)
