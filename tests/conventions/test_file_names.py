"""Epoch, step and metrics from a checkpoint's name."""

import pytest

from trainvet.conventions.file_names import read_name


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("step_3000_epoch_2.ckpt", (2, 3000, {})),
        ("epoch=19-step=20-v1.ckpt", (19, 20, {})),
        ("epoch=03-val_loss=-0.25.ckpt", (3, None, {"val_loss": -0.25})),
        ("model_epoch_10_val_acc_0.93.pth", (10, None, {"val_acc": 0.93})),
        ("best-loss-0.5.pt", (None, None, {"loss": 0.5})),
        ("3000_steps_2_epochs.pt", (2, 3000, {})),
        ("resnet50_epoch_5.pt", (5, None, {})),
        ("resnet18_epoch_12_best.pt", (12, None, {})),
        ("vit_b16_epoch_12_acc_91.20.pt", (12, None, {"acc": 91.2})),
        ("run_2_epoch_5_step_100_best.pt", (5, 100, {})),
        ("resnet50_epoch_last.pt", (None, None, {})),
        ("epoch_0.pt", (0, None, {})),
        ("iter_160k.pth", (None, 160_000, {})),
        ("checkpoint-500/model.safetensors", (None, 500, {})),
        ("checkpoint-12.pth.tar", (None, None, {})),
        ("deep4_lr0.001_v1.5.pt", (None, None, {})),
    ],
)
def test_file_names(name, facts):
    assert read_name(name) == facts
