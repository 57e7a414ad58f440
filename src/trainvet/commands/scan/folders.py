"""What no single file can show: that a checkpoint's folder lacks one, such as a shard."""

from collections.abc import Iterable, Iterator

from trainvet.checks.files import damage, weights
from trainvet.contents.index import FileIndex
from trainvet.core.errors import DamagedFileError, TrainvetError, UnknownFormatError
from trainvet.core.urls import parent, without_secrets
from trainvet.findings import Finding, Outcomes, Skipped
from trainvet.sources import open_source


def check_folders(folders: Iterable[str], flagged: list[str]) -> Iterator[tuple[str, Outcomes]]:
    """Yield each folder with its findings, except those that its `flagged` files already have."""
    faulty = {ancestor for file in flagged for ancestor in _with_ancestors(file)}
    covered: set[str] = set()
    for folder in sorted(folders, key=len):  # a folder before the models in its subfolders
        name = without_secrets(folder).rstrip("/")
        if name in covered:
            continue
        try:
            index = FileIndex(open_source(folder, lists_rest=False))
        except (DamagedFileError, UnknownFormatError) as error:
            yield name, [] if name in faulty else [damage.open_failure(error)]
        except TrainvetError as error:
            if error.code != "folder":  # a run's folder, or several models
                yield name, [Skipped("files", f"whether the folder is complete: {error.message}")]
        else:
            files = (without_secrets(getattr(file, "path", "")) for file in index.document.files)
            covered.update(parent(file).rstrip("/") for file in files)
            yield name, list(_findings(index, has_faulty_file=name in faulty))


def _with_ancestors(path: str) -> Iterator[str]:
    previous = None
    while (path := path.rstrip("/")) != previous:
        yield (previous := path)
        path = parent(path)


def _findings(index: FileIndex, *, has_faulty_file: bool) -> Iterator[Finding]:
    document = index.document
    if has_faulty_file:
        yield from (damage.part_finding(part) for part in document.unreadable if part.is_lost_file)
    else:
        yield from damage.file_damage(document)
        yield from weights.no_weights(index)
    yield from weights.conflicts_in_folder(index)
