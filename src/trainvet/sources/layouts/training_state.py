"""The folders that the Hugging Face Trainer and accelerate's `save_state` write.

The Trainer saves through accelerate, so they share their names, also under FSDP and DeepSpeed.
"""

import os
import re
from collections.abc import Iterator
from functools import partial
from itertools import count, takewhile

from trainvet.core.errors import TrainvetError
from trainvet.core.tensor import Tensor
from trainvet.core.text import natural_key
from trainvet.core.tree import Document, Fields, Key, Node, Path
from trainvet.core.urls import is_url, parent, without_secrets
from trainvet.sources.json_data import json_document
from trainvet.sources.layouts import deepspeed, distributed
from trainvet.sources.layouts.components import add_components, component_names
from trainvet.sources.layouts.hf_model import (
    read_weights,
    usual_weights,
    weight_entries,
    weight_files,
)
from trainvet.sources.layouts.layout import Folder, Layout
from trainvet.sources.parts import add_part, lost_file
from trainvet.sources.registry import FORMATS, open_file

TRAINER_FOLDER = r"checkpoint-[0-9]+"
_TRAINER_STATE = "trainer_state.json"
_RANDOM_STATES = r"random_states_[0-9]+\.pkl"
_MORE_MODELS = r"(?:pytorch_)?(model_[0-9]+)\.(?:safetensors|bin)"
_MODEL_NAME = r"(?i:.*(model|adapter|lora|projector).*|weights|learned_embeds)"
_OWN_WEIGHTS = rf"{_MODEL_NAME}\.(pt|pth|ckpt|bin)"
_FSDP_MODEL = r"pytorch_model_fsdp(?:_([0-9]+))?(_rank[0-9]+)?(?:\.bin)?"
_FSDP_OPTIMIZER = r"optimizer_([0-9]+)"
_DEEPSPEED_TAG = r"global_step[0-9]+|pytorch_model(_[0-9]+)?"
_STATE = (
    r"((optimizer|scheduler|scaler|sampler|dl_state_dict|training_args|rng_state|random_states"
    r"|custom_checkpoint)(_[0-9]+)?(_rank[0-9]+)?)\.(pt|pth|bin|pkl)"
)


def _is_trainer(folder: Folder) -> bool:
    # The state is written last, so a save that was killed has only the name and some parts.
    has_early_part = "training_args.bin" in folder.names or (
        folder.matching(_FSDP_MODEL) and not folder.matching(rf"scheduler\.bin|{_RANDOM_STATES}")
    )
    is_unfinished = has_early_part and re.fullmatch(TRAINER_FOLDER, folder.name)
    return bool(_TRAINER_STATE in folder.names or is_unfinished) and not _is_only_a_run(folder)


def _is_accelerate(folder: Folder) -> bool:
    has_pair = "optimizer.bin" in folder.names and (usual_weights(folder) or _components(folder))
    is_marked = has_pair or folder.matching(f"{_RANDOM_STATES}|{_FSDP_MODEL}")
    return bool(is_marked) and not _is_only_a_run(folder)


def _is_run(folder: Folder) -> bool:
    parts = f"{_DEEPSPEED_TAG}|{_STATE}|{_MORE_MODELS}"
    return any(not re.fullmatch(parts, name) for name in folder.saves)


def _is_only_a_run(folder: Folder) -> bool:
    """The Trainer also leaves its state beside its checkpoints, with or without a final model."""
    return _is_run(folder) and not _weight_entries(folder)


def _components(folder: Folder) -> list[str]:
    """In a run's folder, a model in a subfolder is another checkpoint."""
    return [] if _is_run(folder) else component_names(folder)


def _more_models(folder: Folder) -> dict[str, str]:
    """Return accelerate's further models by their keys. Others number their saves in this way."""
    if not folder.matching(rf"optimizer\.bin|{_RANDOM_STATES}"):
        return {}
    files = {
        re.sub(_MORE_MODELS, r"\1", name): name for name in folder.matching(_MORE_MODELS)[::-1]
    }
    keys = takewhile(files.__contains__, (f"model_{number}" for number in count(1)))
    return {key: files[key] for key in keys}


def _weight_entries(folder: Folder) -> list[str]:
    more = [*_more_models(folder).values(), *folder.matching(_FSDP_MODEL)]
    usual = [*weight_entries(folder), *more, *_deepspeed_tags(folder), *_components(folder)]
    return usual or _own_weights(folder)


def _own_weights(folder: Folder) -> list[str]:
    """Return what a subclass of the Trainer saved in place of the model, such as a projector."""
    return [name for name in folder.matching(_OWN_WEIGHTS) if name not in folder.saves]


def _entries(folder: Folder) -> list[str]:
    state = folder.matching(f"{_STATE}|{_FSDP_OPTIMIZER}")
    return [*_weight_entries(folder), *state, _TRAINER_STATE]


def _deepspeed_tags(folder: Folder) -> list[str]:
    def is_tag(name: str) -> bool:
        try:
            return folder.is_subfolder[name] and deepspeed.LAYOUT.matches(folder.subfolder(name))
        except TrainvetError as error:
            if error.is_fatal:
                raise
            return False

    return [name for name in folder.matching(_DEEPSPEED_TAG) if is_tag(name)]


