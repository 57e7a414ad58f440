"""What `load_state_dict` does besides matching names, and advice that must not do harm."""

import copy
import threading

import pytest
import torch
from helpers import alarms
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations

from trainvet import dryload

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def codes(result):
    return [code for _, code, _ in alarms(result)]


def follow_advice(result, state, model):
    names = {"state": state, "model": model}
    exec(result.rename["code"], names)
    model.load_state_dict(names["state"])


def normed(norm, width=4):
    return nn.Sequential(norm(nn.Conv1d(2, width, 3)), nn.BatchNorm1d(width))


def test_weight_norm_takes_its_older_names_but_not_its_newer(save):
    old, new = normed(nn.utils.weight_norm), normed(parametrizations.weight_norm)
    result = dryload(save(old.state_dict()), new)
    assert (result.findings, result.loaded_fraction) == ((), 1)
    new.load_state_dict(old.state_dict())
    wider = normed(parametrizations.weight_norm, 5)
    assert codes(dryload(save(old.state_dict()), wider)) == ["shape-mismatch"]

    state = nn.DataParallel(normed(parametrizations.weight_norm)).state_dict()
    result = dryload(save(state), old)
    assert result.rename["loaded_fraction"] == 1
    follow_advice(result, state, old)
    assert old[0].weight_v.equal(state["module.0.parametrizations.weight.original1"])


def test_an_observer_takes_the_saved_size_and_the_live_one_keeps_its_own(save):
    trained, live = (nn.Sequential(quantization.PerChannelMinMaxObserver()) for _ in range(2))
    trained(torch.randn(3, 5))
    assert dryload(save(trained.state_dict()), live).findings == ()
    assert live[0].min_val.shape == (0,)
    live.load_state_dict(trained.state_dict())


def test_an_error_that_only_an_old_file_would_get_hides_no_key(save):
    state = nn.InstanceNorm1d(3, affine=True, track_running_stats=True).state_dict()
    model = nn.InstanceNorm1d(3, affine=True)
    assert dryload(save(state), model).unexpected == model.load_state_dict(state, False)[1]


def test_a_scripted_model(save):
    model = torch.jit.script(nn.Sequential(nn.Linear(3, 4)))
    state = nn.Sequential(nn.Linear(3, 3)).state_dict()
    assert codes(dryload(save(state), model)) == ["shape-mismatch"]


class Renamed(nn.Module):
    """It takes `fc` for `head`, in each of the ways that a model can."""

    def __init__(self, how):
        super().__init__()
        self.head, self.seen, self.lock = nn.Linear(2, 3), [], threading.Lock()
        if how == "method":
            self._register_load_state_dict_pre_hook(self.translate)
        elif how == "closure":
            self._register_load_state_dict_pre_hook(lambda state, *_: self.translate(state))
        elif how == "module":
            self._register_load_state_dict_pre_hook(Renamed.translate, with_module=True)

    def translate(self, state, *_):
        self.seen.append(len(state))
        self.head.bias.data.zero_()
        for key in [key for key in state if key.startswith("fc.")]:
            state[key.replace("fc.", "head.")] = state.pop(key)


class Overriding(Renamed):
    def load_state_dict(self, state):
        self.translate(state)
        return super().load_state_dict(state)


@pytest.mark.parametrize("how", ["method", "closure", "module", "override"])
def test_a_models_own_hooks_run_on_a_copy(save, how):
    model = (Overriding if how == "override" else Renamed)(how)
    state, bias = nn.ModuleDict({"fc": nn.Linear(2, 3)}).state_dict(), model.head.bias.tolist()
    assert dryload(save(state), model).findings == ()
    assert (model.seen, model.head.bias.tolist()) == ([], bias)
    assert dryload(save(state | {"spare": torch.ones(1)}), model).unexpected == ["spare"]
    assert codes(dryload(save(state), Renamed(None))) == ["missing-keys", "unexpected-keys"]
    model.load_state_dict(state)


def test_a_hook_that_needs_values_is_listed_as_not_checked(save):
    model = nn.Linear(2, 2)
    model._register_load_state_dict_pre_hook(lambda state, *_: state.pop("scale").item())
    result = dryload(save(model.state_dict() | {"scale": torch.ones(())}), model)
    assert "the model's load hooks" in [entry.check for entry in result.skipped]


def test_a_key_that_is_no_tensor(save):
    model = nn.Linear(2, 2)
    state = model.state_dict() | {"palette": [0, 255]}
    result = dryload(save(state), model)
    assert result.unexpected == model.load_state_dict(state, strict=False).unexpected_keys
    assert "Pop them" in result.findings[0].hint
    assert dryload(save({"model": model.state_dict(), "palette": [0, 255]}), model).findings == ()


