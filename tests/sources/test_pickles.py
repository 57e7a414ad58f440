"""Python and NumPy values in pickles, npy and npz files."""

import argparse
import collections
import dataclasses
import datetime
import enum
import pathlib
import pickle
import sys
import types

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import alarms, assert_stats, document_of, found
from hypothesis import given
from hypothesis import strategies as st

import trainvet
from trainvet.core.tree import Fields, Items

PROTOCOLS = range(6)


def dumped(value, folder, protocol=None):
    (folder / "file").write_bytes(pickle.dumps(value, protocol))
    return folder / "file"


def plain(node):
    if isinstance(node, Fields):
        return {key: plain(value) for key, value in node.items()}
    if isinstance(node, Items):
        return {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}[node.type_name](
            map(plain, node)
        )
    return node


scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)
values = st.recursive(
    scalars
    | st.complex_numbers(allow_nan=False)
    | st.sets(st.integers())
    | st.frozensets(st.text()),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(scalars | st.tuples(scalars, scalars), inner)
    ),
    max_leaves=15,
)


@given(value=values, protocol=st.sampled_from(PROTOCOLS))
def test_plain_values_read_back_equal(value, protocol, tmp_path_factory):
    path = dumped([value], tmp_path_factory.mktemp("values"), protocol)
    assert plain(trainvet.load(path)) == [value]
    result = trainvet.show(path)
    assert document_of(result)["tensors"] == []
    assert result.to_text(width=60).replace("\n", "").isprintable()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_long_lists_strings_and_bytes(protocol, tmp_path):
    floats = np.random.default_rng(0).random(2501).tolist()
    value = {
        "floats": floats,
        "mixed": [*floats, None, "x"],
        "text": "é" * 9000,
        "bytes": bytes(range(256)) * 99,
    }
    assert plain(trainvet.load(dumped(value, tmp_path, protocol))) == value


Point = collections.namedtuple("Point", "x y")


class Color(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Inner:
    grid: object


@dataclasses.dataclass(slots=True)
class Outer:
    inner: Inner


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__.update(items)


@pytest.mark.parametrize("protocol", [2, 5])
def test_objects_keep_their_class_and_fields(protocol, tmp_path):
    value = {
        "args": argparse.Namespace(lr=0.1),
        "outer": Outer(Inner(np.ones(3))),
        "point": Point(1, 2),
        "color": Color.RED,
        "default": collections.defaultdict(list, a=[1]),
        "deque": collections.deque([1, 2], 5),
        "attributes": AttributeDict(a=1),
        "path": pathlib.PurePosixPath("/data/x"),
        "when": datetime.datetime(2020, 1, 2, 3, 4, 5),
        "size": torch.Size([2, 3]),
        "device": torch.device("cuda:1"),
        "class": torch.optim.SGD,
    }
    tree = trainvet.load(dumped(value, tmp_path, protocol))
    assert (tree["args"].type_name, tree["args"]["lr"]) == ("argparse.Namespace", 0.1)
    assert tree["outer"]["inner"]["grid"].numpy().tolist() == [1, 1, 1]
    assert (tree["point"][1], tree["color"][0], tree["path"]) == (2, "red", "/data/x")
    assert (tree["default"]["a"], tree["deque"], tree["size"]) == ([1], [1, 2], (2, 3))
    assert list(tree["attributes"].items()) == [("a", 1)]
    texts = [str(tree[key]) for key in ("when", "device", "class")]
    assert texts == ["2020-01-02 03:04:05", "torch.device(cuda:1)", "torch.optim.sgd.SGD"]


def test_a_whole_model_whose_class_is_not_installed(save, monkeypatch):
    net = type("Net", (torch.nn.Module,), {"__module__": "models"})()
    net.fc = torch.nn.Linear(3, 2)
    net.fc.bias.data[1] = np.nan
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "models", types.SimpleNamespace(Net=type(net)))
        path = save(net)
    result = trainvet.show(path)
    assert alarms(result) == [("error", "nan", ("_modules", "fc", "_parameters", "bias"))]
    assert "it needs models.Net" in result.findings[1].message
    assert document_of(result)["tree"]["type"] == "models.Net"
    assert "\nmodels.Net\n" in str(result)


def test_cycles_and_shared_containers_are_back_references(save):
    shared = {"w": torch.ones(2)}
    value = {"a": shared, "b": shared}
    shared["up"] = value
    path = save(value)
    a, b = document_of(trainvet.show(path))["tree"]["entries"]
    assert (a["entries"][1]["path"], b["kind"], b["path"]) == ([], "reference", ["a"])
    assert trainvet.load(path)["b"]["up"]["a"]["w"].shape == (2,)
    assert [t.path for t in trainvet.show(path, only="*b/w").tensors] == [("b", "w")]
    assert "no path matches typo" in str(trainvet.show(path, only=["a", "typo"]).skipped)


def test_keys_one_and_quote_one_stay_apart(save):
    path = save({1: torch.zeros(1), "1": torch.ones(1), "a/b": torch.ones(1)})
    result = trainvet.show(path)
    assert [t["path"] for t in document_of(result)["tensors"]] == [[1], ["1"], ["a/b"]]
    assert "\n'1' " in str(result) and "\n1 " in str(result)
    assert trainvet.load(path)[np.int64(1)].numpy() == 0
    assert [t.path for t in trainvet.show(path, only=r"a\/b").tensors] == [("a/b",)]


