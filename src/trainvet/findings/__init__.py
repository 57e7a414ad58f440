"""What every command reports: findings, their catalogue, coverage, and the result with them."""

from trainvet.findings.catalogue import CheckGroup, FindingType, Outcomes, check
from trainvet.findings.coverage import Count, Coverage, Skipped
from trainvet.findings.finding import SEVERITIES, Finding, Severity
from trainvet.findings.result import Ignore, Result, Verdict, common_fields, json_value

__all__ = [
    "SEVERITIES", "CheckGroup", "Count", "Coverage", "Finding", "FindingType", "Ignore", "Outcomes",
    "Result", "Severity", "Skipped", "Verdict", "check", "common_fields", "json_value",
]  # fmt: skip
