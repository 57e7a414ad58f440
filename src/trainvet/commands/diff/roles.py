"""What each compared tensor is for. Only parameters say how much a layer has learned."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from trainvet.conventions.checkpoint_structure import Structure
from trainvet.core.paths import key_text, path_text
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Path

Kind = Literal["parameter", "other", "optimizer"]
KINDS: tuple[Kind, ...] = ("parameter", "other", "optimizer")  # in the order of the report


class Role(NamedTuple):
    kind: Kind
    is_counter: bool = False  # such as num_batches_tracked, whose change means nothing
    layer: str | None = None  # of a parameter or a buffer
    label: str | None = None  # of an optimizer state whose parameter is known


def find_roles(structure: Structure, tensors: Iterable[tuple[Path, Tensor]]) -> dict[str, Role]:
    """Return the roles by `repr(path)`. Without a model, any tensor ranks as a parameter."""
    in_model = {
        repr(path): (_layer(weights.path, name), name in weights.buffers)
        for weights in structure.weights
        for name, path in weights.paths.items()
    }
    roles = {}
    for path, tensor in tensors:
        is_counter = tensor.size == 1 and tensor.dtype.startswith(("int", "uint"))
        if structure.optimizer_at(path):
            is_step = is_counter or path[-1] == "step"
            role = Role("optimizer", is_step, label=_state_label(structure, path))
        elif repr(path) in in_model:
            layer, is_buffer = in_model[repr(path)]
            role = Role("other" if is_buffer or is_counter else "parameter", is_counter, layer)
        elif in_model:
            role = Role("other", is_counter)
        else:
            layer = _layer(path[:-1], key_text(path[-1])) if path else ""
            role = Role("parameter", is_counter, layer)
        roles[repr(path)] = role
    return roles


def _state_label(structure: Structure, path: Path) -> str | None:
    optimizer, parameter = structure.optimizer_at(path), structure.parameter_at(path)
    if not (optimizer and parameter):
        return None
    label = f"{key_text(path[-1])} of {parameter}"
    return f"{path_text(optimizer.path)}: {label}" if len(structure.optimizers) > 1 else label


def _layer(parent: Path, name: str) -> str:
    return path_text((*parent, name.rpartition(".")[0] or name))
