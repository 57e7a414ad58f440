"""Terms that are added to a loss and have no gradient.

A tensor brings its cuts along. A Python number cannot, so it is traced to a cut whose values it
follows from step to step.
"""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from trainvet.loop.events import Op
from trainvet.loop.frames import Site
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import has_plain_values, tensor_marks

FLAT = {"round", "sign", "sgn", "floor", "ceil", "trunc"}  # their gradient is 0 everywhere
_SUMS = {"add", "stack", "cat"}
_DIFFERENCES = {"sub", "rsub"}
_MAX_VALUES = 1_000_000
_MIN_STEPS = 3  # a line fits any two
_MIN_CORRELATION = 0.99999


@dataclass(eq=False)
class GraphCut:
    """The calls on one line that take values out of the graph in one way."""

    how: str  # an operation's name, or "no_grad"
    site: Site
    step: int
    is_discrete: bool  # its result has integers or booleans, as that of argmax
    is_of_training: bool = False  # and not only of weights that run under no_grad
    leaves: set[int] = field(default_factory=set)  # the ids of those behind it
    turns: set[int] = field(default_factory=set)  # the backward passes before which they were found
    reaches_loss: bool = False
    values_taken: int = 0  # the most that have gone on to Python or NumPy at once

    @property
    def is_flat(self) -> bool:
        return self.how in FLAT


def main_cut(cuts: Iterable[GraphCut]) -> GraphCut:
    """Return the cut to blame. A detach ranks before an argmax, which may be meant."""
    return min(cuts, key=lambda cut: (cut.is_discrete, cut.site[:2], cut.how))


Moments = tuple[float, float]  # the sum of some values, and of their squares


class Addition(NamedTuple):
    site: Site
    value: float
    cuts: frozenset[GraphCut]
    taken: dict[GraphCut, Moments]  # what had left torch since the last backward pass


@dataclass(eq=False)
class Term:
    """What one line adds to the loss."""

    site: Site
    step: int
    values: list[float] = field(default_factory=list)  # one for each backward pass
    taken: list[dict[GraphCut, Moments]] = field(default_factory=list)
    cuts: set[GraphCut] = field(default_factory=set)


class AddedTerms:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._terms: dict[tuple[str, int], Term] = {}
        self._taken: dict[GraphCut, Moments] = {}
        self._meant: set[GraphCut] = set()
        self._weighted = tensor_marks()

    def note_weighting(self, op: Op, result: object) -> None:
        """Notice that values without a gradient are given a weight, as in `0.01 * entropy`."""
        is_product = op.name.strip("_") in ("mul", "rmul")
        if is_product and isinstance(result, Tensor) and any(isinstance(a, float) for a in op.args):
            self._weighted[result] = True

    def note_values(self, cuts: frozenset[GraphCut], tensor: Tensor) -> None:
        """Note the sums of values that are about to become a Python number or an array."""
        if not has_plain_values(tensor) or tensor.numel() > _MAX_VALUES:
            return
        values = tensor.detach().cpu().real.double()
        total, squares = float(values.sum()), float(values.square().sum())
        for cut in cuts:
            before = self._taken.get(cut, (0.0, 0.0))
            self._taken[cut] = before[0] + total, before[1] + squares

    def addition(
        self,
        op: Op,
        attached: list[Tensor],
        others: list[Tensor | float],
        cuts: frozenset[GraphCut],
    ) -> Addition | None:
        """Return a record if the operation adds `others` to what may be a loss."""
        name = op.name.strip("_")
        if name not in _SUMS and name not in _DIFFERENCES:
            return None
        if name in _DIFFERENCES and not all(cut.is_of_training for cut in cuts):
            return None  # a baseline or a reference, from a model that ran under no_grad
        tensors = [value for value in (*attached, *others) if isinstance(value, Tensor)]
        if not ((cuts or self._taken) and all(map(has_plain_values, tensors))):
            return None
        # A loss may be one number for each sample. A plain difference of those is an advantage.
        is_per_sample = name == "add" or any(tensor in self._weighted for tensor in tensors)
        axes = max(sum(size > 1 for size in tensor.shape) for tensor in tensors)
        if axes > (1 if is_per_sample and cuts else 0) or any(t.is_complex() for t in tensors):
            return None
        value = sum(
            float(v.detach().float().mean() if isinstance(v, Tensor) else v) for v in others
        )
        return Addition(self._recorder.site(), value, cuts, self._taken.copy())

    def add(self, additions: list[Addition], meant: set[GraphCut]) -> None:
        """Note a backward pass's terms. `meant` has the cuts that serve its gradient otherwise."""
        self._meant |= meant
        by_line: dict[tuple[str, int], list[Addition]] = {}
        for addition in additions:
            by_line.setdefault(addition.site[:2], []).append(addition)
        for line, found in by_line.items():
            term = self._terms.setdefault(line, Term(found[0].site, self._recorder.step))
            if math.isfinite(value := sum(addition.value for addition in found)):
                term.values.append(value)
                term.taken.append(found[0].taken)  # the walk meets the last addition first
                term.cuts.update(*(addition.cuts for addition in found))
        self._taken = {}

    @property
    def detached(self) -> list[tuple[Term, GraphCut]]:
        """The terms that depend on trained weights, each with the cut that took its gradient."""
        recorder, found = self._recorder, []
        trained = recorder.parts.optimized or recorder.gradients.ever.keys()
        for term in self._terms.values():
            if len(set(term.values)) < 2:  # a constant, or a term whose weight is 0
                continue
            cuts = term.cuts or _cuts_behind_numbers(term)
            culprits = [cut for cut in cuts if not cut.leaves.isdisjoint(trained)]
            if culprits and self._meant.isdisjoint(cuts):
                found.append((term, main_cut(culprits)))
        return found


def _cuts_behind_numbers(term: Term) -> set[GraphCut]:
    steady = set(term.taken[0]).intersection(*term.taken)
    if on_its_line := {cut for cut in steady if cut.site[:2] == term.site[:2]}:
        return on_its_line
    return {
        cut
        for cut in steady
        for moment in zip(*(taken[cut] for taken in term.taken), strict=True)
        if _follows(term.values, moment)
    }


def _follows(values: list[float], source: tuple[float, ...]) -> bool:
    if min(len(set(values)), len(set(source))) < _MIN_STEPS or not math.isfinite(sum(source)):
        return False
    roots = [math.sqrt(abs(value)) for value in source]  # of a norm, or a root mean square
    forms = (form for form in (source, roots) if len(set(form)) > 1)
    return any(abs(statistics.correlation(values, form)) > _MIN_CORRELATION for form in forms)
