"""What a dataset says about its labels and its sound, which a batch does not."""

from collections.abc import Iterator, Mapping
from typing import Any

from trainvet.core.errors import UsageError

_MAX_CLASSES = 100_000
_CLASS_LISTS = ("classes", "class_names", "CLASSES", "CLASS_NAMES", "id2label", "categories")
_RATES = ("sample_rate", "sampling_rate", "target_sample_rate", "sr")


def class_names_of(dataset: object) -> tuple[str, ...]:
    """Return the names by number, with "" for a number that has none."""
    return next(filter(None, map(_as_names, _class_lists(dataset))), ())


def names_by_number(given: Any) -> tuple[str, ...]:
    """Parse the user's names."""
    listed = (
        [name.strip() for name in given.split(",")] if given and isinstance(given, str) else given
    )
    if not (names := _as_names(listed)) and given:
        raise UsageError("--class-names is not a list of names", "Write it as cat,dog.")
    return names


def sample_rate_of(dataset: object) -> float | None:
    rates = (_attribute(dataset, name) for name in _RATES)
    return next((r for r in rates if isinstance(r, int | float) and 1000 <= r <= 1e7), None)


def _attribute(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name, None)
    except Exception:  # from a property of the user's, which only labels depend on
        return None


def _class_lists(dataset: object) -> Iterator[Any]:
    yield from (_attribute(dataset, name) for name in _CLASS_LISTS)
    yield _attribute(_attribute(dataset, "coco"), "cats")  # pycocotools
    if isinstance(settings := _attribute(dataset, "data"), dict):  # Ultralytics
        yield settings.get("names")
    # Hugging Face's features may be nested, as in objects/category.
    features = [_attribute(dataset, "features")]
    for _ in range(4):
        yield from (_attribute(feature, "names") for feature in features)
        nested = [
            [*f.values()][:50] if isinstance(f, dict) else [_attribute(f, "feature")]
            for f in features
        ]
        features = [feature for listed in nested for feature in listed if feature is not None]


def _as_names(listed: Any) -> tuple[str, ...]:
    if not isinstance(listed, Mapping | list | tuple) or len(listed) > _MAX_CLASSES:
        return ()
    names = {}
    for key, entry in listed.items() if isinstance(listed, Mapping) else enumerate(listed):
        if isinstance(entry, Mapping):  # COCO's categories
            key, entry = entry.get("id", key), entry.get("name", "")
        if not str(key).isdecimal() or int(key) > _MAX_CLASSES:
            return ()
        names[int(key)] = str(getattr(entry, "name", entry))  # Cityscapes has records
    return tuple(names.get(number, "") for number in range(max(names, default=-1) + 1))
