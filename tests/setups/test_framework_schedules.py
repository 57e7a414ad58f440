"""`plan` and `dryload` beside what accelerate, Lightning and DeepSpeed really do."""

import accelerate
import lightning
import pytest
import torch
from helpers import ROOT, alarms, found
from torch import nn
from torch.optim import lr_scheduler as schedulers

from trainvet import dryload, plan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def parts(wrap=lambda optimizer: optimizer):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    optimizer = wrap(torch.optim.Adam(model.parameters(), 0.1))
    return model, optimizer, schedulers.CosineAnnealingLR(optimizer, 20)


def train(model, optimizer, scheduler, steps):
    rates = []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize("processes", [1, 2])
def test_accelerate_steps_the_scheduler_once_for_each_process(accelerator, processes):
    prepared = accelerator.prepare(*parts())
    accelerate.state.PartialState._shared_state["num_processes"] = processes
    accelerate.state.AcceleratorState._shared_state["num_processes"] = processes
    planned = plan(prepared, steps=20)
    assert (planned.optimizer, planned.scheduler) == ("Adam", "CosineAnnealingLR")
    assert found(planned) == [("warning", "schedule-length", None)] * (processes - 1)
    assert planned.rates == [train(*prepared, 20)]


def test_a_scheduler_that_is_built_on_a_wrapped_optimizer(accelerator):
    fabric = lightning.Fabric(accelerator="cpu")
    for wrap in (accelerator.prepare, fabric.setup_optimizers):
        model, *rest = parts(wrap)
        planned = plan((fabric.setup_module(model), *rest), steps=20)
        assert (planned.findings, planned.groups[0]["params"]) == ((), ["0.weight"])
        assert planned.rates == [train(model, *rest, 20)]


@pytest.mark.parametrize("is_safe", [True, False])
def test_resuming_from_save_state(accelerator, tmp_path, is_safe):
    first, second = accelerator.prepare(*parts()), accelerator.prepare(*parts())
    train(*first, 3)
    train(*second, 7)
    accelerator.save_state(tmp_path, safe_serialization=is_safe)
    model, *rest = parts()
    result = dryload(tmp_path, (nn.DataParallel(model), *rest))
    assert (result.findings, result.loader) == ((), "accelerator.load_state")
    assert "model_1, optimizer_1" in [entry.check for entry in result.skipped]
    assert [code for _, code, _ in alarms(dryload(tmp_path, model[:1]))] == (
        [] if is_safe else ["unexpected-keys"]
    )
    train(*first, 2)
    accelerator.load_state(tmp_path)
    assert result.next_rates == [train(*first, 5)]
    for file in tmp_path.glob("*model*"):
        file.unlink()
    assert found(dryload(tmp_path, parts())) == [("error", "no-weights", None)]


class Module(lightning.LightningModule):
    def __init__(self, configure):
        super().__init__()
        self.body, self.head, self.configure = nn.Linear(2, 2), nn.Linear(2, 1), configure
        self.rates, self.hparams.lr = [], 0.1

    def configure_optimizers(self):
        self.hparams.is_configured = True
        self.kept = self.configure(self)
        return self.kept

    def training_step(self, batch, index):
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        return self.head(self.body(batch)).sum()


def fit(module, folder, epochs=4, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(3, 2)), **options)
    return trainer.checkpoint_callback.best_model_path


def by_epoch(module):
    module.body.requires_grad_(False)
    optimizer = torch.optim.SGD(module.head.parameters(), 0.1, momentum=0.9)
    return [optimizer], [schedulers.StepLR(optimizer, 1, 0.5)]


def by_step(module, **options):
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    scheduler = schedulers.OneCycleLR(
        optimizer, 0.1, total_steps=module.trainer.estimated_stepping_batches
    )
    options = {"scheduler": scheduler, "interval": "step"} | options
    return {"optimizer": optimizer, "lr_scheduler": options}


