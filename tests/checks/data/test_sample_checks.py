"""Each check of samples and their fields, on faulty and on healthy data."""

import os
import shlex
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from helpers import alarms
from loading import (
    Made,
    Stream,
    audit,
    audit_here,
    codes,
    forked_workers,  # noqa: F401
    noise,
    picture,
    problems,
    reasons,
)
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torch.utils.data import DataLoader

import trainvet
from trainvet import TrainvetError


@pytest.mark.parametrize("workers", [0, 2])
def test_one_nan_in_one_sample(workers):
    def make(index, spoiled=(412, 431)):
        depth = noise(index, 1, 20, 90)
        depth[0, 17, 80:83] = (torch.nan if index == 412 else torch.inf) if index in spoiled else 1
        return {"rgb": noise(index, 3, 4, 4), "depth": depth}

    result = audit(DataLoader(Made(450, make), 16, shuffle=True, num_workers=workers))
    assert sorted(problems(result)) == [("inf", ("depth",), (431,)), ("nan", ("depth",), (412,))]
    assert all(f.index == (0, 17, 80) and "has 3 " in f.message for f in result.findings)
    assert not audit(Made(450, lambda index: make(index, ()))).findings


def test_nan_in_plain_values_and_in_most_samples():
    def make(i):
        return {"x": noise(i, 3), "w": float("nan"), "runs": [[1.0, float("nan") if i == 2 else 0]]}

    result = audit_here(Made(30, make))
    assert problems(result) == [("nan", ("runs", 0), (2,)), ("nan", ("w",), tuple(range(30)))]
    assert "in 30 of 30 samples" in result.findings[1].message
    assert not audit_here(Made(30, make), ignore=["nan:w", "nan:runs"]).findings
    mask = torch.full((4, 4), -torch.inf).triu(1)
    assert not alarms(audit_here(Made(8, lambda i: {"x": noise(i, 3), "attn_mask": mask})))


def test_a_collate_function_that_makes_nan():
    def collate(items):
        batch = torch.stack(items)
        return batch / batch.sum(1, keepdim=True)

    loader = DataLoader(Made(8, lambda i: noise(i, 3) * (i != 5)), 2, collate_fn=collate)
    assert problems(audit(loader)) == [("nan", (), (4, 5))]


def test_the_suggested_rule_ignores_a_nan_in_a_list():
    dataset = Made(4, lambda index: {"boxes": [torch.rand(4), torch.full((4,), torch.nan)]})
    found = [f for f in audit_here(dataset).findings if f.code == "nan"]
    rule = shlex.split(found[0].hint.partition("--ignore ")[2].removesuffix("."))
    assert audit_here(dataset, ignore=rule).ignored == len(found)


@pytest.mark.parametrize("workers", [0, 2])
def test_truncated_jpegs_are_all_listed_with_their_files(tmp_path, workers):
    for index in range(12):
        picture(index).save(tmp_path / f"{index}.jpg")
    dataset = Made(12, lambda i: np.array(Image.open(tmp_path / f"{i}.jpg")))
    assert not audit(dataset, workers=workers).findings
    for index in (3, 10):
        os.truncate(tmp_path / f"{index}.jpg", 700)
    result = audit(dataset, workers=workers)
    assert [(f.code, f.samples, Path(f.file).name) for f in result.findings] == [
        ("sample-error", (3,), "3.jpg"),
        ("sample-error", (10,), "10.jpg"),
    ]
    assert "truncated" in result.findings[0].message and result.checked == 12


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("odd", [6, 7])
def test_one_grey_image_among_rgb(size, odd):
    dataset = Made(12, lambda i: {"img": noise(i, 1 if i == odd else 3, 4, 4), "y": i % 2})
    (finding,) = audit_here(dataset, batch_size=size).findings
    assert (finding.code, finding.samples) == ("collate-error", (odd,))
    assert finding.text == f"img: sample {odd} is 1×4×4, the others 3×4×4"


def test_padding_is_no_fault_and_hides_none():
    def collate(items):
        tokens, images = zip(*items, strict=True)
        return pad_sequence(tokens, batch_first=True), torch.stack(images)

    def loader(odd):
        dataset = Made(12, lambda i: (torch.arange(i + 2), noise(i, 1 if i == odd else 3, 4, 4)))
        return DataLoader(dataset, 4, collate_fn=collate)

    assert not audit(loader(None)).findings
    assert problems(audit(loader(4))) == [("collate-error", (1,), (4,))]
    (unpadded,) = audit(DataLoader(Made(60, lambda i: {"tokens": torch.arange(i + 2)}), 4)).findings
    assert (unpadded.code, unpadded.path) == ("collate-error", ("tokens",))


@pytest.mark.parametrize("odd", [None, {"x": torch.ones(2)}, {"x": torch.ones(2), "y": None}])
@pytest.mark.parametrize("place", [4, 6])
def test_samples_of_another_structure(odd, place):
    result = audit_here(Made(12, lambda i: odd if i == place else {"x": noise(i, 2), "y": 1}))
    assert [(code, samples) for code, _, samples in problems(result)] == [
        ("collate-error", (place,))
    ]


