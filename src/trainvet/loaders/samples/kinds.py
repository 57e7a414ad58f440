"""Giving each leaf its kind. It is decided once for each form of sample, and then looked up."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial

from trainvet.conventions.box_formats import named_box
from trainvet.conventions.field_facts import FieldFacts, Kind, Reading
from trainvet.conventions.field_roles import ABOUT_TOKENS, ANY_ITEM, UNTRANSFORMED, words_of
from trainvet.conventions.image_axes import image_size
from trainvet.conventions.kinds.deciding import ModelUse, kinds_of
from trainvet.conventions.kinds.partners import partner_of
from trainvet.conventions.kinds.stated import StatedKind
from trainvet.conventions.name_words import path_words
from trainvet.core.dtypes import Array, decode
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Path
from trainvet.loaders.index_limits import IndexLimit
from trainvet.loaders.samples.leaves import Leaf

_MAX_FORMS = 256


class KindReader:
    def __init__(self, stated: Sequence[StatedKind] = ()) -> None:
        self.stated = stated
        self._decided: dict[Hashable, dict[Path, Reading]] = {}

    def assign(
        self, leaves: Sequence[Leaf], is_batch: bool, limits: Sequence[IndexLimit] = ()
    ) -> None:
        """Set each leaf's `reading`. `limits` show what a script's embeddings and losses took."""
        firsts = {leaf.field: leaf for leaf in leaves[::-1]}
        form = (is_batch, *[(f, x.dtype, len(x.shape), 0 in x.shape) for f, x in firsts.items()])
        if (readings := self._decided.get(form)) is None:
            paths = dict.fromkeys(leaf.field for leaf in leaves)
            facts = [_facts(firsts[path], is_batch) for path in paths]
            readings = dict(zip(paths, kinds_of(facts, self.stated, _uses(limits)), strict=True))
            if len(self._decided) < _MAX_FORMS:
                self._decided[form] = readings
        for leaf in leaves:
            leaf.reading = readings[leaf.field]


def _facts(leaf: Leaf, is_batch: bool) -> FieldFacts:
    number = "" if leaf.values is None and leaf.shape != (0,) else leaf.element.kind
    shape, number = ((4,), "float") if named_box(leaf.node) else (leaf.shape, number)
    is_batched = is_batch and ANY_ITEM not in leaf.field
    return FieldFacts(leaf.field, shape, number, partial(numbers, leaf), leaf.node, is_batched)


def _is_vocabulary(limit: IndexLimit) -> bool:
    """Whether the embedding is of words, and not of positions or token types as in BERT."""
    return limit.size > 2 and not words_of(limit.path) & ABOUT_TOKENS


def _uses(limits: Sequence[IndexLimit]) -> dict[Path, ModelUse]:
    """Return how the model uses each field. Labels count as embedded only if nothing else is."""
    whole = [limit for limit in limits if limit.column is None and not limit.is_binary]
    embedded = {limit.path for limit in whole if limit.kind == "token" and _is_vocabulary(limit)}
    labels = {limit.path for limit in whole if limit.kind == "label"}
    uses: dict[Path, ModelUse] = dict.fromkeys(labels, "class loss")
    uses.update(dict.fromkeys(embedded - labels or embedded, "embedding"))
    return uses


def numbers(leaf: Leaf) -> Array | None:
    """Return a leaf's values in a dtype that NumPy computes with, if they are real numbers."""
    if leaf.values is None:
        import numpy as np

        return np.array(box[0]) if (box := named_box(leaf.node)) else None
    is_real = leaf.element.kind in ("int", "float", "bool")
    return decode(leaf.element, leaf.values) if is_real else None


def partner(leaf: Leaf, leaves: Sequence[Leaf], *kinds: Kind) -> Leaf | None:
    """Return the leaf of one of these kinds that goes with `leaf`, if that is clear."""
    candidates = [other for other in leaves if other.reading.kind in kinds and other is not leaf]
    index = partner_of(leaf.path, [other.path for other in candidates])
    return None if index is None else candidates[index]


def size_of_image(leaf: Leaf, leaves: Sequence[Leaf]) -> tuple[int, int] | None:
    """Return the size of the image that boxes or keypoints lie in; of several, the largest."""
    if isinstance(leaf.node, Tensor) and leaf.node.subclass and leaf.node.subclass.canvas:
        return leaf.node.subclass.canvas
    if path_words(leaf.field) & UNTRANSFORMED:
        return None
    own = partner(leaf, leaves, "image", "video")
    images = [own] if own else [other for other in leaves if other.kind in ("image", "video")]
    sizes = list(filter(None, (image_size(image.shape) for image in images)))
    return (max(h for h, _ in sizes), max(w for _, w in sizes)) if sizes else None


def gathered(leaves: Sequence[Leaf], kind: Kind, is_batch: bool) -> Iterable[tuple[Leaf, Array]]:
    """Return the values of each field of this kind. A list of single boxes or points is stacked."""
    own = [leaf for leaf in leaves if leaf.reading.kind == kind]
    return _gathered(own, is_batch) if own else ()


def _gathered(leaves: Sequence[Leaf], is_batch: bool) -> Iterator[tuple[Leaf, Array]]:
    import numpy as np

    lists: dict[Hashable, tuple[Leaf, list[Array]]] = {}
    for leaf in leaves:
        if (values := numbers(leaf)) is None or not values.size:
            continue
        if values.ndim != 1 or ANY_ITEM not in leaf.field:
            yield leaf, values
            continue
        sample = leaf.path[: leaf.field.index(ANY_ITEM) + 1] if is_batch else ()
        lists.setdefault((leaf.field, sample, values.shape), (leaf, []))[1].append(values)
    yield from ((leaf, np.stack(rows)) for leaf, rows in lists.values())
