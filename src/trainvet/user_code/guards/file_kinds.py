"""Files that the guards treat specially: logs, half-written files, and the caches of libraries."""

import os
import re
from collections.abc import Iterator

_LOG_NAME = r"(?i)(?<![a-z])(logs?|stdout|stderr)(?![a-z])|\.(out|err)$"
_UNFINISHED_NAME = r"(?i).*\.(te?mp([._-]?[0-9a-f]+)?|part|partial|incomplete)|\.tmp.*"
_COMPILED_CODE_FOLDER = r"__pycache__|torchinductor_.*|\.triton"
_CACHE_VARIABLE = (
    r".*_CACHE(_?DIR|_HOME)?|(HF|TORCH|KERAS|XDG_CONFIG)_HOME|.*CONFIG_?DIR|(LOCAL)?APPDATA"
)


def is_named_like_a_log(name: str) -> bool:
    return re.search(_LOG_NAME, name) is not None


def is_unfinished(path: str) -> bool:
    """Whether it is named like a half-written file, which its writer would remove."""
    return re.fullmatch(_UNFINISHED_NAME, os.path.basename(path)) is not None


def is_compiled_code(path: str) -> bool:
    return re.search(f"/({_COMPILED_CODE_FOLDER})/", path) is not None


def is_in_a_cache(file: str, project: str, *, if_likely: bool = False) -> bool:
    """Whether it is where libraries keep downloads and settings, and the project is not.

    Args:
        file: An absolute path without links.
        project: The working folder.
        if_likely: Also count a `.cache` in the project, and any hidden folder of the home folder.
    """
    named = {
        os.path.realpath(os.path.expanduser(folder))
        for name, folder in os.environ.items()
        if folder and re.fullmatch(_CACHE_VARIABLE, name)
    }
    home = os.path.realpath(os.path.expanduser("~"))
    named |= {os.path.realpath(os.path.join(home, name)) for name in (".cache", "Library/Caches")}

    def is_cache(folder: str) -> bool:
        parent, name = os.path.split(folder)
        return (
            folder in named
            or re.fullmatch(_COMPILED_CODE_FOLDER, name) is not None
            or (name == ".cache" and (if_likely or not is_within(folder, project)))
            or (if_likely and parent == home and name.startswith("."))
        )

    return any(is_cache(folder) for folder in parents(file) if not is_within(project, folder))


# These take strings because pathlib is slow, and they run for each file that a script writes.
def parents(path: str) -> Iterator[str]:
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


def is_within(path: str, folder: str) -> bool:
    """Whether the path is this folder or lies below it."""
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)
