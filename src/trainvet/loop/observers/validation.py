"""The calls of a model that evaluate it."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from trainvet.loop.events import Backward, Forward, Op, Pass
from trainvet.loop.frames import Site, is_users_class
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.source.stages import is_named_validation
from trainvet.loop.tensors import tensors_in

_SCORES = ("argmax", "max", "topk", "eq", "__eq__")
_WITH_OWN_DROPOUT = (nn.RNNBase, nn.MultiheadAttention)


@dataclass(eq=False)
class ModelCalls:
    """The calls of one module from one line, between two updates."""

    module: nn.Module
    site: Site
    step: int
    passes: tuple[Pass, ...]  # whose batches it was given
    has_grad: bool
    is_in_train_mode: bool
    is_named_validation: bool  # it is in a function such as `evaluate`, or is given `X_test`
    count: int = 0
    has_loss: bool = False  # a loss without a gradient has followed it
    has_score: bool = False  # so has something like an accuracy
    # The layers that have acted as in training: dropped values, or updated running statistics.
    training_layers: dict[nn.Module, None] = field(default_factory=dict)


class Validation(Observer):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._calls: dict[object, ModelCalls] = {}
        self._last: ModelCalls | None = None
        self._differentiated: set[Site] = set()  # the calls that a backward pass has reached
        # The user's lines that act as in training whatever the mode, with their op and first step.
        self.ignoring_mode: dict[Site, tuple[str, int]] = {}

    def before_forward(self, forward: Forward) -> None:
        recorder, module = self.recorder, forward.module
        traced = recorder.current_batch.batches_in((forward.args, forward.kwargs))
        batches = traced or [batch for batch in recorder.batches if not batch.of.is_training]
        passes = tuple(batch.of for batch in batches)
        site, mode = recorder.site(), (forward.has_grad, module.training)
        if (key := (module, site, recorder.step, passes, mode)) not in self._calls:
            self._calls[key] = ModelCalls(
                module, site, recorder.step, passes, *mode, is_named_validation(site)
            )
        self._last = self._calls[key]
        self._last.count += 1

    def after_forward(self, forward: Forward, output: Any) -> None:
        call = self._last
        if call and call.is_named_validation and (site := call.site) not in self._differentiated:
            for node in filter(None, (tensor.grad_fn for tensor in tensors_in(output))):
                node.register_prehook(lambda _: self._differentiated.add(site))

    def after_module(self, module: nn.Module, output: Any) -> None:
        """Note an RNN or attention layer in train mode, whose dropout shows as no op of its own."""
        is_fused = isinstance(module, _WITH_OWN_DROPOUT)
        if self._last and is_fused and module.training and has_modes(module):
            self._last.training_layers[module] = None

    def after_op(self, op: Op, result: Any) -> None:
        if (call := self._last) is None:
            return
        if op.is_loss and isinstance(result, Tensor):
            call.has_loss |= not result.requires_grad
        elif op.name in _SCORES and self.recorder.forward is None:
            call.has_score = True
        elif self.recorder.forward and op.acts_as_in_training:
            self._note_training_op(call, op)

    def _note_training_op(self, call: ModelCalls, op: Op) -> None:
        *outer, layer = self.recorder.modules
        # A layer that is built in `forward` is always in train mode, and is nobody's child.
        is_unregistered = bool(outer) and not any(layer in m.modules() for m in reversed(outer))
        owner = outer[-1] if is_unregistered else layer
        if owner.training:
            call.training_layers[owner] = None
        elif is_users_class(type(owner)):  # a library's model may mean it, as Tacotron does
            site = self.recorder.site()._replace(module=owner)
            if not any(seen[:2] == site[:2] for seen in self.ignoring_mode):
                self.ignoring_mode[site] = op.name, call.step

    @staticmethod
    def layers_with_modes(module: nn.Module) -> list[nn.Module]:
        return list(filter(has_modes, module.modules()))

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        self._last = None

    @property
    def calls(self) -> list[ModelCalls]:
        return list(self._calls.values())

    @property
    def evaluations(self) -> list[ModelCalls]:
        """The calls that evaluate, and not those that training makes, as of a teacher."""
        return [call for call in self._calls.values() if self._is_evaluation(call)]

    def _is_evaluation(self, call: ModelCalls) -> bool:
        if call.passes:
            # An unscored pass over the training data in train mode renews BatchNorm's statistics.
            trained = [pass_.loader for pass_ in self.recorder.passes if pass_.is_training]
            is_renewal = call.is_in_train_mode and not (call.has_loss or call.has_score)
            is_renewal &= call.passes[0].loader in trained
            # The script may have crashed before its first backward pass.
            is_unfinished = call.is_in_train_mode and call.has_grad and not self.recorder.backwards
            is_over = all(pass_.is_evaluation for pass_ in call.passes)
            return is_over and not (is_renewal or is_unfinished)
        is_meant = not call.has_grad and (call.has_loss or not call.is_in_train_mode)
        is_meant |= call.is_named_validation and call.site not in self._differentiated
        return is_meant and self.recorder.is_updated(call.module)


def has_modes(layer: nn.Module) -> bool:
    if isinstance(layer, _WITH_OWN_DROPOUT):
        return layer.dropout > 0 and getattr(layer, "num_layers", 2) > 1
    if isinstance(layer, nn.modules.dropout._DropoutNd):
        return layer.p > 0
    return isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.track_running_stats
