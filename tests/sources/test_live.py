"""Objects in memory. Their dtypes and views are tested beside the files, in test_torch_files."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
from helpers import assert_stats, document_of, found
from PIL import Image
from torch import nn

import trainvet

Pair = collections.namedtuple("Pair", "image label")
DEVICES = (
    ["cpu"] + ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()
)


@dataclasses.dataclass(slots=True)
class Batch:
    pair: Pair
    extra: object

    @property
    def costly(self):
        raise AssertionError("properties must not run")


def test_containers_of_every_kind():
    batch = Batch(
        Pair(Image.new("RGB", (5, 4), (255, 0, 0)), np.int64(3)),
        collections.UserDict(
            names=types.SimpleNamespace(x=np.ones(2)), dtype=torch.half, gen=iter([1])
        ),
    )
    result = trainvet.show(batch)
    assert [(t.path, t.shape) for t in result.tensors] == [
        (("pair", "image"), (4, 5, 3)),
        (("extra", "names", "x"), (2,)),
    ]
    assert result.tensors[0].stats.mean == 85
    assert document_of(result)["tree"]["type"] == "test_live.Batch"
    assert "PIL RGB" in str(result) and "torch.float16" in str(result)
    assert next(batch.extra["gen"]) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_and_their_graph_are_left_as_they_were(device):
    leaf = torch.randn(50, 3, device=device, requires_grad=True)
    output, buffer = leaf.exp().t(), torch.ones(20, device=device)
    random_state = torch.get_rng_state()
    result = trainvet.show([output, buffer])
    assert_stats(result.tensors[0].stats, output.detach().cpu())
    assert result.tensors[0].device == str(leaf.device)
    assert (output._version, leaf.grad) == (0, None) and torch.equal(
        random_state, torch.get_rng_state()
    )
    output.sum().backward()
    assert torch.allclose(leaf.grad, leaf.exp())
    assert buffer.resize_(1000).shape == (1000,)  # Tensor.numpy() would have forbidden this


def test_a_module_is_shown_by_its_parameter_names():
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5, bias=False))
    model[2].weight = model[0].weight
    model[1].running_mean[1] = np.nan
    model.register_buffer("unobserved", torch.tensor([np.nan]))
    result = trainvet.show(model)
    assert {t.path[0] for t in result.tensors} == set(model.state_dict())
    assert found(result) == [
        ("error", "nan", ("1.running_mean",)),
        ("warning", "nan", ("unobserved",)),
    ]
    assert "same as 0.weight" in str(result)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_nested_tensors_masked_arrays_and_cycles():
    value = {
        "nested": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
        "masked": np.ma.masked_less([1.0, 5], 2),
    }
    value["self"] = value
    paths = [t.path for t in trainvet.show(value).tensors]
    assert paths == [("nested", 0), ("nested", 1), ("masked", "data"), ("masked", "mask")]


def test_a_part_of_a_loaded_tree(save):
    tree = trainvet.load(save({"model": {"w": torch.arange(4.0)}}))
    assert trainvet.show(tree["model"]).tensors[0].stats.max == 3


def test_a_truncated_image_is_a_finding(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:500])
    with Image.open(tmp_path / "cut.png") as image:
        assert found(trainvet.show([image])) == [("error", "unreadable", (0,))]


def test_views_are_looked_into_and_iterators_are_said_not_to_be():
    assert found(trainvet.show({"a": torch.tensor([np.nan])}.values())) == [
        ("warning", "nan", (0,))
    ]
    assert "generator" in trainvet.show(nn.Linear(1, 1).parameters()).skipped[0].reason
    assert trainvet.show([types.SimpleNamespace(a=1), nn.ReLU()]).skipped == ()


@pytest.mark.filterwarnings("ignore")
def test_a_modules_packed_weights_and_plain_attributes():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3)))
    model.cache = torch.tensor([np.nan])
    result = trainvet.show(model)
    assert ("qint8", (3, 4)) in [(t.dtype, t.shape) for t in result.tensors]
    assert found(result) == [("warning", "nan", ("cache",))]


def test_a_pass_reads_an_image_in_place_and_leaves_it_resizable():
    from trainvet.loaders.samples.leaves import leaves_of

    image, row = torch.zeros(3, 4, 4), torch.zeros(4)
    shared, _ = leaves_of((image, row), may_share=True)
    copied, _ = leaves_of((image, row))
    image += 1
    row += 1
    assert [leaf.values.max() for leaf in (*shared, *copied)] == [1, 0, 0, 0]
    assert image.untyped_storage().resizable() and row.untyped_storage().resizable()
