"""`info` on the layouts that people and frameworks write."""

import argparse
import copy
import math
import os

import numpy as np
import pytest
import torch
from helpers import alarms, document_of, run, run_json
from torch import nn

import trainvet


def network():
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5))
    model[2].weight = model[0].weight
    return model


def test_a_hand_rolled_checkpoint(save):
    pytest.importorskip("torch", minversion="2.7")  # whose state tells AdamW from Adam
    model = network()
    optimizer = torch.optim.AdamW(
        [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[1].parameters()}]
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    settings = {f"option_{n}": n for n in range(36)} | {
        "data_dir": "/data",
        "patience": 7,
        "learning_rate": 1e-4,
    }
    checkpoint = {
        "model_state_dict": model.state_dict(),
        "optimizer_state_dict": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "eval_metric": np.float32(0.25),
        "args": argparse.Namespace(**settings),
        "state_aug_params": {
            "enabled": True,
            "noise_scale": np.float64(0.01),
            "clip_bounds": (-1, 1),
        },
        "early_stopping": {
            "counter": 2,
            "best_metric": math.inf,
            "best_model_state": copy.deepcopy(model.state_dict()),
        },
    }
    path = save(checkpoint, "model_epoch_40.pth")
    status, document = run_json("info", path)
    assert (status, document["findings"], document["kind"]) == (0, [], "training checkpoint")
    assert (document["epoch"], document["step"], document["from_name"]) == (40, None, ["epoch"])
    assert (document["metrics"], document["settings"]) == ({"eval_metric": 0.25}, settings)
    assert document["parameters"] == sum(p.numel() for p in model.parameters())
    assert (document["optimizer"]["kind"], document["optimizer"]["rates"]) == (
        "AdamW",
        [0.5, 0.001],
    )
    assert [document["scheduler"][key] for key in ("kind", "position", "length")] == [
        "CosineAnnealingLR",
        0,
        10,
    ]
    assert document["sections"] == {
        "state_aug_params": {"enabled": True, "noise_scale": 0.01, "clip_bounds": [-1, 1]},
        "early_stopping": {
            "counter": 2,
            "best_metric": "Infinity",
            "best_model_state": "26 parameters in 8 tensors (float32)",
        },
    }
    text = run("info", path, env={"COLUMNS": "80"}).stdout
    assert (
        text.index("learning_rate")
        < text.index("patience")
        < text.index("data_dir")
        < text.index("option_0")
    )
    assert "option_35" not in text and "option_35" in run("info", path, "--all").stdout
    assert max(map(len, text.splitlines())) <= 80
    assert document_of(trainvet.info(checkpoint))["sections"] == document["sections"]


@pytest.mark.parametrize(
    ("extra", "epoch", "step", "metrics"),
    [
        (
            {
                "Epoch": torch.tensor(3),
                "iter": np.int64(70),
                "loss": torch.tensor(0.5, requires_grad=True),
            },
            3,
            70,
            {"loss": 0.5},
        ),
        (
            {"metrics": {"val": {"acc": torch.tensor(0.5).half(), "hd95": 2.0}, "epoch": 1}},
            None,
            None,
            {"val.acc": 0.5, "val.hd95": 2},
        ),
        (
            {"val_metrics": {"loss": 1.0}, "train_metrics": {"loss": 2.0}},
            None,
            None,
            {"val_metrics.loss": 1, "train_metrics.loss": 2},
        ),
        (
            {"val_losses": [3.0, 2.0], "history": [{"acc": 0.1}, {"acc": 0.2}]},
            None,
            None,
            {"val_losses": 2, "acc": 0.2},
        ),
        (
            {
                "bestAcc": 0.9,
                "best_epoch": 4,
                "loss_scale": 1024.0,
                "is_best": True,
                "lr": 0.1,
                "val_size": 9,
            },
            None,
            None,
            {"bestAcc": 0.9},
        ),
        (
            {
                "epoch": 7,
                "arch": "resnet",
                "version": 2,
                "metric": 71.5,
                "args": argparse.Namespace(eval_metric="top1"),
            },
            7,
            None,
            {"top1": 71.5},
        ),
        (
            {"meta": {"epoch": 12, "iter": 880, "hook_msgs": {"best_score": 0.4}}},
            12,
            880,
            {"best_score": 0.4},
        ),
        (
            {
                "cfg": {
                    "checkpoint": {
                        "best_checkpoint_metric": "bleu",
                        "maximize_best_checkpoint_metric": True,
                    }
                },
                "optimizer_history": [{"num_updates": 5}, {"num_updates": 900}],
                "extra_state": {"train_iterator": {"epoch": 6}, "val_loss": 27.5, "best": 28.0},
            },
            6,
            900,
            {"val_bleu": 27.5, "best_val_bleu": 28},
        ),
        (
            {"class_map": [1, 5], "val_indices": [112], "metrics": {"per_class": [0.3]}},
            None,
            None,
            {},
        ),
        (
            {"val_losses": np.array([0.5, 0.25]), "loss": torch.ones(4)},
            None,
            None,
            {"val_losses": 0.25},
        ),
        ({"train_state": {"epoch": 2, "step": 9, "val_loss": 0.5}}, 2, 9, {"val_loss": 0.5}),
        (
            {"criterion": nn.Linear(2, 2).state_dict(), "shadow": network().state_dict()},
            None,
            None,
            {},
        ),
    ],
    ids=[
        "spellings",
        "nested",
        "splits",
        "histories",
        "not metrics",
        "timm",
        "mmcv",
        "fairseq",
        "lists",
        "arrays",
        "train state",
        "other weights",
    ],
)
def test_layouts(extra, epoch, step, metrics, save):
    result = trainvet.info(save({"state_dict": network().state_dict(), **extra}))
    assert (result.epoch, result.step, result.metrics, result.parameters) == (
        epoch,
        step,
        metrics,
        26,
    )
    assert document_of(result) and str(result)


