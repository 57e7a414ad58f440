"""What torch.jit.save writes: a module's attributes as a pickle, and its classes as source code.

The code is only searched for the names of parameters and buffers, so that the tree has the state
dict that the module would give.
"""

import re

from trainvet.core import limits
from trainvet.core.paths import key_text
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Document, Fields, Group, Node
from trainvet.sources.formats.torch_zip import read_pickle
from trainvet.sources.scope import Scope
from trainvet.sources.zips.archive import Archive

_MODULE = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\n(?:  __buffers__ = \[(.*))?", re.MULTILINE
)
_MANGLING = re.compile(r"__torch__\.|___torch_mangle_\d+\.")
_INTERNAL_ATTRIBUTES = ("training", "_is_full_backward_hook")


def read(archive: Archive, scope: Scope) -> Document:
    archive = archive.torch_records
    root = Fields("archive")
    document = Document(root, "TorchScript", is_exported_model=True)
    document.unread.append("its code, which torch.jit.load would run")
    module = read_pickle("data", archive, document, scope, is_torch_file=False)
    state, attributes = _flatten(module, _state_names(archive, document, scope), scope)
    root.add("state_dict", state)
    if len(attributes):
        root.add("attributes", attributes)
    constants = read_pickle("constants", archive, document, scope, is_torch_file=False)
    if isinstance(constants, Group) and len(constants):  # all the weights, in a frozen module
        root.add("constants", constants)
    if isinstance(module, Group):
        document.metadata["class"] = _MANGLING.sub("", module.type_name)
    archive.note_extra_files(document)
    return document


def _state_names(archive: Archive, document: Document, scope: Scope) -> dict[str, set[str]]:
    """Return the names of the parameters and buffers of each module class."""
    classes = {}
    for name, member in archive.members.items():
        if name.startswith("code/") and name.endswith(".py"):
            limits.HEADER.check(member.source.size)
            scope.hold(member.source.size)
            document.records.append((name, member))
            package = name.removeprefix("code/").removesuffix(".py").replace("/", ".")
            code = member.source.read(0, member.source.size).decode("utf-8", "replace")
            for kind, parameters, buffers in _MODULE.findall(code):
                classes[f"{package}.{kind}"] = set((parameters + buffers).split('"')[1::2])
    return classes


def _flatten(module: Node, classes: dict[str, set[str]], scope: Scope) -> tuple[Fields, Fields]:
    state, attributes = Fields("dict"), Fields("dict")
    max_depth = limits.DEPTH.value
    stack: list[tuple[str, Node, bool, int]] = [("", module, False, 0)]
    while stack:
        name, node, is_state, depth = stack.pop()
        if isinstance(node, Fields) and node.type_name in classes:
            # A shared module is listed under each of its names, so the limits must end a cycle.
            scope.spend_nodes(len(node))
            if depth > max_depth:
                raise limits.DEPTH.exceeded()
            for key, child in list(node.entries())[::-1]:
                if child is not None and key not in _INTERNAL_ATTRIBUTES:
                    dotted = f"{name}.{key_text(key)}" if name else key_text(key)
                    scope.hold(len(dotted))
                    is_named = isinstance(key, str) and key in classes[node.type_name]
                    stack.append((dotted, child, is_named, depth + 1))
        else:
            (state if is_state and isinstance(node, Tensor) else attributes).add(name, node)
    return state, attributes
