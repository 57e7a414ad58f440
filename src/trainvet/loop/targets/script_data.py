"""A script's data by split: its loaders or, where it has none, what its model is fed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from trainvet.loaders.splits import standard_name
from trainvet.loaders.wrappers import loader_in
from trainvet.loop.events import Pass
from trainvet.loop.frames import objects_running
from trainvet.loop.observer import Observer
from trainvet.loop.recording.loaders import ScriptLoader
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.targets.model_inputs import ModelInputs


class Split(NamedTuple):
    name: str  # the script's, where it has one
    batches: Any  # a loader, or a list of what the model was fed
    loader: ScriptLoader | None = None

    @property
    def is_trained_on(self) -> bool:
        return self.loader is None or self.loader.split == "train"


class ScriptData(Observer):
    """Keeps up to `max_inputs` batches of a model that is trained without a DataLoader."""

    def __init__(self, recorder: Recorder, max_inputs: int) -> None:
        self._recorder = recorder
        self._inputs = recorder.add(ModelInputs(recorder, max_inputs))
        self._wrappers: dict[int, Any] = {}  # by the id of the loader inside

    def on_pass_start(self, pass_: Pass) -> None:
        """Note a wrapper around the loader, such as a prefetcher, which may change its batches."""
        for wrapper in objects_running("__iter__"):
            if loader_in(wrapper) is pass_.loader:
                self._wrappers[id(pass_.loader)] = wrapper

    def has(self, split: str) -> bool:
        """Return whether this split, or the loader of this name, is certain by now.

        None is before the first backward pass: any loader may yet turn out to be for training.
        """
        if not self._recorder.has_trained:
            return False
        standard = standard_name(split) if "_" not in split else None
        if standard == "train" and self._inputs.is_full:
            return True
        loaders = self._recorder.loaders
        return any(split == entry.name or entry.split == (standard or split) for entry in loaders)

    def splits(self) -> dict[str, Split]:
        """Return them by "train", "val", "test", or else by the script's name."""
        found: dict[str, Split] = {}
        for split, entry in self._all():
            key = next((key for key in (split, entry.name) if key and key not in found), None)
            found[key or f"{entry.name} {len(found)}"] = entry
        return found

    def _all(self) -> Iterator[tuple[str | None, Split]]:
        loaders, inputs, guess = self._recorder.loaders, self._inputs, None
        if not any(entry.split == "train" for entry in loaders):
            if inputs.is_trained_on or (inputs.batches and not loaders):
                yield "train", Split(f"the input of {self._model_name()}", inputs.batches)
            else:
                unknown = (entry for entry in loaders if entry.split is None)
                guess = max(unknown, key=_signs_of_training, default=None)
        for entry in loaders:
            split = "train" if entry is guess else entry.split
            if split or entry.name:
                batches = self._wrappers.get(id(entry.loader), entry.loader)
                yield split, Split(entry.name or f"the {split} loader", batches, entry)

    def _model_name(self) -> str:
        parts, model = self._recorder.parts, self._inputs.model
        return parts.module_name(model) or parts.name_of(model)


def _signs_of_training(entry: ScriptLoader) -> tuple[bool, bool]:
    """Rank a loader as the one for training, after a crash before any backward pass."""
    return "train" in (entry.name or "").lower(), any(p.forwards_in_training for p in entry.passes)
