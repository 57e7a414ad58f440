"""timm's training script."""

from trainvet.conventions.frameworks.framework import Framework

FRAMEWORK = Framework(keys={"monitor": "args/eval_metric", "optimizer_name": "args/opt"})
