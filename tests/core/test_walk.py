"""Traversing trees, and looking up their entries."""

import gc

import pytest

import trainvet
from trainvet.core import collector
from trainvet.core.paths import Globs
from trainvet.core.tensor import Tensor, unreadable
from trainvet.core.tree import Fields, Items
from trainvet.core.walk import set_tensors_apart, walk


def mapping(**entries):
    return Fields.of("dict", entries, entries.values())


def test_tensors_are_set_apart_in_the_order_of_the_walk():
    shared = mapping(w=unreadable("a"), n=1)
    root = mapping(a=shared, b=Items("list", [unreadable("b"), shared]), c=Items("list", [1, 2]))
    root.add("itself", root)
    visits = list(walk(root))
    others, tensors = set_tensors_apart(root)
    assert tensors == [visit.node for visit in visits if isinstance(visit.node, Tensor)]
    assert [(visit.path, visit.same_as) for visit in others] == [
        ((), None),
        (("a",), None),
        (("a", "n"), None),
        (("b",), None),
        (("b", 1), ("a",)),
        (("c",), None),
        (("itself",), ()),
    ]


def test_a_search_yields_only_the_ancestors_of_matches():
    root = mapping(a=mapping(x=1), b=mapping(c=mapping(y=mapping(z=2)), y=3))
    paths = ["/".join(visit.path) for visit in walk(root, Globs(["*y"]))]
    assert paths == ["", "b", "b/c", "b/c/y", "b/c/y/z", "b/y"]


@pytest.mark.parametrize("only", [None, Globs(["*z"])])
@pytest.mark.parametrize(("variable", "needed"), [("DEPTH", 3), ("PATH_TEXT", 3 * 601 + 2 + 4)])
def test_the_limits_hold_exactly(variable, needed, only, monkeypatch):
    root = mapping(**{"k" * 600: mapping(y=mapping(z=1))})
    monkeypatch.setenv(f"TRAINVET_MAX_{variable}", str(needed))
    assert len(list(walk(root, only))) == 4
    monkeypatch.setenv(f"TRAINVET_MAX_{variable}", str(needed - 1))
    with pytest.raises(trainvet.TrainvetError, match="needs more than"):
        list(walk(root, only))


def test_keys_that_are_equal_or_look_alike_stay_apart():
    keys = [1, 1.0, True, "1", b"1", "b'1'", None, "None"]
    fields = Fields.of("dict", keys, range(len(keys)))
    assert [fields[key] for key in keys] == list(range(len(keys)))
    assert 2 not in fields and fields.get("2") is None


def test_the_collector_is_left_as_it_was():
    was_enabled = gc.isenabled()
    with pytest.raises(KeyError), collector.paused():
        with collector.paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled() == was_enabled