def test_several_dumps_in_one_file(tmp_path):
    (tmp_path / "log").write_bytes(pickle.dumps({"a": 1}) + pickle.dumps(np.array([np.nan])))
    assert found(trainvet.show(tmp_path / "log")) == [("warning", "nan", (1,))]


grid = np.random.default_rng(0).standard_normal((30, 50, 2)) * 50
ARRAYS = {
    **{
        code: abs(grid).astype(code)
        for code in ("?", "i1", "u2", ">i4", "u8", "f2", "f4", ">f8", "c8", ">c16")
    },
    "fortran": np.asfortranarray(grid),
    "permuted": grid.transpose(1, 0, 2),
    "strided": grid[::2, ::-3],
    "0-d": np.array(3.5),
    "empty": np.zeros((0, 2)),
    "large": np.tile(grid, (60, 1, 1)),
}


@pytest.mark.parametrize("container", [*PROTOCOLS, "npy", "npz", "compressed", "torch", "live"])
def test_numpy_arrays(container, tmp_path, save):
    for name, array in ARRAYS.items():
        source = tmp_path / "file"
        if container in PROTOCOLS:
            source = dumped({"x": array}, tmp_path, container)
        elif container in ("torch", "live"):
            source = save({"x": array}) if container == "torch" else array
        else:
            with open(source, "wb") as file:
                writer = {"npz": np.savez, "compressed": np.savez_compressed}.get(container)
                writer(file, x=array) if writer else np.save(file, array)
        result = trainvet.show(source)
        assert not alarms(result), name
        assert (result.tensors[0].dtype, result.tensors[0].shape) == (array.dtype.name, array.shape)
        assert_stats(result.tensors[0].stats, array)
        if container != "live":
            tree = trainvet.load(source)
            np.testing.assert_array_equal(
                np.asarray(tree if container == "npy" else tree["x"]), array
            )


@pytest.mark.parametrize("container", ["npy", "pickle", "live"])
def test_structured_string_date_and_object_arrays(container, tmp_path):
    def shown(array):
        np.save(tmp_path / "file.npy", array)
        sources = {"npy": tmp_path / "file.npy", "pickle": dumped(array, tmp_path), "live": array}
        return trainvet.show(sources[container])

    records = np.zeros(
        3, np.dtype([("id", "u1"), ("xy", ">f4", (2,)), ("in", [("v", "f8")])], align=True)
    )
    records["xy"][2, 1] = np.nan
    records["in"]["v"] = [1, 2, 6]
    result = shown(records)
    assert [(t.path, t.shape) for t in result.tensors] == [
        (("id",), (3,)),
        (("xy",), (3, 2)),
        (("in", "v"), (3,)),
    ]
    assert (result.findings[0].index, result.tensors[2].stats.mean) == ((2, 1), 3)
    assert "['cat', 'horse']" in str(shown(np.array(["cat", "horse"])))
    assert "2021-03-04" in str(shown(np.array(["2021-03-04"], "M8[D]")))
    ragged = shown(np.array([np.ones(2), np.ones(3), "x"], object))
    assert [t.shape for t in ragged.tensors] == [(2,), (3,)]


def test_numpy_scalars_become_numbers(tmp_path):
    value = [
        np.float64(0.5),
        np.float16(2),
        np.int8(-3),
        np.bool_(True),
        np.str_("é"),
        np.complex64(1j),
        ml_dtypes.bfloat16(1.5),
    ]
    assert list(trainvet.load(dumped(value, tmp_path, 2))) == [0.5, 2, -3, True, "é", 1j, 1.5]


def test_a_dict_saved_with_np_save(tmp_path):
    np.save(tmp_path / "file.npy", {"a": np.arange(3)})
    assert trainvet.load(tmp_path / "file.npy")["a"].shape == (3,)


def test_python_2_pickle(tmp_path):
    (tmp_path / "old").write_bytes(
        b"(dp0\nS'caf\\xc3\\xa9'\np1\n(lp2\nL5L\naU\x01\xffac__builtin__\nset\n((lI1\natRas."
    )
    assert plain(trainvet.load(tmp_path / "old")) == {"café": [5, b"\xff", {1}]}


def test_record_arrays_and_variable_length_strings(tmp_path):
    pytest.importorskip("numpy", minversion="2")  # for StringDType
    value = [np.rec.array([(1.5, 1)], names="a,b"), np.array(["ab"], np.dtypes.StringDType())]
    path = dumped(value, tmp_path)
    assert not trainvet.show(path).findings
    assert (trainvet.load(path)[0]["a"].numpy(), trainvet.load(path)[1]) == (1.5, ["ab"])


def test_composite_keys_stay_apart(save):
    value = {("a", (1, 2)): 1, ("a", (3, 4)): 2, torch.ones(1): 3, torch.ones(2): 4}
    for source in (value, save(value)):
        keys = [entry["key"] for entry in document_of(trainvet.show(source))["tree"]["entries"]]
        assert keys == ["('a', (1, 2))", "('a', (3, 4))", "<Tensor 2>", "<Tensor 3>"]
    assert trainvet.load(save(value))["a", (3, 4)] == 2
