"""How to read a field of boxes and what can be wrong with one, alike for `audit` and `view`."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

from trainvet.core.dtypes import Array
from trainvet.core.tree import Items, Node

LAYOUTS = ("xyxy", "xywh", "cxcywh", "yxyx")  # the likeliest first
Size = tuple[int, int]  # height and width
_MAX_NORMALISED = 1.5  # a box may stick out of its image
_PIXEL_SLACK, _SHARE_SLACK = 1.0, 0.01  # for rounding, and for pixels that are counted from 1
BoxFault = Literal["swapped", "no area", "outside", "sticks out"]  # the gravest first
_PIXELS_OUT, _SHARE_OUT = 1.5, 0.02  # by which annotations commonly overshoot
_YXYX_LEAD = 3  # in boxes, since one stray box may fit only with its axes exchanged


class BoxFormat(NamedTuple):
    layout: str = "xyxy"
    is_normalised: bool = False  # to 0..1 of the image's sides
    first_column: int = 0  # 1 after YOLO's class, and 2 after a batch index as well

    def __str__(self) -> str:
        return f"normalised {self.layout}" if self.is_normalised else self.layout

    def corners(self, rows: Array, size: Size | None = None) -> Array:
        """Return x1, y1, x2, y2 of each row, in pixels if the image's size is given."""
        import numpy as np

        boxes = rows[:, self.first_column : self.first_column + 4].astype(np.float64)
        if self.layout == "yxyx":
            boxes = boxes[:, [1, 0, 3, 2]]
        elif self.layout != "xyxy":
            if self.layout == "cxcywh":
                boxes[:, :2] -= boxes[:, 2:] / 2
            boxes[:, 2:] += boxes[:, :2]
        if self.is_normalised and size:
            boxes *= (size[1], size[0], size[1], size[0])
        return boxes

    def class_column(self, width: int) -> int | None:
        """Return the column that holds the class, in rows of this many numbers."""
        return self.first_column - 1 if self.first_column else 4 if width > 4 else None

    def fits(self, rows: Array, size: Size | None) -> Array:
        """Return whether each box has an area, and lies in the image if its size is known."""
        boxes = self.corners(rows)
        height, width = (1, 1) if self.is_normalised else size or (float("inf"),) * 2
        slack = _SHARE_SLACK if self.is_normalised else _PIXEL_SLACK
        near, far = boxes[:, :2], boxes[:, 2:]
        by_axis = (near >= -slack) & (near < far) & (far <= (width + slack, height + slack))
        fits: Array = by_axis[:, 0] & by_axis[:, 1]
        return fits


def is_padding(rows: Array) -> Array:
    """Return which rows only fill a tensor up: their coordinates are all 0 or -1, or not finite."""
    # The middle columns are coordinates wherever the class is.
    part = rows if rows.shape[1] == 4 else rows[:, rows.shape[1] - 4 : 4]
    is_filler = ((part == part[:, :1]) & (part <= 0)).all(axis=1)
    if rows.shape[1] > 4:
        is_filler &= (rows[:, -4:] <= 0).all(axis=1) | (rows[:, :4] <= 0).all(axis=1)
    padding: Array = is_filler | ~(abs(rows) < float("inf")).all(axis=1)
    return padding


def named_box(node: Node) -> tuple[list[float], str] | None:
    """Return the coordinates and the class of a row such as albumentations' (x, y, x, y, "dog")."""
    if not (isinstance(node, Items) and node.is_flat and len(node) in (5, 6)):
        return None
    match list(node.nodes)[:5]:
        case [*numbers, str(name)]:
            box = [float(n) for n in numbers if isinstance(n, int | float) and abs(n) < 1e300]
            return (box, name) if len(box) == 4 else None
    return None


def box_rows(values: Array) -> Array:
    """Return the boxes of an array of any shape as rows of 4 to 6 floats, without padding."""
    import numpy as np

    if not values.size or not values.ndim or values.shape[-1] not in (4, 5, 6):
        return np.empty((0, 4))
    rows: Array = values.reshape(-1, values.shape[-1]).astype(np.float64)
    return rows[~is_padding(rows)]


