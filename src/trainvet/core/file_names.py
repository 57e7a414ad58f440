"""What the names in a run's folder have in common."""

import re

_SAVE_WORD = r"(checkpoint|ckpt|epoch|(global_)?step|iter)"
NUMBERED_SAVE = rf"{_SAVE_WORD}[=_-]?[0-9]+"


def name_pattern(path: str) -> str:
    """Return a path without its numbers, which is the same for all saves of one series."""
    return re.sub(r"[0-9]+(\.[0-9]+)?", "#", path)
