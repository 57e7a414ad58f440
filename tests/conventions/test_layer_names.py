"""Shortening lists of layer names."""

import re
from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from trainvet.conventions.layer_names import (
    NamePatterns,
    fold_names,
    pattern_of,
    patterns_of,
    summarize_names,
)
from trainvet.core.text import natural_sorted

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


ANY_NAMES = st.lists(NAME | st.text("a./01\xff\n", max_size=6), max_size=12)


@given(ANY_NAMES)
def test_many_names_at_once_are_treated_as_each_alone(names):
    assert patterns_of(names) == list(map(pattern_of, names))
    is_bias = re.compile("bias$").search
    assert NamePatterns(names).where(is_bias) == list(filter(is_bias, names))

    def key(name):
        return [int(p) if n % 2 else p for n, p in enumerate(re.split("([0-9]+)", name))]

    assert natural_sorted(names) == sorted(names, key=key)


def test_only_layer_numbers_are_left_out_of_a_pattern():
    names = ["h.3.w1.weight", "h.3.w2.weight", "h.12.w1.weight", "7/weight_scale_2"]
    assert list(NamePatterns(names).groups().items()) == [
        ("h.0.w1.weight", names[::2]),
        ("h.0.w2.weight", [names[1]]),
        ("0/weight_scale_2", [names[3]]),
    ]


def test_a_summary_of_scattered_numbers_is_short():
    names = [f"experts.{n}.weight" for n in range(0, 500, 2)]
    assert summarize_names(names) == "experts.{0,2,4,6,8,10,12,14,…,498}.weight"
    assert "…" not in summarize_names(names[:16])
