"""Runs that Lightning and the Hugging Face Trainer really trained, and real config objects."""

import argparse
import dataclasses
import os
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import alarms, document_of, found
from torch import nn

import trainvet

pytestmark = pytest.mark.filterwarnings("ignore")
SCORES = [0.5, 0.9, 0.7, 0.6]  # per epoch; best at the second, and named so that nothing tells why


@pytest.fixture(scope="module")
def lightning_run(tmp_path_factory):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from omegaconf import OmegaConf

    class Model(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def validation_step(self, batch):
            self.log("val/quality", SCORES[self.current_epoch])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), self.hparams.optim.lr)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    folder = tmp_path_factory.mktemp("lightning")
    callbacks = [ModelCheckpoint(monitor="val/quality", mode="max", save_top_k=2, save_last=True)]
    trainer = lightning.Trainer(
        default_root_dir=folder,
        max_epochs=4,
        callbacks=callbacks,
        accelerator="cpu",
        logger=lightning.pytorch.loggers.CSVLogger(folder),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(torch.randn(12, 3), 4)
    trainer.fit(Model(OmegaConf.create({"optim": {"lr": 0.08}, "layers": [3, 4]})), loader, loader)
    trainer.save_checkpoint(os.path.join(callbacks[0].dirpath, "last.ckpt"))
    return folder, callbacks[0].best_model_path


def test_lightning_compare_agrees_with_its_callback(lightning_run):
    folder, best_path = lightning_run
    result = trainvet.compare(folder, deep=True)
    assert (result.best.file, result.best.metric, result.best.mode) == (
        best_path,
        "val/quality",
        "max",
    )
    assert [row.step for row in result.checkpoints] == [6, 9, 12]
    # last.ckpt carries the score of the epoch before, which is not its own.
    assert [row.metrics.get("val/quality") for row in result.checkpoints] == pytest.approx(
        [0.9, 0.7, None]
    )
    assert not alarms(result) and document_of(result)["first_bad"] is None


def test_lightning_info(lightning_run):
    pytest.importorskip("torch", minversion="2.7")  # whose state tells AdamW from Adam
    folder, best_path = lightning_run
    result = trainvet.info(folder)
    assert (result.file, result.epoch, result.step, result.parameters) == (best_path, 1, 6, 24)
    assert result.settings == {"optim.lr": 0.08, "layers": [3, 4]}
    assert (result.optimizer["kind"], result.optimizer["rates"]) == ("AdamW", [0.02])
    assert (result.scheduler["kind"], result.scheduler["position"]) == ("StepLR", 2)
    assert not alarms(trainvet.show(best_path))


def test_lightning_weight_averaging_is_one_model(tmp_path):
    lightning = pytest.importorskip("lightning", minversion="2.6")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(3, 4)

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    averaging = lightning.pytorch.callbacks.WeightAveraging()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        default_root_dir=tmp_path, max_epochs=1, callbacks=[averaging], accelerator="cpu", **quiet
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(8, 3), 4))
    result = trainvet.info(tmp_path)
    assert result.parameters == 16
    assert [w["path"] for w in result.weights] == [["state_dict"], ["current_model_state"]]


