"""A saved diffusers pipeline: an index, and a subfolder for each model."""

import re
from functools import partial

from trainvet.core.tree import Document, Fields, Items
from trainvet.core.urls import without_secrets
from trainvet.sources.json_data import json_document
from trainvet.sources.layouts.components import add_components, component_names
from trainvet.sources.layouts.layout import Folder, Layout
from trainvet.sources.parts import add_part, lost_file
from trainvet.sources.registry import open_file

_INDEX = "model_index.json"
# The classes of components that have weights. Schedulers, tokenizers and processors have none.
_MODEL_CLASS = r"\w*(Model(WithProjection)?|ForC\w+)|Autoencoder\w*"


def _read(folder: Folder) -> Document:
    root = Fields("folder")
    document = Document(root, "diffusers pipeline", without_secrets(folder.path), size=0)
    document.model_paths = [(name,) for name in add_components(document, root, folder)]
    open_index = partial(open_file, folder.path_of(_INDEX), json_document)
    if (index := add_part(document, _INDEX, open_index)) and isinstance(index.root, Fields):
        for name, entry in index.root.entries():
            class_name = str(entry[1]) if isinstance(entry, Items) and len(entry) == 2 else ""
            if re.fullmatch(_MODEL_CLASS, class_name[:200]) and name not in folder.names:
                document.unreadable.append(lost_file(f"{name!s}/, which {_INDEX} names"))
    return document


LAYOUT = Layout(
    matches=lambda folder: _INDEX in folder.names,
    read=_read,
    key_files=re.escape(_INDEX),
    entries=lambda folder: [_INDEX, *component_names(folder)],
    marks=re.escape(_INDEX),
)
