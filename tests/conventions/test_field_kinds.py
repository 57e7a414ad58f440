import numpy as np
import pytest
import torch
from PIL import Image

from trainvet.conventions.dataset_attributes import declared_kinds
from trainvet.conventions.frameworks.framework import Classes
from trainvet.conventions.kinds.partners import partner_of
from trainvet.conventions.kinds.stated import parse_kinds
from trainvet.core.errors import UsageError
from trainvet.core.paths import path_text
from trainvet.loaders.index_limits import IndexLimit
from trainvet.loaders.samples.kinds import KindReader
from trainvet.loaders.samples.sample import SampleOptions

RNG = np.random.default_rng(0)
IMAGE = torch.tensor(RNG.random((3, 20, 24), np.float32))
PHOTO = RNG.integers(0, 255, (20, 24, 3), np.uint8)
MASK = torch.tensor(RNG.integers(0, 4, (20, 24)))
BOXES = torch.tensor([[1.5, 2, 9, 11], [4, 4, 12, 18]])
IDS = torch.arange(5, 17)
ONES = (IDS < 14).long()
WAVE = torch.sin(torch.arange(8000.0))
FRAMES = torch.tensor(RNG.random((50, 13), np.float32))


def kinds(sample, is_batch=False, stated=None):
    options = SampleOptions((), Classes(None), kinds=KindReader(parse_kinds(stated)))
    leaves, _ = options.leaves(sample, is_batch)
    return " ".join({path_text(x.field): x.kind or "-" for x in leaves}.values())


SAMPLES = [
    ((IMAGE, 3), "image -"),
    ((Image.fromarray(PHOTO), Image.fromarray(PHOTO[..., 0])), "image class-mask"),
    ((Image.fromarray(PHOTO[..., 0]), 1), "image -"),
    ((IMAGE, IMAGE * 2), "image image"),
    ((IMAGE, MASK), "image class-mask"),
    ((PHOTO, MASK[None].float()), "image class-mask"),
    ((IMAGE, IMAGE[:1] * 2), "image -"),  # a depth map
    ((IMAGE, torch.arange(480).view(20, 24) * 9), "image -"),  # in millimetres
    ({"image": IMAGE, "joints": IMAGE[0, :, :3] * 800 - 400}, "image -"),  # in space
    ((IMAGE, IDS, torch.tensor([12])), "image token-labels lengths"),
    ({"pixel_values": IMAGE, "labels": MASK}, "image class-mask"),
    ({"pixel_values": IMAGE, "pixel_mask": MASK > 0}, "image -"),
    ({"img": PHOTO, "gt_seg": MASK.numpy(), "depth": MASK.float()}, "image class-mask -"),
    ((IMAGE.expand(6, -1, -1, -1), 0), "video -"),
    ({"clip": IMAGE.expand(6, -1, -1, -1), "label": 0}, "video -"),
    ((IMAGE, {"boxes": BOXES, "labels": IDS[:2], "area": BOXES[:, 0]}), "image boxes - -"),
    ((IMAGE, BOXES, IDS[:2]), "image boxes -"),
    ({"image": PHOTO, "bboxes": BOXES.tolist(), "class_labels": [2, 3]}, "image boxes -"),
    ({"image": PHOTO, "bboxes": []}, "image boxes"),
    ((IMAGE, torch.tensor([[3, 0.5, 0.5, 0.2, 0.1]])), "image boxes"),
    ({"image": IMAGE, "landmarks": BOXES[:, :2]}, "image keypoints"),
    (
        {"input_ids": IDS, "attention_mask": ONES, "labels": IDS},
        "token-ids attention-mask token-labels",
    ),
    (
        {"input_ids": IDS.tolist(), "labels": [4, 9], "decoder_input_ids": [0, 4]},
        "token-ids token-labels token-ids",
    ),
    (
        {"input_ids": IDS, "token_type_ids": ONES, "position_ids": IDS, "label": 1},
        "token-ids - - -",
    ),
    ({"input_ids": IDS, "labels": [0, 1, 1], "completion_mask": ONES}, "token-ids - -"),
    ({"chosen_ids": IDS, "rejected_input_ids": IDS, "user_ids": IDS}, "token-ids token-ids -"),
    ({"src": IDS, "tgt": IDS[:7], "src_len": 12}, "token-ids token-labels lengths"),
    ((IDS[:-1], IDS[1:]), "token-ids token-labels"),
    ((IDS, ONES, 1), "token-ids attention-mask -"),
    ((IDS, ONES, ONES * 0, IDS), "token-ids attention-mask - token-labels"),
    ((IDS, 12), "token-ids -"),
    ((WAVE[None], 16000, "yes"), "audio - -"),
    ({"audio": {"array": WAVE.numpy(), "sampling_rate": 8000}}, "audio -"),
    ({"input_values": WAVE, "labels": IDS}, "audio token-labels"),
    ((FRAMES, IDS, 50, 12), "- token-labels lengths lengths"),
    ((FRAMES[0], 1.5), "table -"),
    ({"x": FRAMES, "edge_index": IDS.view(2, 6), "edge_attr": FRAMES[:6]}, "- graph-edges -"),
]
BATCHES = [
    ((IMAGE.expand(4, -1, -1, -1), torch.full((4, 5), 0.2)), "image -"),  # MixUp's soft labels
    ((IMAGE.expand(4, -1, -1, -1), MASK.expand(4, -1, -1)), "image class-mask"),
    ((IDS.expand(4, -1), IDS.expand(4, -1)), "token-ids token-labels"),
    ((IDS.expand(4, -1), IDS[:4]), "token-ids -"),
    (([IMAGE, IMAGE + 1], [{"boxes": BOXES}, {"boxes": BOXES + 1}]), "image boxes"),
    (
        (FRAMES.expand(4, -1, -1), IDS.expand(4, -1), IDS[:4] + 42, IDS[8:] - 4),
        "- token-labels lengths lengths",
    ),
]