def test_samples_that_a_collate_function_drops():
    dataset = Made(8, lambda i: None if i == 5 else noise(i, 2))
    loader = DataLoader(
        dataset, 4, collate_fn=lambda items: torch.stack([x for x in items if x is not None])
    )
    assert problems(audit(loader)) == [("dropped-samples", None, (5,))]


def test_bare_datasets_that_need_a_collate_function():
    detection = Made(30, lambda i: (noise(i, 3, 8, 8 + i), {"labels": torch.arange(i % 3 + 1) + 1}))
    detection.classes = ["a", "b", "c"]
    ragged = datasets.Dataset.from_dict({"input_ids": [[n] * (n + 2) for n in range(9)]})
    stream = Stream(9, lambda i: torch.arange(i + 2), True)
    for dataset in (detection, ragged, stream, Made(6, lambda i: (picture(i), 0))):
        result = audit(dataset)
        assert not result.findings and "collate_fn" in reasons(result, "collate-error")
        assert codes(trainvet.trace(dataset)) == [("note", "collate-error")]
    assert [t.shape for t in trainvet.trace(detection, batch_size=2).tensors[:2]] == [
        (3, 8, 8),
        (3, 8, 9),
    ]
    with pytest.raises(TrainvetError, match="without a length"):
        audit(type("Pairs", (data.Dataset,), {"__getitem__": lambda self, pair: 0})())


@pytest.mark.parametrize("odd", [1, 7, 8, 14])
def test_a_shuffled_tail_is_collated_too(odd):
    dataset = Made(20, lambda i: noise(i, 1 if i == odd else 3, 4, 4))
    result = audit(DataLoader(dataset, 8, shuffle=True, drop_last=True))
    assert problems(result) == [("collate-error", (), (odd,))] and result.fields[0].count == 20


def test_collate_functions_with_demands():
    loader = DataLoader(
        Made(64, lambda i: torch.rand(2)), 16, collate_fn=lambda x: torch.stack(x).view(4, 4, 2)
    )
    result = audit(loader, samples=40)
    assert (result.findings, result.checked, result.random_fields) == ((), 40, ((),))

    def popping(items):
        return [item.pop("label") for item in items], torch.stack([item["x"] for item in items])

    grey = Made(8, lambda i: {"x": noise(i, 1 if i == 6 else 3, 4, 4), "label": 0})
    assert problems(audit(DataLoader(grey, 4, collate_fn=popping))) == [
        ("collate-error", ("x",), (6,))
    ]


def masks(special, usual=(0, 1), dtype=torch.uint8):
    def make(index):
        mask = torch.tensor(special if index == 3 else usual, dtype=dtype).repeat(4, 2)[:, :4]
        return {"img": noise(index, 3, 4, 4), "mask": mask}

    return Made(6, make)


def test_a_mask_of_0_and_255():
    (finding,) = audit_here(masks((0, 255)), classes=2).findings
    assert finding.text == "mask: sample 3 has {0, 255}; 2 classes expected, 0 to 1"
    assert (finding.code, finding.severity) == ("label-range", "error")
    assert len(audit_here(masks((0, 255), (0, 255)), classes=2).findings) == 6
    assert problems(audit_here(masks((0, 255), dtype=torch.float32), classes=2))
    assert "--classes" in reasons(audit_here(masks((0, 255))), "label-range")


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (masks((0, 1)), {"classes": 2}),
        (masks((0, -100), dtype=torch.int64), {"classes": 2}),
        (masks((0, 255)), {"classes": 2, "ignore_index": 255}),
        (masks((0, 255), (0, 1, 255)), {"classes": 2}),
        (masks((0, 255), (0, 20)), {"classes": 21}),
        (Made(6, lambda i: (torch.arange(5) + i, torch.ones(5).long() * 7, i % 2)), {"classes": 2}),
        (Made(6, lambda i: (i, noise(i, 4), i % 2)), {"classes": 2}),
        (
            Made(6, lambda i: {"x": noise(i, 4), "id": i, "label": 0, "attention_mask": [9]}),
            {"classes": 2},
        ),
    ],
)
def test_labels_that_are_no_fault(dataset, options):
    assert not audit_here(dataset, **options).findings


def test_labels_in_tuples_tables_and_named_fields():
    assert problems(audit_here(Made(6, lambda i: (noise(i, 4), i, "a.png")), classes=5)) == [
        ("label-range", (1,), (5,))
    ]
    assert problems(audit_here(Made(6, lambda i: (f"text {i}", i)), classes=5, names="t,y")) == [
        ("label-range", ("y",), (5,))
    ]
    odd = Made(6, lambda i: {"x": noise(i, 4), "species": i})
    assert problems(audit_here(odd, classes=5, label="species")) == [
        ("label-range", ("species",), (5,))
    ]
    with pytest.raises(TrainvetError, match="matches no field"):
        audit_here(odd, label="specie")
    table = datasets.Dataset.from_dict({"text": ["a b", "c d", "e f"], "label": [0, 1, -1]})
    table = table.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    assert not audit_here(table).findings and not reasons(audit_here(table), "label-range")
    assert problems(
        audit_here(table.with_transform(lambda rows: rows | {"label": [2] * len(rows["text"])}))
    )


