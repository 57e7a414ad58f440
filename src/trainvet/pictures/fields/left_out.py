"""Saying why a field is not drawn."""

from trainvet.conventions import field_roles
from trainvet.core.tensor import Absent, Tensor
from trainvet.core.tree import Blob, Items
from trainvet.pictures.fields.batch_fields import BatchField

_BY_KIND = {
    "token-ids": "token ids",
    "token-labels": "token labels",
    "attention-mask": "an attention mask",
    "lengths": "lengths",
    "graph-edges": "a graph's edges",
    "table": "rows of features",
}


def reason_for(field: BatchField) -> str:
    first, reading = field.first, field.reading
    if reading.evidence == "option":
        return _BY_KIND.get(reading.kind or "none") or (
            f"its shape does not fit the kind {reading.kind}" if reading.kind else "as asked"
        )
    if reading.kind in _BY_KIND:
        return _BY_KIND[reading.kind]
    if field.path[-2:-1] == ("segmentation",) and field.path[-1] in ("counts", "size"):
        return "run-length masks are not decoded"
    if isinstance(first, Tensor):
        if isinstance(first.data, Absent):
            return first.data.reason
        if not any(isinstance(node, Tensor) and node.size for node in field.members.values()):
            return "empty"
        if field.words & field_roles.BOXES and len(first.shape) > 1:
            return "not rows of upright boxes"
        if len(first.shape) > 1 + field.is_batched:
            return "its shape or name is not that of an image"
        return "plain numbers" if first.element.is_numeric else "not numbers"
    value = first.nodes[0] if isinstance(first, Items) else first
    if isinstance(value, str) or (isinstance(value, Blob) and value.is_text):
        return "text"
    if isinstance(value, bytes | Blob):
        return "bytes that are not decoded"
    return "plain numbers" if isinstance(value, int | float) else "not an array"
