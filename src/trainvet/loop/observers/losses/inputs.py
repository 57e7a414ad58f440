"""What each loss function is given.

The result of a softmax or sigmoid is marked, and the mark follows it through the operations that
keep its meaning. The marks say where a value comes from; the values say whether it is wrong.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from trainvet.loop.events import Backward, Op
from trainvet.loop.frames import Site, is_users_class
from trainvet.loop.graph import node_of, nodes_behind, operands_of, terms_of
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import has_plain_values, tensor_marks

Line = tuple[str, int]
Kind = Literal[
    "probabilities", "logits", "twice", "axis", "single class", "no classes", "swapped", "target"
]

_TAKE_LOGITS = {"cross_entropy", "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss"}
_TAKE_LOGS = {"nll_loss", "kl_div", "ctc_loss"}
_LOSSES = {*_TAKE_LOGITS, *_TAKE_LOGS, "binary_cross_entropy"}
_HAVE_CLASSES = {"cross_entropy", "nll_loss"}  # on axis 1
_ACTIVATIONS = {"softmax", "log_softmax", "sigmoid"}
_KEEP_VALUES = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "swapaxes", "movedim", "t", "T", "mT", "contiguous", "clone"),
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "detach"),
}
_KEEP_MEANING = {
    *("getitem", "narrow", "select", "index_select", "masked_select", "cat", "stack", "mean"),
    *("clamp", "clip", "clamp_min", "dropout", "interpolate"),
}
_CALLS_PER_LINE = 20
_LAST_STEP = 50
_TOLERANCE = 0.03
_SUM_TOLERANCE = 0.08  # log-probabilities in bfloat16 are coarse


class Activation(NamedTuple):
    name: str
    site: Site
    is_log: bool
    inner: "Activation | None"  # the one whose probabilities it was given
    is_whole: bool = True  # no value has been changed or left out since

    @property
    def source(self) -> object:
        """What identifies it: its line or, within a library's module, its layer."""
        module = self.site.module
        return self.site[:2] if module is None or is_users_class(type(module)) else module


@dataclass(eq=False)
class WrongInput:
    fault: Kind
    loss: str
    site: Site
    step: int
    is_trained_on: bool
    activation: Activation | None
    shape: tuple[int, ...] = ()
    low: float = 0.0
    high: float = 1.0


class LossInputs(Observer):
    codes = ("loss-input",)

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._found: dict[Line, WrongInput] = {}
        self._by_hand: dict[Line, WrongInput] = {}
        self._marks = tensor_marks()
        self._calls = Counter[tuple[Line, str, bool]]()
        self._with_classes: set[Line] = set()  # their number may vary, as that of candidates
        self._has_suspects = False

    @property
    def wrong_inputs(self) -> list[WrongInput]:
        """Those in training first, and of those, the calls of loss functions."""
        found = [
            wrong
            for line, wrong in (*self._found.items(), *self._by_hand.items())
            if not (wrong.fault == "single class" and line in self._with_classes)
        ]
        return sorted(found, key=lambda wrong: not wrong.is_trained_on)

    def blames(self, site: Site, op: str) -> bool:
        """Whether this call is an activation whose result a loss should not have been given."""
        blamed = (wrong.activation for wrong in self.wrong_inputs)
        return any(each and (each.name, each.site[:2]) == (op, site[:2]) for each in blamed)

    def after_op(self, op: Op, result: Any) -> None:
        name = op.name.strip("_")
        if name == "setitem":
            self._marks.pop(op.args[0], None)
        if not isinstance(result, Tensor) or self.recorder.step > _LAST_STEP:
            return
        if name in _LOSSES:
            self._judge(op, result)
        elif name in _ACTIVATIONS or self._marks:
            before = self._activation_of(op.argument(0, "input"))
            if name in ("log_softmax", "logsumexp") and before and result.requires_grad:
                self._judge_by_hand(name, before)
            if activation := self._activation_after(op, before):
                self._marks[result] = activation
            elif op.name.endswith("_"):
                self._marks.pop(result, None)

    def _activation_of(self, given: Any) -> Activation | None:
        parts = given if isinstance(given, list | tuple) else [given]
        marks = [self._marks.get(part) if isinstance(part, Tensor) else None for part in parts]
        return marks[0] if marks and all(marks) else None

    def _activation_after(self, op: Op, before: Activation | None) -> Activation | None:
        name = op.name.strip("_")
        if name in _ACTIVATIONS:
            inner = before if before and not before.is_log else None
            return Activation(name, self.recorder.site(), name == "log_softmax", inner)
        if before is None or name in _KEEP_VALUES:
            return before
        if name == "log":
            return before._replace(is_log=True)
        is_eps = name == "add" and isinstance(eps := op.argument(1, "other"), float) and eps < 1e-3
        return before._replace(is_whole=False) if is_eps or name in _KEEP_MEANING else None

    def _judge_by_hand(self, name: str, given: Activation) -> None:
        """Note a softmax that goes into a hand-written cross-entropy or Categorical(logits=...)."""
        if given.name == "softmax" and not given.is_log:
            site = self.recorder.site()
            found = WrongInput("twice", name, site, self.recorder.step, True, given)
            self._by_hand.setdefault(site[:2], found)

    def _judge(self, op: Op, result: Tensor) -> None:
        given = op.argument(0, "input", op.kwargs.get("log_probs"))
        target = op.argument(1, "target", op.kwargs.get("targets"))
        site, has_grad = self.recorder.site(), result.requires_grad
        line = site[:2]  # without the module, since a criterion may be built anew at each step
        self._calls[line, op.name, has_grad] += 1
        known = self._found.get(line)
        if op.name in _HAVE_CLASSES and has_plain_values(given) and given.shape[1:2] > (1,):
            self._with_classes.add(line)
        if (
            self._calls[line, op.name, has_grad] > _CALLS_PER_LINE
            or (known and known.is_trained_on >= has_grad)
            or not (has_plain_values(given) and has_plain_values(target) and given.numel() > 1)
        ):
            return
        activation = self._marks.get(given)
        if (fault := _fault_of(op, given, target, activation)) is None:
            return
        if fault == "twice" and activation:
            activation = activation.inner
        low, high = map(float, (target if fault == "target" else given).detach().aminmax())
        step, shape = self.recorder.step, tuple(given.shape)
        found = WrongInput(fault, op.name, site, step, has_grad, activation, shape, low, high)
        if op.name != "nll_loss" or fault not in ("logits", "probabilities"):
            self._found[line] = found
        elif node := node_of(result):  # it may only serve as a gather, which the graph will show
            node.metadata[WrongInput], self._has_suspects = found, True
            if source := node_of(given):
                source.metadata[found] = True
        elif not (result.ndim or self._calls[line, op.name, True]):
            self._found[line] = found

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        """Confirm an nll_loss that is a term of the loss, and whose input nothing else uses."""
        if not self._has_suspects:
            return
        self._has_suspects = False
        suspects = [found for node in terms_of(roots) if (found := node.metadata.get(WrongInput))]
        used = [o for node in nodes_behind(map(node_of, roots)) for o in operands_of(node)]
        for found in suspects:
            if sum(found in node.metadata for node in used) <= 1:
                self._found[found.site[:2]] = found


