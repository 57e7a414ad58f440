"""Resuming from, and loading the weights of, files that other code wrote."""

import os
import sys
from argparse import Namespace

import numpy as np
import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.optim import lr_scheduler

from trainvet import TrainvetError
from trainvet.training import load_model, load_weights, make_optimizer, make_schedule, resume, save

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:The epoch parameter",  # torch 2.3's own
    "ignore:Lazy modules",
)
torch.set_num_threads(1)  # on a busy machine, threads spin for longer than these steps take


def net(classes=2):
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, classes))


def values(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


class Loop:
    def __init__(self, schedule=None, lr=0.1, **options):
        self.model = net()
        self.optimizer = make_optimizer(self.model, "adam", lr)
        if callable(schedule):
            self.scheduler = schedule(self.optimizer)
        else:
            options = {"epochs": 10, "steps_per_epoch": 4, **options}
            self.scheduler = make_schedule(self.optimizer, schedule or "none", **options)

    def train(self, steps):
        rates = []
        for _ in range(steps):
            rates.append(self.optimizer.param_groups[0]["lr"])
            self.optimizer.zero_grad()
            self.model(torch.eye(3)).square().sum().backward()
            self.optimizer.step()
            if self.scheduler:
                self.scheduler.step(*[1.0] * hasattr(self.scheduler, "patience"))
        return rates

    def states(self, *names):
        return {name: getattr(self, name).state_dict() for name in names or vars(self)}


def cosine(optimizer):
    return lr_scheduler.CosineAnnealingLR(optimizer, 40)


def warmup_then_steps(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [9])]
    return lr_scheduler.SequentialLR(optimizer, parts, [5])


def by_function(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 30))


@pytest.mark.parametrize("schedule", [cosine, warmup_then_steps, by_function])
@pytest.mark.parametrize(
    "layout",
    [
        lambda m, o, s: {"model": m, "optimizer": o, "scheduler": s},
        lambda m, o, s: {"model_state_dict": m, "optimizer_state_dict": o, "lr_scheduler": s},
        lambda m, o, s: {"state_dict": m, "optimizer_states": [o], "lr_schedulers": [s]},
        lambda m, o, s: {"net": {f"module.{k}": v for k, v in m.items()}, "opt": o, "sched": s},
    ],
)
def test_usual_spellings(tmp_path, layout, schedule):
    old, new, path = Loop(schedule), Loop(schedule), tmp_path / "step_3000_epoch_2.ckpt"
    old.train(7)
    facts = {"args": Namespace(lr=0.1), "val_loss": np.float32(0.5)}
    torch.save(layout(*old.states().values()) | facts, path)
    resumed = resume(path, **vars(new))
    assert (resumed.epoch, resumed.step) == (2, 3000)
    assert (resumed.metrics, resumed.settings) == ({"val_loss": 0.5}, {"lr": 0.1})
    assert new.train(12) == old.train(12)
    assert values(new.model) == values(old.model)


@pytest.mark.parametrize("schedule", [cosine, warmup_then_steps, by_function])
def test_our_files_hold_torchs_schedulers(tmp_path, schedule):
    old, new = Loop(schedule), Loop(schedule)
    old.train(7)
    save(tmp_path / "last.pt", **vars(old))
    assert resume(tmp_path / "last.pt", **vars(new)).epoch is None
    assert new.train(12) == old.train(12)


def test_torchs_one_cycle_and_hydras_lists(tmp_path):
    old = Loop(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 40, cycle_momentum=False))
    old.train(7)
    saved = old.states()
    saved["optimizer"]["param_groups"][0]["betas"] = OmegaConf.create([0.9, 0.999])
    torch.save(saved, tmp_path / "last.pt")
    new = Loop("one-cycle")
    resume(tmp_path / "last.pt", **vars(new))
    assert new.optimizer.param_groups[0]["betas"] == [0.9, 0.999]
    assert new.train(30) == old.train(30)


