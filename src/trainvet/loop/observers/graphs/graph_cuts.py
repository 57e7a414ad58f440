"""Where the graph is cut, and whether the values that were cut from it reach a loss.

A tensor that was computed from trainable weights and has no gradient is marked with its cuts. The
marks follow it until it meets a tensor that has one. There they are left in the graph, for the
backward pass to find.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainvet.loop.events import Backward, Forward, Op
from trainvet.loop.frames import Site, innermost_users_frame
from trainvet.loop.graph import node_of, nodes_behind, operands_of, terms_of
from trainvet.loop.observer import Observer
from trainvet.loop.observers.graphs.added_terms import (
    FLAT,
    AddedTerms,
    Addition,
    GraphCut,
    main_cut,
)
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import tensor_marks, tensors_in

_VALUES = (Tensor, float, np.floating)
_TO_PYTHON = {"item", "tolist", "numpy", "__array__", "__float__", "__int__"}
# The script's line may call a method that makes the cut, and then shows only that one's name.
_CUT_INSIDE = {"detach": "state_dict", "no_grad": "sample"}
_TAKE_A_NUMBER = {"add", "sub", "rsub", "tensor", "as_tensor"}
_TAKE_A_TEMPLATE = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
# It stops at the first backward pass beyond either.
_MAX_STEPS = 50
_MAX_OPS = 300_000
_WALKS = 2  # how many backward passes' worth of a cut's calls are searched for parameters
_USED, _CUT_HERE, _SEARCHED = "trainvet: used", "trainvet: cut here", "trainvet: searched"


class _Mark(NamedTuple):
    cuts: frozenset[GraphCut]
    has_node: bool  # after round(), or requires_grad_() on a tensor that was cut


@dataclass
class _Inputs:
    """The inputs of the running operation, noted before it runs since it may work in place."""

    attached: list[Tensor] = field(default_factory=list)  # that pass a gradient on
    nodes: list[Any] = field(default_factory=list)
    cuts: frozenset[GraphCut] = frozenset()
    addition: Addition | None = None


class GraphCuts(Observer):
    codes = ("detached-loss", "no-gradient")

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.terms = AddedTerms(recorder)
        self.is_looking = True
        self.cut_of_loss: GraphCut | None = None  # that makes a backward pass raise
        self._cuts: dict[tuple[str, int, str, int], GraphCut] = {}
        self._marks = tensor_marks()
        self._numbers: dict[float, frozenset[GraphCut]] = {}  # that `item` has returned
        self._arrays: frozenset[GraphCut] = frozenset()  # whose values have gone on to NumPy
        self._inputs: _Inputs | None = None
        self._call = Site()  # of the model that is running without gradients
        self._ops = 0
        self._has_tags = False

    @property
    def cuts(self) -> list[GraphCut]:
        return list(self._cuts.values())

    def before_forward(self, forward: Forward) -> None:
        if not forward.has_grad:
            self._call = self.recorder.site()

    def before_op(self, op: Op) -> None:
        self._inputs = None
        if not self.is_looking:
            return
        self._ops += 1
        inputs, others = _Inputs(), []
        for value in _values_read_by(op):
            # What NumPy computes cannot be followed, but its numbers have a type of their own.
            is_from_arrays = isinstance(value, np.floating) and op.name.strip("_") in _TAKE_A_NUMBER
            inputs.cuts |= (cuts := self._arrays if is_from_arrays else self._cuts_in(value))
            if isinstance(value, Tensor) and value.requires_grad and not cuts:
                inputs.attached.append(value)
            else:
                others.append(value)
        if inputs.attached and others:
            inputs.addition = self.terms.addition(op, inputs.attached, others, inputs.cuts)
        if inputs.attached or inputs.cuts:
            inputs.nodes = [node for t in inputs.attached if (node := node_of(t))]
            self._inputs = inputs

    def after_op(self, op: Op, result: Any) -> None:
        inputs, self._inputs = self._inputs, None
        if inputs is None:
            return
        if op.name in _TO_PYTHON:
            self._leave_torch(op, inputs, result)
            return
        if inputs.cuts and not inputs.attached:
            self.terms.note_weighting(op, result)
        outputs = list(tensors_in(op.args[0] if op.name == "__setitem__" else result, 1))
        is_flat = op.name.rstrip("_") in FLAT
        passes_on = any(map(node_of, outputs)) and not is_flat
        for output in outputs:
            node = node_of(output)
            if isinstance(output, nn.Parameter):  # weights, such as an average of others
                continue
            if not inputs.attached:
                self._marks[output] = _Mark(inputs.cuts, node is not None)
            elif node and not (is_flat and torch.is_grad_enabled()):
                self._marks.pop(output, None)
                self._tag(node, inputs)
            elif not output.requires_grad and passes_on and output.is_floating_point():
                continue  # a constant that has come along, as in broadcast_tensors
            elif node or not any(output is t and t.requires_grad for t in inputs.attached):
                cut = self._cut(op, inputs, is_discrete=not output.is_floating_point())
                self._marks[output] = _Mark(inputs.cuts | {cut}, node is not None)

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        used = {cut for root in roots for cut in self._cuts_in(root)}
        if used and not any(root.requires_grad for root in roots):
            self.cut_of_loss = main_cut(used)
        additions, cancelled = [], set()
        if self._has_tags:
            terms = terms_of(roots)
            for node in nodes_behind(map(node_of, roots)):
                if node in terms and Addition in node.metadata:
                    additions.append(node.metadata[Addition])
                else:
                    used.update(node.metadata.get(_USED, ()))
            # As in `x - x.detach()`, or a straight-through estimator.
            cancelled = {cut for node in terms for cut in node.metadata.get(_CUT_HERE, ())}
        for cut in used.union(*(addition.cuts for addition in additions)):
            cut.reaches_loss = True
        self.terms.add(additions, meant=used | cancelled)
        self._marks, self._numbers, self._arrays = tensor_marks(), {}, frozenset()
        self.is_looking = backward.step < _MAX_STEPS and self._ops < _MAX_OPS
        self._has_tags &= self.is_looking

    def _cuts_in(self, value: Any) -> frozenset[GraphCut]:
        if not isinstance(value, Tensor):
            return self._numbers.get(value, frozenset())
        mark: _Mark | None = self._marks.get(value) if self._marks else None
        # An autograd.Function computes without gradients, and attaches its result afterwards.
        return mark.cuts if mark and (mark.has_node or not node_of(value)) else frozenset()

    def _tag(self, node: Any, inputs: _Inputs) -> None:
        if inputs.cuts:
            node.metadata[_USED] = inputs.cuts
        if inputs.addition:
            node.metadata[Addition] = inputs.addition
        self._has_tags |= bool(inputs.cuts or inputs.addition)

    def _leave_torch(self, op: Op, inputs: _Inputs, result: Any) -> None:
        cuts = inputs.cuts | {self._cut(op, inputs)} if inputs.attached else inputs.cuts
        tensor = op.args[0]
        if isinstance(result, float) and not result.is_integer():
            self._numbers[result] = cuts
        elif isinstance(result, np.ndarray):
            self._arrays |= cuts
        self.terms.note_values(cuts, tensor)
        for cut in cuts:
            cut.values_taken = max(cut.values_taken, tensor.numel())

    def _cut(self, op: Op, inputs: _Inputs, is_discrete: bool = False) -> GraphCut:
        """Return the record of this line's cut, with the parameters behind this call in it."""
        forward, turn = self.recorder.forward, len(self.recorder.backwards)
        is_recording = torch.is_grad_enabled() or op.name == "grad"
        site = self._call if forward and not forward.has_grad else self.recorder.site()
        how = op.name.strip("_") if is_recording else "no_grad"
        if (caller := _CUT_INSIDE.get(how)) and f".{caller}(" in site.source:
            how = caller
        # One line may read several losses, of which only one is added to another.
        frame = innermost_users_frame() if how in ("item", "float") else None
        key = (site.file, site.line, how, frame.f_lasti if frame else 0)
        if (cut := self._cuts.get(key)) is None:
            is_discrete &= is_recording
            cut = self._cuts[key] = GraphCut(how, site, self.recorder.step, is_discrete)
        cut.is_of_training |= is_recording or bool(inputs.nodes)
        if how != "grad":
            for node in inputs.nodes:
                is_sum = type(node).__name__.startswith(("SubBackward", "AddBackward"))
                for source in (node, *operands_of(node)) if is_sum else (node,):
                    source.metadata.setdefault(_CUT_HERE, set()).add(cut)
        if turn in cut.turns or len(cut.turns) < _WALKS:
            cut.turns.add(turn)
            bases = (t if t._base is None else t._base for t in inputs.attached)
            cut.leaves.update(id(base) for base in bases if node_of(base) is None)
            nodes = nodes_behind(inputs.nodes, lambda node: _operands_once(node, cut))
            cut.leaves.update(id(node.variable) for node in nodes if hasattr(node, "variable"))
        return cut


def _operands_once(node: Any, cut: GraphCut) -> list[Any]:
    """Return its operands only once for each cut, whose line may run often on a growing graph."""
    searched = node.metadata.setdefault(_SEARCHED, set())
    if cut in searched:
        return []
    searched.add(cut)
    return operands_of(node)


def _values_read_by(op: Op) -> list[Tensor | float]:
    """Return the tensors and floats in its arguments, but not one that gives only its shape."""
    arguments = [*op.args, *op.kwargs.values()]
    if op.name in _TAKE_A_TEMPLATE or op.name == "grad":
        del arguments[1:]
    elif op.name.endswith("_like") or op.name.startswith("new"):
        del arguments[:1]
    values: list[Any] = []
    for argument in arguments:
        items = argument[:1024] if isinstance(argument, list | tuple) else (argument,)
        values += [item for item in items if isinstance(item, _VALUES)]
    return values
