"""The kinds of field, and the plain facts from which `kinds` tells them."""

from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

from trainvet.conventions.field_roles import words_of
from trainvet.core.dtypes import Array
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Node, Path

Kind = Literal[
    "image",
    "video",
    "audio",  # a waveform
    "class-mask",  # also a binary mask, or one mask for each object
    "boxes",
    "keypoints",
    "token-ids",
    "attention-mask",
    "token-labels",  # the ids to predict, a transcript, or a tag for each token
    "lengths",
    "graph-edges",
    "table",  # a row of features
]
KINDS: tuple[Kind, ...] = get_args(Kind)
Evidence = Literal["option", "type", "model", "name", "values"]  # the strongest first
IGNORE_INDEX = -100  # the label that torch's losses ignore by default
MAX_TAGS = 1000  # Higher labels of a sequence are words, and not classes.


class Reading(NamedTuple):
    """What a field was taken for, and on what evidence."""

    kind: Kind | None = None
    evidence: Evidence | None = None
    box_format: str | None = None  # only if its type or the user says so


UNKNOWN = Reading()


class FieldFacts(NamedTuple):
    """One field of a sample or a batch. Of a list of tensors, it describes one."""

    path: Path
    shape: tuple[int, ...]
    number: str  # "int", "float" or "bool"; anything else has no kind
    read: Callable[[], Array | None]  # decoded values, or some of the first items'
    node: Node = None  # a Tensor says whether it is PIL's or torchvision's
    is_batched: bool = False  # its first axis counts samples

    @property
    def words(self) -> frozenset[str]:
        return words_of(self.path)

    @property
    def item_shape(self) -> tuple[int, ...]:
        return self.shape[1:] if self.is_batched else self.shape

    @property
    def is_one_integer(self) -> bool:
        return self.number == "int" and self.item_shape in ((), (1,))

    @property
    def is_real(self) -> bool:
        return self.number in ("int", "float", "bool")

    def is_binary(self) -> bool:
        values = self.read()
        return values is not None and bool(((values == 0) | (values == 1)).all())

    def has_waveform_shape(self, min_length: int) -> bool:
        *channels, length = sorted(self.item_shape) or [-1]
        return length >= min_length and channels in ([], [1], [2])


def pil_mode(node: Node) -> str | None:
    """Return a mode such as "RGB" for a PIL image, or else None."""
    layout = node.layout if isinstance(node, Tensor) else ""
    return layout.removeprefix("PIL ") if layout.startswith("PIL ") else None
