"""`diff --adapter`: finding the weights that an adapter changes, and judging each."""

import re

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.models.adapters import PEFT_PREFIX, Adapter
from trainvet.checkpoints.models.merges import LayerMerge, Outcome, judge
from trainvet.checkpoints.models.updates import factors_of
from trainvet.checkpoints.renames import Rename, find_rename
from trainvet.checks.folders.merge import WRONG_MERGE, merge_outcomes
from trainvet.commands.diff.adapters import adapter_of
from trainvet.commands.diff.alignment import Alignment
from trainvet.commands.diff.differences import Differences
from trainvet.commands.diff.result import Merge
from trainvet.conventions.layer_names import summarize_names
from trainvet.core.errors import UsageError
from trainvet.core.paths import key_text
from trainvet.core.tensor import Tensor
from trainvet.findings import Finding, Skipped
from trainvet.parallel.tasks import Progress, run_tasks
from trainvet.stats.pairs.comparing import compare_tensors
from trainvet.stats.pairs.difference import Tolerance

_WRAPPER = re.compile(r"\.(base_layer|modules_to_save(\.[^.]+(?=\.))?)(?=\.)")
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # ways to initialise an adapter
_HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|shared)\.weight")


class Merging:
    """Judges the adapted tensors, and takes them out of `aligned`. `diff` compares the rest."""

    def __init__(
        self, source: Checkpoint, aligned: Alignment, merged: Checkpoint, progress: Progress | None
    ) -> None:
        self._file, adapter = source.document.file, _lora_of(source)
        if not merged.structure.models or adapter_of(merged):
            hint = "B is the whole model, as saved after `model = model.merge_and_unload()`."
            problem = "still has an adapter's layers" if merged.structure.models else "is no model"
            raise UsageError(
                f"B {problem}, so it is not a merged model", hint, merged.document.file
            )
        weights = merged.structure.models[0]
        paired = dict(zip(map(repr, aligned.paths_b), aligned.a, strict=True))
        bases = ((name, paired.get(repr(path))) for name, path in weights.paths.items())
        self._base = {name: base for name, base in bases if isinstance(base, Tensor)}
        self._merged = weights.tensors
        self._layers: dict[str, Outcome] = {}
        self._judge(adapter, progress)
        source.document.check_unchanged()
        done = (weights.paths[name] for name in self._layers if name in weights.paths)
        aligned.remove(set(), set(map(repr, done)))

    @property
    def judged(self) -> int:
        return sum(outcome.state != "unknown" for outcome in self._layers.values())

    def _judge(self, adapter: Adapter, progress: Progress | None) -> None:
        targets = {f"{pair.target}.weight": pair for pair in adapter.pairs}
        in_pairs = {id(t) for pair in adapter.pairs for t in (*factors_of(pair), pair.magnitude)}
        # Whole tensors, as of modules_to_save or a resized embedding, replace those of the base.
        whole = {
            _WRAPPER.sub("", name.removeprefix(PEFT_PREFIX)): tensor
            for name, tensor in adapter.weights.tensors.items()
            if id(tensor) not in in_pairs
        }
        rename = find_rename({*targets, *whole}, self._merged) or Rename()
        names = {rename.common_name(name, is_a=False): name for name in self._merged}
        # PEFT's flag is that of the last layer, so GPT-2's Conv1D is known by its shape too.
        has_conv1d = any(
            name.endswith("c_attn.weight") and t.shape[0] < t.shape[-1]
            for name, t in self._merged.items()
            if t.shape
        )
        # A head that is tied to the embedding is saved only under the embedding's name.
        embeddings = list(filter(_EMBEDDING.fullmatch, self._merged))
        is_shared = any(map(_EMBEDDING.fullmatch, targets))
        if len(embeddings) == 1 and not is_shared and _HEAD in targets:
            names.setdefault(rename.common_name(_HEAD, is_a=True), embeddings[0])
        tasks = {}
        for own in targets | whole:
            name, pair = names.get(rename.common_name(own, is_a=True)), targets.get(own)
            start = whole.get(own) or self._base.get(name or "")
            if name is None or start is None:
                reason = (
                    f"{'A' if name else 'B'} has no such tensor; it may be tied, fused or packed"
                )
                self._layers[name or own] = Outcome("unknown", reason=reason)
            elif pair:
                is_transposed = (pair.fan_in_fan_out or has_conv1d) and own != _HEAD
                tasks[name] = LayerMerge(pair, start, self._merged[name], is_transposed)
            else:
                self._layers[name] = self._replaced(name, start)
        total = sum(task.cost for task in tasks.values())
        outcomes = (outcome for _, outcome in run_tasks(judge, tasks.values(), total, progress))
        self._layers |= zip(tasks, outcomes, strict=True)
        if any(name.endswith(_HEAD) for name in self._layers.keys() - self._merged):
            unknown = Outcome("unknown", reason="an adapted head may be tied to it")
            self._layers |= dict.fromkeys(embeddings, unknown)

    def _replaced(self, name: str, saved: Tensor) -> Outcome:
        merged, base = self._merged[name], self._base.get(name)
        if merged.element.size == 1 and merged.dtype != saved.dtype:
            return Outcome("unknown", reason=f"the weight is stored as {merged.dtype}")
        if (is_right := _is_copy(saved, merged)) is None:
            return Outcome("unknown", reason="the weight could not be read")
        if is_right:
            return Outcome("merged")
        return Outcome("unmerged" if base and _is_copy(base, merged) else "other")

    def conclude(
        self, rest: Differences, *, is_whole: bool
    ) -> tuple[Merge, list[Finding | Skipped]]:
        """`rest` is of the tensors that the adapter does not touch. `is_whole`: all were read."""
        paths, roles = rest.tensors.paths, rest.tensors.roles
        changed = (paths[n] for n in rest.tensors.changed if roles[n].kind == "parameter")
        names = [key_text(path[-1]) for path in changed if path]
        states = {name: outcome.state for name, outcome in self._layers.items()}
        is_known = "unknown" not in states.values()
        found = list(merge_outcomes(self._layers, names if is_known else ()))
        if names and not is_known:
            reason = f"{summarize_names(names)} changed, perhaps by the part that was not judged"
            found.append(WRONG_MERGE.skipped(reason))
        is_wrong = any(isinstance(f, Finding) and f.severity == "error" for f in found)
        is_right = False if is_wrong else (is_known and is_whole) or None
        return Merge(self._file, is_right, dict(states)), found


