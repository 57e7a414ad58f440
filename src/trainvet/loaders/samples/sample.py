"""One sample as its checks see it, and the options that say how to read it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainvet.conventions.frameworks.framework import Classes
from trainvet.core.paths import Globs
from trainvet.findings import Finding, Outcomes
from trainvet.loaders.index_limits import IndexLimit
from trainvet.loaders.samples.kinds import KindReader
from trainvet.loaders.samples.leaves import Leaf, leaves_of
from trainvet.loaders.samples.roles import assign_roles, follow_kinds, force_role, rename_slots
from trainvet.tokens.options import TokenOptions


@dataclass(frozen=True, slots=True)
class SampleOptions:
    """What each worker is given. It must be picklable, since workers may be spawned."""

    checks: Sequence[Callable[["Sample"], Outcomes]]
    classes: Classes
    names: Sequence[str] = ()
    labels: Globs | None = None
    inputs: Globs | None = None
    limits: Sequence[IndexLimit] = ()  # that a script has shown
    kinds: KindReader = field(default_factory=KindReader)
    tokens: TokenOptions = field(default_factory=TokenOptions)

    def leaves(
        self, sample: Any, is_batch: bool = False, may_share: bool = False
    ) -> tuple[list[Leaf], list[str]]:
        """Return the sample's leaves with roles and kinds, and the parts that could not be read."""
        leaves, unread = leaves_of(sample, is_batch, may_share)
        assign_roles(leaves)
        if isinstance(sample, tuple | list) and len(sample) == len(self.names):
            rename_slots(leaves, self.names)
        self.kinds.assign(leaves, is_batch, self.limits)
        follow_kinds(leaves)
        if self.inputs:
            force_role(leaves, self.inputs, "input")
        if self.labels:
            force_role(leaves, self.labels, "label")
        return leaves, unread


@dataclass(slots=True)
class Sample:
    """The subject of the checks that run in a worker."""

    leaves: list[Leaf]
    options: SampleOptions
    is_batch: bool  # it is the output of a custom collate_fn
    findings: list[tuple[Hashable, Finding]]  # (kind, finding), collected by the recorder

    def defer(self, kind: Hashable, finding: Finding) -> None:
        """Leave a finding to a check of the finished pass, which gets it from `groups(kind)`."""
        self.findings.append((kind, finding))