@pytest.mark.parametrize(
    ("configure", "every", "expected"),
    [
        (by_epoch, 3, []),
        (by_step, 1, []),
        (lambda module: by_step(module, interval="epoch"), 3, ["schedule-length"]),
        (lambda module: by_step(module, frequency=2), 1, ["schedule-length"]),
    ],
)
def test_the_rates_are_those_of_lightnings_trainer(tmp_path, configure, every, expected):
    module = Module(configure)
    planned = plan(module, epochs=4, steps_per_epoch=3)
    assert (module.body.weight.requires_grad, module.hparams) == (True, {"lr": 0.1})
    assert (hasattr(module, "kept"), module._trainer) == (False, None)
    fit(module, tmp_path)
    assert planned.rates == [module.rates[::every]]
    assert [code for _, code, _ in alarms(planned)] == expected


def test_what_configure_optimizers_leaves_out():
    def of(*names):
        return Module(lambda m: [torch.optim.SGD(getattr(m, n).parameters()) for n in names])

    assert found(plan(of("body"))) == [("warning", "not-optimized", None)]
    assert found(plan(of("body", "head"))) == []
    assert "optimizer_1" in plan(of("body", "head")).skipped[0].check
    assert "trainer.estimated_stepping_batches" in plan(Module(by_step)).skipped[0].reason
    assert "ZeroDivisionError" in plan(Module(lambda module: 1 / 0)).skipped[0].reason
    assert plan(of("body"), lr=0.5).groups[0]["lr"] == 0.5


def test_resuming_a_lightning_module(tmp_path):
    path, module = fit(Module(by_epoch), tmp_path, epochs=2), Module(by_epoch)
    result = dryload(path, module)
    other = dryload(path, Module(lambda module: torch.optim.SGD(module.parameters(), 0.1)))
    fit(module, tmp_path, epochs=7, ckpt_path=path)
    assert (result.findings, result.next_rates) == ((), [module.rates[::3]])
    assert "group-mismatch" in [code for _, code, _ in alarms(other)]


class Late(Module):
    """It has its head only once the hook has run, which also resets the body."""

    def __init__(self, width=lambda module: 1):
        super().__init__(lambda module: torch.optim.SGD(module.parameters(), 0.1))
        self.head, self.width = None, width

    def build(self, stage=None):
        nn.init.zeros_(self.body.weight)
        self.head = nn.Linear(2, self.width(self))


@pytest.mark.parametrize("hook", ["setup", "configure_model"])
def test_layers_that_a_hook_builds(tmp_path, hook):
    kind = type("Hooked", (Late,), {hook: Late.build})
    path, module = fit(trained := kind(), tmp_path, epochs=1), kind()
    result = dryload(path, module)
    assert (result.findings, result.loaded_fraction, result.next_rates) == ((), 1, [[0.1]])
    assert plan(module, lr=0.1).groups[0]["params"] == [*dict(trained.named_parameters())]
    assert (module.head, bool(module.body.weight.all())) == (None, True)
    assert dryload(path, kind(lambda module: 3)).mismatched
    unbuilt = kind(lambda module: module.trainer.datamodule.classes)
    assert [code for _, code, _ in alarms(dryload(path, unbuilt))] == ["unexpected-keys"]
    assert f"{hook} reads trainer.datamodule" in [skip.reason for skip in plan(unbuilt).skipped]


@pytest.mark.parametrize("stage", ["zero2", "zero3"])
def test_a_folder_of_deepspeed(stage):
    def build(classes):
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, classes))
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    folder = ROOT / "tests/fixtures/deepspeed" / stage / "global_step4"
    result = dryload(folder, build(2))
    assert (result.findings, result.loaded_fraction) == ((), 1)
    assert "resuming" in [skip.check for skip in result.skipped]
    assert [code for _, code, _ in alarms(dryload(folder, build(3)))] == ["shape-mismatch"]
    alone = dryload(min(folder.glob("*model_states.pt")), build(2))
    assert [code for _, code, _ in alarms(alone)] == ["empty-weights"] * (stage == "zero3")
