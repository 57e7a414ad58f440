"""Models that train in eval mode, or validate in train mode.

The fault is a mode that is left over from the phase before. One that the script has set for this
very phase, as for frozen BatchNorm or MC dropout, may be meant, and gets a note at most.
"""

import ast
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainvet.loop.frames import Site, is_users_class, site_here
from trainvet.loop.observers.validation import has_modes
from trainvet.loop.source.stages import is_named_validation, names_held_out_data
from trainvet.loop.source.syntax import loops_around
from trainvet.loop.watching.late.facts import TrainedInEvalMode, ValidatedInTrainMode
from trainvet.loop.watching.late.run import Run
from trainvet.loop.watching.readings import Reading
from trainvet.loop.weak import WeakById
from trainvet.setups.groups import parameters_of
from trainvet.setups.wrappers import unwrap

_MIN_UPDATES = 2  # in eval mode, in a row


class _Model:
    """A module that the script calls. It is held weakly, so that the script can free it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.parameters = frozenset(map(id, module.parameters()))
        self.is_layer = has_modes(module)  # A LightningModule may call its layers one by one.
        self.layer_refs = [weakref.ref(m) for m in module.modules() if has_modes(m) or _drops(m)]
        self.last_train_step: int | None = None  # with a call in train mode, with gradients
        self.is_mode_fresh = False  # `train` or `eval` was called after its last validation or step
        self.was_validated = False  # since `last_train_step`
        self.eval_steps: list[int] = []  # its first updates since then
        self.site = Site()  # of its call in the last of these
        self.told: TrainedInEvalMode | None = None
        self._trainable = 0  # parameters, when it first trained in train mode

    @property
    def layers(self) -> list[nn.Module]:
        """Those that act differently in the two modes."""
        return [layer for ref in self.layer_refs if (layer := ref()) is not None]

    @property
    def is_left_in_eval_mode(self) -> bool:
        """Whether a validation has left it so, and the script has not frozen a part since."""
        if self.last_train_step is None or self.is_mode_fresh:
            return False
        return self.was_validated and self._count_trainable() >= self._trainable

    def note_training(self, step: int) -> None:
        if self.last_train_step is None:  # The layers that are in eval mode now are frozen.
            self.layer_refs = [weakref.ref(layer) for layer in self.layers if layer.training]
            self._trainable = self._count_trainable()
        if self.told:
            self.told.until, self.told = step, None
        self.last_train_step, self.eval_steps = step, []
        self.was_validated = self.is_mode_fresh = False

    def note_validation(self) -> None:
        self.was_validated, self.is_mode_fresh = True, False

    def _count_trainable(self) -> int:
        module = self.module()
        return 0 if module is None else sum(p.requires_grad for p in module.parameters())


@dataclass
class _Validation:
    """Calls in train mode and without gradients, from a line whose names mark a validation."""

    model: _Model
    site: Site
    layers: list[weakref.ref[nn.Module]]  # that were in train mode
    is_mode_fresh: bool
    first_batch: int
    last_batch: int = 0
    calls: int = 0


class Modes:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._models = WeakById[_Model]()
        self._in_eval_mode: dict[_Model, None] = {}  # called so with gradients, in this step
        self._last_train_step = -1  # in which any layer was called in train mode
        self._batches = self._batches_at_update = 0
        self._told: set[tuple[type, bool]] = set()  # A note must not hide a later warning.
        self._is_validation: dict[Site, bool] = {}
        self._validation: _Validation | None = None

    @property
    def has_trained(self) -> bool:
        return self._last_train_step >= 0

    def after_mode_change(self, module: nn.Module) -> None:
        """The script has called its `train` or `eval`."""
        if model := self._models.get(module):
            model.is_mode_fresh = True
            return
        for model in self._models.values():  # It may hold them, as a LightningModule does.
            if (inner := model.module()) is not None and inner.training == module.training:
                model.is_mode_fresh = True

    def before_call(self, module: nn.Module, batches: int) -> None:
        """`batches` is how many the loaders have given so far."""
        self._batches, has_grad = batches, torch.is_grad_enabled()
        may_have_modes = module._modules or has_modes(module)
        if has_grad and module.training and (may_have_modes or module._parameters):
            self._last_train_step = self._run.step
        if not may_have_modes:
            return
        model = self._models.get(module) or self._add(module)
        if not model.layer_refs or (inner := model.module()) is None:
            return
        if has_grad:
            self._end_validation()
        if has_grad and inner.training:
            model.note_training(self._run.step)
        elif has_grad:
            self._note_call_in_eval_mode(model)
        elif not inner.training:
            model.note_validation()
        elif model.last_train_step is not None:
            self._note_call_in_train_mode(model)

    def _add(self, module: nn.Module) -> _Model:
        inner = unwrap(module)
        model = self._models.get(inner) or _Model(inner)
        self._models[module] = self._models[inner] = model
        return model

    # Training in eval mode

    def _note_call_in_eval_mode(self, model: _Model) -> None:
        if len(model.eval_steps) >= _MIN_UPDATES:
            return
        self._in_eval_mode[model] = None
        if model.eval_steps:
            model.site = site_here()
        elif model.last_train_step is not None and self._is_in_validation(site_here()):
            model.note_validation()  # It only lacks `no_grad`.

    def after_update(self, optimizer: Any, reading: Reading) -> None:
        self._batches_at_update = self._batches
        if not self._in_eval_mode:
            return
        called, self._in_eval_mode = self._in_eval_mode, {}
        found = []
        for model in called:
            # Beside a call in train mode, the others were an attack's or a GAN's.
            is_only_eval = model.last_train_step != self._run.step
            if is_only_eval and self._is_updated(model, optimizer, reading):
                model.eval_steps.append(self._run.step)
                is_due = len(model.eval_steps) == _MIN_UPDATES
                if is_due and not any(layer.training for layer in model.layers):
                    found.append(model)
        if found:
            self._tell_of_training(found)

    def _is_updated(self, model: _Model, optimizer: Any, reading: Reading) -> bool:
        # A dropout has no parameters, and beside layers that train it is frozen.
        if model.is_layer:
            return self._last_train_step < self._run.step
        if model.parameters.isdisjoint(reading.gradients):
            return False
        stepped = map(id, parameters_of(optimizer)) if optimizer else reading.gradients
        return any(map(reading.gradients.get, model.parameters.intersection(stepped)))

    def _tell_of_training(self, models: list[_Model]) -> None:
        is_left_over = any(model.is_left_in_eval_mode for model in models)
        if self._is_new(TrainedInEvalMode, is_left_over):
            first = models[0]
            parts = self._run.models.parts()
            layers = parts.classes_by_name(layer for model in models for layer in model.layers)
            origin = self._run.origin(first.site)
            first.told = TrainedInEvalMode(first.eval_steps[0], origin, layers, is_left_over)
            self._run.tell(first.told)

    # Validation in train mode

    def _note_call_in_train_mode(self, model: _Model) -> None:
        if self._validation is None and self._is_in_validation(site := site_here()):
            layers = [weakref.ref(layer) for layer in model.layers if layer.training]
            self._validation = _Validation(model, site, layers, model.is_mode_fresh, self._batches)
        if (validation := self._validation) and validation.model is model:
            validation.calls += 1
            validation.last_batch = self._batches

    def _end_validation(self) -> None:
        """Tell of the validation, unless it only made targets for the batch that now trains."""
        found, self._validation = self._validation, None
        if found and not self._batches_at_update < found.first_batch == self._batches:
            self._tell_of_validation(found)

    def end(self) -> None:
        if self._validation:
            self._tell_of_validation(self._validation)

    def _tell_of_validation(self, found: _Validation) -> None:
        run, is_left_over = self._run, not found.is_mode_fresh
        is_mc_dropout = found.calls >= 2 * (found.last_batch - found.first_batch + 1)
        is_gan = len(run.models.optimizers) > 1  # It draws its samples in train mode.
        layers = [layer for ref in found.layers if (layer := ref()) is not None]
        if is_mc_dropout or is_gan or not layers:
            return
        if self._is_new(ValidatedInTrainMode, is_left_over):
            norms = [getattr(layer, "running_mean", None) is not None for layer in layers]
            origin, named = run.origin(found.site), run.models.parts().classes_by_name(layers)
            run.tell(ValidatedInTrainMode(run.step, origin, named, norms, is_left_over))

    def _is_in_validation(self, site: Site) -> bool:
        """Whether the names of its function, its arguments or its loop's data mark a validation."""
        if site not in self._is_validation:
            loops = [loop for loop in loops_around(site)[-1:] if isinstance(loop, ast.For)]
            sources = [ast.unparse(loop.iter) for loop in loops]
            self._is_validation[site] = is_named_validation(site) or any(
                names_held_out_data(f"iter({source})")
                for source in sources
                if "range(" not in source
            )
        return self._is_validation[site]

    def _is_new(self, kind: type, is_left_over: bool) -> bool:
        is_new = self._told.isdisjoint([(kind, is_left_over), (kind, True)])
        self._told.add((kind, is_left_over))
        return is_new


def _drops(module: nn.Module) -> bool:
    """Whether its own `forward` has something like `F.dropout(x, training=self.training)`."""
    if not is_users_class(type(module)) or "dropout" in module._modules:
        return False
    names = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
    rates = [p for name, p in vars(module).items() if "drop" in name and isinstance(p, int | float)]
    return "training" in names and "dropout" in names and all(rates)
