"""Test whether a model keeps the samples of a batch apart.

The first sample is changed, and then the last. Each change should reach only its own rows of the
outputs. Only if it does not are the operations traced, to find where it first goes astray.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trainvet.loop.probes.batch_axes import BatchAxes
from trainvet.loop.probes.calls import Call, ProbeError
from trainvet.loop.probes.mixing_causes import MixingCause, find_cause
from trainvet.loop.probes.reruns import Value, compare, require_repeatable
from trainvet.loop.probes.samples import Samples

_FEW = (4, 6, 8)  # samples, for speed. Models that work on halves of a batch accept these.
_CHEAP_TRACE = 20_000_000  # values


@dataclass(frozen=True)
class Mixing:
    """How the samples mix.

    Attributes:
        example: A row of the output, and another sample on which it depends.
        is_meant: Whether the output is a loss, a pooled bag or a matrix of pairs.
        is_pooled: Whether the output has rows, but none for these samples.
        cut_to: The number of samples that the shapes are for, if it is not all of them.
    """

    cause: MixingCause
    example: tuple[int, int] | None = None
    is_meant: bool = False
    is_pooled: bool = False
    values_traced: int = 0
    cut_to: int | None = None


def find_mixing(call: Call, batch: BatchAxes) -> Mixing | None:
    """Return how the samples mix, or None if they do not or it is plainly meant.

    Raises:
        ProbeError: It cannot be told.
    """
    found = []
    for axis in batch.axes:
        if (mixing := _Probe(call, batch, axis).run()) is None:
            return None
        found.append(mixing)
    mixing, other = found[0], found[-1]
    # A sequence layer looks at fault on its time axis too, so the other axis decides.
    if mixing.cause.kind == "layer" and not (other.cause.is_accident or other.is_pooled):
        mixing = other
    if mixing.is_meant:
        return None
    if not batch.is_known and (mixing.cause.is_narrow or not mixing.cause.is_accident):
        raise ProbeError("the rows of the input interact, and may be parts of one sample")
    return mixing


@dataclass(frozen=True)
class _Probe:
    """Takes the samples to lie along one of the batch's axes."""

    call: Call
    batch: BatchAxes
    axis: int

    def run(self) -> Mixing | None:
        # With as many samples as steps, a scrambling `view` would do nothing.
        counts = [n for n in _FEW if n not in self.batch.data.shape[:2] and n < self._samples.size]
        # On a GPU, speed matters less than the risk of cutting an axis that the model indexes.
        is_sure = self.batch.is_known and len(self.batch.axes) == 1
        if self.batch.data.is_cpu or is_sure:
            with suppress(ProbeError):  # the model may need its own batch size
                for count in counts[:2]:
                    mixing = self._run_on_few(count)
                    # The scores of as many classes as samples look like a matrix of pairs.
                    may_be_pairs = mixing and mixing.is_meant and not mixing.is_pooled
                    if not may_be_pairs or count != counts[0]:
                        return mixing
        return self._examine()

    def _run_on_few(self, count: int) -> Mixing | None:
        size = self._samples.size
        few = replace(self, call=self.call.with_rows(slice(count), size, self.axis))
        if (mixing := few._examine()) is None or mixing.is_meant:
            return mixing
        # The real batch must agree, since a fixed size in a `view` mixes a cut one.
        if mixing.values_traced * size / count < _CHEAP_TRACE:
            return self._trace()
        return replace(mixing, cut_to=count) if self._suspects() else None

    def _examine(self) -> Mixing | None:
        mixing = self._trace() if self._suspects() else None
        if mixing and not mixing.is_meant:
            require_repeatable(self.call)
        return mixing

    @property
    def _samples(self) -> Samples:
        size = self.call.passed_for(self.batch.data).shape[self.axis]
        return Samples(size, may_be_flattened=not self.batch.has_one_row_each)

    def _suspects(self, *, trace: bool = False) -> list[Value]:
        """Return the outputs in which the samples are astray, but not a loss beside sound ones."""
        samples = self._samples
        calls = [self._with_other(sample, samples.size) for sample in samples.changed]
        outputs = compare(self.call, calls, freeze_norms=True, trace=trace)
        if not (changed := [output for output in outputs if output.is_changed]):
            raise ProbeError("the model's output is the same for other samples, or is NaN")
        astray = list(filter(samples.are_astray, changed))
        return astray if astray == changed else [o for o in astray if samples.size in o.shape]

    def _trace(self) -> Mixing | None:
        samples = self._samples
        found = [
            Mixing(
                cause,
                samples.example(output),
                is_meant=_is_meant(cause, output, samples),
                is_pooled=bool(output.shape) and samples.size not in output.shape,
                values_traced=sum(v.shape.numel() for v in output.ancestry(lambda _: True)),
            )
            for output in self._suspects(trace=True)
            if (cause := find_cause(output, samples))
        ]
        return min(found, key=lambda mixing: mixing.is_meant, default=None)

    def _with_other(self, sample: int, size: int) -> Call:
        """Change one sample of the data, and of each other float input that has one batch axis."""
        substitutes = {}
        for tensor in self.call.data_inputs():
            passed = self.call.passed_for(tensor)
            if tensor is self.batch.data:
                substitutes[tensor] = _with_other_row(passed, self.axis, sample)
            elif passed.is_floating_point() and passed.shape[:2].count(size) == 1:
                substitutes[tensor] = _with_other_row(passed, passed.shape.index(size), sample)
        return self.call.passing(substitutes)


def _with_other_row(tensor: Tensor, axis: int, row: int) -> Tensor:
    """Return a copy with one row changed, to another row's values if possible: those are valid."""
    changed = tensor.clone()
    rows = changed.movedim(axis, 0)
    other = next((other for other in rows if not torch.equal(other, rows[row])), None)
    if other is None:
        other = rows[row] / 2 + 0.25 if rows.is_floating_point() else (rows[row] == 0)
    rows[row] = other
    return changed


def _is_meant(cause: MixingCause, output: Value, samples: Samples) -> bool:
    if cause.kind in ("softmax", "norm"):
        return not any(size % samples.size == 0 for size in output.shape[:-1][:2] or output.shape)
    if cause.kind == "other":
        return output.shape[:1] != (samples.size,) or output.shape[1:2] == (samples.size,)
    return not cause.is_accident