def test_lora_layers_of_ones_own_hide_no_missing_weight(save):
    names = ("frozen", "lora_down", "lora_up")
    blocks = (nn.ModuleDict({name: nn.Linear(2, 2) for name in names}) for _ in range(4))
    state = (model := nn.Sequential(*blocks)).state_dict()
    adapter = dryload(save({k: v for k, v in state.items() if "lora" in k}), model)
    assert (adapter.findings, adapter.loader) == ((), "load_state_dict(strict=False)")
    del state["2.frozen.weight"]
    assert dryload(save(state), model).missing == ["2.frozen.weight"]


def network(width=8, words=20, classes=2):
    return nn.Sequential(
        nn.Embedding(words, width), nn.Linear(width, width), nn.Linear(width, classes)
    )


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (lambda: network(classes=5).state_dict(), "leave them out"),
        (lambda: network(words=18).state_dict(), "and then resize"),
        (lambda: network(width=6).state_dict(), "at the saved size"),
        (lambda: network().state_dict() | {"1.weight": torch.empty(0)}, "onsolidate"),
        (lambda: network().state_dict() | {"1.weight": torch.ones(32)}, "onsolidate"),
        (lambda: {"0.weight": torch.ones(20, 8), "_flat_param": torch.ones(45)}, "onsolidate"),
    ],
)
def test_only_a_head_is_to_be_left_out(save, saved, said):
    hints = " ".join(finding.hint for finding in dryload(save(saved()), network()).findings)
    assert said in hints
    assert ("leave them out" in hints) == (said == "leave them out")


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        ({"projector": (4, 2)}, {"classifier": (4, 2)}),
        ({"transform": (4, 4), "out": (4, 9)}, {"hidden": (4, 4), "classifier": (4, 2)}),
    ],
)
def test_another_tasks_head_is_not_renamed_into_the_new_one(save, saved, live):
    def model(heads):
        layers = {"body": (3, 4), **heads}
        return nn.ModuleDict({name: nn.Linear(*sizes) for name, sizes in layers.items()})

    result = dryload(save(model(saved).state_dict()), model(live))
    assert (codes(result), result.rename) == (["missing-keys", "unexpected-keys"], None)


def test_what_is_assumed_and_not_seen_is_in_the_report(save):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    live = (model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2))
    state = {name: p.state_dict() for name, p in zip(("model", "opt", "sched"), live, strict=True)}
    result = dryload(save(state | {"epoch": 2, "step": 70}), live)
    assert "order of loading" in result.to_text(width=200)
    assert "data order" in [entry.check for entry in result.skipped]
    weights_only = dryload(save(state["model"]), live)
    assert (weights_only.assumptions, "data order" in weights_only.to_text()) == ([], False)


def test_optimizer_state_that_is_keyed_by_name_has_no_order(save):
    pytest.importorskip("torch", minversion="2.4")  # for get_state_dict without a process group
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_optimizer_state_dict

    def build(order):
        model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2), nn.Linear(2, 3))
        return model, torch.optim.Adam([p for n in order for p in model[n].parameters()])

    weights, state = get_state_dict(*build([0, 1]))
    path = save({"model": weights, "optimizer": state})
    result = dryload(path, build([1, 0]))
    assert (result.findings, [entry.check for entry in result.skipped]) == ((), ["values"])
    set_optimizer_state_dict(*build([1, 0]), copy.deepcopy(state))
    assert codes(dryload(path, build([2, 1]))) == ["state-order"]


def test_a_lazy_layer_counts_at_the_saved_size():
    assert dryload(nn.Linear(3, 3).state_dict(), nn.LazyLinear(3)).loaded_values == 12


@pytest.mark.parametrize(
    ("key", "change", "advice"),
    [
        ("0.weight", torch.Tensor.to_sparse, "to_dense()"),
        ("1.num_batches_tracked", int, "torch.tensor()"),
        ("0.weight", torch.Tensor.t, "Transpose"),
        ("0.weight", lambda weight: weight[..., None, None], "reshape"),
    ],
)
def test_a_weight_in_another_form_is_converted_and_not_left_out(key, change, advice):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    state = model.state_dict()
    state[key] = change(state[key])
    (finding,) = dryload(state, model).findings
    assert (finding.code, advice in finding.hint) == ("shape-mismatch", True)
    with pytest.raises(RuntimeError, match=key):
        model.load_state_dict(state)


@pytest.mark.parametrize("head", ["qa_outputs", "decoder_pred", "fc"])
def test_the_head_of_another_task_is_not_renamed(head):
    saved, live = (
        nn.ModuleDict({"body": nn.Linear(3, 3), name: nn.Linear(3, 2)})
        for name in (head, "classifier")
    )
    assert (dryload(saved.state_dict(), live).rename is not None) == (head == "fc")
