"""Where a checkpoint keeps its epoch, weights, settings and metrics, in any framework."""

from collections.abc import Iterator

from trainvet.conventions.frameworks import FRAMEWORKS
from trainvet.conventions.frameworks.framework import Fact, find_paths
from trainvet.core.tree import Node, Path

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
    """Yield the node at each path where a framework keeps this fact, the likeliest first."""
    return find_paths(root, " ".join(framework.keys.get(fact, "") for framework in FRAMEWORKS))
