"""What a model is fed, where it is trained without a DataLoader."""

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trainvet.loop.events import Backward, Forward, Op
from trainvet.loop.graph import node_of, nodes_behind
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import tensors_in
from trainvet.setups.wrappers import unwrap

_TAG = "trainvet.call"


class _Call(NamedTuple):
    number: int
    model: nn.Module
    inputs: dict[str, Any]
    has_grad: bool


class ModelInputs(Observer):
    """Keeps the inputs of the first call behind each loss, for up to `limit` backward passes.

    Other calls only try the model out, validate it or act in an environment.
    """

    def __init__(self, recorder: Recorder, limit: int) -> None:
        self._recorder, self._limit = recorder, limit
        self._kept: list[_Call] = []
        self._running: _Call | None = None
        self._latest: _Call | None = None  # since the last backward pass
        self._calls = 0

    @property
    def is_full(self) -> bool:
        return len(self._kept) >= self._limit

    @property
    def is_trained_on(self) -> bool:
        return bool(self._kept)

    @property
    def batches(self) -> list[dict[str, Any]]:
        """The kept inputs, or the latest if no call came to a backward pass, as after a crash."""
        return [call.inputs for call in self._shown]

    @property
    def model(self) -> nn.Module:
        return self._shown[0].model

    @property
    def _shown(self) -> list[_Call]:
        return self._kept or ([self._latest] if self._latest else [])

    def before_forward(self, forward: Forward) -> None:
        self._running = None
        is_worse = self._latest and self._latest.has_grad and not forward.has_grad
        if not (is_worse or self.is_full or self._recorder.batches):
            self._calls += 1
            call = _Call(self._calls, unwrap(forward.module), _inputs_of(forward), forward.has_grad)
            self._running = self._latest = call

    def after_forward(self, forward: Forward, output: Any) -> None:
        for tensor in tensors_in(output) if self._running else ():
            if node := node_of(tensor):
                node.metadata[_TAG] = self._running

    def before_op(self, op: Op) -> None:
        if self._latest and op.is_loss and self._recorder.forward is None:
            target = op.argument(1, "target")
            if isinstance(target, Tensor) and not target.requires_grad:
                call = _first_call_behind(tensors_in(op.argument(0, "input"))) or self._latest
                call.inputs.setdefault("target", _copied(target))

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        if self._latest and not backward.batches:
            call = _first_call_behind(roots) or self._latest
            # A GAN's other half has other inputs, and a graph that is retained comes again.
            last = self._kept[-1] if self._kept else None
            if call.inputs and (not last or (call.model is last.model and call is not last)):
                self._kept.append(call)
        self._latest = None


def _first_call_behind(tensors: Iterable[Tensor]) -> _Call | None:
    calls = (node.metadata.get(_TAG) for node in nodes_behind(map(node_of, tensors)))
    with_inputs = (call for call in calls if call and call.inputs)
    return min(with_inputs, key=lambda call: call.number, default=None)


def _inputs_of(forward: Forward) -> dict[str, Any]:
    """Return the arguments that hold tensors, by the names that `forward` gives them."""
    try:
        parameters = inspect.signature(unwrap(forward.module).forward).parameters.values()
        names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
    except ValueError:  # TorchScript's has no signature
        names = []
    names += [f"input {number}" for number in range(len(names), len(forward.args))]
    inputs = dict(zip(names, forward.args, strict=False)) | forward.kwargs
    return {name: _copied(value) for name, value in inputs.items() if list(tensors_in(value))}


def _copied(value: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), value)
