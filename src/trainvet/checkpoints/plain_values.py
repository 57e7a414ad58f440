"""Settings and other small sections as plain values under dotted names."""

import math
from collections.abc import Mapping
from typing import Any

from trainvet.checkpoints.config_text import parse_config
from trainvet.conventions.frameworks.lightning import CALLBACK_KEY
from trainvet.core.paths import key_text
from trainvet.core.tensor import Tensor
from trainvet.core.text import count
from trainvet.core.tree import Blob, Fields, Group, Items, Node, Symbol
from trainvet.stats.small_values import small_values

_MAX_ENTRIES = 20_000
_MAX_LIST_VALUES = 100
_MAX_TEXT = 1000
_MAX_CONFIG_TEXT = 1 << 20
# Config objects that keep their contents under one attribute: a class's name, and the attribute.
_WRAPPERS = (
    ("omegaconf.", "_content"),
    ("omegaconf.", "_val"),
    ("FrozenConfigDict", "_configdict"),
    ("ConfigDict", "_fields"),
    ("FieldReference", "_value"),
    ("Config", "_cfg_dict"),
    ("", "__dict__"),  # pydantic
)


def unwrap(node: Node) -> Node:
    """Return the contents of a config object or an enum member, and other nodes as they are."""
    for _ in range(len(_WRAPPERS)):
        if not isinstance(node, Fields):
            break
        wrapper = node
        keys = [
            key for name, key in _WRAPPERS if name in wrapper.type_name and key in wrapper.names
        ]
        if keys:
            node = wrapper.nodes[wrapper.names.index(keys[0])]
        elif wrapper.names == [0] and wrapper.kind == "object":
            node = wrapper.nodes[0]
        elif wrapper.names == ["state"] and wrapper.type_name.endswith("config.Config"):
            state = wrapper.nodes[0]  # mmengine and mmcv: the dict, its file and its text
            node = state.nodes[0] if isinstance(state, Items) and len(state) else state
        else:
            break
    return node


def parse_config_node(node: Node) -> dict[str, Any] | None:
    """Return the settings of a config saved as Python text, or None for any other node."""
    text = node.read(_MAX_CONFIG_TEXT) if isinstance(node, Blob) else node
    return parse_config(text) if isinstance(text, str) else None


def flatten(node: Node, summaries: Mapping[int, str | None]) -> dict[str, Any]:
    """Return the leaves by dotted name. A node that is itself a leaf gets the name "".

    `summaries` maps a container's id to a line that replaces it, or to None to leave it out.
    """
    flat: dict[str, Any] = {}
    stack: list[tuple[str, Node, tuple[int, ...]]] = [("", node, ())]
    for _ in range(_MAX_ENTRIES):
        if not stack:
            return flat
        name, raw, ancestors = stack.pop()
        inner = unwrap(raw)
        if id(inner) in summaries:
            if summaries[id(inner)] is not None:
                flat[name] = summaries[id(inner)]
        elif (value := leaf_value(inner)) is not ...:
            flat[name] = value
        elif isinstance(inner, Group) and id(inner) not in ancestors:
            prefix, parents = f"{name}." if name else "", (*ancestors, id(inner))
            children = [(prefix + key, child, parents) for key, child in _children(inner).items()]
            if not children:
                flat[name] = inner.type_name
            stack += children[:_MAX_ENTRIES][::-1]
    return flat | {"...": f"more than {_MAX_ENTRIES:,} entries"}


def _children(group: Group) -> dict[str, Node]:
    named: dict[str, Node] = {}
    for key, child in group.entries():
        text = key_text(key)[:300]
        if not (group.kind == "object" and text.startswith("_")):
            short = CALLBACK_KEY.sub(r"\1(\2)", text)
            named[short if short not in named else text] = child
    return named


def leaf_value(node: Node) -> Any:
    """Return the node as one plain value, or Ellipsis if it is a container to be flattened."""
    if isinstance(node, Tensor):
        return _tensor_value(node)
    if isinstance(node, Items):
        if len(node) > _MAX_LIST_VALUES:
            last = node.nodes[-1]
            text = f"{node.type_name} of {len(node):,} items"
            return f"{text}, the last {last:.6g}" if isinstance(last, float) else text
        items = [unwrap(item) for item in node.nodes]
        if any(isinstance(item, Group) for item in items):
            return ...
        return [leaf_value(item) for item in items]
    if isinstance(node, Group):
        if len(node):
            return ...
        return {} if node.kind == "mapping" else node.type_name
    if isinstance(node, Blob):
        node = node.read(_MAX_TEXT + 1)
    if isinstance(node, str | bytes | Symbol | complex):
        text = str(node[: _MAX_TEXT + 1] if isinstance(node, bytes) else node)
        return text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "..."
    return node


def describe_container(group: Group) -> str:
    return f"{group.type_name} with {count(len(group), 'entry')}"


def _tensor_value(tensor: Tensor) -> Any:
    values = small_values(tensor)
    if values is None:
        return f"{tensor.dtype} tensor of shape {tensor.shape}"
    plain = [leaf_value(value) for value in values]
    return plain[0] if tensor.shape == () and len(plain) == 1 else plain


def values_equal(a: Any, b: Any) -> bool:
    """Compare plain values. NaN equals NaN."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(values_equal, a, b))
    return bool(a == b) or all(isinstance(x, float) and math.isnan(x) for x in (a, b))
