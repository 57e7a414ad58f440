"""`dryload`, held against what torch really does with the same file."""

import copy

import pytest
import safetensors.torch
import torch
from helpers import ROOT, alarms, document_of, found, run_json
from torch import nn
from torch.optim import lr_scheduler as schedulers

from trainvet import TrainvetError, dryload, training
from trainvet.core.tensor_data.strided import Strided


class Net(nn.Module):
    def __init__(self, classes=6, depth=2, width=4):
        super().__init__()
        self.backbone = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, classes)


def holding(**modules):
    model = nn.Module()
    for name, module in modules.items():
        setattr(model, name, module)
    return model


def compiled(model):
    return torch.compile(model, backend="eager")


def with_compiled_block():
    model = Net()
    model.backbone = compiled(model.backbone)
    return model


def codes(result):
    return [code for _, code, _ in alarms(result)]


def repaired(result, state, model):
    names = {"state": state, "model": model}
    assert result.rename["code"] in result.findings[0].hint
    exec(result.rename["code"], names)
    return names["state"]


def test_a_file_that_fits(save):
    result = dryload(save({"epoch": 1, "state_dict": Net().state_dict()}), Net)
    document = document_of(result)
    assert (document["loaded_fraction"], document["values"]) == (1, 87)
    assert (document["path"], document["rename"], document["findings"]) == (
        ["state_dict"],
        None,
        [],
    )
    assert "100% of the model's 87 values would load" in result.to_text()


@pytest.mark.parametrize(
    ("saved", "live", "strip", "add"),
    [
        (lambda: nn.DataParallel(Net()), Net, "module.", ""),
        (lambda: compiled(Net()), Net, "_orig_mod.", ""),
        (lambda: compiled(nn.DataParallel(Net())), Net, "_orig_mod.module.", ""),
        (Net, lambda: nn.DataParallel(Net()), "", "module."),
        (lambda: holding(model=Net()), lambda: compiled(Net()), "model.", "_orig_mod."),
        (with_compiled_block, Net, "", ""),
        (Net, with_compiled_block, "", ""),
    ],
)
def test_prefixes(save, saved, live, strip, add):
    state, model = saved().state_dict(), live()
    result = dryload(save(state), model)
    by_torch = copy.deepcopy(model).load_state_dict(state, strict=False)
    counters = [key for key in result.missing if key.endswith("num_batches_tracked")]
    assert set(result.missing) - set(counters) == set(by_torch.missing_keys) - set(counters)
    assert set(result.unexpected) == set(by_torch.unexpected_keys)
    assert codes(result) == ["missing-keys", "unexpected-keys"]
    assert (result.loaded_fraction == 0) == bool(strip or add)
    rename = document_of(result)["rename"]
    assert (rename["strip"], rename["add"], rename["loaded_fraction"]) == (strip, add, 1)
    model.load_state_dict(repaired(result, state, model))


def test_three_hundred_keys_take_a_few_lines(save):
    result = dryload(save(nn.DataParallel(Net(depth=150)).state_dict()), Net(depth=150))
    assert len(result.missing) == len(result.unexpected) == 307
    text = result.to_text(width=100)
    assert "backbone.{0..149}.*, norm.*, head.*" in text
    assert "100% loads after stripping the prefix 'module.'" in text
    assert len(text.splitlines()) < 18
    assert "  backbone.77.bias\n" in result.to_text(all=True)


def test_our_own_files_are_for_resume_which_looks_through_wrappers(tmp_path):
    training.save(tmp_path / "last.pt", model=nn.DataParallel(Net()))
    assert dryload(tmp_path / "last.pt", compiled(Net())).findings == ()


def test_a_layer_shifted_by_a_dropout(save):
    state = nn.Sequential(nn.Dropout(), nn.Linear(3, 4)).state_dict()
    model = nn.Sequential(nn.Linear(3, 4))
    result = dryload(save(state), model)
    assert "for 0.weight the file has a same-shaped 1.weight" in result.findings[0].message
    model.load_state_dict(repaired(result, state, model))
    assert model[0].weight.equal(state["1.weight"])


