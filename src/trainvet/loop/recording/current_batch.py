"""Which batch the model is working on.

It is not always the last one that a loader gave: accelerate, the Trainer and timm read ahead. So a
batch's tensors are marked, and the marks follow them through the operations before the model.
"""

import operator
from collections.abc import Iterable
from typing import Any

from trainvet.loop.events import Batch, Forward, Op, Pass
from trainvet.loop.tensors import tensor_marks, tensors_in


class CurrentBatch:
    def __init__(self) -> None:
        self._marks = tensor_marks()
        self._latest: dict[Pass, Batch] = {}  # in the order in which they came
        self._traced: tuple[Batch, ...] = ()  # to the model's input, since the last batch came
        self.last_fed: Batch | None = None  # or the last that came, if that is later
        self.fed_with_grad: tuple[Batch, ...] = ()  # to the last call that built a graph

    @property
    def current(self) -> tuple[Batch, ...]:
        """One batch, or several where loaders are zipped. Empty outside a pass."""
        if self._traced:
            return self._traced
        return tuple(batch for batch in self._latest.values() if batch.of.is_open)[-1:]

    def add(self, batch: Batch, value: Any) -> None:
        self._latest = {p: b for p, b in self._latest.items() if p.is_open and p is not batch.of}
        self._latest[batch.of] = batch
        self._traced, self.last_fed = (), batch
        for tensor in tensors_in(value):
            self._marks[tensor] = (batch,)

    def pass_ended(self) -> None:
        self._traced = ()

    def batches_in(self, value: Any) -> tuple[Batch, ...]:
        """Return the batches from which the tensors in this value were made."""
        marked = [tensor for tensor in tensors_in(value) if tensor in self._marks]
        # A number may span batches, as does the Trainer's count of an accumulation's labels.
        marked = [tensor for tensor in marked if tensor.ndim] or marked
        return _newest(batch for tensor in marked for batch in self._marks[tensor])

    def follow(self, op: Op, result: Any) -> None:
        if self._marks and (batches := self.batches_in((op.args, op.kwargs))):
            for tensor in tensors_in(op.args[0] if op.name == "__setitem__" else result):
                self._marks[tensor] = batches

    def feed(self, forward: Forward) -> None:
        if batches := self.batches_in((forward.args, forward.kwargs)):
            # Zipped loaders may feed separate calls, but one pass has one current batch.
            passes = {batch.of for batch in batches}
            others = (b for b in self._traced if b.of.is_open and b.of not in passes)
            self._traced = (*(b for b in others if b.of.forwards_in_training), *batches)
            self.last_fed = batches[-1]
        for batch in self.current:
            batch.of.forwards += 1
            batch.of.forwards_in_training += forward.module.training and forward.has_grad
        if forward.has_grad:
            self.fed_with_grad = self.current


def _newest(batches: Iterable[Batch]) -> tuple[Batch, ...]:
    """Return each open pass's newest batch. Older ones only came along in a running statistic."""
    ordered = sorted(batches, key=lambda batch: batch.at)
    newest = tuple({batch.of: batch for batch in ordered}.values())
    return tuple(batch for batch in newest if batch.of.is_open) or tuple(ordered[-1:])


def samples_of(index: Any) -> tuple[Any, ...] | None:
    """Return what a sampler drew as plain dataset indices."""
    if index is None:
        return None
    index = index.tolist() if hasattr(index, "tolist") else index
    drawn = index if isinstance(index, list | tuple | range) else [index]
    if {int}.issuperset(map(type, drawn)):  # as nearly always, and much quicker
        return tuple(drawn)
    return tuple(operator.index(i) if hasattr(i, "__index__") else str(i) for i in drawn)
