"""Small keys by which samples are grouped: their class, and their prompt or video."""

import os
import re
import zlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, Self

from trainvet.conventions.field_facts import IGNORE_INDEX, Kind
from trainvet.conventions.field_roles import words_of
from trainvet.conventions.name_words import vocabulary
from trainvet.core.text import natural_key
from trainvet.loaders.samples.leaves import Leaf, fingerprint
from trainvet.loaders.samples.source_files import file_fingerprints

CLASS_KEYS = 255  # so that a key is one byte
_ANSWER = vocabulary("answer answers response completion output solution chosen rejected summary")
_PROMPT = vocabulary("prompt question instruction query problem")
_ANSWER_MASK = vocabulary("completion assistant")  # as TRL's `completion_mask`
_MIN_PROMPT_TOKENS = 3
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")
_MAX_FILES_IN_FOLDER = 200_000


@dataclass(slots=True)
class GroupKeys:
    """Each array is empty if no sample has such a key. Otherwise 0 stands for none."""

    classes: "array[int]" = field(default_factory=lambda: array("B"))  # many share a number
    origins: "array[int]" = field(default_factory=lambda: array("Q"))  # fingerprints
    origin: Literal["prompt", "frames"] | None = None

    def add(self, position: int, leaves: Sequence[Leaf], opened: Sequence[str]) -> None:
        if key := _class_key(leaves):
            _padded(self.classes, position).append(key)
        if key := _prompt_fingerprint(leaves):
            self.origin = "prompt"
        elif len(opened) > 1 and (key := _video_fingerprint(opened)):
            self.origin = "frames"
        if key:
            _padded(self.origins, position).append(key)

    def extend(self, other: Self, own_samples: int, other_samples: int) -> None:
        for own, new in ((self.classes, other.classes), (self.origins, other.origins)):
            if own or new:
                _padded(own, own_samples).extend(_padded(new, other_samples))
        self.origin = self.origin or other.origin


def _padded(keys: "array[int]", length: int) -> "array[int]":
    if len(keys) < length:
        keys.frombytes(bytes(keys.itemsize * (length - len(keys))))
    return keys


def _class_key(leaves: Sequence[Leaf]) -> int:
    """Return a number from 1 to `CLASS_KEYS` for the class of a sample that has exactly one."""
    labels = [leaf for leaf in leaves if leaf.role in ("label", "target")]
    # Without a label, a word in a tuple is the name of the class.
    for leaf in labels or (x for x in leaves if len(x.path) == 1 and type(x.path[0]) is int):
        if (number := _class_number(leaf, is_label=bool(labels))) is not None:
            return 1 + number % CLASS_KEYS
    return 0


def _class_number(leaf: Leaf, is_label: bool) -> int | None:
    if isinstance(leaf.node, str):
        is_name = " " not in leaf.node and leaf.is_content
        return zlib.crc32(ascii(leaf.node).encode()) if is_name else None
    if not is_label or leaf.values is None:
        return None
    if leaf.values.size == 1:
        value: Any = leaf.values.item()
        # A binary loss takes its labels as floats.
        return int(value.real) if leaf.is_integer or value in (0, 1) else None
    if leaf.kind is None and len(leaf.shape) == 1:
        (hot,) = leaf.values.nonzero()
        return int(hot[0]) if len(hot) == 1 and leaf.values[hot[0]] == 1 else None
    return None


def _prompt_fingerprint(leaves: Sequence[Leaf]) -> int:
    """Hash all that a language model is given before its last answer, or return 0."""
    by_kind = {leaf.reading.kind: leaf for leaf in leaves[::-1]}
    prompt = (
        _prompt_in_tokens(by_kind, leaves) if "token-ids" in by_kind else _prompt_in_text(leaves)
    )
    # One question may be asked of many pictures.
    if prompt and (media := [leaf for leaf in leaves if _is_media(leaf)]):
        return prompt ^ fingerprint(media)
    return prompt


def _is_media(leaf: Leaf) -> bool:
    is_signal = leaf.element.kind == "float" or leaf.reading.kind in ("image", "video", "audio")
    return is_signal and leaf.role == "input" and leaf.values is not None


def _prompt_in_tokens(by_kind: Mapping[Kind | None, Leaf], leaves: Sequence[Leaf]) -> int:
    tokens, labels = by_kind["token-ids"], by_kind.get("token-labels")
    answer = labels or next((leaf for leaf in leaves if words_of(leaf.field) & _ANSWER_MASK), None)
    if not answer or answer is tokens or answer.shape != tokens.shape or len(answer.shape) != 1:
        return 0
    if tokens.values is None or answer.values is None:
        return 0
    is_answer = (answer.values != (IGNORE_INDEX if labels else 0)).tobytes()
    start = is_answer.rfind(b"\0\1") + 1  # of the last answer
    # A tagger's or a masked model's labels are scattered, and no answer to what precedes them.
    if start < _MIN_PROMPT_TOKENS or is_answer[start : start + 2] != b"\1\1":
        return 0
    first, mask = 0, by_kind.get("attention-mask")
    if mask and mask.values is not None and mask.shape == tokens.shape and not mask.values[0]:
        first = int(mask.values.argmax())  # after the padding on the left
    return _digest(tokens.values[first:start].astype("int64", copy=False).tobytes())


def _digest(data: bytes) -> int:
    from xxhash import xxh3_64_intdigest

    return xxh3_64_intdigest(data)


def _prompt_in_text(leaves: Sequence[Leaf]) -> int:
    texts = [leaf for leaf in leaves if type(leaf.node) is str]
    if len(texts) < 2:
        return 0
    if turns := [leaf.path[:-1] for leaf in texts if leaf.node == "assistant"]:
        prompt = [leaf for leaf in texts if leaf.path[: len(turns[-1])] != turns[-1]]
    elif any(words_of(leaf.field) & _PROMPT for leaf in texts):
        prompt = [leaf for leaf in texts if not words_of(leaf.field) & _ANSWER]
    else:
        return 0
    if len(prompt) == len(texts):
        return 0
    # A file's name may stand for the picture that the question is about.
    return fingerprint([leaf for leaf in prompt if leaf.role == "input" or not leaf.is_content])


def _video_fingerprint(opened: Sequence[str]) -> int:
    """Hash the numbered files that these frames are drawn from, or return 0 if they are none."""
    (folder, first), (last_folder, last) = os.path.split(opened[0]), os.path.split(opened[-1])
    series = _series_of(first)
    if folder != last_folder or series != _series_of(last) or series == first:
        return 0
    try:
        return _series_fingerprint(folder, series)
    except OSError:
        return 0


def _series_of(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return _LAST_NUMBER.sub("/", stem) + suffix


@lru_cache(64)
def _series_fingerprint(folder: str, series: str) -> int:
    """Hash the number of frames and three of them. The cache ends with the worker."""
    frames = sorted(_series_in(folder).get(series, ()), key=natural_key)
    chosen = {frames[part * (len(frames) - 1) // 2] for part in range(3)} if frames else ()
    contents = sorted(file_fingerprints([os.path.join(folder, name)])[0] for name in chosen)
    return hash((len(frames), *contents)) % 2**64 if any(contents) else 0


@lru_cache(4)
def _series_in(folder: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    names = os.listdir(folder or ".")
    for name in names if len(names) <= _MAX_FILES_IN_FOLDER else ():
        found.setdefault(_series_of(name), []).append(name)
    return found
