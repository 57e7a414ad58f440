"""OpenMMLab's mmengine, and mmcv before it."""

import re

from trainvet.conventions.file_names import base_name
from trainvet.conventions.frameworks.framework import (
    Framework,
    Metrics,
    SavedCheckpoint,
    find_paths,
)

_BEST_FILE_KEYS = "meta/hook_msgs/best_ckpt message_hub/runtime_info/best_ckpt"
_BEST_FILE = re.compile(r"best_(.+)_(epoch|iter)_[0-9]+\.pth")


def _monitor_name(saved: SavedCheckpoint, metrics: Metrics, monitor: str | None) -> str | None:
    """Only the name of the best file says which metric `best_score` is."""
    for _, best_file in find_paths(saved.root, _BEST_FILE_KEYS):
        if not monitor and (match := _BEST_FILE.fullmatch(base_name(best_file))):
            monitor = match[1]
            if base_name(best_file) == base_name(saved.file) and "best_score" in metrics.values:
                metrics.values[monitor] = metrics.values["best_score"]
    return monitor


FRAMEWORK = Framework(
    keys={
        "epoch": "meta/epoch",
        "step": "meta/iter",
        "settings": "meta/cfg meta/config",
        "metric": "meta/hook_msgs/best_score message_hub/runtime_info/best_score",
        "internal": "message_hub",
    },
    monitor_name=_monitor_name,
)
