"""Which axes of a shape are the channels, rows and columns of an image.

A layout has a letter for each axis: B item, T frame, C channel, H row, W column.
"""

from collections.abc import Sequence

from trainvet.conventions import field_roles
from trainvet.conventions.field_facts import pil_mode
from trainvet.core.tensor import Tensor

COLOUR_CHANNELS = (3, 1, 4)  # the likeliest first
MIN_SIDE = 4
MIN_PLAIN_SIDE = 16  # of an image that has neither channels nor a name
_MAX_BANDS = 16
_MAX_TABLE_WIDTH, _MIN_TABLE_RATIO = 16, 32  # a matrix this long and thin is rows of numbers
NamedTensor = tuple[Tensor, frozenset[str]]  # with the words of its field's name


def channel_axis(shape: Sequence[int], is_sample: bool = False) -> int | None:
    """Return the negative index of the channel axis, or None unless these are clearly images.

    Unlike `guess_layout`, it refuses a shape such as 32×32×8, which a batch of sequences has too.
    `is_sample` says that no axis counts items, so that four axes are those of one video.
    """
    if len(shape) < 3:
        return None
    is_multiband = 0 < shape[-3] <= _MAX_BANDS < min(shape[-2:])
    has_frames = len(shape) == 5 or (is_sample and len(shape) == 4)
    return _colour_axis(shape, has_frames) or (-3 if is_multiband else None)


def guess_layout(
    shape: Sequence[int], words: frozenset[str] = frozenset(), is_stack: bool = False
) -> str | None:
    """Return the likeliest layout of 3 to 5 axes, or None for any other number.

    `words` are those of the field's name. `is_stack` says that the first axis counts items.
    """
    if not 3 <= len(shape) <= 5:
        return None
    is_video = bool(words & field_roles.VIDEO)
    is_one_video = is_video and not is_stack
    axis = _colour_axis(shape, has_frames=len(shape) == 5 or (len(shape) == 4 and is_one_video))
    first, middle, last = shape[-3:]
    if len(shape) == 3:
        if not is_stack and (axis or first == middle != last):
            return "CHW" if axis == -3 else "HWC"
        return "THW" if is_one_video else "BHW"
    has_bands_last = middle != last and (first == middle or last < first)
    if len(shape) == 5:
        return {-3: "BTCHW", -1: "BTHWC", -4: "BCTHW"}[axis or (-1 if has_bands_last else -3)]
    if axis:
        layout = {-3: "BCHW", -1: "BHWC", -4: "CBHW"}[axis]
        return layout.replace("B", "T") if is_one_video else layout
    if shape[0] == 3 and not (is_stack or has_bands_last or words & field_roles.MAP):
        return "CTHW"
    return "BTHW" if is_video else "BHWC" if has_bands_last else "BCHW"


def _colour_axis(shape: Sequence[int], has_frames: bool) -> int | None:
    """Return the axis that has 3, 1 or 4 channels. In a video it may come before the frames."""
    for channels in COLOUR_CHANNELS:
        for axis in (-3, -1, -4) if has_frames else (-3, -1):
            sides = shape[-3:-1] if axis == -1 else shape[-2:]
            if shape[axis] == channels and min(sides) >= MIN_SIDE:
                return axis
    return None


def image_size(shape: Sequence[int]) -> tuple[int, int] | None:
    """Return the height and width of an image or a video, or of a batch of them."""
    if len(shape) < 2:
        return None
    has_channels_last = len(shape) > 2 and _colour_axis(shape, has_frames=False) == -1
    height, width = shape[-3:-1] if has_channels_last else shape[-2:]
    return height, width


def layout_of(
    tensor: Tensor, given: str | None, words: frozenset[str], has_items: bool
) -> str | None:
    """Return the tensor's layout, or None if it holds no images."""
    shape, element = tensor.shape, tensor.element
    if not (tensor.has_data and tensor.size and element.is_numeric):
        return None
    if element.values_per_element > 1:
        return None
    if given and len(given) == len(shape):
        return given
    if pil_mode(tensor):
        return "HWC"[: len(shape)]
    is_integer = element.kind in ("int", "bool")
    if (is_integer and words & field_roles.TOKENS) or (len(shape) < 4 and words & field_roles.ROWS):
        return None
    if len(shape) == 2:
        is_named = words & (field_roles.ANY_MASK | field_roles.TARGET | field_roles.IMAGE)
        is_mask = is_named and not words & field_roles.PADDING_MASK
        is_map = not is_integer or (not has_items and (is_mask or element.size == 1 or not words))
        layout = "HW" if is_map else None
    else:
        are_labels = len(shape) == 3 and is_integer and element.size > 2 and shape[0] != 3
        layout = guess_layout(shape, words, has_items or are_labels)
    if not layout:
        return None
    short, long = sorted(shape[layout.index(side)] for side in "HW")
    is_table = short < _MAX_TABLE_WIDTH and long > _MIN_TABLE_RATIO * short
    return None if short < MIN_SIDE or is_table else layout


def has_row_per_item(matrix: NamedTensor, others: Sequence[NamedTensor], is_batch: bool) -> bool:
    """Whether a matrix is a batch of rows, and no image. `others` are as long as it is."""
    tensor, words = matrix
    if words & (field_roles.IMAGE | field_roles.MAP) or pil_mode(tensor):
        return False
    return is_batch or any(
        (len(other.shape) > 2 and tensor.shape not in (other.shape[-2:], other.shape[-3:-1]))
        or (len(other.shape) == 1 and (not other_words or other_words & field_roles.LABEL))
        or (other.shape == tensor.shape and other_words & field_roles.TOKENS)
        for other, other_words in others
    )
