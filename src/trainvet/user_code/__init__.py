"""The user's own code and configs: import, override, call."""

from trainvet.user_code.calling import Built, build
from trainvet.user_code.importing import find
from trainvet.user_code.target_options import TargetKeywords, TargetOptions
from trainvet.user_code.tracebacks import user_errors

__all__ = ["Built", "TargetKeywords", "TargetOptions", "build", "find", "user_errors"]
