"""The texts in a batch, for `trace` and `view`. Only their own fields are read."""

from collections.abc import Sequence

import numpy as np

from trainvet.conventions.kinds.stated import StatedKind
from trainvet.core.dtypes import Array
from trainvet.core.paths import Globs
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Node
from trainvet.pictures.fields.batch_fields import BatchField, batch_fields
from trainvet.pictures.fields.kinds import assign_kinds, numbers
from trainvet.pictures.sheets import DrawOptions
from trainvet.tokens.options import TokenOptions
from trainvet.tokens.rows import Rows, column, part_of, rows_in

_MAX_VALUES = 1 << 24  # of one field; more are a whole corpus


def texts_in(
    root: Node,
    options: TokenOptions,
    stated: Sequence[StatedKind],
    *,
    is_batch: bool,
    size: int | None,
    only: Globs | None = None,
) -> list[Rows]:
    """Return the token rows. `is_batch` and `size` are a loader's, and show which axis is time."""
    fields = batch_fields(root, only, is_batch=True)
    assign_kinds(fields, DrawOptions(kinds=tuple(stated)), is_batch)
    if not any(field.reading.kind in ("token-ids", "token-labels") for field in fields):
        return []
    columns = [
        column(field.path, field.reading, arrays)
        for field in fields
        if part_of(field.path, field.reading) and (arrays := _arrays(field, size))
    ]
    selected = {field.path for field in fields if field.is_selected}
    texts = rows_in(columns, has_tokenizer=options.tokenizer is not None)
    return [rows for rows in texts if len(rows.ids) and selected & {rows.path, rows.labels_path}]


def _arrays(field: BatchField, size: int | None) -> list[Array]:
    arrays = []
    for node in field.members.values():
        if (values := numbers(node, _MAX_VALUES)) is not None:
            is_integer_list = not isinstance(node, Tensor) and (np.abs(values) < 2**53).all()
            arrays.append(values.astype(np.int64) if is_integer_list else values)
    if not field.depth and arrays and arrays[0].shape[1:] == (size,) != arrays[0].shape[:1]:
        return [arrays[0].T]
    return arrays
