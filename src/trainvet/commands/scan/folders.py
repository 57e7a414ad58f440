"""What no single file can show: that a checkpoint's folder lacks one, such as a shard."""

from collections.abc import Iterable, Iterator

from trainvet.checks.files import damage, weights
from trainvet.commands.scan.records import file_key
from trainvet.contents.index import FileIndex
from trainvet.core.errors import DamagedFileError, FolderError, NotDataError, TrainvetError
from trainvet.core.urls import parent, without_secrets
from trainvet.findings import Finding, Outcomes, Skipped
from trainvet.sources import open_source


class CheckpointFolders:
    """Opens each folder as one checkpoint, without reading its tensors."""

    def __init__(self, folders: Iterable[str]) -> None:
        self._parts: set[str] = set()  # the files that were opened, and the folders they are in
        self._damage: dict[str, list[Finding]] = {}  # that the scan of a file may also find
        self._own: dict[str, list[Finding | Skipped]] = {}
        for folder in sorted(folders, key=len):  # a folder before the models in its subfolders
            if not self.is_part(folder):
                self._add(folder, without_secrets(folder).rstrip("/"))

    def is_part(self, path: str) -> bool:
        return bool(self._parts) and file_key(path).rstrip("/") in self._parts

    def _add(self, folder: str, name: str) -> None:
        found, own = self._damage.setdefault(name, []), self._own.setdefault(name, [])
        try:
            index = FileIndex(open_source(folder))
            own += weights.conflicts_in_folder(index)
        except FolderError:  # a run's folder, or several models
            return
        except (DamagedFileError, NotDataError) as error:
            found.append(damage.open_failure(error))
            return
        except TrainvetError as error:
            own.append(Skipped("files", f"whether {name} is complete: {error.message}"))
            return
        document = index.document
        for file in (file_key(getattr(file, "path", "")) for file in document.files):
            self._parts |= {file, parent(file).rstrip("/")}
        own += (damage.part_finding(part) for part in document.unreadable if part.is_lost_file)
        found += (f for f in damage.file_damage(document) if f not in own)
        if not document.unopened:  # which may be the weights, and which the scan reads
            found += weights.no_weights(index)

    def outcomes(self, flagged: list[str]) -> Iterator[tuple[str, Outcomes]]:
        """Yield each folder with its findings, except those that its `flagged` files have."""
        faulty = {ancestor for file in flagged for ancestor in _with_ancestors(file)}
        for name, own in self._own.items():
            yield name, own if name in faulty else [*own, *self._damage[name]]


def _with_ancestors(path: str) -> Iterator[str]:
    previous = None
    while (path := path.rstrip("/")) != previous:
        yield (previous := path)
        path = parent(path)
