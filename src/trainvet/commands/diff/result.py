"""The result of `diff`."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainvet.checkpoints.renames import Rename
from trainvet.commands.diff.differences import Differences
from trainvet.core.paths import path_json
from trainvet.core.text import count
from trainvet.core.tree import Path
from trainvet.findings import Result, Verdict
from trainvet.stats.pairs.difference import Tolerance


class Merge(NamedTuple):
    """How an adapter was merged. `layers` has each adapted tensor's state, such as "unmerged"."""

    adapter: str | None
    is_right: bool | None  # None if no fault was found, but a part could not be judged
    layers: dict[str, str]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class DiffResult(Result, Differences):
    """The result of `diff`. It prints as the command does.

    Attributes:
        a, b: The two paths or URLs, or None for a live object.
        differs: Whether any difference was found.
        identical: The number of tensors that are equal within the tolerance.
        changed: The tensors whose values differ: those with NaN or Inf, then parameters, other
            tensors and optimizer state, each with the largest change first.
        only_a, only_b: The paths that only one side has.
        mismatched: The tensors whose dtype or shape differs.
        values: The other values that differ.
        rename: The change of prefix under which the keys matched, or None.
        weights: The paths of the weights in A and B if they are not the same, or None.
        in_effect: `differs` to `values` again, with adapted layers in place of their matrices,
            adapters' configs compared and FP8 scales applied. None where there are none of these.
        casts: The tensors of which one side is exactly the other's cast to its dtype.
        effects: The layers of two adapters that were compared by their effect.
        scaled: The FP8 tensors whose scales were applied.
        merge: With `adapter`, its path, whether the merge `is_right`, and its `layers`.
    """

    command = "diff"
    a: str | None
    b: str | None
    renames: tuple[Rename, ...]
    is_partial: bool  # a side has a part that was not compared, although no option left it out
    weights: tuple[Path, Path] | None
    tolerance: Tolerance
    in_effect: Differences | None
    casts: tuple[Path, ...]
    effects: tuple[Path, ...]
    scaled: tuple[Path, ...]
    merge: Merge | None

    @property
    def rename(self) -> Rename | None:
        return self.renames[0] if self.renames else None

    @property
    def reported(self) -> Differences:
        """What the text and the page list."""
        return self.in_effect or self

    @property
    def differs(self) -> bool:
        is_wrong = self.merge is not None and self.merge.is_right is False
        return is_wrong or super().differs or bool(self.in_effect and self.in_effect.differs)

    @property
    def sameness(self) -> str:
        if any(self.tolerance):
            return "equal within the tolerance"
        if self.effects:
            return "equal in effect"
        return "as in the base" if self.merge else "identical"

    def _verdict(self) -> Verdict:
        found, unread = self.reported, self.coverage["tensor"].unread
        counts = (
            (len(found.tensors.changed), "changed"),
            (len(found.mismatches), "of other dtype or shape"),
            (len(found.values), "other value" if len(found.values) == 1 else "other values"),
            (len(found.only_a), "only in A"),
            (len(found.only_b), "only in B"),
            (unread, "not read"),
        )
        parts = [f"{number:,} {what}" for number, what in counts if number]
        parts.append(f"{count(found.identical, 'tensor')} {self.sameness}.")
        scope = " in what was compared" if self.is_partial or unread else ""
        if self.merge:
            answer = self._merge_answer(self.merge)
            merged = sum(state in ("merged", "rounded") for state in self.merge.layers.values())
            parts.insert(0, f"{merged:,} of {len(self.merge.layers):,} merged")
        elif found.is_only_cast:
            answer = f"Equal but for a cast{scope}", "warning"
        elif found.differs:
            answer = "They differ", "warning"
        elif self.differs:
            answer = f"Stored differently, but equal in effect{scope}", "warning"
        elif unread or self.coverage["tensor"].has_unlisted:
            answer = "No differences in what could be read", "warning"
        elif self.is_partial:
            answer = "No differences in what was compared", "warning"
        else:
            answer = "No differences found", "good"
        return Verdict([answer, *self._severity_counts()], ", ".join(parts))

    def _merge_answer(self, merge: Merge) -> tuple[str, str]:
        if merge.is_right is None:
            return "The merge could not be judged in full", "warning"
        if not merge.is_right:
            return "The merge is wrong", "error"
        if self.differs:
            return "The adapter is merged right, but they differ otherwise", "warning"
        if "rounded" in merge.layers.values():
            return "The merge is right, but lost much of the update", "warning"
        return "The merge is right", "good"

    def _fails(self, severities: Collection[str]) -> bool:
        is_unconfirmed = self.merge is not None and not self.merge.is_right
        return ((self.differs or is_unconfirmed) and bool(severities)) or super()._fails(severities)

    def _own_fields(self) -> dict[str, Any]:
        return {
            "a": self.a,
            "b": self.b,
            **self._json(),
            "rename": self.rename and self.rename.to_dict(),
            "weights": self.weights and dict(zip("ab", map(path_json, self.weights), strict=True)),
            "in_effect": self.in_effect and self.in_effect._json(),
            "casts": [path_json(path) for path in self.casts],
            "effects": [path_json(path) for path in self.effects],
            "scaled": [path_json(path) for path in self.scaled],
            "merge": self.merge and self.merge._asdict(),
        }