@pytest.mark.parametrize(
    ("schedule", "options", "done", "name"),
    [
        ("flat+cos", {"warmup_steps": 20}, 13, "step_13_epoch_3.ckpt"),
        ("one-cycle", {}, 13, "step_13_epoch_3.ckpt"),
        ("steps", {"milestones": [3, 6]}, 3, "step_12_epoch_3.ckpt"),
        ("steps", {"milestones": [3, 6]}, 3, "epoch_2.ckpt"),  # the last one finished
        (cosine, {}, 13, "step_13_epoch_3.ckpt"),
        (cosine, {}, 3, "step_13_epoch_3.ckpt"),
        (warmup_then_steps, {}, 11, "step_11.ckpt"),
    ],
)
@pytest.mark.parametrize("asked", [0.1, 0.3])
def test_a_missing_scheduler_state_is_fast_forwarded(
    tmp_path, schedule, options, done, name, asked
):
    old, new = Loop(schedule, **options), Loop(schedule, asked, **options)
    old.train(done)
    torch.save(old.states("model", "optimizer"), tmp_path / name)
    with pytest.warns(UserWarning) as caught:
        resume(tmp_path / name, **vars(new))
    assert f"fast-forwarded by {done} " in str(caught[-1].message)
    assert ("wins" in str(caught[-1].message)) == (asked != 0.1)
    assert new.train(6) == pytest.approx(old.train(6), rel=1e-12)


def test_a_schedule_goes_on_from_a_rate_that_was_set_by_hand(tmp_path):
    old, new = Loop(lr=0.02), Loop("flat+linear")
    old.train(1)
    torch.save(old.states("model", "optimizer"), tmp_path / "step_25.pt")
    with pytest.warns(UserWarning) as caught:
        resume(tmp_path / "step_25.pt", **vars(new))
    assert "gives learning rate 0.1, and the saved 0.02 wins" in str(caught[-1].message)
    assert new.train(4) == pytest.approx([0.02, 0.02, 0.02, 0.02 * 12 / 13])


@pytest.mark.parametrize(
    ("schedule", "other", "said"),
    [
        (None, {"lr": 0.5}, "saved learning rate is 0.1, and the live one is 0.5"),
        ("flat+cos", {"lr": 0.5}, "saved base learning rate is 0.1, and the live one is 0.5"),
        ("flat+cos", {"epochs": 20}, r"total_steps=40 \(live 80\)"),
        ("one-cycle", {"pct_start": 0.5}, "phases of other lengths"),
        ("reduceplateau", {"lr": 0.5}, "saved learning rate is 0.01, and the live one is 0.5"),
    ],
)
def test_the_saved_rate_wins(tmp_path, schedule, other, said):
    old, new = Loop(schedule), Loop(schedule, **other)
    old.train(5)
    save(tmp_path / "last.pt", **vars(old))
    resume(tmp_path / "last.pt", **vars(Loop(schedule)))  # which is quiet
    with pytest.warns(UserWarning, match=said):
        resume(tmp_path / "last.pt", **vars(new))
    assert new.train(5) == old.train(5)


def test_weights_alone(tmp_path):
    old, new = Loop(), Loop("flat+cos", warmup_steps=10)
    torch.save(old.model.state_dict(), tmp_path / "step_5.pt")
    with pytest.warns(UserWarning) as caught:
        assert resume(tmp_path / "step_5.pt", **vars(new)).step == 5
    assert "only weights were loaded" in str(caught[0].message)
    assert values(new.model) == values(old.model)
    assert new.train(1) == [0.05]
    with pytest.warns(UserWarning, match="only weights were loaded"):
        resume(tmp_path / "step_5.pt", model=new.model)


