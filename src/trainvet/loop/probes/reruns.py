"""Run a call and changed copies of it, and tell which values each change reaches."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainvet.loop.events import Op
from trainvet.loop.frames import Site, site_of, stack, users_frames
from trainvet.loop.probes.calls import Call, ProbeError, is_in_transform, named_tensors
from trainvet.loop.probes.isolation import isolated
from trainvet.loop.probes.rerun_controls import RerunControls
from trainvet.loop.tensors import sample_of, tensor_marks, tensors_in
from trainvet.user_code.tracebacks import Failure

# Of a tensor's usual magnitude. Equal shapes give equal bits, even in 16-bit floats, so this only
# has to exceed the rounding of FFTs and of experts whose number of rows has changed.
_TOLERANCE = 1e-4
_MAX_TRACED = 500_000_000  # values, of which a copy is kept
_PLUMBING = ("torch_function", "torch_function__")  # how the names of its functions end


@dataclass(eq=False)
class Operation:
    """A call of a torch function. Its inputs leave out weights."""

    name: str
    site: Site
    inputs: list["Value"]


@dataclass(eq=False)
class Value:
    """A tensor that the model was given or has computed.

    Attributes:
        changes: For each changed call, the elements that differ.
        is_ragged: Whether in some call it has another shape or does not exist, as the rows of one
            expert may. `changes` is then incomplete.
        order: Its place in time.
        position: Which of its operation's results it is.
    """

    shape: torch.Size
    operation: Operation | None = None
    order: int = 0
    position: int = 0
    changes: list[Tensor] = field(default_factory=list)
    is_ragged: bool = False

    @property
    def is_changed(self) -> bool:
        return self.is_ragged or any(change.any() for change in self.changes)

    @property
    def changed_inputs(self) -> list["Value"]:
        return [v for v in self.operation.inputs if v.is_changed] if self.operation else []

    def ancestry(self, is_affected: Callable[["Value"], bool]) -> list["Value"]:
        """Return itself and the affected values that lead to it, the earliest first.

        The search ends at unaffected values, since what was masked or undone did no harm.
        """
        affected, seen, pending = [], {self}, [self]
        while pending:
            affected.append(value := pending.pop())
            inputs = set(value.changed_inputs) - seen
            seen |= inputs
            pending += filter(is_affected, inputs)
        return sorted(affected, key=lambda value: value.order)


def compare(
    call: Call, changed: Sequence[Call], *, freeze_norms: bool, trace: bool = False
) -> list[Value]:
    """Return the call's floating-point outputs, and then the predictions of any loss within it.

    Args:
        freeze_norms: Give batch normalisation the statistics of `call` in the changed calls.
        trace: Also compare the result of every operation, which takes longer.
    """
    controls = RerunControls(freeze_norms)
    first = _Run(call, controls, trace, None)
    outputs = first.run()
    for number, other in enumerate(changed, 1):
        _Run(other, controls, trace, first).run()
        for value, _ in first.results.values():
            value.is_ragged |= len(value.changes) < number
    return outputs


def require_repeatable(call: Call) -> None:
    if any(output.is_changed for output in compare(call, [call], freeze_norms=False)):
        raise ProbeError("the model gives other outputs for the same input and random state")


class _Run(TorchFunctionMode):
    """Makes one call. The first run keeps its tensors, and later ones compare theirs with those."""

    def __init__(
        self, call: Call, controls: RerunControls, trace: bool, first: "_Run | None"
    ) -> None:
        self.call, self.controls, self.trace, self.first = call, controls, trace, first
        self.results: dict[object, tuple[Value, Tensor]] = {}
        self.values = tensor_marks()
        self.visits: Counter[object] = Counter()
        self.size = 0
        self.predictions: list[Tensor] = []
        self.originals: dict[int, Any] = {}

    def run(self) -> list[Value]:
        try:
            with isolated(self.call) as (module, args, kwargs, self.originals):
                self.controls.prepare(module)
                if self.trace:
                    self._record("input", [t for _, t in named_tensors((args, kwargs))])
                with self:
                    returned = module(*args, **kwargs)
                tensors = [t for _, t in named_tensors(returned) if t.is_floating_point()]
                tensors += self.predictions
                traced = [self.values.get(tensor) for tensor in tensors]
                outputs = self._record("output", tensors)
                return [known or new for known, new in zip(traced, outputs, strict=False)]
        except ProbeError:
            raise
        except Exception as error:
            raise ProbeError(f"running the model again raised {Failure.of(error).text}") from error

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        result = self.controls.call(func, args, kwargs)
        if Op(name, func, args, kwargs).is_loss:
            self.predictions += islice(tensors_in((args, kwargs)), 1)
        if self.trace and is_in_transform():
            raise ProbeError("a changed input reaches other outputs, but vmap cannot be traced")
        made = args[0] if name == "setitem" else result
        if self.trace and (tensors := [tensor for _, tensor in named_tensors(made)]):
            frames = takewhile(lambda frame: frame.f_code is not _Run.run.__code__, stack())
            inner = [f for f in frames if not f.f_code.co_name.endswith(_PLUMBING)]
            operation = self._operation(name, inner, (args, kwargs))
            path = tuple((frame.f_code, frame.f_lasti) for frame in inner)
            self._record((name, operation.site.module, path), tensors, operation)
        return result

    def _operation(self, name: str, frames: list[FrameType], arguments: object) -> Operation:
        owners = (self.originals.get(id(frame.f_locals.get("self"))) for frame in frames)
        layer = next((owner for owner in owners if isinstance(owner, nn.Module)), self.call.module)
        site = self.call.site
        if frame := next(users_frames(frames), None):
            site = site_of(frame)
        inputs = filter(None, map(self.values.get, tensors_in(arguments)))
        return Operation(name, site._replace(module=layer), list(inputs))

    def _record(
        self, site: object, tensors: list[Tensor], operation: Operation | None = None
    ) -> list[Value]:
        """Keep or compare the tensors. Runs are paired by layer and stack, as one may skip some."""
        self.visits[site] += 1
        self.size += sum(map(Tensor.numel, tensors))
        if self.trace and self.size > _MAX_TRACED:
            raise ProbeError(
                "a changed input reaches other outputs, but there is too much to trace"
            )
        values = []
        for position, tensor in enumerate(tensors):
            key = (site, self.visits[site], position)
            if self.first is None:
                value = Value(tensor.shape, operation, len(self.results), position)
                self.values[tensor] = value
                self.results[key] = value, tensor.clone()
                values.append(value)
            elif (kept := self.first.results.get(key)) and kept[0].shape == tensor.shape:
                kept[0].changes.append(_differences(kept[1], tensor))
        return values


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    if name == "__get__":  # a property, such as `T`
        name = getattr(function.__self__, "__name__", name)
    return name.strip("_")


def _differences(old: Tensor, new: Tensor) -> Tensor:
    if not (old.is_floating_point() or old.is_complex()):
        return old != new
    sample = sample_of(old).abs().float()
    sample = sample[(sample > 0) & (sample < 1e4)]  # larger values are a mask's
    scale = sample.mean().item() if len(sample) else 0
    return (old - new).abs() > _TOLERANCE * scale  # which is False for NaN, and for Inf - Inf
