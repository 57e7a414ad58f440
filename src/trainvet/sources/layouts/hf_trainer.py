"""A checkpoint folder of the Hugging Face Trainer."""

import os
import re
from functools import partial

from trainvet.core.tree import Document, Fields
from trainvet.core.urls import without_secrets
from trainvet.sources.json_data import json_document
from trainvet.sources.layouts.hf_model import weight_files
from trainvet.sources.layouts.layout import Folder, Layout
from trainvet.sources.opening import read_any_format
from trainvet.sources.parts import add_part
from trainvet.sources.registry import open_file

TRAINING_ARGS = "training_args.bin"
_STATE = "trainer_state.json"
_FOLDER_NAME = r"checkpoint-[0-9]+"
_PART = r"(optimizer|scheduler|scaler|training_args|rng_state(?:_[0-9]+)?)\.(?:pt|pth|bin)"


def _matches(folder: Folder) -> bool:
    # The state is written last, so a save that was killed has only the name and some parts.
    is_named = re.fullmatch(_FOLDER_NAME, os.path.basename(os.path.abspath(folder.path)))
    return _STATE in folder.names or bool(is_named and TRAINING_ARGS in folder.names)


def _read(folder: Folder) -> Document:
    root = Fields("folder")
    document = Document(root, "Hugging Face Trainer folder", without_secrets(folder.path), size=0)
    weights = weight_files(folder)
    parts = {"model": weights[0]} if len(weights) == 1 else {}
    parts |= {match[1]: name for name in folder.names if (match := re.fullmatch(_PART, name))}
    parts["trainer_state"] = _STATE
    for key, name in parts.items():
        reader = json_document if name == _STATE else read_any_format
        if part := add_part(document, name, partial(open_file, folder.path_of(name), reader)):
            root.add(key, part.root)
    return document


LAYOUT = Layout(_matches, _read, key_files=re.escape(_STATE), step_folders=_FOLDER_NAME)
