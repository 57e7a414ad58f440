"""Where training code puts things, and what it calls them.

To teach trainvet another layout, add a row to PLACES. A place is a path from the top of the
checkpoint, in any case; `-1` is a list's last item. Earlier rows win.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from trainvet.core.tree import Fields, Items, Key, Node, Path

Fact = Literal[
    "epoch",
    "step",
    "weights",
    "settings",
    "metric",  # one number, named by its last key
    "metrics",  # a mapping of them, nested or not
    "monitor",  # the name of the metric that picks the best checkpoint
    "higher_is_better",
    "optimizer_name",
    "scheduler_name",
    "best_file",  # the path of the best checkpoint so far
    "plumbing",  # state that only the framework reads
]

# fmt: off
PLACES: tuple[tuple[str, Fact, str], ...] = (
    ("hand-rolled", "epoch", "epoch current_epoch cur_epoch epoch_idx epoch_num"),
    ("hand-rolled", "epoch", "last_epoch start_epoch"),
    ("hand-rolled", "epoch", "train_state/epoch training_state/epoch state/epoch"),
    ("hand-rolled", "step", "global_step global_steps step iteration iter iter_num num_updates"),
    ("hand-rolled", "step", "steps train_step global_iter num_steps iterations"),
    ("hand-rolled", "step", "train_state/global_step train_state/step training_state/step"),
    ("hand-rolled", "step", "training_state/global_step state/global_step state/step"),
    ("hand-rolled", "weights", "model_state_dict state_dict model model_state model_weights"),
    ("hand-rolled", "weights", "model_dict net network net_state_dict module weights params"),
    ("hand-rolled", "settings", "args config cfg conf configs hparams hyperparameters hyperparams"),
    ("hand-rolled", "settings", "settings opt opts options flags params train_args"),
    ("hand-rolled", "settings", "model_args model_config"),
    ("hand-rolled", "metrics", "metrics metric results scores stats extras logs history losses"),
    ("hand-rolled", "metrics", "val_metrics eval_metrics test_metrics train_metrics"),
    ("hand-rolled", "metrics", "val valid validation eval train test train_state training_state"),
    ("hand-rolled", "optimizer_name", "optimizer_type optimizer_name"),
    ("hand-rolled", "plumbing", "rng_state rng_states random_state"),

    ("trainvet.training", "optimizer_name", "trainvet/optimizer"),
    ("trainvet.training", "scheduler_name", "trainvet/scheduler"),

    ("Lightning", "settings", "hyper_parameters datamodule_hyper_parameters"),
    ("Lightning", "plumbing", "loops hparams_name hparams_type datamodule_hparams_name"),

    ("Trainer", "epoch", "trainer_state/epoch"),
    ("Trainer", "step", "trainer_state/global_step"),
    ("Trainer", "settings", "training_args"),
    ("Trainer", "plumbing", "trainer_state/log_history trainer_state/stateful_callbacks"),
    ("Trainer", "monitor", "training_args/metric_for_best_model"),
    ("Trainer", "higher_is_better", "training_args/greater_is_better"),
    ("Trainer", "optimizer_name", "training_args/optim"),
    ("Trainer", "scheduler_name", "training_args/lr_scheduler_type"),

    ("timm", "monitor", "args/eval_metric"),
    ("timm", "optimizer_name", "args/opt"),

    ("mmcv, mmengine", "epoch", "meta/epoch"),
    ("mmcv, mmengine", "step", "meta/iter"),
    ("mmcv, mmengine", "settings", "meta/cfg meta/config"),
    ("mmcv, mmengine", "metric", "meta/hook_msgs/best_score message_hub/runtime_info/best_score"),
    ("mmcv, mmengine", "best_file", "meta/hook_msgs/best_ckpt message_hub/runtime_info/best_ckpt"),
    ("mmcv, mmengine", "plumbing", "message_hub"),

    ("fairseq", "epoch", "extra_state/train_iterator/epoch extra_state/epoch"),
    ("fairseq", "step", "optimizer_history/-1/num_updates"),
    ("fairseq", "metric", "extra_state/val_loss extra_state/best"),
    ("fairseq", "monitor", "cfg/checkpoint/best_checkpoint_metric args/best_checkpoint_metric"),
    ("fairseq", "higher_is_better", "cfg/checkpoint/maximize_best_checkpoint_metric"),
    ("fairseq", "higher_is_better", "args/maximize_best_checkpoint_metric"),
    ("fairseq", "optimizer_name", "optimizer_history/-1/optimizer_name"),
    ("fairseq", "plumbing", "extra_state/metrics"),
)
# fmt: on


# The settings that people look for first, in that order.
KEY_SETTINGS = (
    r"(base_|init_|max_)?(lr|learning_rate)",
    r"(\w*train_)?batch_?size|max_tokens",
    r"(num_|n_|max_|num_train_)?epochs|max_(epoch|steps|iters|update)",
    r"weight_decay|wd",
    r"opt|optim|optimizer|momentum|sched|scheduler|lr_scheduler(_type)?",
    r"warmup_(steps|epochs|ratio|updates|iters)|gradient_accumulation_steps|dropout",
    r"diffusion_timesteps|beta_(start|end)",
    r"\w*_aug\w*",
    r"(use_)?early_stop\w*|patience|min_delta",
    r"model|arch|model_name(_or_path)?|dataset|data_(dir|root|path)|seed",
)


def find(root: Node, fact: Fact) -> Iterator[tuple[Path, Node]]:
    """Whatever stands in the places of a fact, the likeliest first."""
    places = [
        place.split("/") for _, of, spellings in PLACES if of == fact for place in spellings.split()
    ]
    return _follow((), root, places)


def _follow(path: Path, node: Node, places: list[list[str]]) -> Iterator[tuple[Path, Node]]:
    children: dict[str, tuple[Key, Node]] = {}
    if isinstance(node, Fields):
        children = {str(key).lower(): (key, child) for key, child in node.entries()}
    elif isinstance(node, Items) and len(node):
        children["-1"] = (len(node) - 1, node.nodes[-1])
    for step, *rest in places:
        if step in children:
            key, child = children[step]
            yield from _follow((*path, key), child, [rest]) if rest else [((*path, key), child)]
