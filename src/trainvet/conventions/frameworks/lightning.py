"""Lightning: its checkpoints, the scores of its ModelCheckpoint callbacks, and its data modules."""

import re
from functools import partial
from typing import Any

from trainvet.conventions.file_names import base_name, read_name
from trainvet.conventions.frameworks.framework import Framework, Metrics, SavedCheckpoint, Splits
from trainvet.conventions.metric_names import Mode
from trainvet.core.paths import key_text
from trainvet.core.tree import Fields
from trainvet.stats.measure import number

# A callback's state is keyed by its class and a dict of its arguments.
CALLBACK_KEY = re.compile(r"(\w+)\{'monitor': '?([^',]*)'?, .*\}")
_SETUP_STAGES = {"train": "fit", "val": "fit", "test": "test", "predict": "predict"}


def _add_metrics(saved: SavedCheckpoint, metrics: Metrics) -> None:
    """Add each callback's score, if it belongs to this checkpoint.

    A callback keeps the score of the last file that it chose. In `last.ckpt`, or in a file that
    another callback wrote, that can be the score of an earlier epoch.
    """
    if not isinstance(callbacks := saved.root.get("callbacks"), Fields):
        return
    states = [(k, s, _kept_files(s)) for k, s in callbacks.entries() if isinstance(s, Fields)]
    own = base_name(saved.file)
    may_be_stale = own.startswith("last") or any(own in files for _, _, files in states)
    for key, state, files in states:
        name = state.get("monitor")
        if not isinstance(name, str) or name in ("step", "epoch", "global_step"):
            continue
        score = number(state.get("current_score"))
        if files.get(own) is not None:
            score = files[own]
        elif may_be_stale and files and own not in files:
            is_same_time = any(
                kept.epoch == saved.epoch if kept.step is None else kept.step == saved.step
                for kept in map(read_name, files)
            )
            score = score if is_same_time else None
        scores = {name: score, f"best_{name}": number(state.get("best_model_score"))}
        metrics.values |= {key: value for key, value in scores.items() if value is not None}
        stated = re.search(r"'mode': '(min|max)'", key_text(key))
        word = stated[1] if stated else state.get("mode")
        mode: Mode | None = "max" if word == "max" else "min" if word == "min" else None
        metrics.monitors.setdefault(name, (mode, "the ModelCheckpoint callback"))


def _kept_files(state: Fields) -> dict[str, float | None]:
    """Return the files that a callback keeps, with their scores."""
    top = state.get("best_k_models")
    files = {base_name(k): number(v) for k, v in top.entries()} if isinstance(top, Fields) else {}
    if best := base_name(state.get("best_model_path")):
        files.setdefault(best, None)
    return files


def _splits(module: Any, name: str) -> Splits | None:
    if not hasattr(module, "train_dataloader"):
        return None
    from trainvet.user_code.tracebacks import user_errors

    prepared: set[str] = set()

    def loader(split: str) -> Any:
        with user_errors(f"setting up the {split} split of {name}"):
            if not prepared and hasattr(module, "prepare_data"):
                module.prepare_data()
            if _SETUP_STAGES[split] not in prepared and hasattr(module, "setup"):
                module.setup(_SETUP_STAGES[split])
            prepared.add(_SETUP_STAGES[split])
            return getattr(module, f"{split}_dataloader")()

    def is_overridden(split: str) -> bool:
        method = getattr(module, f"{split}_dataloader", None)
        return callable(method) and not str(method.__module__).endswith("core.hooks")

    return {split: partial(loader, split) for split in _SETUP_STAGES if is_overridden(split)}


FRAMEWORK = Framework(
    keys={
        "settings": "hyper_parameters datamodule_hyper_parameters",
        # WeightAveraging puts the average in `state_dict`, and the trained weights here.
        "weights_copy": "current_model_state",
        "internal": "loops hparams_name hparams_type datamodule_hparams_name",
    },
    prefixes=("_forward_module.",),
    add_metrics=_add_metrics,
    splits_of=_splits,
)
