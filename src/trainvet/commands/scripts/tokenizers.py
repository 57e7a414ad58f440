"""Sending the argument `tokenizer` to a script's process."""

import os
import pickle
from typing import Any

from trainvet.core.errors import UsageError
from trainvet.tokens.options import TokenOptions
from trainvet.tokens.tokenizer import Tokenizer


def packed(given: Any) -> str | bytes | None:
    """Return a path or a pickle. The job is unpickled too early to import transformers."""
    TokenOptions.of(given)  # A mistake shows before the script is started.
    if given is None or isinstance(given, str | os.PathLike):
        return None if given is None else os.fsdecode(given)
    try:
        return pickle.dumps(given)
    except Exception:
        message = "the tokenizer cannot be sent to the script's process"
        raise UsageError(message, "Save it, and name its folder.") from None


def unpacked(given: str | bytes | None) -> Tokenizer | None:
    return TokenOptions.of(pickle.loads(given) if isinstance(given, bytes) else given).tokenizer