def test_a_shift_onto_another_layer_of_the_same_shape(save):
    def layers(number):
        return [nn.Linear(4, 4) for _ in range(number)]

    old, model = nn.Sequential(*layers(12)), nn.Sequential(*layers(1), nn.Dropout(), *layers(11))
    state = nn.DataParallel(old).state_dict()
    assert "would get another layer's" in dryload(old.state_dict(), model).findings[0].message
    model.load_state_dict(repaired(dryload(save(state), model), state, model))
    assert all(a.equal(b) for a, b in zip(old.parameters(), model.parameters(), strict=True))


def test_a_renamed_layer_and_one_that_is_just_absent(save):
    old = holding(body=nn.Linear(3, 4), fc=nn.Linear(4, 2))
    path = save(old.state_dict())
    renamed = dryload(path, holding(body=nn.Linear(3, 4), head=nn.Linear(4, 2)))
    assert (renamed.loaded_fraction, renamed.rename["layers"]) == (16 / 26, {"fc": "head"})
    other = dryload(path, holding(body=nn.Linear(3, 4), head=nn.Linear(4, 3)))
    assert (other.missing, other.rename) == (["head.weight", "head.bias"], None)
    assert found(dryload(path, holding(body=nn.Linear(3, 4)))) == [
        ("warning", "unexpected-keys", ())
    ]


def test_a_head_of_another_size(save):
    result = dryload(save(Net(21).state_dict()), Net(6))
    (finding,) = result.findings
    assert (finding.code, finding.severity) == ("shape-mismatch", "error")
    assert finding.message == "only head differs; head.weight, head.bias: saved 21 against live 6"
    assert document_of(result)["mismatched"] == [
        {"key": "head.weight", "saved": [21, 4], "live": [6, 4]},
        {"key": "head.bias", "saved": [21], "live": [6]},
    ]
    assert result.loaded_fraction == 57 / 87
    behind_a_prefix = dryload(save(nn.DataParallel(Net(21)).state_dict()), Net(6))
    assert behind_a_prefix.rename["loaded_fraction"] == 57 / 87
    assert "after the rename, only head differs" in behind_a_prefix.to_text()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_weights(tmp_path, device):
    def model(ties):
        made = holding(embed=nn.Embedding(5, 4), out=nn.Linear(4, 5, bias=False))
        made.out.weight = made.embed.weight if ties else made.out.weight
        return made

    safetensors.torch.save_model(model(True), tmp_path / "model.safetensors")
    with torch.device(device):
        tied, untied = model(True), model(False)
    result = dryload(tmp_path / "model.safetensors", tied)
    assert (result.findings, result.tied, result.values) == ((), ["out.weight"], 20)
    assert result.loaded_fraction == 1
    assert dryload(tmp_path / "model.safetensors", untied).missing == ["out.weight"]


def test_seven_billion_values_are_never_read(tmp_path):
    def large():
        return nn.Sequential(*(nn.Linear(10_000, 10_000, bias=False) for _ in range(70)))

    entries = [
        f'"{n}.weight":{{"dtype":"BF16","shape":[10000,10000],'
        f'"data_offsets":[{n * 200_000_000},{(n + 1) * 200_000_000}]}}'
        for n in range(70)
    ]
    header, path = f"{{{','.join(entries)}}}".encode(), tmp_path / "model.safetensors"
    with path.open("wb") as file:  # with holes, which take no room
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + 14_000_000_000)
    result = dryload(path, large, meta=True)
    path.unlink()
    assert (result.values, result.loaded_fraction, result.findings) == (7_000_000_000, 1, ())


def test_files_without_their_values(save):
    path = save(Net(width=64).state_dict())
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 7 // 10])
    assert "truncated" in codes(dryload(path, Net(width=64)))
    assert codes(dryload(save(Net().to("meta").state_dict()), Net)) == ["no-data"]
    with pytest.raises(TrainvetError, match="holds no model weights"):
        dryload(save({"epoch": 3}), Net)


def test_the_set_of_weights_that_fits_is_taken(save):
    path = save(
        {"generator": Net().state_dict(), "critic": holding(fc=nn.Linear(2, 1)).state_dict()}
    )
    result = dryload(path, holding(fc=nn.Linear(2, 1)))
    assert (result.path, result.findings) == (["critic"], ())


def cosine(optimizer, length=20):
    return schedulers.CosineAnnealingLR(optimizer, length)


def setup(model=None, parameters=None, schedule=cosine, lr=0.1, kind=torch.optim.Adam):
    model = model or Net()
    optimizer = kind(parameters(model) if parameters else model.parameters(), lr=lr)
    return {"model": model, "optimizer": optimizer, "scheduler": schedule and schedule(optimizer)}


