"""The subjects of the checks in `checks.scans`."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from trainvet.findings import Finding
from trainvet.stats.across_files.path_stats import MIN_FILES_FOR_MAJORITY, Leaf, PathStats
from trainvet.stats.across_files.usual_keys import UsualKeys

MAX_PATHS = 50_000


class FileSet:
    """Merges readable files, each given as its leaves and the findings of `show`."""

    def __init__(self, files: Iterable[tuple[Iterable[Leaf], Iterable[Finding]]]) -> None:
        self.count = 0
        self.paths: dict[str, PathStats] = {}  # by repr, which tells the keys 1, 1.0 and True apart
        for leaves, findings in files:
            for leaf in leaves:
                key = repr(leaf.path)
                if key not in self.paths and len(self.paths) < MAX_PATHS:
                    self.paths[key] = PathStats(leaf.path, first_file=self.count)
                if key in self.paths:
                    self.paths[key].add(leaf)
            for finding in findings:
                if finding.severity == "warning" and (stats := self.paths.get(repr(finding.path))):
                    stats.warnings[finding.code] += 1
            self.count += 1
        for stats in self.paths.values():
            stats.finish()

    @cached_property
    def keys(self) -> UsualKeys:
        return UsualKeys(self.paths if self.count >= MIN_FILES_FOR_MAJORITY else {}, self.count)


class ScannedFile(NamedTuple):
    leaves: dict[str, Leaf]  # by the repr of their paths
    file_set: FileSet


class ScannedLeaf(NamedTuple):
    leaf: Leaf
    usual: PathStats  # of all the files, at the leaf's path
