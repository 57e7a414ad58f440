"""What `trainvet.training.save` writes, besides the usual keys."""

from trainvet.conventions.frameworks.framework import Framework

FRAMEWORK = Framework(
    keys={"optimizer_name": "trainvet/optimizer", "scheduler_name": "trainvet/scheduler"}
)
