"""Reading strided views in another order: the C and its twin, against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainvet.core import boxes
from trainvet.core.errors import FileChangedError
from trainvet.core.storage import Memory, Window
from trainvet.core.tensor_data import _gather, gather
from trainvet.core.tensor_data.gather import Axis
from trainvet.sources.io.local import LocalFile

DATA = np.random.default_rng(0).bytes(1 << 20)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("gather") / "data"
    path.write_bytes(b"abc" + DATA)
    return Window(LocalFile(str(path)), 3, len(DATA))


@st.composite
def views(draw):
    """An item's size, a shape and strides: permuted, with gaps, and perhaps expanded."""
    item = draw(st.sampled_from([1, 2, 4, 8, 12, 16]))
    shape = draw(st.permutations([draw(st.integers(1, most)) for most in (3, 20, 140)]))
    strides, stride = [0] * 3, item
    for axis in draw(st.permutations(range(3))):
        stride *= draw(st.sampled_from([1, 1, 1, 2]))
        strides[axis] = stride * draw(st.sampled_from([1, 1, 1, 1, 0]))
        stride *= shape[axis]
    return item, shape, strides


@given(view=views(), piece=st.sampled_from([700, 1 << 20]), gap=st.sampled_from([8, 2048]))
def test_any_view_in_c_and_in_python(view, piece, gap, file):
    item, shape, strides = view
    shape = [1, *shape[1:]] if boxes.span(shape, strides) + item > len(DATA) else shape
    if boxes.span(shape, strides) + item > len(DATA):
        return
    expected = np.ndarray(shape, f"V{item}", DATA, 0, strides).tobytes()
    for backend, source in ((_gather, file), (_gather, Memory(DATA)), (None, file)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gather, "_backend", backend)
            patch.setattr(gather, "_BYTES_PER_PIECE", piece)
            patch.setattr(gather, "_MAX_LOCAL_GAP", gap)
            target = memoryview(bytearray(len(expected)))
            axes = map(Axis, shape, strides, boxes.row_major(shape, item))
            gather.gather(target, source, 0, item, axes)
            assert target == expected == gather.packed(memoryview(DATA), item, shape, strides)


@pytest.mark.parametrize("item", [1, 2, 4, 8])
def test_a_transposition_with_ragged_edges(item):
    values = np.frombuffer(DATA, f"u{item}", 150 * 37).reshape(150, 37)
    for view in (values.T, values.reshape(37, 150).T):
        assert gather.row_major_bytes(view) == view.tobytes()


@pytest.mark.parametrize(
    ("item", "axes"),
    [
        (0, []),
        (9, []),
        (4, [(3, 4, 0)]),
        (4, [(3, 0, 4)]),
        (1, [(0, 1, 1)]),
        (1, [(2, -1, 1)]),
        (1, [(2**62, 2**62, 2**62)]),
        (1, [(1, 0, 0)] * 65),
    ],
)
def test_the_c_refuses_what_lies_outside_its_buffers(item, axes):
    with pytest.raises(ValueError, match="do not fit"):
        _gather.copy(bytearray(8), bytes(8), item, axes)


def test_a_file_that_shrinks_gives_its_usual_error(tmp_path):
    (path := tmp_path / "data").write_bytes(DATA)
    file = LocalFile(str(path))
    path.write_bytes(DATA[:9000])
    with pytest.raises(FileChangedError):
        gather.gather(memoryview(bytearray(40)), file, 0, 4, [Axis(10, 8000, 4)])


@pytest.mark.parametrize(("limit", "expected"), [(36, [5, 7]), (35, [5, 7]), (34, [4, 7])])
def test_a_shape_that_fits_is_one_tile(limit, expected):
    assert boxes.tile_shape((5, 7), limit, [(7, 1)]) == expected


@pytest.mark.parametrize("shape", [(2**14, 2**14), (2**20, 2**20), (3, 2**30), (2**30, 50)])
def test_tiles_have_long_runs_in_both_orders_at_any_size(shape):
    orders = boxes.row_major(shape), (1, shape[0])
    tile = boxes.tile_shape(shape, 2**22, orders)
    assert tile[0] * tile[1] <= 2**22
    assert min(boxes.run_length(tile, shape, order) for order in orders) >= 2**11