@pytest.mark.parametrize(("sample", "expected"), SAMPLES)
def test_kinds_of_a_sample(sample, expected):
    assert kinds(sample) == expected


@pytest.mark.parametrize(("batch", "expected"), BATCHES)
def test_kinds_of_a_batch(batch, expected):
    assert kinds(batch, is_batch=True) == expected


def test_the_model_says_what_names_do_not():
    limits = [IndexLimit("token", 50, path=("a",)), IndexLimit("label", 50, path=("b",))]
    leaves, _ = SampleOptions((), Classes(None), limits=limits).leaves({"a": IDS, "b": IDS + 1})
    assert [x.reading[:2] for x in leaves] == [("token-ids", "model"), ("token-labels", "model")]


def test_a_stated_kind_wins_and_guides_the_guesses():
    assert kinds({"a": IDS, "y": IDS + 1}) == "- -"
    assert kinds({"a": IDS, "y": IDS + 1}, stated={"a": "token ids"}) == "token-ids token-labels"
    assert kinds((IMAGE, MASK), stated=["1=none"]) == "image -"
    assert parse_kinds("b*=boxes:XYWH")[0].reading == ("boxes", "option", "xywh")


@pytest.mark.parametrize("text", ["image", "a=photo", "=image", "a=boxes:wh", "a=image:xyxy"])
def test_a_wrong_kind_is_refused(text):
    with pytest.raises(UsageError):
        parse_kinds([text])


def test_partners():
    ids = [("chosen_input_ids",), ("rejected_input_ids",), ("input_ids",), ("decoder_input_ids",)]
    assert partner_of(("rejected_labels",), ids) == 1
    assert partner_of(("attention_mask",), ids) == 2
    assert partner_of(("decoder_attention_mask",), ids) == 3
    assert partner_of((1, 1, "boxes"), [(0, 0), (0, 1), (0, 2)]) == 1
    assert partner_of(("mask",), [("left",), ("right",)]) is None


def test_the_features_of_a_hugging_face_dataset():
    import datasets

    tags = datasets.Sequence(datasets.ClassLabel(names=["a", "b"]))
    features = {"id": datasets.Value("int64"), "upos": tags, "topics": tags}
    features |= {name: datasets.Image() for name in ("scan", "annotation", "dropped")}
    empty = datasets.Dataset.from_dict({name: [] for name in features}, datasets.Features(features))
    options = SampleOptions((), Classes(None), kinds=KindReader(declared_kinds(empty)))
    row = {"input_ids": IDS, "upos": ONES, "topics": ONES[:3], "scan": IMAGE[0], "annotation": MASK}
    assert [leaf.reading[:2] for leaf in options.leaves(row)[0]] == [
        ("token-ids", "name"),
        ("token-labels", "type"),
        (None, None),
        ("image", "type"),
        ("class-mask", "name"),
    ]


@pytest.mark.parametrize(("name", "size"), [("token_type_ids", 4), ("position_ids", 64), ("b", 2)])
def test_not_all_that_is_embedded_is_text(name, size):
    limits = IndexLimit("token", 99, path=("a",)), IndexLimit("token", size, path=(name,))
    leaves, _ = SampleOptions((), Classes(None)).leaves({"a": IDS, name: ONES}, False)
    KindReader().assign(leaves, False, limits)
    assert [leaf.kind == "token-ids" for leaf in leaves] == [True, False]
