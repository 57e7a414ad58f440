"""The tokenizer that a running script holds."""

import sys
from typing import Any

from trainvet.loop.frames import objects_running, users_frames
from trainvet.tokens.live import held_tokenizer
from trainvet.tokens.options import holders_in
from trainvet.tokens.tokenizer import Tokenizer


def find_tokenizer(loader: Any) -> Tokenizer | None:
    """Search the loader's parts, a trainer and the variables. Of several, none is chosen."""
    scopes = [scope for frame in users_frames() for scope in (frame.f_locals, frame.f_globals)]
    scopes.append(vars(sys.modules["__main__"]))
    variables = [*objects_running("train"), *(v for scope in scopes for v in list(scope.values()))]
    return held_tokenizer([*holders_in(loader), ("script", variables)])