def train(live, steps=5):
    rates = []
    for _ in range(steps):
        rates.append(live["optimizer"].param_groups[0]["lr"])
        for parameter in live["model"].parameters():
            parameter.grad = torch.ones_like(parameter)
        live["optimizer"].step()
        if live["scheduler"]:
            live["scheduler"].step(*[1.0] * hasattr(live["scheduler"], "patience"))
    return rates


def trained(live):
    train(live)
    return {name: part.state_dict() for name, part in live.items() if part}


def rates_after_loading(state, live):
    for name, part in state.items():
        live[name].load_state_dict(part)
    return train(live)


@pytest.mark.parametrize(
    "schedule",
    [
        None,
        cosine,
        lambda o: schedulers.OneCycleLR(o, 0.3, 50),
        lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
        lambda o: schedulers.ReduceLROnPlateau(o, patience=1),
        lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), cosine(o)], [7]),
        lambda o: training.make_schedule(o, "flat+cos", epochs=1, steps_per_epoch=12),
    ],
)
def test_a_run_that_would_resume_right(save, schedule, monkeypatch):
    state, live = trained(setup(schedule=schedule)), setup(schedule=schedule)
    before = repr([part.state_dict() for part in live.values() if part])
    monkeypatch.setattr(Strided, "read", lambda *_: pytest.fail("values were read"))
    result = dryload(save(state), live)
    assert alarms(result) == []
    assert repr([part.state_dict() for part in live.values() if part]) == before
    (rates,) = document_of(result)["next_rates"]
    assert rates == rates_after_loading(state, live)[: len(rates)] != []


def test_optimizer_and_scheduler_disagree(save):
    state = trained(setup())
    state["optimizer"]["param_groups"][0]["lr"] = 0.5
    result = dryload(save(state), setup())
    (finding,) = result.findings
    assert (finding.code, finding.severity) == ("lr-mismatch", "warning")
    assert (
        "optimizer was saved at learning rate 0.5, and the scheduler at 0.0853553"
        in finding.message
    )
    assert "the next learning rates are 0.5, 0.465052" in finding.message
    assert result.next_rates == [rates_after_loading(state, setup())]


def linear(length):
    return {"schedule": lambda o: schedulers.LambdaLR(o, lambda step: 1 - step / length)}


@pytest.mark.parametrize(
    ("saved", "live", "severity", "said"),
    [
        ({}, {"lr": 0.2}, "warning", "base learning rate is 0.1, and the live one is 0.2"),
        ({}, {"schedule": lambda o: cosine(o, 99)}, "warning", "T_max=20 (live 99)"),
        ({}, linear(10), "error", "is CosineAnnealingLR, and the live one is LambdaLR"),
        (linear(10), linear(20), "warning", "is 0.05, and the live function gives 0.075"),
        ({"schedule": None}, {}, "warning", "the schedule would start again"),
        ({"schedule": None}, {"schedule": None, "lr": 0.2}, "note", "saved learning rate is 0.1"),
        (*[{"schedule": lambda o: schedulers.OneCycleLR(o, 0.1, 5)}] * 2, "warning", "ValueError"),
    ],
)
def test_other_wrong_rates(save, saved, live, severity, said):
    findings = dryload(save(trained(setup(**saved))), setup(**live)).findings
    (finding,) = (f for f in findings if f.code != "needs-unsafe-load")  # OneCycleLR of torch 2.3
    assert (finding.code, finding.severity) == ("lr-mismatch", severity)
    assert said in finding.message


def two_layers(names="ab", shapes=((3, 4), (4, 2))):
    layers = dict(zip("ab", shapes, strict=True))
    return holding(**{name: nn.Linear(*layers[name], bias=False) for name in names})


def only_b(model):
    return model.b.parameters()


def backwards(model):
    return list(model.parameters())[::-1]


def named(model):
    pytest.importorskip("torch", minversion="2.6")  # for an optimizer of named parameters
    return nn.DataParallel(model).named_parameters()


