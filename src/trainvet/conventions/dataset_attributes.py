"""What a dataset declares, and a batch does not: its classes, its kinds and its sample rate."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

from trainvet.conventions.field_facts import IGNORE_INDEX, Reading
from trainvet.conventions.frameworks import FRAMEWORKS
from trainvet.conventions.frameworks.framework import Classes
from trainvet.conventions.kinds.stated import StatedKind
from trainvet.core.errors import UsageError
from trainvet.core.paths import Globs, glob_for
from trainvet.user_code.dataset_wrappers import inner_dataset
from trainvet.user_code.tracebacks import user_errors

_MAX_CLASSES = 100_000
# The attributes that list the names of its classes, the likeliest first.
CLASS_LISTS = "classes class_names classnames label_names CLASSES CLASS_NAMES id2label categories"
_RATES = ("sample_rate", "sampling_rate", "target_sample_rate", "sr")


def class_names_of(dataset: object) -> tuple[str, ...]:
    """Return the names by number, with "" for a number that has none."""
    return next(filter(None, map(_as_names, _class_lists(dataset))), ())


def names_by_number(given: Any) -> tuple[str, ...]:
    """Parse --class-names into names by number."""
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
    yield from (_attribute(dataset, name) for name in CLASS_LISTS.split())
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


def declared_kinds(dataset: object) -> tuple[StatedKind, ...]:
    """Return the kinds that a dataset declares. List them before the user's, which win."""
    found = (framework.kinds_of(dataset) for framework in FRAMEWORKS if framework.kinds_of)
    by_glob = {glob_for((name,)): kind for kinds in found for name, kind in kinds.items()}
    return tuple(  # A batch may be a list of rows.
        StatedKind(Globs([glob, f"[*]/{glob}"]), Reading(kind, "type"))
        for glob, kind in by_glob.items()
    )


def classes_of(dataset: Any, number: int | None, ignore_index: Iterable[int]) -> Classes:
    """Return the valid labels. If `number` is None, the dataset is asked for it."""
    with user_errors("asking the dataset for its classes"):
        dataset, ignored = inner_dataset(dataset), {IGNORE_INDEX, *ignore_index}
        if isinstance(own := getattr(dataset, "ignore_index", None), Integral):
            ignored.add(int(own))
        if number is None:
            for framework in FRAMEWORKS:
                if framework.classes_of and (found := framework.classes_of(dataset)):
                    return found._replace(ignored=found.ignored | ignored)
    return Classes(number, None, frozenset(ignored))