def test_a_config_saved_as_python_text_is_parsed_and_not_run(save):
    text = (
        "import os\nos._exit(1)\noptim = dict(type='SGD', lr=-0.02)\n"
        "steps = [dict(end=8)]\nroot = f('x')\n" + "#" * 5000
    )
    expected = {"optim.type": "SGD", "optim.lr": -0.02, "steps.0.end": 8, "root": "f('x')"}
    assert trainvet.info(save({"meta": {"cfg": text}})).settings == expected


def test_what_the_file_holds_beats_its_name(save):
    result = trainvet.info(save({"epoch": 9, "val_loss": 0.123456}, "epoch=10-val_loss=0.12.pt"))
    assert (result.epoch, result.metrics, result.from_name) == (9, {"val_loss": 0.123456}, ())


@pytest.mark.parametrize(
    "name",
    [
        "Adam",
        "AdamW",
        "RAdam",
        "NAdam",
        "Adamax",
        "SGD",
        "RMSprop",
        "Adagrad",
        "Adadelta",
        "Rprop",
        "ASGD",
        "Adafactor",
        "Muon",
    ],
)
def test_optimizer_kinds(name, save):
    if name in ("Adam", "AdamW", "Adafactor", "Muon"):
        pytest.importorskip("torch", minversion="2.9")  # which has them all, and tells them apart
    parameter = nn.Parameter(torch.ones(2, 2))
    parameter.grad = torch.ones(2, 2)
    optimizer = getattr(torch.optim, name)([parameter], lr=0.1)
    optimizer.step()
    result = trainvet.info(save(optimizer.state_dict()))
    assert (result.kind, result.optimizer["kind"], result.optimizer["rates"]) == (
        "optimizer state",
        name,
        [0.1],
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("StepLR", {"step_size": 2}),
        ("MultiStepLR", {"milestones": [2]}),
        ("ExponentialLR", {"gamma": 0.5}),
        ("OneCycleLR", {"max_lr": 1, "total_steps": 9}),
        ("CyclicLR", {"base_lr": 0.1, "max_lr": 1}),
        ("CosineAnnealingWarmRestarts", {"T_0": 2}),
        ("LambdaLR", {"lr_lambda": lambda step: 1}),
        ("ReduceLROnPlateau", {}),
        ("LinearLR", {}),
        ("ConstantLR", {}),
        ("PolynomialLR", {}),
    ],
)
def test_scheduler_kinds(name, options, save):
    optimizer = torch.optim.SGD([torch.ones(1)], momentum=0.9)
    result = trainvet.info(
        save(getattr(torch.optim.lr_scheduler, name)(optimizer, **options).state_dict())
    )
    assert (result.kind, result.scheduler["kind"], result.epoch, result.metrics) == (
        "scheduler state",
        name,
        None,
        {},
    )


@pytest.mark.parametrize(
    ("value", "kind", "parameters"),
    [
        (network().state_dict(), "state dict", 26),
        (network(), "whole model (torch.nn.modules.container.Sequential)", 26),
        (
            {
                "g": network().state_dict(),
                "d": nn.Linear(1, 1).state_dict(),
                "g_ema": network().state_dict(),
            },
            "training checkpoint",
            28,
        ),
        (
            {"image": torch.ones(2, 30), "weight": torch.ones(2)},
            "batch or other data (2 tensors, no model weights)",
            None,
        ),
        (torch.ones(30), "single tensor", None),
        ("text", "plain values, with no tensors", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_says_what_a_file_is(value, kind, parameters, save):
    result = trainvet.info(save(value))
    assert (result.kind, result.parameters, alarms(result)) == (kind, parameters, [])
    assert kind in result.to_text(width=200) and document_of(result)


def test_a_run_gives_its_best_or_else_its_latest(save, tmp_path):
    for epoch, accuracy in ((1, 0.5), (2, 0.9), (10, 0.7)):
        save({"model": network().state_dict(), "val_acc": accuracy}, f"scored/epoch_{epoch}.pt")
        save(network().state_dict(), f"plain/epoch_{epoch}.pt")
    (tmp_path / "plain/epoch_11.pt").write_bytes(b"")
    best, latest = trainvet.info(tmp_path / "scored"), trainvet.info(tmp_path / "plain")
    assert best.epoch == 2 and "best of 3" in best.chosen and "higher is better" in best.chosen
    assert trainvet.info(tmp_path / "scored", mode="min").epoch == 1
    assert (
        latest.epoch == 10
        and "latest of 3" in latest.chosen
        and "1 more could not be read" in latest.chosen
    )


def test_cyclic_and_exponential_settings_end(save):
    settings = {"lr": 1}
    for _ in range(60):
        settings = {"a": settings, "b": settings}
    settings["self"] = settings
    assert "..." in trainvet.info(save({"config": settings})).settings


def test_an_empty_folder_is_an_error(tmp_path):
    os.mkdir(tmp_path / "run")
    status, document = run_json("info", tmp_path / "run")
    assert (status, document["error"]["code"]) == (2, "no-checkpoints")


def test_values_beside_weights_and_optimizer_state_are_kept(save):
    optimizer = torch.optim.SGD([torch.ones(1)]).state_dict() | {"loss_scale": 128}
    ema = network().state_dict() | {"decay": 0.99}
    path = save({"model": network().state_dict(), "ema": ema, "optimizer": optimizer})
    assert trainvet.info(path).sections == {
        "ema": {"decay": 0.99},
        "optimizer": {"loss_scale": 128},
    }
    assert run_json("info", path, "--metric", "acc")[0] == 2
