from trainvet.core.text import in_natural_order


def test_columns_follow_their_names_and_ties_keep_their_order():
    names, values = in_natural_order(["a10", "a02", "b", "a2", "a1"], [{n: n} for n in range(5)])
    assert names == ["a1", "a02", "a2", "a10", "b"]
    assert values == [{n: n} for n in (4, 1, 3, 0, 2)]