def guess_format(
    boxes: Sequence[tuple[Array, Size | None]], layout: str | None = None, name: str = ""
) -> BoxFormat:
    """Return the format that most of the boxes fit, given the `box_rows` of some images.

    `layout` is the one that their type or the user states, and `name` is their field's.
    """
    import numpy as np

    boxes = [(rows, size) for rows, size in boxes if len(rows)]
    boxes = [(rows, size) for rows, size in boxes if rows.shape[1] == boxes[0][0].shape[1]]
    if not boxes:
        return BoxFormat(layout or "xyxy")
    columns = columns_of(np.concatenate([rows for rows, _ in boxes]))
    counts = Counter[Hashable]()
    for rows, size in boxes:
        count_boxes(counts, columns, len(rows))
        for each in layouts_for(columns, layout):
            box_format = columns._replace(layout=each)
            counts[box_format] += int(box_format.fits(rows, size).sum())
    return usual_format(counts, layout, name) or columns


class _Seen(NamedTuple):
    """The key under which all boxes with these columns are counted."""

    columns: BoxFormat


def count_boxes(counts: Counter[Hashable], columns: BoxFormat, number: int) -> None:
    counts[_Seen(columns)] += number


def boxes_seen(counts: Counter[Hashable]) -> int:
    return sum(number for key, number in counts.items() if isinstance(key, _Seen))


def usual_format(
    counts: Counter[Hashable], layout: str | None = None, name: str = ""
) -> BoxFormat | None:
    """Return the format of a field, given `count_boxes` and how many boxes fit each format."""
    seen = {key.columns: number for key, number in counts.items() if isinstance(key, _Seen)}
    if not seen:
        return None
    columns = max(sorted(seen), key=seen.__getitem__)
    formats = [columns._replace(layout=each) for each in layouts_for(columns, layout)]
    name = name.rpartition(".")[2]  # a stored batch has its paths for names
    is_coco = name == "bbox" and not columns.is_normalised
    best = max(formats, key=lambda each: (counts[each], is_coco and each.layout == "xywh"))
    if best.layout == "yxyx" and not layout:
        rival = max(formats[:-1], key=counts.__getitem__)
        best = best if counts[best] - counts[rival] >= _YXYX_LEAD else rival
    if name != "boxes" or formats[0] != BoxFormat():
        return best
    # Small boxes fit any format, so some wrong ones must not overturn torchvision's convention.
    total, lead = seen[columns], counts[best] - counts[formats[0]]
    is_clear = counts[best] >= 0.9 * total and lead > max(1, total / 4)
    return best if is_clear else formats[0]


def layouts_for(columns: BoxFormat, stated: str | None = None) -> tuple[str, ...]:
    """Return the layouts to try, the likeliest first.

    Normalised boxes are rarely xywh, and their values cannot tell yxyx from xyxy.
    """
    if stated in LAYOUTS:
        return (stated,)
    if not columns.is_normalised:
        return LAYOUTS
    return ("cxcywh", "xyxy", "xywh") if columns.first_column else ("xyxy", "cxcywh", "xywh")


def columns_of(rows: Array) -> BoxFormat:
    """Return where the coordinates of some rows start, and whether they are normalised."""
    extra = rows.shape[1] - 4
    first = 0
    if extra:
        is_integer = (rows == rows.round()).all(axis=0)
        # Among whole pixels, a class in the last column is rarely beyond the box's right side.
        ends_in_corner = extra == 1 and (rows[:, 3:] > rows[:, 1:3]).all(axis=1).mean() >= 0.5
        if is_integer[:extra].all() and (ends_in_corner or not is_integer[4:].all()):
            first = extra
    largest = abs(rows[:, first : first + 4]).max(axis=1)
    return BoxFormat("xyxy", bool(2 * (largest <= _MAX_NORMALISED).sum() > len(rows)), first)


def has_class_column(rows: Array) -> bool:
    """Whether rows of over four numbers have whole ones at an end, unlike rotated or 3D boxes."""
    if rows.shape[1] == 4:
        return True
    is_integer = (rows == rows.round()).all(axis=0)
    is_last = is_integer[4] and (rows.shape[1] == 5 or bool((rows[:, 5] <= 1).all()))  # or a flag
    return bool(is_last or columns_of(rows).first_column)


def fault_of(corners: Sequence[float], size: Size | None) -> BoxFault | None:
    """Return the gravest fault of x1, y1, x2, y2. For normalised corners, `size` is (1, 1)."""
    left, top, right, bottom = corners
    if right < left or bottom < top:
        return "swapped"
    if right == left or bottom == top:
        return "no area"
    if size is None:
        return None
    height, width = size
    if not (0 <= left + right <= 2 * width and 0 <= top + bottom <= 2 * height):
        return "outside"  # with its centre
    slack = max(_SHARE_OUT * max(size), 0 if size == (1, 1) else _PIXELS_OUT)
    return "sticks out" if max(-left, -top, right - width, bottom - height) > slack else None