def _fault_of(op: Op, given: Tensor, target: Tensor, activation: Activation | None) -> Kind | None:
    if target.requires_grad and not given.requires_grad:
        return "swapped" if bool(((given == 0) | (given == 1)).all()) else None
    values, target = given.detach().float(), target.detach()
    low, high = map(float, values.aminmax())
    if math.isnan(high):
        return None
    is_in_unit_range = low >= 0 and high <= 1 + _TOLERANCE
    axis = 1 if values.ndim > 1 and op.name != "ctc_loss" else values.ndim - 1
    if op.name in _HAVE_CLASSES and values.shape[axis] == 1:
        return "single class"
    # One sample may be given without a batch axis, and then its targets are probabilities.
    is_one_row = op.name == "cross_entropy" and values.ndim == target.ndim == 1
    if is_one_row and not _sums_to_1(target, 0):
        return "no classes"
    if activation and not activation.is_log and op.name != "binary_cross_entropy":
        return "probabilities" if low >= 0 else None
    is_over_classes = op.name in ("cross_entropy", *_TAKE_LOGS)
    if is_over_classes and is_in_unit_range and _sums_to_1(values, axis, 1e-3):
        return "probabilities"
    if op.name in _TAKE_LOGS and high > _TOLERANCE:
        return "logits"
    if op.name == "kl_div":
        is_log = op.kwargs.get("log_target", False)
        if float(target.max() if is_log else -target.min()) > _TOLERANCE:
            return "target"
    if not activation:
        return None
    if activation.inner and (op.name != "kl_div" or activation.inner.name == "softmax"):
        return "twice"
    if activation.name == "sigmoid":
        return None
    if op.name == "binary_cross_entropy" and low == 1:
        return "single class"
    probabilities = values.exp() if activation.is_log else values
    return "axis" if _has_wrong_axis(op, probabilities, target, axis, activation) else None


def _has_wrong_axis(
    op: Op, probabilities: Tensor, target: Tensor, axis: int, activation: Activation
) -> bool:
    axes = _normalized_axes(probabilities)
    if op.name in ("kl_div", "binary_cross_entropy"):  # which have no class axis of their own
        if target.shape != probabilities.shape:
            return False
        wanted = _normalized_axes(target.exp() if op.kwargs.get("log_target") else target)
        is_over_samples = op.name == "binary_cross_entropy" and axes == {0}
        return bool(axes and (wanted or is_over_samples)) and not axes & wanted
    if op.name not in ("cross_entropy", "nll_loss", "ctc_loss") or axis in axes:
        return False
    # A contrastive loss normalizes its square matrix along either axis.
    is_square = probabilities.ndim == 2 and len(set(probabilities.shape)) == 1
    if is_square and target.tolist() == list(range(len(target))):
        return False
    # Once it is flattened, no axis sums to 1. Nor does one of a slice of the classes.
    return bool(axes) or (activation.is_whole and op.name != "cross_entropy")


def _normalized_axes(values: Tensor) -> set[int]:
    return {axis for axis in range(values.ndim) if _sums_to_1(values, axis)}


def _sums_to_1(values: Tensor, axis: int, tolerance: float = _SUM_TOLERANCE) -> bool:
    sums = values.sum(axis, dtype=torch.float32)
    return values.shape[axis] > 1 and float((sums - 1).abs().max()) < tolerance
