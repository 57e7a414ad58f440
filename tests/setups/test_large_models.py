"""Models of thousands of tensors: the same answers, in a short report, without quadratic work."""

import gc

import pytest
import torch
from torch import nn

from trainvet import dryload
from trainvet.checks.setup import optimizer_state
from trainvet.core.errors import UserCodeError
from trainvet.setups.model_copy import StayOnMeta
from trainvet.setups.wrappers import name_unwrapper


def experts(numbers):
    return nn.ModuleDict({"e": nn.ModuleDict({str(n): nn.Linear(2, 3) for n in numbers})})


def test_a_long_rename_is_left_to_the_full_report():
    state, model = experts(range(200)).state_dict(), experts(range(1, 201))
    result = dryload(state, model)
    assert len(result.to_text().splitlines()) < 20 and "renaming 200 layers" in result.to_text()
    assert "moved = {" in result.to_text(all=True)
    exec(result.rename["code"], names := {"state": state})
    model.load_state_dict(names["state"])


def test_hooks_get_what_torch_gives_them():
    def spy(module, state, prefix, metadata, strict, missing, unexpected, errors):
        print(prefix, list(state), strict, missing, unexpected, errors, file=calls)
        state.pop("e.1.spare", None)

    def afterwards(module, keys):
        print(keys.missing_keys, keys.unexpected_keys, file=calls)

    class Calls(list):  # of a class that the model's copy shares
        write = list.append

    model, calls = experts([0, 1, 10]), Calls()
    state = experts([1, 10, 11]).state_dict() | dict.fromkeys(("e.1.spare", "e1"), torch.ones(1))
    for module in model.modules():
        module._register_load_state_dict_pre_hook(spy, with_module=True)
        module.register_load_state_dict_post_hook(afterwards)
    real, expected = model.load_state_dict(state, strict=False), calls.copy()
    calls.clear()
    result = dryload(state, model)
    assert calls[: len(expected)] == expected
    assert (result.missing, result.unexpected) == real


def test_a_state_dict_hook_that_wants_the_versions():
    model = nn.Linear(2, 2)
    model._register_state_dict_hook(lambda module, state, *_: state._metadata.clear())
    assert dryload(nn.Linear(2, 2).state_dict(), model).findings == ()


def test_a_state_dict_that_takes_no_arguments():
    class Plain(nn.Linear):
        def state_dict(self):
            return super().state_dict()

    model = Plain(2, 2)
    model.register_load_state_dict_post_hook(lambda module, keys: None)
    assert dryload(model.state_dict(), model).findings == ()
    assert dryload({"weight": model.weight}, model).missing == ["bias"]


def test_a_state_dict_that_raises_is_the_users_error():
    model = nn.Linear(2, 2)
    model._register_state_dict_hook(lambda module, state, *_: state.pop("scale"))
    with pytest.raises(UserCodeError, match=r"state_dict\(\) raised KeyError: 'scale'"):
        dryload(nn.Linear(2, 2).state_dict(), model)


@pytest.mark.parametrize("is_added", [False, True])
def test_a_group_too_long_to_align_still_names_its_change(is_added, monkeypatch):
    monkeypatch.setattr(optimizer_state, "_MAX_PAIRS", 0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 5), nn.Linear(5, 3))
    every = list(model.parameters())
    saved, live = map(torch.optim.Adam, [every, every[:2] + every[3:]][:: -1 if is_added else 1])
    model(torch.ones(2)).sum().backward()
    saved.step()
    state = {"model": model.state_dict(), "optimizer": saved.state_dict()}
    (finding,) = dryload(state, (model, live)).findings
    assert finding.message.endswith(
        f"{'new' if is_added else 'no longer'} in it: probably 1.weight"
    )


def test_only_meta_tensors_miss_their_random_values():
    real, empty = torch.zeros(4), torch.zeros(4, device="meta")
    with StayOnMeta():
        assert nn.init.normal_(empty) is empty.uniform_() is empty
        assert nn.init.normal_(real).all() and torch.zeros(4).uniform_(1, 2).all()


def test_only_a_wrappers_own_part_leaves_a_name():
    inner = nn.ModuleDict({"module": nn.Linear(1, 1), "modules_": nn.DataParallel(nn.Linear(1, 1))})
    model = nn.DataParallel(inner)
    names = (name for name, _ in model.named_modules())
    assert list(map(name_unwrapper(model), names)) == ["", "", "module", "modules_", "modules_"]


def test_the_collector_is_left_as_it_was():
    before = gc.get_threshold()
    dryload(nn.Linear(2, 2).state_dict(), nn.Linear(2, 2))
    assert gc.get_threshold() == before
