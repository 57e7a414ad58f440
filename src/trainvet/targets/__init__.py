"""The user's own code and configs: import, override, call."""

from trainvet.targets.blame import their_code
from trainvet.targets.calling import Built, build
from trainvet.targets.importing import find
from trainvet.targets.recipe import Options, Recipe

__all__ = ["Built", "Options", "Recipe", "build", "find", "their_code"]
