"""Finding which file a sample came from."""

import io
import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from trainvet.loaders.samples.leaves import Leaf, is_file_name
from trainvet.user_code.dataset_wrappers import inner_row
from trainvet.user_code.tracebacks import Failure
from trainvet.user_code.usual_causes import frames_of

_FILE_LIST_NAMES = """samples imgs files paths filenames file_list images image_paths img_paths
    image_files file_paths videos video_paths video_files audio_paths audio_files"""
_MEDIA = (".jpg", ".jpeg", ".png", ".mp4", ".avi", ".mkv", ".mov", ".webm", ".wav", ".flac", ".mp3")
_CODE = (".py", ".pyc", ".so", ".pyd", ".dll")
_MAX_FILES = 4096
_MAX_FILE_BYTES = 1 << 24
_START_BYTES = 1 << 20  # which stand for a longer video
_NAME = re.compile(r"(?<![.\w])[A-Za-z_]\w*")


def watch_opened_files(files: list[str], notify: Callable[[str], None]) -> None:
    """Keep in `files` the ones that Python has read. Those of C libraries are missed.

    `notify` gets the file while it is the only one, and after that an empty string.
    Call it only in a worker, since an audit hook cannot be removed.
    """
    system_folders = ("/proc/", "/sys/", "/dev/", "/etc/", os.path.dirname(os.__file__))

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
            file = os.fsdecode(arguments[0])
            is_system = file.startswith(system_folders) or "-packages" + os.sep in file
            is_read = not arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if is_read and not (is_system or file.endswith(_CODE) or "__pycache__" in file):
                files[_MAX_FILES:] = [file]
                notify(file if len(files) < 4 and len(set(files)) == 1 else "")

    sys.addaudithook(hook)


def file_of_sample(
    dataset: Any, index: Any, leaves: Sequence[Leaf], opened: Sequence[str], leaf: Leaf | None
) -> str | None:
    """Return the file of a sample, or of one of its leaves. `dataset` is None for a stream."""
    file = _file_of_leaf(leaf, leaves, opened)
    return file if file or opened or dataset is None else listed_file(dataset, index)


def _file_of_leaf(leaf: Leaf | None, leaves: Sequence[Leaf], opened: Sequence[str]) -> str | None:
    """Return the sample's only file or, of several, the only one named after the leaf's field."""
    named = [x.node for x in leaves if isinstance(x.node, str) and is_file_name(x.node)]
    files = list(dict.fromkeys(opened or named))
    if len(files) > 1 and leaf and leaf.path and isinstance(leaf.path[-1], str):
        shared = len(os.path.commonpath(map(os.path.abspath, files)))
        name = re.compile(f"(?<![a-z]){re.escape(leaf.path[-1].lower())}s?(?![a-z])")
        files = [file for file in files if name.search(os.path.abspath(file)[shared:].lower())]
    return files[0] if len(files) == 1 else None


def file_of_error(error: BaseException, opened: Sequence[str]) -> str | None:
    """Return the file that the error is about. Of several, it is not simply the last one opened."""
    if isinstance(named := getattr(error, "filename", None), str):
        return named
    files = set(opened)
    if len(files) < 2:
        # Files are watched only in a worker, but an image that fails to decode knows its own.
        reader = frames_of(error)[0].f_locals.get("self") if error.__traceback__ else None
        return _path_of(reader) if _is_image(reader) and not files else next(iter(files), None)
    text = Failure.of(error).text
    candidates = [{file for file in files if file in text}]
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        code, variables = frame.f_code, frame.f_locals
        used = _NAME.findall(linecache.getline(code.co_filename, line))
        candidates.append(files & {_path_of(variables.get(name)) for name in used})
        # A function may have opened the file that it was given, and then gone on to others.
        given = code.co_varnames[: code.co_argcount]
        candidates.append({opened[-1]} & {_path_of(variables.get(name)) for name in given})
    found = next(filter(None, candidates), set())
    return found.pop() if len(found) == 1 else None


def _is_image(value: object) -> bool:
    image = sys.modules.get("PIL.Image")
    return image is not None and isinstance(value, image.Image)


def _path_of(value: object) -> str | None:
    """Return the path of a path, an open file or a PIL image."""
    if _is_image(value):
        value = getattr(value, "filename", None) or getattr(getattr(value, "fp", 0), "name", None)
    elif isinstance(value, io.IOBase):
        value = getattr(value, "name", None)
    return os.fsdecode(value) if isinstance(value, str | os.PathLike) else None


def is_media(file: str) -> bool:
    return file.lower().endswith(_MEDIA)


def file_fingerprints(files: Sequence[str]) -> tuple[int, int]:
    """Hash the largest file's content and path. Return zeros for none, or for a large shard."""
    from xxhash import xxh3_64_intdigest as digest

    try:
        size, file = max((os.path.getsize(file), file) for file in files)
        if 0 < size <= _MAX_FILE_BYTES or (size and is_media(file)):
            with open(file, "rb", buffering=0) as stream:
                content = stream.read(size if size <= _MAX_FILE_BYTES else _START_BYTES)
            return digest(content, seed=size), digest(os.fsencode(os.path.abspath(file)))
    except (OSError, ValueError):
        pass
    return 0, 0


def listed_file(dataset: Any, index: Any) -> str | None:
    """Look the sample up in the list of files that many datasets keep."""
    try:
        dataset, index = inner_row(dataset, index)
        for name in _FILE_LIST_NAMES.split():
            files = vars(dataset).get(name)
            if isinstance(files, list | tuple) and len(files) == len(dataset):
                entry = files[index][0] if isinstance(files[index], tuple | list) else files[index]
                if isinstance(entry, str | os.PathLike) and is_file_name(os.fsdecode(entry)):
                    return os.fsdecode(entry)
    except (TypeError, LookupError):  # an index or a dataset of another kind
        pass
    return None