@pytest.fixture(scope="module")
def trainer_run(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("trainer")
    config = transformers.BertConfig(
        vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    model = transformers.BertForSequenceClassification(config)
    data = [{"input_ids": [n % 8, 1], "labels": n % 2} for n in range(16)]
    scores = iter(SCORES)
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=4,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        eval_strategy="epoch",
        save_strategy="epoch",
        logging_steps=2,
        metric_for_best_model="quality",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data,
        compute_metrics=lambda _: {"quality": next(scores)},
    )
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    return folder, trainer


def test_trainer_compare_agrees_with_the_trainer(trainer_run):
    folder, trainer = trainer_run
    result = trainvet.compare(folder, deep=True)
    *saves, final = result.checkpoints
    assert [(row.epoch, row.step) for row in saves] == [(1, 4), (2, 8), (3, 12), (4, 16)]
    assert [row.metrics["eval_quality"] for row in saves] == SCORES
    assert (final.file, final.metrics, final.change) == (str(folder), saves[-1].metrics, 0)
    assert result.last_good == saves[-1].file
    assert result.to_text().startswith(f"{folder}/\n") and "the final model" in result.to_text()
    assert (result.best.file, result.best.mode) == (trainer.state.best_model_checkpoint, "max")
    assert not result.findings and result.checkpoints[1].change > 0
    by_loss = min(
        (r for r in trainer.state.log_history if "eval_loss" in r), key=lambda r: r["eval_loss"]
    )
    assert trainvet.compare(folder, metric="eval_loss").best.file.endswith(
        f"checkpoint-{by_loss['step']}"
    )


def test_a_trainer_folder_is_one_checkpoint(trainer_run):
    folder, trainer = trainer_run
    result = trainvet.info(folder / "checkpoint-12")
    assert (result.kind, result.step, result.parameters) == (
        "training checkpoint",
        12,
        trainer.model.num_parameters(),
    )
    assert (result.settings["learning_rate"], result.settings["eval_strategy"]) == (0.01, "epoch")
    assert (result.optimizer["kind"], result.optimizer["rates"]) == (
        "AdamW",
        pytest.approx([0.0025] * 2),
    )
    assert (result.scheduler["kind"], result.scheduler["position"]) == ("linear", 12)
    assert not alarms(trainvet.show(folder / "checkpoint-12"))
    assert not trainvet.diff(folder / "checkpoint-16", trainer.model).only_a
    assert not trainvet.diff(folder / "checkpoint-16", folder / "model.safetensors").differs


def test_a_trainer_save_that_was_killed(trainer_run, tmp_path):
    run = shutil.copytree(trainer_run[0], tmp_path / "run")
    (run / "checkpoint-8/trainer_state.json").unlink()
    os.truncate(run / "checkpoint-8/optimizer.pt", 100)
    result = trainvet.compare(run)
    assert [bool(row.error) for row in result.checkpoints] == [False, True, False, False, False]
    assert result.best.file.endswith("checkpoint-12") and ("error", "truncated", None) in found(
        result
    )


@dataclasses.dataclass
class Optim:
    lr: float = 0.1


@dataclasses.dataclass
class Config:
    optim: Optim
    names: list


def config_objects():
    import ml_collections
    from omegaconf import OmegaConf

    plain = {"optim": {"lr": 0.1}, "names": ["a", "b"]}
    referring = ml_collections.ConfigDict(plain)
    referring.optim.get_ref("lr")
    yield from (plain, referring, ml_collections.FrozenConfigDict(plain), OmegaConf.create(plain))
    yield argparse.Namespace(optim=argparse.Namespace(lr=0.1), names=["a", "b"])
    yield Config(Optim(), ["a", "b"])


def test_settings_of_every_kind_saved_and_live(save):
    for config in config_objects():
        for source in (save({"config": config}), {"config": config}):
            assert trainvet.info(source).settings == {"optim.lr": 0.1, "names": ["a", "b"]}, type(
                config
            )


def test_a_callback_keeps_its_metric_whatever_the_settings_monitor():
    callback = {"monitor": "score", "mode": "max", "current_score": 0.5, "best_model_score": 0.7}
    checkpoint = {"args": {"eval_metric": "top1"}, "callbacks": {"ModelCheckpoint": callback}}
    assert trainvet.info(checkpoint).metrics == {"score": 0.5, "best_score": 0.7}


TOY_FRAMEWORK = """
import numpy as np
from trainvet.conventions import frameworks
from trainvet.conventions.frameworks.framework import Framework

def add_metrics(saved, metrics):
    if "toy" in saved.root:
        metrics.values["fun"] = saved.root["toy"]["tenths"] / 10

keys = {"epoch": "toy/lap", "settings": "toy/knobs", "monitor": "toy/goal", "metric": "toy/best"}
keys["higher_is_better"] = "toy/more"
frameworks.FRAMEWORKS += (Framework(keys, prefixes=("toy.",), add_metrics=add_metrics),)

import trainvet

def checkpoint(lap, tenths):
    toy = {"lap": lap, "tenths": tenths, "best": 0.9, "goal": "fun", "more": True}
    return {"toy": toy | {"knobs": {"lr": 0.1}}}

result = trainvet.info(checkpoint(3, 5))
assert (result.epoch, result.settings) == (3, {"lr": 0.1})
assert result.metrics == {"fun": 0.5, "best_fun": 0.9}
best = trainvet.compare(checkpoint(1, 2), checkpoint(2, 9), checkpoint(3, 5)).best
assert (best.metric, best.value, best.mode, best.mode_assumed) == ("fun", 0.9, "max", False)
assert not trainvet.diff({"toy.fc.bias": np.ones(2)}, {"module.fc.bias": np.ones(2)}).differs
"""


def test_a_new_framework_needs_only_its_row():
    # In a new process, since the table is read when its users are imported.
    done = subprocess.run([sys.executable, "-c", TOY_FRAMEWORK], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
