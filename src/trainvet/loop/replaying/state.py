"""Putting the incident's state into the script's models, as these come to light."""

from typing import Any

from torch import Tensor, nn

from trainvet.core.errors import MismatchError
from trainvet.loop.incidents.loading import load_state
from trainvet.loop.incidents.restoring import LoadedState
from trainvet.loop.recording.parts import Parts
from trainvet.loop.replaying.trials import Trial

_MAX_MISMATCHED_STEPS = 30


class ScriptState:
    def __init__(self, folder: str, parts: Parts) -> None:
        self._folder, self._parts = folder, parts
        self._known: list[int] = []
        self._modes: dict[nn.Module, bool] = {}  # the script's own, at the first trial
        self._modes_from = 0
        self.loaded: LoadedState | None = None
        self.mismatch: MismatchError | None = None  # A model that is called later may fit.

    def load_if_new(self) -> bool:
        """Return whether the script has shown another model or optimizer, and the state fits."""
        known = list(map(id, (*self._parts.parameters, *self._parts.optimizers)))
        if known == self._known:
            return False
        self._known = known
        try:
            self.loaded, self.mismatch = load_state(self._folder, self._parts), None
        except MismatchError as error:
            self.loaded, self.mismatch = None, error
        return self.loaded is not None

    def has_mismatched(self, step: int) -> bool:
        return self.mismatch is not None and step > _MAX_MISMATCHED_STEPS

    def restore(self) -> None:
        if self.loaded:
            self.loaded.restore()

    def set_rates(self, optimizer: Any) -> None:
        """Set the step's learning rates, scaled by any edit of the script's initial ones."""
        stored = self.loaded.groups.get(id(optimizer), ()) if self.loaded else ()
        for group, then in zip(getattr(optimizer, "param_groups", ()), stored, strict=False):
            if (rate := then.get("lr")) is None:
                continue
            if then.get("initial_lr") and "initial_lr" in group:
                rate = rate * group["initial_lr"] / then["initial_lr"]
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(float(rate))
            else:
                group["lr"] = float(rate)

    def set_modes(self, trial: Trial) -> None:
        """Give the trials the same modes, since a validation may leave eval mode on."""
        if trial.first_step != self._modes_from:
            self._modes, self._modes_from = {}, trial.first_step
        stored = self.loaded.modes if self.loaded and trial.has_stored_modes else {}
        for model in self._parts.models:
            for module in model.modules():
                own = self._modes.setdefault(module, module.training)
                module.training = stored.get(module, own)

    @property
    def has_other_modes(self) -> bool:
        stored = self.loaded.modes if self.loaded else {}
        return any(module.training != mode for module, mode in stored.items())

    def is_evaluating(self, module: nn.Module) -> bool:
        return self._modes.get(module, False) and not module.training
