"""Which row, panel or section a finding is about. A block that has a `key` can be linked to."""

from collections.abc import Hashable, Sequence

from trainvet.findings import Finding


def path_key(path: object, batch: int | None = None, stage: str | None = None) -> Hashable:
    return "path", batch, stage, repr(path)


def keys_of(finding: Finding) -> list[Hashable]:
    """Return the keys that a finding may link to, the most specific first."""
    return [
        *(("sample", sample) for sample in (finding.samples or ())[:1]),
        ("file", finding.file),
        path_key(finding.path, finding.batch, finding.stage),
        path_key(finding.path),
        ("code", finding.code),
        ("batch", finding.batch, finding.stage),
        "any",
    ]


def severities_by_path(findings: Sequence[Finding]) -> dict[str, str]:
    """Return the highest severity at each `repr(path)`. Findings come sorted by severity."""
    return {repr(f.path): f.severity for f in reversed(findings) if f.path is not None}