@pytest.mark.parametrize(
    ("saved", "live", "said"),
    [
        (None, only_b, "group 0: saved 2 parameters, live 1; no longer in it: probably a.weight"),
        (only_b, None, "group 0: saved 1 parameter, live 2; new in it: probably a.weight"),
        (named, only_b, "no longer in it: a.weight"),
        (None, lambda m: [{"params": [p]} for p in m.parameters()], "saved 1 group (of 2"),
    ],
)
def test_groups_of_other_sizes(save, saved, live, said):
    state, now = trained(setup(two_layers(), saved)), setup(two_layers(), live)
    (finding,) = dryload(save(state), now).findings
    assert (finding.code, finding.severity) == ("group-mismatch", "error")
    assert said in finding.message
    with pytest.raises(ValueError, match="parameter group"):
        now["optimizer"].load_state_dict(state["optimizer"])
    assert dryload(save(state), setup(two_layers(), saved)).findings == ()


def test_another_kind_of_optimizer(save):
    pytest.importorskip("torch", minversion="2.7")  # whose state tells Adam from AdamW
    (finding,) = dryload(save(trained(setup())), setup(kind=torch.optim.SGD)).findings
    assert finding.message == "the state is of Adam, and the optimizer is SGD"


SQUARE = ((4, 4), (4, 4))


@pytest.mark.parametrize(
    ("saved", "live", "severity"),
    [
        (lambda: setup(two_layers()), lambda: setup(two_layers(), backwards), "error"),
        (lambda: setup(two_layers()), lambda: setup(two_layers("ba")), "error"),
        (
            lambda: setup(two_layers("ab", SQUARE), named),
            lambda: setup(two_layers("ab", SQUARE), backwards),
            "error",
        ),
        (
            lambda: setup(two_layers("ab", SQUARE)),
            lambda: setup(two_layers("ba", SQUARE)),
            "warning",
        ),
    ],
)
def test_state_that_goes_to_the_wrong_parameter(save, saved, live, severity):
    path = save(trained(saved()))
    (finding,) = dryload(path, live()).findings
    assert (finding.code, finding.severity) == ("state-order", severity)
    assert "state saved for a.weight would go to b.weight" in finding.message
    assert dryload(path, saved()).findings == ()


def test_unnamed_states_of_equal_shape_cannot_be_told_apart(save, tmp_path):
    old, new = setup(two_layers("ab", SQUARE)), setup(two_layers("ab", SQUARE), backwards)
    result = dryload(save(trained(old)), new)
    assert result.findings == ()
    assert [entry.check for entry in result.skipped] == ["state-order", "values"]
    training.save(tmp_path / "ours.pt", **old)
    assert codes(dryload(tmp_path / "ours.pt", new)) == ["state-order"]
    assert [entry.check for entry in dryload(tmp_path / "ours.pt", old).skipped] == ["values"]
    with pytest.raises(TrainvetError, match="would go to"):
        training.resume(tmp_path / "ours.pt", **new)


def test_a_resized_head_is_not_also_a_wrong_order(save):
    assert codes(dryload(save(trained(setup(Net(21)))), setup(Net(6)))) == ["shape-mismatch"]


def test_a_set_up_on_the_meta_device(save):
    result = dryload(save(trained(setup())), lambda: setup(), meta=True)
    assert (result.findings, len(result.next_rates[0])) == ((), 5)


def test_the_dryload_command():
    arguments = ("examples/checkpoint.pt", "examples/resume_training.py", "--meta")
    status, document = run_json("dryload", *arguments, "--arg", "classes=2", cwd=ROOT)
    assert (status, document["loaded_fraction"], document["values"]) == (1, 0, 2466)


def test_the_parts_of_a_sequential_schedule(save):
    def build(second):
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        parts = [schedulers.LinearLR(optimizer, 0.1, 1, 2), second(optimizer)]
        scheduler = schedulers.SequentialLR(optimizer, parts, [2])
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def falling(factor):
        return lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: factor**step)

    run = build(falling(0.9))
    for _ in range(5):
        run["optimizer"].step(), run["scheduler"].step()
        path = save({name: part.state_dict() for name, part in run.items()})
        assert dryload(path, build(falling(0.9))).findings == ()
    (jump,) = dryload(path, build(falling(0.5))).findings
    assert "saved learning rate is 0.0729, and the live function gives 0.0125" in jump.message
    (other,) = dryload(path, build(lambda o: schedulers.ExponentialLR(o, 0.9))).findings
    assert other.severity == "error"
    assert "live one is SequentialLR(LinearLR, ExponentialLR)" in other.message
