"""Keras, whose weights are the datasets of an HDF5 file, alone or inside a .keras zip.

Keras 3 writes a group for each attribute of a model, with that object's variables in `vars`.
The older layout has a group for each name in `layer_names`, which a whole model's file keeps in
`model_weights`, beside `optimizer_weights`.
"""

import re
from typing import NamedTuple

from trainvet.conventions.frameworks.framework import Framework
from trainvet.core.paths import key_text
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Fields, Node, Path
from trainvet.core.walk import walk

_LAYER_LISTS = ("layer_names", "layer_names0")  # a list that is too long is split and numbered
_LAYER_GROUPS = ("layers", "_layer_checkpoint_dependencies")
# The file has only the names of attributes, and not their classes.
_OPTIMIZER_NAME = re.compile(r"(\w*_)?(optimizer(_\w+)?|opt)")
_METRIC_NAME = re.compile(r"_?metrics|\w*_(metrics?|tracker)")


class KerasModel(NamedTuple):
    path: Path  # of the group that holds all its weights
    tensors: dict[str, Tensor]  # by their dotted names in that group
    paths: dict[str, Path]
    optimizers: list[Path]


def find_models(root: Node) -> dict[int, KerasModel]:
    """Return the model in an HDF5 file, or in each one of a zip or folder, by its group's id."""
    if not isinstance(root, Fields):
        return {}
    files: list[tuple[Path, Fields]] = [((), root)]
    if root.type_name != "group":
        files = [((name,), node) for name, node in root.entries() if type(node) is Fields]
    groups = ((path, node) for path, node in files if node.type_name == "group")
    return {id(group): model for path, group in groups if (model := _as_model(path, group))}


def _as_model(path: Path, node: Fields) -> KerasModel | None:
    if _lists_layers(node):
        return _model(path, _tensors_in(node), [])
    if _lists_layers(layers := node.get("model_weights")):
        optimizers = [(*path, "optimizer_weights")] if "optimizer_weights" in node else []
        return _model((*path, "model_weights"), _tensors_in(layers), optimizers)
    # A shard after the first has no `vars` of the model's own.
    if isinstance(node.get("vars"), Fields) or any(name in node for name in _LAYER_GROUPS):
        return _from_variables(path, _tensors_in(node))
    return None


def _lists_layers(node: Node) -> bool:
    if not (isinstance(node, Fields) and any(key in node for key in _LAYER_LISTS)):
        return False
    return any(isinstance(layer, Fields) and "weight_names" in layer for layer in node.nodes)


def _tensors_in(group: Node) -> dict[Path, Tensor]:
    return {path: node for path, node, _ in walk(group) if isinstance(node, Tensor)}


def _from_variables(path: Path, tensors: dict[Path, Tensor]) -> KerasModel | None:
    weights: dict[Path, Tensor] = {}
    optimizers: dict[Path, None] = {}
    for inner, tensor in tensors.items():
        names = [key_text(key) for key in inner]
        if names[-2:-1] != ["vars"]:
            return None
        if ends := [n for n, name in enumerate(names, 1) if _OPTIMIZER_NAME.fullmatch(name)]:
            optimizers[path + inner[: ends[0]]] = None
        elif not any(map(_METRIC_NAME.fullmatch, names)):
            weights[inner] = tensor
    if not any(inner[-1] == "0" for inner in tensors):
        return None
    if len(tops := {inner[:1] for inner in weights}) == 1:
        path, weights = path + tops.pop(), {inner[1:]: t for inner, t in weights.items()}
    return _model(path, weights, list(optimizers))


def _model(path: Path, tensors: dict[Path, Tensor], optimizers: list[Path]) -> KerasModel | None:
    names = {".".join(map(key_text, inner)): inner for inner in tensors}
    by_name = {name: tensors[inner] for name, inner in names.items()}
    paths = {name: path + inner for name, inner in names.items()}
    return KerasModel(path, by_name, paths, optimizers) if tensors else None


FRAMEWORK = Framework(
    keys={
        "settings": "config.json/compile_config",
        "optimizer_name": "config.json/compile_config/optimizer/class_name",
        "internal": "config.json/config",
    }
)
