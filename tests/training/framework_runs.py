"""Train under each framework on two gloo ranks. Each writes what it saw to rank_N.json."""

import json
import os
import sys
import warnings
from itertools import islice
from pathlib import Path
from unittest import mock

import accelerate
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import distributed, nn
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import Trainer, TrainingArguments

from trainvet import TrainvetError, training

EPOCHS = 3
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def loaders(**options):
    """Four batches for each rank."""
    return training.make_loaders(range(16), range(6), batch_size=2, seed=3, **options)


def indices(batches):
    return [index for batch in batches for index in batch.tolist()]


def passes(loader, count=EPOCHS):
    return [index for _ in range(count) for index in indices(loader)]


def warnings_of(function, *arguments, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        function(*arguments, **keywords)
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


def own_loop(set_up):
    """Run whole, and then stopped inside the second epoch and after it."""

    def build():
        torch.manual_seed(0)
        model, loader = nn.Linear(1, 1), loaders().train
        optimizer = training.make_optimizer(model, "adam", 0.1)
        model, optimizer, wrapped = set_up(model, optimizer, loader)
        return {"model": model, "optimizer": optimizer, "loader": wrapped}, loader

    run, original = build()
    seen = indices(run["loader"])
    batches = iter(run["loader"])
    seen += indices(islice(batches, 1))
    told = {"inside": warnings_of(training.save, "inside.pt", **run)}
    seen += indices(batches)
    told["after"] = warnings_of(training.save, "after.pt", **run)
    told["original"] = warnings_of(training.save, "original.pt", **run | {"loader": original})
    outcome = {"length": len(run["loader"]), "seen": seen + indices(run["loader"]), "told": told}
    saved = torch.load("after.pt", weights_only=True)
    names = saved["optimizer"]["param_groups"][0]["param_names"]
    outcome["names"] = [saved["trainvet"]["optimizer"], *names]
    for name, count in (("inside", 2), ("after", 1), ("original", 1)):
        run, original = build()
        given = run | {"loader": original} if name == "original" else run
        told[name] += warnings_of(training.resume, f"{name}.pt", **given)
        outcome[name] = passes(run["loader"], count)
    return outcome


def accelerated(**options):
    config = accelerate.DataLoaderConfiguration(**options)
    return own_loop(accelerate.Accelerator(cpu=True, dataloader_config=config).prepare)


def prepared_schedule():
    optimizer = training.make_optimizer(nn.Linear(1, 1), "sgd", 0.1)
    schedule = training.make_schedule(optimizer, "flat+cos", epochs=1, steps_per_epoch=4)
    optimizer, schedule = accelerate.Accelerator(cpu=True).prepare(optimizer, schedule)
    optimizer.step()
    return warnings_of(lambda: [schedule.step() for _ in range(4)])


def with_fabric():
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()

    def set_up(model, optimizer, loader):
        return *fabric.setup(model, optimizer), fabric.setup_dataloaders(loader)

    return own_loop(set_up) | {"val": indices(fabric.setup_dataloaders(loaders().val))}


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.val = nn.Parameter(torch.ones(())), [], []

    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.weight * batch.sum()

    def validation_step(self, batch):
        self.val += batch.tolist()

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_lightning():
    def trainer(*callbacks):
        options = {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks), **QUIET}
        options |= {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}
        return lightning.Trainer(max_epochs=EPOCHS, num_sanity_val_steps=0, **options)

    module = Recorder()
    trainer(
        ModelCheckpoint("pl", "{step}", save_top_k=-1, every_n_train_steps=5),
        ModelCheckpoint("pl", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True),
    ).fit(module, *loaders()[:2])
    outcome = {"seen": module.seen, "val": module.val[:3]}
    for name, file in (("inside", "step=5"), ("after", "epoch=1")):
        module = Recorder()
        trainer().fit(module, loaders().train, ckpt_path=f"pl/{file}.ckpt")
        outcome[name] = module.seen
    return outcome | {"predicted": indices(trainer().predict(module, loaders().val))}


class Summing(nn.Linear):
    def forward(self, batch):
        self.seen += batch.tolist()
        return {"loss": self.weight.sum() * batch.sum() + self.bias.sum()}


def with_hugging_face(prepares):
    class OwnLoader(Trainer):
        def get_train_dataloader(self):
            loader = loaders(collate=lambda samples: {"batch": torch.tensor(samples)}).train
            return self.accelerator.prepare(loader) if prepares else loader

    def train(checkpoint, **options):
        model, folder = Summing(1, 1), f"hf_{prepares}"
        model.seen = []
        options |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "optim": "sgd"}
        arguments = TrainingArguments(folder, num_train_epochs=EPOCHS, **options)
        OwnLoader(model, arguments).train(checkpoint and f"{folder}/checkpoint-{checkpoint}")
        distributed.barrier()
        return model.seen

    seen = train(None, save_steps=1)
    return {"seen": seen} | {
        name: train(step, save_strategy="no") for name, step in (("inside", 5), ("after", 8))
    }


def with_own_stream_on_each_rank(rank):
    def build():
        generator = torch.Generator().manual_seed(rank)
        loader = StatefulDataLoader(range(16), 2, shuffle=True, generator=generator)
        return {"model": nn.Linear(1, 1), "loader": loader}

    run = build()
    batches = iter(run["loader"])
    next(batches)
    training.save("stateful.pt", **run)
    unbroken, run = indices(batches), build()
    training.resume("stateful.pt", **run)
    return {"unbroken": unbroken, "resumed": indices(run["loader"])}


def interrupted_save():
    with mock.patch("os.fsync", side_effect=KeyboardInterrupt):
        try:
            training.save("interrupted.pt", model=nn.Linear(1, 1))
        except (KeyboardInterrupt, TrainvetError) as error:
            return f"{type(error).__name__}: {error}"


def one_rank(rank, folder):
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    # The ranks meet through a file. The frameworks only want these to be set.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", HF_HUB_OFFLINE="1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = Path("store").absolute().as_uri()
    distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    outcome = {
        "plain": own_loop(lambda *parts: parts),
        "accelerate": accelerated(),
        "dispatch": accelerated(dispatch_batches=True),
        "schedule": prepared_schedule(),
        "trainer": with_hugging_face(prepares=False),
        "trainer, prepared": with_hugging_face(prepares=True),
        "fabric": with_fabric(),
        "lightning": with_lightning(),
        "stateful": with_own_stream_on_each_rank(rank),
        "interrupted": interrupted_save(),
    }
    source = loaders().train
    outcome["rebuilt"] = passes(
        torch.utils.data.DataLoader(range(16), batch_sampler=source.batch_sampler)
    )
    Path(f"rank_{rank}.json").write_text(json.dumps(outcome))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    # Forked, since importing the frameworks takes longer than all of the runs.
    torch.multiprocessing.start_processes(one_rank, (sys.argv[1],), 2, start_method="fork")
