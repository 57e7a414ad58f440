"""Models in subfolders, as diffusers keeps a pipeline's unet, vae and text encoder."""

from functools import partial

from trainvet.core.errors import TrainvetError
from trainvet.core.tree import Document, Fields
from trainvet.sources.json_data import json_document
from trainvet.sources.layouts.hf_model import CONFIGS, read_weights, usual_weights
from trainvet.sources.layouts.layout import Folder
from trainvet.sources.layouts.other_files import holds_no_tensors
from trainvet.sources.parts import add_part, lost_file
from trainvet.sources.registry import open_file

_MODEL_CONFIG_KEYS = ("_class_name", "architectures", "peft_type")


def component_names(folder: Folder) -> list[str]:
    """Return the subfolders that hold a model, or the config of a model whose weights are gone."""
    saves = folder.saves
    names = (name for name in folder.names if folder.is_subfolder[name] and name not in saves)
    return [name for name in names if _is_component(folder, name)]


def _is_component(parent: Folder, name: str) -> bool:
    try:
        folder = parent.subfolder(name)
        if usual_weights(folder):
            return True
        if not all(map(holds_no_tensors, folder.names)):  # such as ONNX weights, which are listed
            return False
        # A layer without weights, such as the pooling of sentence-transformers, has a config too.
        names = (config for config in CONFIGS if config in folder.names)
        configs = (open_file(folder.path_of(config), json_document).root for config in names)
        return any(
            isinstance(c, Fields) and key in c for c in configs for key in _MODEL_CONFIG_KEYS
        )
    except TrainvetError as error:
        if error.is_fatal:
            raise
        return False


def add_components(document: Document, root: Fields, folder: Folder, names: list[str]) -> None:
    """Add each model under its subfolder's name."""
    for name in names:
        inner = folder.subfolder(name)
        if (weights := usual_weights(inner)) is None:
            reason = f"the weights in {name}/, which holds only their config"
            document.unreadable.append(lost_file(reason))
        elif part := add_part(document, f"{name}/{weights}", partial(read_weights, inner, weights)):
            root.add(name, part.root)
