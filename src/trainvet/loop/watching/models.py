"""The script's models and optimizers, held weakly.

A script may build a new model for each fold, and the old one must then be freed.
"""

import math
from collections.abc import Iterable
from itertools import chain
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from trainvet.loop.frames import users_frames, variables_of
from trainvet.loop.graph import leaves_behind
from trainvet.loop.recording.names import Names
from trainvet.loop.recording.parts import Parts
from trainvet.loop.tensors import is_finite, local_values, norms
from trainvet.loop.watching.watched_model import Model, Slot
from trainvet.loop.weak import WeakById
from trainvet.setups.groups import parameters_of

_SETTLING_UPDATES = 3
_MAX_DELETED = 8  # models, whose buffers are still restored
_MAX_TINY = 1 << 18  # values, of a model whose gradients are read as one copy


def _is_mask(tensor: Tensor) -> bool:
    """Whether -Inf is its only value that is not finite."""
    values = local_values(tensor)
    return values.is_floating_point() and bool((values.isneginf() | values.isfinite()).all())


def _measurable(parameters: Iterable[Tensor]) -> list[Tensor]:
    floats = (p for p in parameters if p.is_floating_point() or p.is_complex())
    return [p for p in floats if not (p.is_meta or nn.parameter.is_lazy(p))]