def test_the_real_label_among_other_integers():
    result = audit_here(Made(20, lambda i: (noise(i, 4), i, 5 * (i == 7))), classes=2)
    assert problems(result) == [("label-range", (2,), (7,))] and "--label" in reasons(
        result, "label-range"
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda i: {"age": 20 + i, "income": i / 2, "city": "ab"[i % 2], "label": i % 2},
        lambda i: {"user_id": i // 8, "item_id": i % 8, "rating": 1.0},
        lambda i: (torch.tensor(i // 8), torch.tensor(i % 8), torch.tensor(1.0)),
        lambda i: {"source": f"a {i}", "target": f"b {i}", "lang": "en"},
        lambda i: {"source_ids": [i, 1], "source_mask": [1, 1], "target_ids": [i, 9], "label": 0},
        lambda i: (noise(i // 5, 3, 4, 4), f"a caption, number {i}"),
        lambda i: {"text": f"I tried A/B {i} times at site.com", "lang": "en"},
        lambda i: {"colour": "rgb"[i % 3], "label": i % 2},
        lambda i: (torch.arange(4) + i, 4 + i, i % 2),
        lambda i: (noise(i, 3, 4, 4), i % 2, i),
        lambda i: {"x": noise(i, 4), "category_id": 100 + i, "label": i % 2},
        lambda i: noise(i, 1, 8, 8) * 0.0038,
    ],
)
def test_healthy_samples(make):
    assert not audit_here(
        {"train": Made(60, make), "val": Made(9, lambda i: make(i + 80))}, classes=2, workers=0
    ).findings


MEAN, STD = (torch.tensor(v)[:, None, None] for v in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))


def normal(x):
    return (x - MEAN) / STD


@pytest.mark.parametrize("dull", [False, True])
@pytest.mark.parametrize(
    ("prepare", "said"),
    [
        (lambda x: normal(normal(x)), "ImageNet-normalised twice"),
        (lambda x: normal(normal(x)).permute(1, 2, 0).half(), "ImageNet-normalised twice"),
        (lambda x: normal(x / 255), "divided by 255 twice, then"),
        (lambda x: normal(x * 255), "from 0..255"),
        (lambda x: normal(2 * x - 1), "scaled to -1..1"),
        (lambda x: x / 255, "divided by 255 twice"),
        (lambda x: 4 * x - 3, "twice with mean and std 0.5"),
        (normal, None),
        (lambda x: x, None),
        (lambda x: x * 255, None),
        (lambda x: x * 255 - 120, None),
        (lambda x: 2 * x - 1, None),
        (lambda x: x * 900.5, None),
        (lambda x: (x - x.mean()) / x.std(), None),
        (lambda x: torch.randn_like(x), None),
        (lambda x: 2 * torch.randn_like(x), None),
    ],
)
def test_value_range(prepare, said, dull):
    def make(index):
        pixels = torch.from_numpy(np.array(picture(index))).permute(2, 0, 1)
        return prepare((pixels.clamp(6, 249) if dull else pixels) / 255)

    result = audit_here(Made(6, make), seed=0, workers=0)
    assert [f.code for f in result.findings] == ["value-range"] * bool(said)
    assert not said or said in result.findings[0].message


def collate_as_usual(samples):
    return torch.utils.data.default_collate(samples)


@pytest.mark.parametrize("wrong", [(3,), (3, 8, 13)])
def test_a_label_that_a_collate_fn_passes_on_is_judged_once(wrong):
    dataset = Made(20, lambda i: {"x": noise(i, 3), "label": 9 if i in wrong else i % 2})
    result = audit(DataLoader(dataset, 5, collate_fn=collate_as_usual), classes=2)
    assert problems(result) == [("label-range", ("label",), (i,)) for i in wrong]
    assert not reasons(result, "label-range")
    assert result.batch_fields[1].role == "label"


@pytest.mark.parametrize("name", ["attention_mask", "mask"])
def test_an_attention_mask_is_no_target(name):
    def make(index):
        return {"input_ids": torch.arange(6) + index, name: torch.ones(6).long(), "label": 1}

    result = audit_here(Made(4, make))
    assert [field.role for field in result.fields] == ["input", "tag", "label"]


def test_classes_are_counted_although_the_first_samples_have_no_objects():
    dataset = Made(8, lambda i: {"x": noise(i, 3), "labels": torch.arange(min(i, 2))})
    result = audit_here(DataLoader(dataset), classes=2)
    assert result.fields[1].classes == {0: 7, 1: 6}
    assert not reasons(result, "label-range")
