"""The number that a dataset gives each name of a class, or each word."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from numbers import Integral
from typing import Any, NamedTuple

from trainvet.conventions.dataset_attributes import CLASS_LISTS
from trainvet.loaders.splits import is_dataset
from trainvet.user_code.dataset_wrappers import inner_dataset, inner_datasets

_CLASS = r"(class|cls|label|lbl|cat|category|tag)(e?s)?"
_NUMBER = r"(idx|ix|id|index|int|num|label)s?"
_MAP = re.compile(
    rf"_?({_CLASS}_?(to|2)_?{_NUMBER}|{_NUMBER}_?(to|2)_?{_CLASS}|{_CLASS}_(map|mapping|dict))"
)
_VOCABULARY = re.compile(
    rf"(\w*_)?(stoi|w2i|vocab|vocabulary|(word|token|char)s?_?(to|2)?_?{_NUMBER})"
)
_MAX_DEPTH = 3


class ClassMap(NamedTuple):
    numbers: dict[str, int]
    attribute: str
    label_transform: Any = None  # which may number them anew


def class_maps(dataset: Any, depth: int = _MAX_DEPTH) -> list[ClassMap]:
    """Return the map of each dataset that it joins or wraps, of those that have one."""
    found = []
    for part in inner_datasets(dataset):
        own = None
        with suppress(Exception):  # A property of the user's may raise.
            own = next(filter(lambda each: each.numbers, _candidates(part)), None)
        if own:
            found.append(own._replace(label_transform=getattr(part, "target_transform", None)))
        elif depth:
            # A wrapper that adds a transform holds one dataset, and has its length.
            held = [value for value in getattr(part, "__dict__", {}).values() if is_dataset(value)]
            found += class_maps(held[0], depth - 1) if len(held) == 1 else []
    return found


def vocabularies(dataset: Any) -> dict[str, dict[str, int]]:
    """Return the dataset's maps of words, or those of its vocabulary objects, by attribute."""
    found: dict[str, Any] = {}
    for name, value in getattr(inner_dataset(dataset), "__dict__", {}).items():
        if _VOCABULARY.fullmatch(name):
            inner = getattr(value, "__dict__", {}).items()
            held = {f"{name}.{key}": each for key, each in inner if _VOCABULARY.fullmatch(key)}
            found |= {name: value} | held
    # A Counter has the frequencies of the words.
    maps = {n: v for n, v in found.items() if isinstance(v, dict) and not isinstance(v, Counter)}
    return {name: _numbers(words.items()) for name, words in maps.items()}


def _candidates(dataset: Any) -> Iterator[ClassMap]:
    """Yield its maps. A dict comes first, since `classes` often stays when that is replaced."""
    attributes = getattr(dataset, "__dict__", {})
    for name, value in attributes.items():
        if isinstance(value, Mapping) and _MAP.fullmatch(name):
            yield ClassMap(
                _numbers(value.items()) or _numbers((v, k) for k, v in value.items()), name
            )
    features = getattr(dataset, "features", None)
    for name, feature in features.items() if isinstance(features, Mapping) else ():
        names = getattr(getattr(feature, "feature", feature), "names", None)
        yield ClassMap(_by_position(names), f"features[{name!r}]")
    for name in CLASS_LISTS.split():
        yield ClassMap(_by_position(getattr(dataset, name, None)), name)
    for name, value in attributes.items():
        if type(value).__name__ == "LabelEncoder":  # scikit-learn's
            yield ClassMap(_by_position(value.classes_), f"{name}.classes_")


def _numbers(pairs: Iterable[tuple[Any, Any]]) -> dict[str, int]:
    """Return them as a map, or an empty one if any repeats, as the labels of samples do."""
    numbers: dict[str, int] = {}
    for name, number in pairs:
        if not (isinstance(name, str) and isinstance(number, Integral)) or name in numbers:
            return {}
        numbers[str(name)] = int(number)
    return numbers if len(set(numbers.values())) == len(numbers) else {}


def _by_position(names: Any) -> dict[str, int]:
    names = names.tolist() if hasattr(names, "tolist") else names
    return _numbers(zip(names, count())) if isinstance(names, list | tuple) else {}
