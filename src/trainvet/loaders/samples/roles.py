"""Guessing the role of each leaf: input, label, other target, or a tag such as a path."""

from collections.abc import Sequence
from functools import lru_cache

from trainvet.conventions import field_roles
from trainvet.conventions.field_roles import LABEL, METADATA, NOT_A_LABEL, SAMPLE, words_of
from trainvet.conventions.name_words import path_words
from trainvet.core.paths import Globs
from trainvet.core.tree import Path
from trainvet.loaders.samples.leaves import FieldRole, Leaf, is_file_name

_MASK_WORDS = field_roles.CLASS_MASK | {"gt"}
_CLASS_MAP_WORDS = _MASK_WORDS | LABEL | {"annotation"}
_HOLD_NO_CLASSES = ("image", "video", "boxes", "keypoints", "graph-edges")
# These only say where the padding of another field starts.
_WITHOUT_ROLE = {("lengths", "label"), ("attention-mask", "label"), ("attention-mask", "target")}


def assign_roles(leaves: list[Leaf]) -> None:
    for leaf in leaves:
        leaf.role = _role_by_name(leaf.field, leaf.is_content, leaf.is_integer)
    is_tuple = bool(leaves and leaves[0].path) and type(leaves[0].path[0]) is int
    if not any(leaf.role == "input" and not isinstance(leaf.node, str) for leaf in leaves):
        _roles_in_table_row(leaves, is_tuple)
    elif is_tuple:
        _roles_by_slot(leaves)


def _roles_in_table_row(leaves: list[Leaf], is_tuple: bool) -> None:
    """Make the values of a row its input, or its file name if it has one and no text."""
    files = [leaf for leaf in leaves if isinstance(leaf.node, str) and is_file_name(leaf.node)]
    values = [leaf for leaf in leaves if leaf.role in ("input", "tag") and leaf not in files]
    values = [leaf for leaf in values if not _is_own_id(leaf.field)]
    if is_tuple and len(values) + len(files) > 1 and values:
        target = next((leaf for leaf in values[::-1] if not isinstance(leaf.node, str)), None)
        if target is not None:
            target.role = "label" if target.is_integer else "target"
            values.remove(target)
    has_text = any(leaf.role == "input" for leaf in values)
    for leaf in values if has_text or not files else files:
        leaf.role = "input"


def _is_own_id(field: Path) -> bool:
    """Whether it identifies the sample, as `id` and `sample_idx` do and `user_id` does not."""
    own, all_words = words_of(field), path_words(field)
    return bool(all_words & METADATA) and (
        own <= METADATA | SAMPLE or bool((all_words - own) & METADATA)
    )


def rename_slots(leaves: list[Leaf], names: Sequence[str]) -> None:
    """Name the slots of a tuple. A role that the name implies overrides that of the position."""
    for leaf in leaves:
        if leaf.path and type(leaf.path[0]) is int:
            name = names[leaf.path[0]]
            leaf.path, leaf.field = (name, *leaf.path[1:]), (name, *leaf.field[1:])
            role = _role_by_name(leaf.field, leaf.is_content, leaf.is_integer)
            is_not_label = leaf.role == "label" and words_of(leaf.field) & NOT_A_LABEL
            if role in ("label", "target") or is_not_label or _is_own_id(leaf.field):
                leaf.role = role


def follow_kinds(leaves: list[Leaf]) -> None:
    """Correct the roles that a name or a place in a tuple has suggested."""
    for leaf in leaves:
        kind = leaf.reading.kind
        if kind == "class-mask" and leaf.is_integer and words_of(leaf.field) <= _CLASS_MAP_WORDS:
            leaf.role = "label"
        elif (kind, leaf.role) in _WITHOUT_ROLE:
            leaf.role = "tag"
        elif kind in _HOLD_NO_CLASSES and leaf.role == "label":
            leaf.role = "target"


def force_role(leaves: list[Leaf], globs: Globs, role: FieldRole) -> None:
    """Give the role to the leaves that match, and take it from all others."""
    for leaf in leaves:
        if globs.covers(leaf.path):
            leaf.role = role
        elif leaf.role == role:
            leaf.role = "tag"


@lru_cache(1024)
def _role_by_name(field: Path, is_content: bool, is_integer: bool) -> FieldRole:
    own, all_words = words_of(field), path_words(field)
    may_be_classes = is_integer and own & LABEL
    if (may_be_classes or (own & _MASK_WORDS and is_content)) and not own & NOT_A_LABEL:
        return "label"
    if all_words & (LABEL | _MASK_WORDS):
        return "target"
    is_metadata = all_words & METADATA and not own & field_roles.EDGES
    return "input" if is_content and not is_metadata else "tag"


def _roles_by_slot(leaves: list[Leaf]) -> None:
    """Take the first slot of a tuple for the input, the last for the target, integers as labels."""
    first = next((leaf for leaf in leaves if leaf.role == "input"), leaves[0])
    later = [leaf for leaf in leaves[leaves.index(first) :] if leaf.field[0] != first.field[0]]
    if not later:
        return
    is_tokens = first.is_integer and len(first.shape) == 1
    for leaf in later:
        is_last = leaf.path[0] == later[-1].path[0]
        is_name = isinstance(leaf.node, str) and " " not in leaf.node
        if leaf.role == "input" and (is_name or (is_last and not isinstance(leaf.node, str))):
            leaf.role = "tag" if is_name else "target"
    if any(leaf.role == "label" for leaf in leaves):
        return
    if len(later[-1].path) == 1 and later[-1].values is not None and not later[-1].is_content:
        later[-1].role = "target"  # a single number
    for leaf in later:
        goes_with_tokens = is_tokens and leaf.shape == first.shape and leaf is not later[-1]
        if len(leaf.path) == 1 and leaf.is_integer and not goes_with_tokens:
            leaf.role = "label"
