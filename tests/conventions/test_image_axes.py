"""The axes of images, as `view`, `audit`, `scan` and the pictures on pages read them."""

from itertools import product

import numpy as np
import pytest
from PIL import Image

import trainvet
from trainvet.conventions.image_axes import channel_axis, guess_layout


@pytest.mark.parametrize(
    ("shape", "layout", "axis"),
    [
        ((3, 32, 32), "CHW", -3),
        ((1, 28, 28), "CHW", -3),
        ((4, 4, 4), "CHW", -3),
        ((3, 32, 4), "CHW", -3),
        ((4, 32, 3), "HWC", -1),
        ((32, 32, 1), "HWC", -1),
        ((3, 32, 3), "BHW", None),  # too narrow either way
        ((8, 32, 32), "BHW", -3),  # bands or items: both are planes along the first axis
        ((32, 32, 8), "HWC", None),  # may be sequences, so it is only drawn
        ((32, 32, 32), "BHW", None),
        ((64, 28, 28), "BHW", None),  # label maps
        ((8, 128, 16), "BHW", None),  # sequences
        ((500, 3), None, None),  # a table
        ((2, 3, 32, 32), "BCHW", -3),
        ((2, 32, 32, 3), "BHWC", -1),
        ((2, 8, 32, 32), "BCHW", -3),
        ((2, 32, 32, 8), "BHWC", None),
        ((3, 8, 32, 32), "CTHW", -3),  # the last batch of a pass may have three items
        ((2, 8, 3, 32, 32), "BTCHW", -3),
        ((2, 3, 3, 32, 32), "BTCHW", -3),
        ((2, 8, 6, 32, 32), "BTCHW", -3),
        ((2, 8, 32, 32, 3), "BTHWC", -1),
        ((2, 3, 4, 32, 32), "BCTHW", -4),
        ((2, 3, 16, 112, 112), "BCTHW", -4),
        ((2, 1, 64, 64, 64), "BCTHW", -4),
    ],
)
def test_shapes(shape, layout, axis):
    assert (guess_layout(shape), channel_axis(shape)) == (layout, axis)


@pytest.mark.parametrize("rank", [4, 5])
def test_a_batch_has_the_same_channels_for_every_command(rank):
    for shape in product((1, 2, 3, 4, 8, 16, 32), repeat=rank):
        if axis := channel_axis(shape):
            assert guess_layout(shape, is_stack=True)[axis] == "C", shape


def test_a_page_shows_a_live_image_whole_and_a_large_cube_in_part():
    assert trainvet.show({"x": Image.new("LA", (30, 20))}).to_html().count("<img") == 1
    assert trainvet.show({"x": np.zeros((210, 210, 210), "uint8")}).to_html().count("<img") == 8


@pytest.mark.parametrize("shape", [(3, 6, 16, 16), (6, 3, 16, 16), (6, 16, 16, 3)])
def test_one_video_has_three_channels_wherever_they_are(shape):
    (field,) = trainvet.audit([np.zeros((1, *shape))], timeout=0).fields
    assert len(field.channels) == 3