class _Reader:
    def __init__(self, folder: Folder, format: str) -> None:
        self.folder, self.root = folder, Fields("folder")
        self.document = Document(self.root, format, without_secrets(folder.path), size=0)
        self._models: list[Path] = []

    def read(self) -> Document:
        folder = self.folder
        self._add_model_files()
        self._add_fsdp_models()
        if ("model_1",) in self._models and ("model",) not in self._models:
            self.document.unreadable.append(lost_file("the first model, which precedes model_1"))
        add_components(self.document, self.root, folder, components := _components(folder))
        # Beside a model, these are a part of it or a frozen copy.
        self._add_weights([(name,) for name in components], is_copy=bool(self._models))
        for name in _deepspeed_tags(folder):
            open_tag = partial(deepspeed.LAYOUT.read, folder.subfolder(name))
            if part := add_part(self.document, name, open_tag):
                self.root.add(name, part.root)
                models = [(name, *path) for path in part.model_paths or ()]
                self._add_weights(models, is_copy=bool(self._models))
                self._add_weights([(name, *path) for path in part.copy_paths], is_copy=True)
        for name in folder.matching(_FSDP_OPTIMIZER):
            self._add(name.removesuffix("_0"), name, "optimizer")
        for name in sorted(folder.matching(_STATE), key=natural_key):
            self._add(name.rpartition(".")[0], name)
        self.document.model_paths = self._models
        return self.document

    def _add_weights(self, paths: list[Path], *, is_copy: bool) -> None:
        (self.document.copy_paths if is_copy else self._models).extend(paths)

    def _add_model_files(self) -> None:
        for key, name in self._model_files():
            part = add_part(self.document, name, partial(read_weights, self.folder, name))
            if part and key == "model" and (entries := _whole_checkpoint(part.root)):
                for entry in entries:  # so that its epoch and metrics are found
                    self.root.add(*entry)
                self._models.append(())
                continue
            if part:
                self.root.add(key, part.root)
            self._models.append((key,))

    def _model_files(self) -> Iterator[tuple[str, str]]:
        more = _more_models(self.folder)
        names = [name for name in weight_files(self.folder) if name not in more.values()]
        if (own := _own_weights(self.folder)) and own == _weight_entries(self.folder):
            names = own
        for name in names:
            stem = name.rpartition(".")[0]
            yield "model" if len(names) == 1 and re.fullmatch(_MODEL_NAME, stem) else stem, name
        yield from more.items()

    def _add_fsdp_models(self) -> None:
        """With a full state dict, the Trainer saves the model twice, and resumes from this one."""
        for name in self.folder.matching(_FSDP_MODEL):
            number, rank = re.findall(_FSDP_MODEL, name)[0]
            key = f"model_{number}".removesuffix("_").removesuffix("_0") + rank
            is_copy = (key,) in self._models
            key = self._add(name.removesuffix(".bin") if is_copy else key, name, "model")
            self._add_weights([(key,)], is_copy=is_copy)

    def _add(self, key: str, name: str, inner_key: str = "") -> str:
        """Add a file or a distributed checkpoint, which has the state under `inner_key`."""
        key = name if key in self.root else key
        if part := add_part(self.document, name, partial(self._open, name)):
            node = part.root
            if isinstance(node, Fields) and node.names == [inner_key]:
                node = node.nodes[0]
            self.root.add(key, node)
        return key

    def _open(self, name: str) -> Document:
        if self.folder.is_subfolder[name]:
            return distributed.LAYOUT.read(self.folder.subfolder(name))
        return open_file(self.folder.path_of(name))


def _whole_checkpoint(root: Node) -> list[tuple[Key, Node]]:
    """Return the entries of a model's file, if a loop saved more in it than the state dict."""
    is_mapping = isinstance(root, Fields) and root.kind == "mapping"
    entries = list(root.entries()) if isinstance(root, Fields) and is_mapping else []
    has_weights = any(isinstance(node, Tensor) for _, node in entries)
    return [] if has_weights else entries


def _is_one_save(folder: Folder) -> bool:
    """A loop may keep one optimizer.bin among its best.pt and last.pt."""
    others = set(folder.names) - set(_entries(folder))
    has_others = any(FORMATS.is_named_like(name, "checkpoint") for name in others)
    return bool(folder.matching(f"{_RANDOM_STATES}|{_FSDP_MODEL}")) or not has_others


def _no_sibling_has_a_state(folder: Folder) -> bool:
    """Loops from before the Trainer write the same folders, and never a trainer_state.json."""
    try:
        run = Folder(parent(folder.path if is_url(folder.path) else os.path.abspath(folder.path)))
        others = [name for name in run.matching(TRAINER_FOLDER) if name != folder.name]
        return bool(others) and all(
            _TRAINER_STATE not in run.subfolder(n).names for n in others[:3]
        )
    except TrainvetError:
        return False


def _read_trainer(folder: Folder) -> Document:
    reader = _Reader(folder, "Hugging Face Trainer folder")
    document = reader.read()
    if _TRAINER_STATE not in folder.names and _no_sibling_has_a_state(folder):
        return document
    open_state = partial(open_file, folder.path_of(_TRAINER_STATE), json_document)
    if part := add_part(document, _TRAINER_STATE, open_state):
        reader.root.add("trainer_state", part.root)
    return document


TRAINER = Layout(
    _is_trainer,
    _read_trainer,
    key_files=re.escape(_TRAINER_STATE),
    entries=_entries,
    marks=re.escape(_TRAINER_STATE),
)
ACCELERATE = Layout(
    _is_accelerate,
    lambda folder: _Reader(folder, "accelerate folder").read(),
    is_checkpoint=_is_one_save,
    entries=_entries,
    marks=_RANDOM_STATES,
)
