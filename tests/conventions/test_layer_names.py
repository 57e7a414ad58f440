"""Shortening lists of layer names."""

import re
from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from trainvet.conventions.layer_names import fold_names, summarize_names

PATTERNS = ("h.{}.bias", "h.{}.ln_{}.weight", "h.{}.e.{}.w", "s.{}.b.{}.c.{}", "conv{}_{}", "{:02}")
NUMBER = st.integers(0, 3) | st.integers(8, 11)
NAME = st.builds(str.format, st.sampled_from(PATTERNS), NUMBER, NUMBER, NUMBER)


def expand(folded):
    """Yield every name that a fold such as `h.{0..2,5}.bias` implies."""
    choices = []
    for index, part in enumerate(re.split(r"[{}]", folded)):
        choices.append([])
        for span in part.split(",") if index % 2 else [part]:
            if index % 2 and ".." in span:
                first, last = span.split("..")
                width = len(first) if first.startswith("0") else 0
                choices[-1] += [str(n).zfill(width) for n in range(int(first), int(last) + 1)]
            else:
                choices[-1].append(span)
    return map("".join, product(*choices))


@given(st.lists(NAME, max_size=60, unique=True))
def test_a_fold_implies_exactly_the_names_given(names):
    assert sorted(name for folded in fold_names(names) for name in expand(folded)) == sorted(names)


def test_several_numbers_fold_only_where_every_combination_exists():
    names = [f"h.{block}.e.{expert}" for block in range(3) for expert in range(2)]
    assert fold_names(names) == ["h.{0..2}.e.{0,1}"]
    assert fold_names(names[:-1]) == ["h.{0..2}.e.0", "h.0.e.1", "h.1.e.1"]


def test_a_brief_fold_elides_numbers_and_counts_them():
    assert fold_names([f"h.{n}.bias" for n in range(0, 12, 2)], brief=True) == [
        "h.{0,2,…,10}.bias ×6"
    ]


def test_many_unlike_names_are_summarized_by_prefix():
    names = [f"{part}.{leaf}.weight" for part in ("encoder", "decoder") for leaf in "qkv"]
    assert summarize_names(names) == "encoder.*, decoder.*"