def test_no_code_of_the_file_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    old, new = Loop(), Loop()
    torch.save(old.states("model", "optimizer") | {"scaler": {"x": Trap()}}, tmp_path / "last.pt")
    with pytest.raises(TrainvetError, match=r"scaler/x is a .*mkdir"):
        resume(tmp_path / "last.pt", **vars(new), extra={"scaler": torch.amp.GradScaler("cpu")})
    resume(tmp_path / "last.pt", **vars(new))
    assert values(new.model) == values(old.model)
    assert not (tmp_path / "ran").exists()


WRITERS = {
    "bare.pt": lambda model, path: torch.save(model.state_dict(), path),
    "whole.pt": torch.save,
    "parallel.pt": lambda model, path: torch.save(nn.DataParallel(model).state_dict(), path),
    "legacy.pt": lambda model, path: torch.save(
        {"ema": net().state_dict(), "teacher": net(5).state_dict(), "model": model.state_dict()},
        path,
        _use_new_zipfile_serialization=False,
    ),
    "model.safetensors": lambda model, path: safetensors.torch.save_file(model.state_dict(), path),
    "arrays.npz": lambda model, path: np.savez(path, **model.state_dict()),
}


@pytest.mark.parametrize("name", WRITERS)
def test_load_weights_from_any_format(tmp_path, name):
    old, new = net(), net()
    old(torch.eye(3))
    WRITERS[name](old, tmp_path / name)
    assert load_weights(nn.DataParallel(new), tmp_path / name) == ([], [], [])
    assert values(new) == values(old)


