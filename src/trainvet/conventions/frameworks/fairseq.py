"""fairseq."""

from trainvet.conventions.frameworks.framework import Framework, Metrics, SavedCheckpoint


def _monitor_name(saved: SavedCheckpoint, metrics: Metrics, monitor: str | None) -> str | None:
    if not (monitor and "extra_state" in saved.root):
        return monitor
    # fairseq saves the monitored metric as val_loss, even if it is BLEU.
    metrics.rename({"val_loss": f"val_{monitor}"})
    return f"val_{monitor}"


FRAMEWORK = Framework(
    keys={
        "epoch": "extra_state/train_iterator/epoch extra_state/epoch",
        "step": "optimizer_history/-1/num_updates",
        "metric": "extra_state/val_loss extra_state/best",
        "monitor": "cfg/checkpoint/best_checkpoint_metric args/best_checkpoint_metric",
        "higher_is_better": "cfg/checkpoint/maximize_best_checkpoint_metric "
        "args/maximize_best_checkpoint_metric",
        "optimizer_name": "optimizer_history/-1/optimizer_name",
        "internal": "extra_state/metrics",
    },
    monitor_name=_monitor_name,
)