def _is_copy(a: Tensor, b: Tensor) -> bool | None:
    if a.shape != b.shape:
        return False
    (difference,) = compare_tensors([(a, b)], Tolerance())
    if difference.failure:
        return None
    return not difference.differs or difference.is_cast


def _lora_of(source: Checkpoint) -> Adapter:
    adapter, file = adapter_of(source), source.document.file
    if adapter is None:
        raise UsageError("it holds no adapter", "--adapter takes the folder that PEFT saved.", file)
    limit = "Without --adapter, diff shows which tensors changed."
    if not adapter.pairs:
        problem = (
            f"only LoRA's merges can be judged, and this {adapter.method} has no lora_A and lora_B"
        )
        raise UsageError(problem, limit, file)
    if all(pair.stated_alpha is None and pair.stored_alpha is None for pair in adapter.pairs):
        hint = "Give the adapter's folder, with its adapter_config.json."
        raise UsageError("nothing states the adapter's alpha", hint, file)
    if len({pair.target for pair in adapter.pairs}) < len(adapter.pairs):
        raise UsageError("it holds several adapters", "Give the folder of one.", file)
    if str(start := adapter.config.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
        problem = f"init_lora_weights={start} changes the base weights too, by what is not saved"
        hint = "Save it as plain LoRA, with path_initial_model_for_weight_conversion."
        raise UsageError(problem, hint, file)
    return adapter
