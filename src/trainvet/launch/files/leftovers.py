"""Which of the command's new files must go, lest a real run resume from them or trip on them.

What was written after the mark (`inside.mark_rehearsed`) comes from a run that was cut short. What
was written before it is a cache or a download, unless something shows it to be a checkpoint.
"""

import os
import re
from contextlib import suppress

from trainvet import sources
from trainvet.core.file_names import NUMBERED_SAVE
from trainvet.launch.files.ledger import Ledger, Write
from trainvet.user_code.guards.file_kinds import is_named_like_a_log, parents

_HEAD_BYTES = 1 << 14
_CHECKPOINT_FOLDER = r"(tmp-)?(checkpoint|ckpt|global_step)[_-]?[0-9]+"
_SAVE_FOLDER = rf"(?i)(.*[^a-z])?({NUMBERED_SAVE}.*|(best|last|latest|final)([_.-]\w+)?)"
_RUN_RECORD = r"events\.out\.tfevents\..*|.*\.log|(log|args|opts?|hparams)\.(txt|json|ya?ml)"
_SETTINGS_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".txt", ".md", ".py", ".sh")
_FOR_PEOPLE = (
    r"(?i)events\.out\.tfevents\..*|.*\.(csv|tsv|jsonl|pdf|html|wandb"
    r"|png|jpe?g|gif|svg|webp|bmp|tiff?|mp[34]|avi|mov|webm|wav|flac|ogg)"
)
_CHECKPOINT_WORDS = "checkpoint|ckpt|snapshot|epoch|step|iter|best|last|latest|init|initial|resume"
_PROGRESS_WORDS = f"{_CHECKPOINT_WORDS}|iteration|state|progress|done|finished|completed?|success"
_MODEL_FILE_WORDS = "config|index|tokenizer|tokens|vocab|merges|spiece|template|readme|meta(data)?"
_PROGRESS_ENTRY = rb"""(?i)(epoch|step|iter(ation)?|best)\w*["']?\s*[:=]"""
_STATE_DICT_KEY = rb"\.weight|_metadata|param_groups|_parameters"


def leftovers(ledger: Ledger, made: set[str]) -> set[str]:
    """Return the checkpoints among `made`, and all that goes with them. A folder goes whole."""
    writes = {path: write for path in made if (write := _write_of(ledger, path))}
    links = {path for path in writes if os.path.islink(path)}
    folders = {path: writes[path] for path in writes.keys() - links if os.path.isdir(path)}
    files = {path: writes[path] for path in writes.keys() - links if os.path.isfile(path)}

    gone = {path for path, write in files.items() if _is_save(path, write, made)}
    single = folders.keys() & _folders_of_one_save(files, gone)
    gone |= {folder for folder in folders if _is_checkpoint_folder(folder, folder in single)}
    # A save over a file of the user's can have new side files too.
    saves = gone | {
        name
        for name, write in ledger.writes.items()
        if name not in made and (write.saves_tensors or sources.has_tensor_suffix(name))
    }
    gone |= _side_files(ledger, files, saves)
    gone |= _false_markers(ledger, files)
    # Half a cache is worse than none. Only our own files go here, as a real run may share it.
    emptied = {folder for folder in single if folders[folder].after_mark}
    emptied |= _run_folders(folders, files, gone, made)
    gone |= {path for path in files.keys() | links if not emptied.isdisjoint(parents(path))}
    for link in links:
        target = os.path.realpath(link)
        is_broken = not os.path.exists(link) or not gone.isdisjoint([target, *parents(target)])
        if is_broken or target in saves or writes[link].after_mark:
            gone.add(link)
    return gone


def _write_of(ledger: Ledger, path: str) -> Write | None:
    """Return None for what a library has put in its cache."""
    write = ledger.writes.get(path, Write())
    if write.in_cache and os.path.dirname(path) not in ledger.tensor_folders:
        return None
    # A file that was opened before the mark, such as a memmap, may have been filled after it.
    is_later = ledger.marked_at_ns and os.lstat(path).st_mtime_ns > ledger.marked_at_ns
    return write._replace(after_mark=True) if is_later and not os.path.isdir(path) else write


def _is_save(path: str, write: Write, made: set[str]) -> bool:
    folder, name = os.path.split(path)
    if re.fullmatch(_FOR_PEOPLE, name):
        return False
    if name.endswith(sources.part_suffixes()):
        return True
    if write.after_mark:
        if write.saves_tensors or sources.has_tensor_suffix(name):
            return True
        return not (sources.holds_no_tensors(name) or is_named_like_a_log(name) or _is_text(path))
    if _has_word(name, "cached?"):
        return False
    if write.saves_tensors and (
        _has_word(name, "model|optimizer")
        or _has_word(os.path.basename(folder), "checkpoints?|ckpts?")
        or re.search(_STATE_DICT_KEY, _head(path))
    ):
        return True
    is_named = _has_word(name.partition(".")[0], _CHECKPOINT_WORDS)
    is_named |= folder in made and re.fullmatch(_SAVE_FOLDER, os.path.basename(folder)) is not None
    return is_named and sources.holds_tensors(path)


