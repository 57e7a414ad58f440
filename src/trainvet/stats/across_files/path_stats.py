"""The dtypes, shapes and values at one path, merged over many files."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trainvet.core import text
from trainvet.findings import Severity
from trainvet.stats.across_files.file_leaf import FileLeaf
from trainvet.stats.across_files.usual_pattern import UsualPattern
from trainvet.stats.across_files.usual_values import UsualValues
from trainvet.stats.across_files.usual_zeros import UsualZeros
from trainvet.stats.field_stats import FieldStats
from trainvet.stats.sketches.sketch import Sketch, is_grid

MIN_FILES_FOR_MAJORITY = 3
_MAX_LENGTHS = 64  # counted per axis; all further ones count as -1
_MAX_ODD_LENGTHS, _MAX_ODD_SHARE = 3, 0.1
_FILES_WITH_DIGESTS = 64  # the first ones tell whether a tensor differs from file to file
_MIN_SHARED_FILES, _MIN_SHARED_SHARE = 6, 0.75


@dataclass(slots=True, eq=False)
class PathStats(FieldStats):
    """Public are `path`, `dtype`, `shape`, `count`, `stats` and `channels`."""

    dtype: str | None = None  # the most common one
    shape: tuple[int | None, ...] = ()  # None where an axis varies
    first_file: int = field(default=0, repr=False)  # the index of the first file that has it
    measured: int = field(default=0, repr=False)  # files whose values here could be read
    dtypes: Counter[str | None] = field(default_factory=Counter, repr=False)
    ndims: Counter[int] = field(default_factory=Counter, repr=False)
    warnings: Counter[str] = field(default_factory=Counter, repr=False)  # files, by code
    usual_values: UsualValues | None = field(default=None, repr=False)
    usual_pattern: UsualPattern | None = field(default=None, repr=False)
    usual_zeros: UsualZeros | None = field(default=None, repr=False)
    is_fixed: bool = field(default=True, repr=False)  # it has the same values in every file
    is_shared: bool = field(default=False, repr=False)  # or in nearly all, as coordinates do
    is_unique: bool = field(default=False, repr=False)  # most files have values of their own
    severity: Severity | None = field(default=None, repr=False)  # the highest in any file
    _digests: list[int] = field(default_factory=list, repr=False)
    _lengths: defaultdict[tuple[int, int], Counter[int]] = field(  # by ndim and axis
        default_factory=lambda: defaultdict(Counter), repr=False
    )

    def add(self, leaf: FileLeaf) -> None:
        self.count += 1
        self.dtypes[leaf.dtype] += 1
        if leaf.sketch:
            self._add_sketch(leaf, leaf.sketch)
        if leaf.dtype is None:
            return
        self.ndims[len(leaf.shape)] += 1
        for axis, length in enumerate(leaf.shape):
            lengths = self._lengths[len(leaf.shape), axis]
            lengths[length if length in lengths or len(lengths) < _MAX_LENGTHS else -1] += 1
        if leaf.summary:
            self.add_values(leaf.summary)
            self.measured += 1
            self.usual_values = self.usual_values or UsualValues()
            self.usual_values.add(leaf.summary)
        if leaf.channels:
            self.add_channels(leaf.channels)

    def _add_sketch(self, leaf: FileLeaf, sketch: Sketch) -> None:
        if len(self._digests) < _FILES_WITH_DIGESTS or self.is_fixed:
            digest = leaf.fingerprint()
            self.is_fixed &= not self._digests or digest == self._digests[0]
            if len(self._digests) < _FILES_WITH_DIGESTS:
                self._digests.append(digest)
        if sketch.thumbnail:
            self.usual_pattern = self.usual_pattern or UsualPattern()
            self.usual_pattern.add(leaf)
        if leaf.dtype and leaf.summary and is_grid(leaf.dtype, leaf.shape):
            self.usual_zeros = self.usual_zeros or UsualZeros()
            self.usual_zeros.add(leaf.summary, sketch)

    def finish(self) -> None:
        """Work out what is usual. Call it once, after the last `add`."""
        self.dtype = self.dtypes.most_common(1)[0][0]
        if self.usual_values and self.summary:
            self.usual_values.finish(self.summary)
        if self.ndims:
            ndim = self.ndims.most_common(1)[0][0]
            self.shape = tuple(_usual_length(self._lengths[ndim, n], n) for n in range(ndim))
        self._lengths.clear()
        if self.is_fixed and self.dtype:  # then no file can differ
            self.usual_pattern = self.usual_zeros = None
        for usual in (self.usual_pattern, self.usual_zeros):
            if usual:
                usual.finish()
        self._finish_digests()

    def _finish_digests(self) -> None:
        counts, files = Counter(self._digests), len(self._digests)
        most = max(counts.values(), default=0)
        is_nearly_fixed = most >= max(_MIN_SHARED_FILES, _MIN_SHARED_SHARE * files)
        self.is_shared = (self.is_fixed and files > 1) or is_nearly_fixed
        self.is_unique = 2 * len(counts) > files
        self._digests.clear()

    def is_usually(self, code: str) -> bool:
        """Whether `code` is "nan" or "inf", and most files have that warning here."""
        is_majority = self.count >= MIN_FILES_FOR_MAJORITY and 2 * self.warnings[code] > self.count
        return is_majority and code in ("nan", "inf")

    def to_dict(self) -> dict[str, Any]:
        own = {"path": list(self.path), "dtype": self.dtype, "shape": list(self.shape)}
        return {**own, "count": self.count, **self.stats_dict()}


def shape_text(shape: Sequence[int | None]) -> str:
    return text.shape_text(["*" if length is None else length for length in shape])


def _usual_length(lengths: Counter[int], axis: int) -> int | None:
    """Return None for an axis that varies by design, such as that of padded sequences."""
    usual, files = lengths.most_common(1)[0]
    if usual < 0 or 2 * files <= lengths.total() or (axis == 0 and len(lengths) > 1):
        return None
    odd_share = 1 - files / lengths.total()
    is_cap = usual == max(lengths)  # as when most batches are truncated to a maximum length
    varies = len(lengths) - 1 > _MAX_ODD_LENGTHS and (is_cap or odd_share > _MAX_ODD_SHARE)
    return None if varies else usual
