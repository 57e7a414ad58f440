"""What a result gains if its target is a command line."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

from trainvet.findings import Ignore, Outcomes, Result, common_fields

if TYPE_CHECKING:
    from trainvet.launch.files.outside import FileReport


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class TargetResult(Result):
    """For a command line, its JSON also has `created`: the new files that the script has left."""

    files: FileReport | None = field(default=None, repr=False)

    def _json_parts(self) -> dict[str, Any]:
        created = {"created": list(self.files.created)} if self.files else {}
        return super()._json_parts() | created


AnyResult = TypeVar("AnyResult", bound=TargetResult)


def with_outcomes(result: AnyResult, outcomes: Outcomes, rules: Ignore | None = None) -> AnyResult:
    """Return the result with these findings and skipped checks too."""
    every = [*result.findings, *result.skipped, *outcomes]
    common = common_fields(every, rules or Ignore(()), *result.coverage.counts)
    common["ignored"] += result.ignored
    return replace(result, **common)
