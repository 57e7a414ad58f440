"""Edges to nodes that their graph does not have."""

from collections import Counter
from collections.abc import Sequence

from trainvet.conventions import field_roles
from trainvet.conventions.field_roles import ANY_ITEM, name_of, words_of
from trainvet.core.dtypes import Array
from trainvet.core.paths import path_text
from trainvet.core.text import count
from trainvet.core.tree import Path
from trainvet.findings import Finding, FindingType, Outcomes, check
from trainvet.loaders.samples.kinds import gathered, numbers
from trainvet.loaders.samples.leaves import Leaf
from trainvet.loaders.samples.sample import Sample

EDGE_RANGE = FindingType(
    "edge-range",
    "error",
    cause="An edge names a node that its graph does not have, or a batch's edges were not offset.",
    cure="Number the nodes from 0, and renumber the edges after removing nodes, as "
    "torch_geometric.utils.subgraph(..., relabel_nodes=True) does.",
    warning="only its shape suggests that the field holds edges, or they were not offset",
)
_OWN_WORDS = field_roles.EDGES | field_roles.EDGE_LISTS | {"label", "pos", "neg", "train", "val"}
_MIN_GRAPHS = 3


@check
def edges_of_sample(sample: Sample) -> Outcomes:
    for leaf, values in gathered(sample.leaves, "graph-edges", sample.is_batch):
        ends = _ends(values)
        limits = ends is not None and _node_counts(leaf, sample.leaves)
        if ends is None or not limits:
            yield EDGE_RANGE.skipped(f"the nodes of {path_text(leaf.field)} were not found")
        elif finding := _out_of_range(leaf, ends, limits) or _not_offset(leaf, ends, sample):
            yield finding


def _ends(values: Array) -> Array | None:
    """Return the sources and the targets as two rows."""
    if values.ndim > 1 and values.shape[-2] == 2:
        return values.swapaxes(0, -2).reshape(2, -1)
    return values.reshape(-1, 2).T if values.shape[-1:] == (2,) else None


def _node_counts(edges: Leaf, leaves: Sequence[Leaf]) -> tuple[int, int] | None:
    """Return how many nodes the sources and the targets may name."""
    parent = _parent(edges)
    if len(types := name_of(parent[-1:]).split("__")) == 3:  # of a heterogeneous graph
        own = [_nodes_in((*parent[:-1], name), leaves, edges) for name in types[::2]]
        return None if None in own else (own[0] or 0, own[1] or 0)
    nodes = _nodes_in(parent, leaves, edges)
    return None if nodes is None else (nodes, nodes)


def _is_row(leaf: Leaf) -> bool:
    """Whether it is one row of a matrix that is written as nested lists."""
    return len(leaf.shape) == 1 and leaf.field[-1:] == (ANY_ITEM,)


def _parent(leaf: Leaf) -> Path:
    return leaf.path[: -1 - _is_row(leaf)]


def _nodes_in(parent: Path, leaves: Sequence[Leaf], edges: Leaf) -> int | None:
    """Return the number of nodes under `parent`; of a bipartite graph, that of the larger set."""
    if edges.field[-1:] == (ANY_ITEM,) and len(edges.shape) > 1:
        return None  # a list of graphs
    siblings = [x for x in leaves if _parent(x) == parent and x.kind != "graph-edges"]
    own = words_of(edges.field) - _OWN_WORDS
    nodes = [x for x in siblings if words_of(x.field) & field_roles.NODES]
    if not words_of(edges.field):
        nodes = siblings[:1]
    elif own:  # `edge_index_s` goes with `x_s`; `bond_edge_index` may join anything
        nodes = [x for x in nodes if own <= words_of(x.field)] or (nodes and siblings)
    rows = Counter(x.field for x in nodes if _is_row(x))
    tensors = [x for x in nodes if x.shape and not _is_row(x)]
    sizes = [*rows.values(), *(max(x.shape[:-1] or x.shape) for x in tensors)]
    stated = (x.node for x in nodes if words_of(x.field) & {"num", "n"})
    return max([*sizes, *(number for number in stated if type(number) is int)], default=None)


def _out_of_range(leaf: Leaf, ends: Array, limits: tuple[int, int]) -> Finding | None:
    lowest, highest = int(ends.min()), ends.max(axis=1).tolist()
    side = next((side for side in (0, 1) if highest[side] >= limits[side]), None)
    if side is not None:
        node, limit = highest[side], limits[side]
    elif lowest < 0 and ((ends[0] < 0) != (ends[1] < 0)).any():  # -1 at both ends is padding
        node, limit = lowest, max(limits)
    else:
        return None
    message = f"has an edge to node {node:,}, and {count(limit, 'node')}"
    message += f", 0 to {limit - 1:,}" if limit else ""
    hint = "A graph layer fails on it or, in a batch, joins two graphs. "
    hint += "Do the nodes count from 1?" if node == limit and lowest > 0 else EDGE_RANGE.cure
    is_guess = leaf.reading.evidence == "values"
    path = leaf.path[:-1] if _is_row(leaf) else leaf.path
    return EDGE_RANGE(message, path, severity="warning" if is_guess else None, hint=hint)


def _not_offset(leaf: Leaf, ends: Array, sample: Sample) -> Finding | None:
    """Report a batch whose edges were concatenated without offsets, so all are in one graph."""
    import numpy as np

    path = (*leaf.path[:-1], "batch")
    owner = next((numbers(x) for x in sample.leaves if x.path == path and x.is_integer), None)
    if not sample.is_batch or owner is None or owner.ndim != 1 or leaf.path[-1] != "edge_index":
        return None
    sizes = np.unique(owner, return_counts=True)[1]
    has_many = len(sizes) >= _MIN_GRAPHS and ends.shape[1] >= len(owner) / 2
    if not has_many or ends.max() >= sizes.max() or 2 * sizes.max() > len(owner):
        return None
    message = f"has {len(owner):,} nodes in {len(sizes)} graphs, and no edge beyond {ends.max():,}"
    hint = "Add to each graph's edges the number of nodes before it, as PyG's DataLoader does."
    return EDGE_RANGE(message, leaf.path, severity="warning", hint=hint)
