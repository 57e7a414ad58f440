"""A saved diffusers pipeline: an index, and a subfolder for each model."""

import re
from functools import partial

from trainvet.core.errors import TrainvetError
from trainvet.core.tree import Document, Fields, Items
from trainvet.core.urls import without_secrets
from trainvet.sources.json_data import json_document
from trainvet.sources.layouts.components import add_components, component_names
from trainvet.sources.layouts.layout import Folder, Layout
from trainvet.sources.layouts.other_files import holds_no_tensors
from trainvet.sources.parts import add_part, lost_file
from trainvet.sources.registry import open_file

_INDEX = "model_index.json"
# The classes of components that have weights. Schedulers, tokenizers and processors have none.
_MODEL_CLASS = r"\w*(Model(WithProjection)?|ForC\w+)|Autoencoder\w*"


def _classes(folder: Folder) -> dict[str, str] | None:
    """Return the class of each component, or None if the index cannot be read."""
    try:
        index = open_file(folder.path_of(_INDEX), json_document).root
    except TrainvetError:  # `_read` reports it
        return None
    entries = index.entries() if isinstance(index, Fields) else ()
    return {str(name): str(e[1]) for name, e in entries if isinstance(e, Items) and len(e) == 2}


def _models(folder: Folder, classes: dict[str, str] | None) -> list[str]:
    return [name for name in component_names(folder) if classes is None or name in classes]


def _read(folder: Folder) -> Document:
    root = Fields("folder")
    document = Document(root, "diffusers pipeline", without_secrets(folder.path), size=0)
    classes = _classes(folder)
    models = _models(folder, classes)
    add_components(document, root, folder, models)
    document.model_paths = [(name,) for name in models]
    add_part(document, _INDEX, partial(open_file, folder.path_of(_INDEX), json_document))
    for name, class_name in (classes or {}).items():
        if name not in models and re.fullmatch(_MODEL_CLASS, class_name[:200]):
            files = folder.subfolder(name).names if folder.is_subfolder.get(name) else []
            if all(map(holds_no_tensors, files)):
                what = f"the weights in {name}/, which {_INDEX} names"
                document.unreadable.append(lost_file(what))
    return document


LAYOUT = Layout(
    matches=lambda folder: _INDEX in folder.names,
    read=_read,
    key_files=re.escape(_INDEX),
    entries=lambda folder: [_INDEX, *_models(folder, _classes(folder))],
    marks=re.escape(_INDEX),
)