class Odd(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.u = nn.Parameter(torch.rand(2, 3).t().to(dtype))
        self.tied = self.u
        self.register_buffer("links", torch.rand(2, 2).round().to_sparse())
        self.note = torch.rand(()).item()

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float16", "float64", "complex64"])
def test_load_weights_keeps_every_bit(tmp_path, dtype):
    old, new = Odd(getattr(torch, dtype)), Odd(getattr(torch, dtype))
    torch.save({"x": {k: v for k, v in old.state_dict().items() if k != "tied"}}, tmp_path / "a.pt")
    load_weights(new, tmp_path / "a.pt")
    assert (new.tied.tolist(), new.note) == (old.u.tolist(), old.note)
    assert new.links.to_dense().equal(old.links.to_dense())


def test_keys_that_do_not_fit(tmp_path):
    old, new = net(21), net(6)
    saved = old.state_dict()
    saved["9.bias"] = saved.pop("0.bias")
    torch.save(saved, tmp_path / "a.pt")
    before = values(new)
    said = r"missing key: 0.bias.*unexpected key: 9.bias.*2.weight \(saved \(21, 4\), live \(6, 4\)"
    with pytest.raises(TrainvetError, match=said):
        load_weights(new, tmp_path / "a.pt")
    assert values(new) == before
    with pytest.warns(UserWarning, match=said):
        left = load_weights(new, tmp_path / "a.pt", strict=False)
    assert left == (["0.bias"], ["9.bias"], ["2.weight", "2.bias"])
    assert values(new) == before | {"0.weight": old[0].weight.tolist()}


def test_what_load_weights_refuses(tmp_path):
    torch.save({f"model.{k}": v for k, v in net().state_dict().items()}, tmp_path / "a.pt")
    with pytest.raises(TrainvetError, match=r"file has 'model\.' where the model has no prefix"):
        load_weights(net(), tmp_path / "a.pt")
    torch.save(net().state_dict(), tmp_path / "a.pt")
    with pytest.raises(TrainvetError, match=r"meta device.*to_empty"):
        load_weights(net().to("meta"), tmp_path / "a.pt")
    torch.save([1, 2], tmp_path / "a.pt")
    with pytest.raises(TrainvetError, match=r"a\.pt: it holds no model weights"):
        load_weights(net(), tmp_path / "a.pt")


def test_load_model(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    code, old = tmp_path / "two_models.py", nn.Linear(3, 5)
    code.write_text(
        "from torch import nn\n"
        "def get_model(width=1): return nn.LazyLinear(width)\n"
        "def head(): return 3\n"
    )
    torch.save(old.state_dict(), tmp_path / "a.pt")
    assert values(load_model(code, weights=tmp_path / "a.pt", width=5)) == values(old)
    assert load_model("torch.nn:Linear", in_features=2, out_features=7).weight.shape == (7, 2)
    with pytest.raises(TrainvetError, match="gave a int"):
        load_model(f"{code}:head")


def test_of_several_optimizers_the_one_that_fits_is_taken(tmp_path):
    def gan(classes):
        first, second = Loop(cosine), Loop(cosine, lr=0.2)
        second.model = net(classes)
        second.optimizer = make_optimizer(second.model, "adam", 0.2)
        second.scheduler = lr_scheduler.StepLR(second.optimizer, 1) if classes != 2 else None
        return first, second

    def write(first, second):
        first.train(2), second.train(3)
        loops = {"g": first, "d": second}
        states = {f"{k}_{n}": v for n, loop in loops.items() for k, v in vars(loop).items() if v}
        torch.save({name: part.state_dict() for name, part in states.items()}, path)

    path, saved = tmp_path / "gan.pt", gan(5)
    write(*saved)
    for old, new in zip(saved, gan(5), strict=True):
        resume(path, **vars(new))
        assert (new.train(2), values(new.model)) == (old.train(2), values(old.model))
    write(*gan(2))
    with pytest.warns(UserWarning) as caught:
        resume(path, **vars(Loop(cosine)))
    assert "model_g, model_d fit equally well" in str(caught[0].message)
    assert "optimizer_g, optimizer_d fit equally well" in str(caught[1].message)
    with pytest.warns(UserWarning, match="model_g was taken"):
        load_weights(net(), path)
    trained, live = net(), net()
    torch.save({"ema": net().state_dict(), "model": trained.state_dict()}, path)
    load_weights(live, path)
    assert values(live) == values(trained)


def test_an_optimizer_in_extra_is_not_taken_for_the_main_one(tmp_path):
    other, live = Loop(), Loop()
    other.train(1)
    save(tmp_path / "last.pt", model=live.model, extra={"critic": other.optimizer})
    with pytest.warns(UserWarning, match="no state for optimizer"):
        resume(tmp_path / "last.pt", **vars(live), extra={"critic": Loop().optimizer})
    assert not live.optimizer.state


def test_a_scheduler_with_a_state_of_its_own_making(tmp_path):
    class Noam:
        def __init__(self, optimizer):
            self.optimizer, self.count = optimizer, 0

        def step(self):
            self.count += 1
            self.optimizer.param_groups[0]["lr"] = 0.1 / self.count

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    saved, live = Loop(Noam), Loop(Noam)
    saved.train(3)
    save(tmp_path / "last.pt", **vars(saved), step=3)
    resume(tmp_path / "last.pt", **vars(live))
    assert live.train(3) == saved.train(3)


@pytest.mark.parametrize("load", [lambda m, p: resume(p, model=m), load_weights])
def test_extra_state_that_the_model_refuses(tmp_path, load):
    class Versioned(nn.Linear):
        version = 1

        def get_extra_state(self):
            return {"version": self.version}

        def set_extra_state(self, state):
            if state["version"] != self.version:
                raise ValueError("another version")

    saved, live = Versioned(2, 2), Versioned(2, 2)
    save(tmp_path / "last.pt", model=saved)
    live.version, before = 2, live.weight.tolist()
    with pytest.raises(TrainvetError, match="set_extra_state: ValueError: another version"):
        load(live, tmp_path / "last.pt")
    assert live.weight.tolist() == before
    live.version = 1
    load(live, tmp_path / "last.pt")
    assert live.weight.tolist() == saved.weight.tolist()


def test_extra_is_a_mapping(tmp_path):
    for function in (save, resume):
        with pytest.raises(TrainvetError, match="extra must be a mapping"):
            function(tmp_path / "last.pt", model=net(), extra=[net()])
