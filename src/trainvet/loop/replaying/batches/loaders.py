"""Which of the script's loaders gave the incident's batches."""

from trainvet.core.errors import MismatchError
from trainvet.core.text import count
from trainvet.loop.events import Backward, Pass
from trainvet.loop.incidents.micro_step import LoaderKey, LoaderKeys
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.replaying.batches.stored import StoredBatches


class Loaders(Observer):
    def __init__(self, recorder: Recorder, ranks: list[StoredBatches]) -> None:
        self._recorder, self._ranks = recorder, ranks
        self._keys = LoaderKeys()
        self._wanted = [batch.loader for batch in ranks[0].bad.batches]
        self._parts: dict[LoaderKey, int] = {key: n for n, key in enumerate(self._wanted)}
        self._of_passes: dict[Pass, LoaderKey] = {}
        self._found: set[int] = set()
        recorder.add(self)

    @property
    def are_used(self) -> bool:
        return bool(self._wanted)

    @property
    def are_known(self) -> bool:
        return len(self._found) == len(self._wanted)

    def part_of(self, pass_: Pass) -> int | None:
        """Return its place among the zipped loaders of the step, or None if it is another."""
        return self._parts.get(self._of_passes[pass_])

    def on_pass_start(self, pass_: Pass) -> None:
        self._of_passes[pass_] = self._keys.of(pass_.loader)
        if (number := self.part_of(pass_)) is not None:
            self._use(number, pass_, has_same_indices=True)

    def _use(self, number: int, pass_: Pass, *, has_same_indices: bool) -> None:
        self._found.add(number)
        for batches in self._ranks:
            for part in batches.parts[number : number + 1]:
                if part.loader is None:
                    part.loader, part.has_same_indices = pass_.loader, has_same_indices

    def after_backward(self, backward: Backward) -> None:
        """Take the loader that is trained on, if its data set has changed or is built anew."""
        passes = [batch.of for batch in backward.batches]
        if len(passes) != len(self._wanted) or any(self.part_of(p) is not None for p in passes):
            return
        keys, built = [self._of_passes[pass_] for pass_ in passes], LoaderKeys()
        kinds = {built.of(loader)[:2] for loader, _ in self._recorder.built}
        for number, (key, wanted) in enumerate(zip(keys, self._wanted, strict=True)):
            is_replaced = key.dataset_class == wanted.dataset_class and wanted[:2] not in kinds
            if key[:2] == wanted[:2] or is_replaced:
                self._parts[key] = number
                self._use(number, passes[number], has_same_indices=not is_replaced)

    def mismatch(self, folder: str | None) -> MismatchError:
        kind, size, _ = next(key for n, key in enumerate(self._wanted) if n not in self._found)
        data = kind if size is None else f"{kind} of {count(size, 'sample')}"
        hint = "Replay it with the command line that was watched."
        message = f"its batch is from a {data}, which the script does not load"
        return MismatchError(message, hint, folder)