def _side_files(ledger: Ledger, files: dict[str, Write], saves: set[str]) -> set[str]:
    """Return the text that goes with the saves, and what a real run would read back."""
    names = {name for name in map(os.path.basename, saves) if not _has_word(name, "cached?")}
    with_saves = {folder for folder, name in map(os.path.split, saves) if name in names}
    return {
        path
        for path, write in files.items()
        if not (write.appends or is_named_like_a_log(os.path.basename(path)))
        and (
            (write.after_mark and path in ledger.looked_for)
            or _is_side_file(path, write, os.path.dirname(path) in with_saves, names)
        )
    }


def _is_side_file(path: str, write: Write, is_beside_a_save: bool, saves: set[str]) -> bool:
    """Whether it tells how far the run got, points to a save, or is part of one."""
    name = os.path.basename(path)
    if re.fullmatch(_FOR_PEOPLE, name) or not (write.after_mark or is_beside_a_save):
        return False
    if _has_word(name, _PROGRESS_WORDS):
        return True
    if not write.after_mark:
        return False
    head = _head(path).strip()
    if os.path.basename(os.fsdecode(head).rstrip("/")) in saves:
        return True
    return is_beside_a_save and (
        _has_word(name, _MODEL_FILE_WORDS)
        or head.isdigit()
        or any(os.fsencode(save) in head for save in saves)
        or re.search(_PROGRESS_ENTRY, head) is not None
    )


def _false_markers(ledger: Ledger, files: dict[str, Write]) -> set[str]:
    """Return empty files, such as `.prepared`, that may stand for changes that were not made."""
    undone = _folders_above({p for p, action in ledger.protected.items() if action != "append to"})
    return {
        path
        for path in files.keys() & ledger.looked_for
        if os.path.dirname(path) in undone and not os.path.getsize(path)
    }


def _folders_of_one_save(files: dict[str, Write], saves: set[str]) -> set[str]:
    """Return the folders that hold saves, but no log and nothing from before the mark."""
    others = {p for p in files.keys() - saves if not files[p].after_mark or _is_for_people(p)}
    return _folders_above(saves) - _folders_above(others)


def _is_checkpoint_folder(folder: str, is_one_save: bool) -> bool:
    name = os.path.basename(folder)
    if re.fullmatch(_CHECKPOINT_FOLDER, name):  # even if it is half written
        return True
    return is_one_save and (
        re.fullmatch(_SAVE_FOLDER, name) is not None
        or any(entry.endswith(sources.part_suffixes()) for entry in os.listdir(folder))
    )


def _run_folders(
    folders: dict[str, Write], files: dict[str, Write], gone: set[str], made: set[str]
) -> set[str]:
    """Return the new folders of this run, if even their logs would be in a real run's way.

    That one would fail to create the folder, or resume from it as the newest `version_N`.
    """
    records = {
        path
        for path, write in files.items()
        if write.after_mark or write.appends or re.fullmatch(_RUN_RECORD, os.path.basename(path))
    }
    data = {path for path in files.keys() - records - gone if not path.endswith(_SETTINGS_SUFFIXES)}
    return {
        folder
        for folder in (folders.keys() & _folders_above(records)) - _folders_above(data)
        if folders[folder].must_be_new or _follows_an_earlier_run(folder, made)
    }


def _follows_an_earlier_run(folder: str, made: set[str]) -> bool:
    """Whether an older folder has the same name but for numbers, as `exp` and `exp2` have."""
    parent, name = os.path.split(folder)
    stem = re.sub("[0-9]", "", name)
    with suppress(OSError), os.scandir(parent) as entries:
        return stem != name and any(
            re.sub("[0-9]", "", entry.name) == stem and entry.is_dir() and entry.path not in made
            for entry in entries
        )
    return False


def _folders_above(paths: set[str]) -> set[str]:
    return {folder for path in paths for folder in parents(path)}


def _is_for_people(path: str) -> bool:
    """Whether it is named like a log, a table, a picture, a sound or a film."""
    name = os.path.basename(path)
    return re.fullmatch(_FOR_PEOPLE, name) is not None or is_named_like_a_log(name)


def _is_text(path: str) -> bool:
    head = _head(path)
    return b"\0" not in head and not head.startswith(b"\x80")  # as a pickle does


def _has_word(name: str, words: str) -> bool:
    return re.search(rf"(?i)(?<![a-z])({words})(?![a-z])", name) is not None


def _head(path: str) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(_HEAD_BYTES)
    return b""