class Models:
    def __init__(self) -> None:
        self._models = WeakById[Model]()
        self._optimizers = WeakById[int]()  # each with its number
        self._optimizer_count = 0
        self.final_frames: list[FrameType] | None = None  # of a script that has ended
        self._owners = WeakById[bool]()  # modules that call a model from another method
        self.in_step: list[Model] = []  # whose buffers have been copied since the last update
        self._settled_updates = 0  # since a model or optimizer was last new
        self._never_finite = WeakById[bool]()  # such as a bias that masks a class with -Inf
        self.has_float16 = self.is_tiny = False  # as of the last survey

    def of(self, module: nn.Module) -> Model | None:
        """Return its record, or None if it holds no values, as a loss or a model on meta."""
        model = self._models.get(module)
        if model is None or model.is_outdated(module):
            if all(tensor.is_meta for tensor in chain(module.parameters(), module.buffers())):
                return None
            model = self._models[module] = Model(module)
            self._release_deleted()
        return model

    def _release_deleted(self) -> None:
        """Let go of deleted models, of which meta-learning makes many between two updates.

        The buffers of the latest are kept, since `model[:3]` is deleted while its layers live on.
        """
        deleted = [model for model in self.in_step if model.module() is None]
        for model in deleted:
            model.parameters = []
        self.in_step = [model for model in self.in_step if model not in deleted[:-_MAX_DELETED]]

    def before_training_call(self, model: Model, has_grad: bool) -> None:
        if has_grad and not model.is_trained and model.parameters:
            model.is_trained = True
            # Such as a LightningModule, whose `training_step` has returned by the time of a fault.
            for owner in (variables_of(frame).get("self") for frame in users_frames()):
                if issubclass(type(owner), nn.Module):
                    self._owners[owner] = True
            self._note_new([p for p in model.parameters if p.requires_grad])
        if model not in self.in_step:
            model.copy_buffers()
            self.in_step.append(model)

    def number_of(self, optimizer: Any) -> int:
        if (number := self._optimizers.get(optimizer)) is None:
            number = self._optimizers[optimizer] = self._optimizer_count
            self._note_new(parameters_of(optimizer))
            self._optimizer_count += 1
        return number

    def _note_new(self, parameters: list[Tensor]) -> None:
        self._settled_updates, parameters = 0, _measurable(parameters)
        for parameter, size in zip(parameters, norms(parameters), strict=True):
            if not math.isfinite(size):
                self._never_finite[parameter] = True

    def weights_among(self, parameters: list[Tensor]) -> list[Tensor]:
        """Return those that should be finite."""
        return [p for p in _measurable(parameters) if not self._never_finite.get(p)]

    def without_meant_weights(self, weights: list[Tensor]) -> list[Tensor]:
        """Leave out those in which the script has masked values with -Inf, and stop reading them.

        In float16, an update may have overflowed to -Inf.
        """
        for weight in weights:
            if weight.dtype != torch.float16 and _is_mask(weight):
                self._never_finite[weight] = True
        return self.weights_among(weights)

    def survey(self, parameters: list[Tensor]) -> None:
        """Note how their gradients and values are to be read, which seldom changes."""
        kinds = {(type(p), p.dtype, p.is_cpu) for p in parameters}
        self.has_float16 = any(dtype == torch.float16 for _, dtype, _ in kinds)
        is_plain = kinds == {(nn.Parameter, torch.float32, True)}
        self.is_tiny = is_plain and sum(map(Tensor.numel, parameters)) <= _MAX_TINY
        for model in self._models.values():
            model.may_have_changed = True

    def note_update(self) -> None:
        self._settled_updates += 1

    @property
    def is_settled(self) -> bool:
        """Whether the optimizers are known to hold all that is trained."""
        return bool(self._optimizers) and self._settled_updates > _SETTLING_UPDATES

    def parameters_for(self, losses: list[Tensor]) -> list[Tensor]:
        """Return the parameters that a backward pass from here may give a gradient."""
        if self.is_settled:
            return self.optimized
        leaves = [] if self.is_sharded else leaves_behind(losses)  # FSDP frees those
        weights: list[Tensor] = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]
        weights = weights or ([] if self.called else leaves)
        return list({id(p): p for p in (*self.optimized, *self.called, *weights)}.values())

    @property
    def optimizers(self) -> list[Any]:
        return self._optimizers.keys()

    @property
    def optimized(self) -> list[Tensor]:
        return [p for optimizer in self.optimizers for p in parameters_of(optimizer)]

    @property
    def called(self) -> list[Tensor]:
        """The parameters of the models that are trained."""
        models = (model for model in self._models.values() if model.is_trained)
        return [p for model in models for p in model.parameters if p.requires_grad]

    @property
    def trained_in_step(self) -> list[Model]:
        models = (model for model in self.in_step if model.is_trained)
        return [model for model in models if any(p.requires_grad for p in model.parameters)]

    @property
    def is_sharded(self) -> bool:
        return any(model.is_sharded and model.is_trained for model in self._models.values())

    @property
    def is_wrapped(self) -> bool:
        """Whether the backward pass itself averages the gradients over the ranks."""
        return self.is_sharded or any(model.replicated for model in self._models.values())

    def have_equal_gradients(self, parameters: list[Tensor]) -> bool:
        """Whether all ranks are sure to be at this step, and to have these very gradients."""
        synced = [model.replicated for model in self._models.values() if model.has_synced_all_ranks]
        trained = (id(p) for p in parameters if p.requires_grad)
        return bool(synced) and set().union(*synced).issuperset(trained)

    @property
    def finite_buffers(self) -> list[Slot]:
        return [slot for model in self.in_step for slot in model.finite if slot.tensor is not None]

    def without_meant_buffers(self, slots: list[Slot]) -> list[Slot]:
        """Leave out those that are not finite on purpose, and stop reading them.

        These are masks, and buffers that had no finite values before the step either. A
        quantization observer's minimum is empty or Inf when it is new, and after a reset.
        """
        earlier = {id(slot): copy for slot, copy in self.earlier_buffers()}

        def is_meant(slot: Slot) -> bool:
            copy = earlier.get(id(slot))
            was_finite = copy is None or (copy.numel() > 0 and is_finite(copy))
            return not slot.is_statistic and (_is_mask(slot.tensor) or not was_finite)

        spoilt = [slot for slot in slots if not is_meant(slot)]
        self.stop_checking([slot for slot in slots if id(slot) not in map(id, spoilt)])
        return spoilt

    def stop_checking(self, slots: list[Slot]) -> None:
        spoilt = set(map(id, slots))
        for model in self.in_step:
            model.finite = [slot for slot in model.finite if id(slot) not in spoilt]

    def earlier_buffers(self) -> list[tuple[Slot, Tensor]]:
        """Return each buffer with its copy. Where models share a layer, the earliest is last."""
        return [entry for model in reversed(self.in_step) for entry in model.earlier_buffers()]

    def restore_buffers(self) -> None:
        for slot, earlier in self.earlier_buffers():
            if slot.tensor is not None and slot.tensor.shape == earlier.shape:
                slot.tensor.data.copy_(earlier)  # by `data`, since a graph may have saved it
            else:
                slot.buffers[slot.name] = earlier.clone()

    def parts(self) -> Parts:
        """Return the script's parts with their names. It searches the heap, so it is slow."""
        parts = Parts(Names(self.final_frames))
        for module, model in self._models.items():
            if model.parameters:
                parts.add_call(module)
        for owner, _ in self._owners.items():
            parts.add_call(owner)
        for optimizer in self.optimizers:
            parts.add_step(optimizer)
        return parts
