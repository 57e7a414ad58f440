"""Labels each NaN and Inf with its cause as it is computed, element by element.

Most bad values are harmless: a mask's -Inf, or a NaN that `where` drops. So the cause of a bad loss
or gradient is read from its own label. No activation is kept.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from trainvet.findings import Phase
from trainvet.loop.events import Op
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tracing.attribution import spoilt_by
from trainvet.loop.tracing.calls import CallSite
from trainvet.loop.tracing.cause import Cause
from trainvet.loop.tracing.evidence import own_cause
from trainvet.loop.tracing.labels import NONE, Labels, labels_in
from trainvet.loop.tracing.mode import OperatorMode
from trainvet.loop.tracing.operation import HUGE, Operation, bad_elements, floats_of, largest
from trainvet.loop.tracing.sources import Sources

_READS = ("item", "tolist", "numpy", "__array__", "__float__", "__format__", "__repr__")
_FROM_HUGE_INPUT = 1e9  # an operand this large comes from the batch's huge value, if it has one


class Tracer(OperatorMode, Observer):  # type: ignore[no-untyped-call]
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        recorder.add(self)
        self.reset()

    def reset(self) -> None:
        self._labels, self._sources = Labels(), Sources(self.recorder)
        self._last = NONE
        self._fresh_nans: list[Tensor] = []  # the labels of those in the latest result
        self._first_large: Cause | None = None  # of the finite gradients
        self._failed: set[CallSite] = set()  # forward calls that have made a bad value
        self._discarded: set[int] = set()  # labels that have missed the loss and reach backward
        self._made_in_backward = WeakSet[torch.UntypedStorage]()
        self._node: int | None = None
        self._saved: dict[int, Tensor] = {}  # what that node has read from the forward pass

    def mark_inputs(self, fields: Mapping[str, Tensor]) -> None:
        with self.recorder.hooks.paused():
            self._sources.add_fields(fields)

    def cause_of(self, tensors: Iterable[Tensor | None]) -> Cause | None:
        """Return the earliest cause of their bad values, and a routine one only for want of any.

        Finite values have a cause too, if they are so large that their norm may overflow.
        """
        with self.recorder.hooks.paused():
            floats = [values for values in map(floats_of, tensors) if values is not None]
            if label := self._earliest(floats):
                return self._reported(label)
            is_large = any(abs(largest(values)) >= HUGE for values in floats)
            return (self._sources.huge_input or self._first_large) if is_large else None

    def last_cause(self) -> Cause | None:
        """Return the cause of the bad value that the script has last tested, read or raised on."""
        if self._last == NONE:  # An operation such as `cholesky` raises after it has computed NaN.
            with self.recorder.hooks.paused():
                self._note_last(self._fresh_nans)
        return self._reported(self._last)

    def before_op(self, op: Op) -> None:
        values = floats_of(op.args[0]) if self.locator.is_on and op.name in _READS else None
        if values is None:
            return
        origin = self.recorder.origin(self.recorder.site(), "input", op.name)
        if label := self._earliest([values]):
            self._last, self._sources.escaped = label, self._labels.cause(label)
        elif cause := self._sources.note_use(values, origin):
            self._sources.escaped = cause

    def run(self, operation: Operation, call: CallSite) -> Any:
        operands = [v for v in map(floats_of, operation.arguments) if v is not None]
        if self._sources.has_unused_fields:
            for values in operands:
                self._sources.note_use(values, self.locator.origin(call))
        if operation.is_view:
            return operation.run()
        if call.phase == "backward" and not operation.is_allocation:
            self._note_saved(operands)
        operation.keep_operands()
        try:
            result = operation.run()
        except Exception:
            self._note_last(self._operand_labels(operation, call).values())
            raise
        outputs = [v for v in map(floats_of, operation.outputs) if v is not None]
        if call.phase == "backward":
            self._made_in_backward.update(values.untyped_storage() for values in outputs)
        if operation.is_allocation:
            return result
        bad = {n: b for n, b in enumerate(map(bad_elements, operation.outputs)) if b is not None}
        if outputs:
            self._fresh_nans = []
        if bad:
            self._label_outputs(operation, call, bad)
        elif not outputs:  # a test, such as isnan
            self._note_last(self._operand_labels(operation, call).values())
        elif call.phase == "backward" and self._first_large is None:
            self._first_large = self._large_cause(operation, call)
        return result

    def _earliest(self, tensors: Iterable[Any]) -> int:
        found: set[int] = set()
        for tensor in tensors:
            if (values := floats_of(tensor)) is not None and self._labels.may_have(values):
                found |= labels_in(self._labels.read(values, ~values.isfinite()))
        return min(found, key=self._rank, default=NONE)

    def _rank(self, label: int) -> tuple[bool, bool, int]:
        cause = self._labels.cause(label)
        return cause.kind == "mask", cause.is_routine, label

    def _reported(self, label: int) -> Cause | None:
        if label == NONE:
            return None
        cause = self._labels.cause(label)
        if label not in self._discarded:
            return cause
        phase: Phase = "input" if cause.kind == "input" else "backward"
        return replace(cause, origin=cause.origin._replace(phase=phase), is_discarded=True)

    def _note_last(self, labelled: Iterable[Tensor]) -> None:
        found = {label for labels in labelled for label in labels_in(labels)}
        causes = [label for label in found if self._labels.cause(label).kind != "mask"]
        self._last = min(causes, key=self._rank, default=self._last)

    def _note_saved(self, operands: list[Tensor]) -> None:
        node = torch._C._current_autograd_node()._sequence_nr()
        if node != self._node:
            self._node, self._saved = node, {}
        saved = (v for v in operands if v.untyped_storage() not in self._made_in_backward)
        self._saved |= {values.data_ptr(): values for values in saved}

    @property
    def _is_loss_finite(self) -> bool:
        backward = self.locator.backward
        return backward is not None and not backward.has_bad_loss

    def _operand_labels(self, operation: Operation, call: CallSite) -> dict[int, Tensor]:
        """Return the labels of each operand that has bad values, by its position."""
        found, sources, kernel = {}, self._sources, operation.kernel
        for position, operand in enumerate(operation.operands):
            if isinstance(operand, float) and not math.isfinite(operand):
                cause = sources.cause_of_number(operand, self.locator.origin(call), kernel)
                found[position] = torch.tensor(self._labels.add(cause))
            elif (bad := bad_elements(operand)) is not None:
                values, before = floats_of(operation.arguments[position]), floats_of(operand)
                assert values is not None and before is not None
                if values.shape != before.shape:  # `out=` has been resized
                    continue
                found[position] = labels = self._labels.read(values, bad)
                if (new := bad & (labels == NONE)).any():
                    origin = self.locator.origin(call)
                    cause = sources.cause_of_tensor(values, before[new], origin, kernel)
                    self._labels.write(values, labels.masked_fill_(new, self._labels.add(cause)))
        return found

    def _label_outputs(self, operation: Operation, call: CallSite, bad: dict[int, Tensor]) -> None:
        given = self._operand_labels(operation, call)
        masks, causes = self._masks_and_causes(operation, given)
        outputs = {n: torch.zeros_like(where, dtype=torch.int32) for n, where in bad.items()}
        results = {n: v for n, v in enumerate(map(floats_of, operation.outputs)) if v is not None}
        for group, spoilt in spoilt_by(operation, given, [masks, *([c] for c in causes)], bad):
            for n, where in spoilt.items():
                if group and group is not masks:
                    outputs[n].masked_fill_(where, group[0])
                    if call.phase == "backward" and self._is_loss_finite:
                        self._note_discarded(group[0])
                    continue
                values = results[n]
                if group and all(labels.numel() <= values.numel() for labels in given.values()):
                    outputs[n].masked_fill_(where & values.isinf(), group[0])  # still a mask
                    where = where & values.isnan()
                # Of log's -Inf and NaN, the script may drop one and keep the other.
                for part in filter(Tensor.any, (where & values.isinf(), where & values.isnan())):
                    cause = self._new_cause(operation, call, n, part, group)
                    outputs[n].masked_fill_(part, self._labels.add(cause))
        for n, labels in outputs.items():
            self._labels.write(results[n], labels)
            self._fresh_nans.append(labels[results[n].isnan()])

    def _large_cause(self, operation: Operation, call: CallSite) -> Cause | None:
        values = floats_of(operation.outputs[0])
        if values is None or abs(value := largest(values)) < HUGE:
            return None
        return Cause(origin=self.locator.origin(call), kind="large", value=value)

    def _note_discarded(self, label: int) -> None:
        if self._labels.cause(label).origin.phase != "backward":
            self._discarded.add(label)

    def _masks_and_causes(
        self, operation: Operation, given: dict[int, Tensor]
    ) -> tuple[list[int], list[int]]:
        present = {label for labels in given.values() for label in labels_in(labels)}
        masks = {label for label in present if self._labels.cause(label).kind == "mask"}
        if operation.kernel.endswith("softmax") and 0 in given:
            # It takes -Inf for a mask, unless that is an accident such as a division by 0.
            others = labels_in(given[0][~operation.operands[0].isneginf()])
            masks = {n for n in present - others if not _is_accident(self._labels.cause(n))}
        return sorted(masks), sorted(present - masks, key=self._rank)

    def _new_cause(
        self, operation: Operation, call: CallSite, output: int, where: Tensor, masks: list[int]
    ) -> Cause:
        is_backward, origin = call.phase == "backward", self.locator.origin(call)
        saved = list(self._saved.values()) if is_backward and not call.is_hook else []
        cause = own_cause(operation, output, where, origin, saved)
        cause = replace(cause, is_in_hook=call.is_hook)
        operands = [v for v in map(floats_of, operation.operands) if v is not None]
        if masks:
            # A plain mask is not named: it may well be the harmless one of several.
            made = (m for m in map(self._labels.cause, masks) if m.operands and m.kind != "masked")
            return _masked(cause, next(made, None))
        if _is_log_of_a_mask(operation):
            return replace(cause, kind="mask")
        huge = self._sources.huge_input
        if huge and any(abs(largest(values)) >= _FROM_HUGE_INPUT for values in operands):
            return replace(huge, related=origin)
        if not is_backward:
            self._failed.add(call)
            return cause
        scale = self.locator.backward.scale if self.locator.backward else 1
        is_scaled = any(values.untyped_storage() in self._made_in_backward for values in operands)
        fits = cause.exact is not None and abs(cause.exact) <= (cause.limit or 0) * scale
        return replace(
            cause,
            is_routine=scale > 1 and is_scaled and fits,
            is_discarded=self._is_loss_finite and call._replace(phase="forward") in self._failed,
        )


def _is_accident(cause: Cause) -> bool:
    return cause.kind == "undefined" and cause.kernel != "log"


def _masked(cause: Cause, maker: Cause | None) -> Cause:
    """Return the cause for an operator that fails on a mask, which `maker` may have computed."""
    picks_class = cause.kernel.startswith("nll_loss")
    if maker and maker.kernel == "log" and math.isinf(cause.value) and not picks_class:
        # Its -Inf goes straight into a sum, so it was the log of 0/1 targets and not of a mask.
        return replace(maker, kind="undefined")
    # Where the operator is not elementwise, its finite operands explain nothing.
    operands = cause.operands if cause.is_elementwise else ()
    return replace(cause, kind="masked", operands=operands, related=maker.origin if maker else None)


def _is_log_of_a_mask(operation: Operation) -> bool:
    given = operation.operands[0] if operation.kernel == "log" else None
    if given is None or operation.arguments[0].requires_grad:
        return False
    return bool(((given == 0) | (given == 1)).all() and given.any())
