"""The user's own code and configs: import, override, call."""

from trainvet.user_code.calling import Built, build
from trainvet.user_code.importing import find
from trainvet.user_code.target_options import Options, Recipe
from trainvet.user_code.tracebacks import their_code

__all__ = ["Built", "Options", "Recipe", "build", "find", "their_code"]
