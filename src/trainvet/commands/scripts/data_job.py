"""The job of a command that reads a script's loader."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trainvet.commands.scripts.job import ScriptJob
from trainvet.commands.scripts.result import AnyResult, with_outcomes
from trainvet.commands.scripts.running import refuse_options
from trainvet.commands.scripts.tokenizers import packed, unpacked
from trainvet.core.errors import UsageError
from trainvet.core.text import count, shell_quote
from trainvet.findings import Skipped
from trainvet.launch.command_line import CommandLine
from trainvet.loaders.splits import choose
from trainvet.user_code.calling import BuiltTarget
from trainvet.user_code.target_options import TargetOptions

if TYPE_CHECKING:
    from trainvet.loop.targets.script_data import ScriptData, Split

_LOADER_OPTIONS = ("split", "batch_size", "workers", "seed", "debug")
_STEPS = 10  # two epochs, once they are cut


class DataJob(ScriptJob[AnyResult]):
    """Runs a command on the script's loader, or on its model's inputs if it has none.

    Args:
        options: The command's target options, and its `tokenizer`.
        read: Runs the command, given this job, the script's splits and the target options.
        batches: How many inputs of the model to keep, if the script has no DataLoader.
        other_targets: What the command imports besides, which the other options then apply to.
    """

    data: ScriptData

    def __init__(
        self,
        command: CommandLine,
        options: Mapping[str, Any],
        read: Callable[[Any, BuiltTarget, dict[str, Any]], AnyResult],
        batches: int,
        other_targets: Sequence[Any] = (),
    ) -> None:
        super().__init__(command, max(batches, _STEPS))
        options = dict(options)
        self._tokenizer = packed(options.pop("tokenizer", None))
        self.split = TargetOptions.of(options).split
        self.needs = f"data for {self.split}" if self.split else "a DataLoader or a model's input"
        self.is_patient = self.split is not None
        if not other_targets:
            refuse_options(options, _LOADER_OPTIONS)
        if live := [target for target in other_targets if not isinstance(target, str)]:
            message = f"{live[0]!r} cannot be sent to the script's process"
            raise UsageError(message, 'Name it as "file.py:name".')
        self._options, self._batches = options, batches
        self._read = read

    def watch(self) -> None:
        from trainvet.loop.observers.losses.tokens import TokenLosses
        from trainvet.loop.targets.script_data import ScriptData

        self._losses = self.recorder.add(TokenLosses(self.recorder))
        self.data = self.recorder.add(ScriptData(self.recorder, self._batches))

    def is_ready(self) -> bool:
        return self.data.has(self.split or "train")

    def examine(self, error: BaseException | None) -> AnyResult | None:
        if not (splits := self.data.splits()):
            return None
        key = self.key_of(self.split, splits)
        value = {other: entry.batches for other, entry in self.offered(splits, key).items()}
        target = BuiltTarget(value, None, self.title(splits[key].name))
        entry, given = splits[key].loader, unpacked(self.located(self._tokenizer))
        tokens = self._losses.options(entry and entry.loader, given)
        result = self._read(self, target, self._options | {"split": key, "tokenizer": tokens})
        return with_outcomes(result, list(self._unseen(splits, splits[key])))

    def _unseen(self, splits: dict[str, Split], shown: Split) -> Iterator[Skipped]:
        if shown.loader is None:
            seen = count(len(shown.batches), "step")
            reason = f"the script trains without a DataLoader, so only the input of {seen} was seen"
            yield Skipped("the dataset", reason)
        for key, other in splits.items() if self.split is None else ():
            if other.is_trained_on and other.name != shown.name:
                reason = f"it is trained on too; choose it with --split {shell_quote(key)}"
                yield Skipped(other.name, reason)

    def offered(self, splits: dict[str, Split], key: str) -> dict[str, Split]:
        """Return the splits that the command is to see."""
        return {key: splits[key]}

    def key_of(self, asked: str | None, splits: dict[str, Split]) -> str:
        """Return the key of a split, which may also be asked for by its loader's name."""
        if asked is None:
            return "train" if "train" in splits else next(iter(splits))
        named = (key for key, entry in splits.items() if entry.name == asked)
        script = "the script"
        if not self.recorder.has_ended:
            script += f", in its first {count(self.recorder.step, 'update')},"
        return next(named, None) or choose(dict.fromkeys(splits, list), asked, script)
