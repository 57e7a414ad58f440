"""The user's own code and configs: import, override, call."""

from trainvet.user_code.calling import BuiltTarget, build_target
from trainvet.user_code.importing import import_target
from trainvet.user_code.target_options import TargetKeywords, TargetOptions
from trainvet.user_code.tracebacks import user_errors

__all__ = [
    "BuiltTarget",
    "TargetKeywords",
    "TargetOptions",
    "build_target",
    "import_target",
    "user_errors",
]
