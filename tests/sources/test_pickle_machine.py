"""The pickle machine in C and in Python, and runs of numbers."""

import collections
import gc
import io
import pickle
import random
import struct
import sys
import zipfile
from array import array
from unittest import mock

import numpy as np
import pytest
import torch
from pickle_twins import assert_twins_agree, outcome

import trainvet
from trainvet.sources.pickles import machine

Wide = collections.namedtuple("Wide", [f"n{n}" for n in range(70)])
IDS = [n * 7919 % 100_000 - 100 for n in range(2010)]


class Ids(list):
    pass


@pytest.fixture(params=["C", "Python"])
def load(request, monkeypatch, tmp_path):
    if request.param == "Python":
        monkeypatch.setattr(machine, "_native", None)

    def load(data):
        (tmp_path / "file").write_bytes(data)
        return trainvet.load(tmp_path / "file")

    return load


def checkpoint_pickle(protocol):
    layer = torch.nn.Linear(3, 300)
    value = {
        "model": layer.state_dict(),
        "parameters": [*layer.parameters(), layer.weight.data[1:]],
        "sizes": [torch.Size([2, 3]), torch.Size([2, 3]), (2, 3), 2**40, -(2**63), 2**70],
        "values": [np.arange(3), b"\xff", "é\ud800", {1}, None, True, IDS[:20], [0.5] * 17],
        "tuples": [tuple(IDS[:20]), tuple(IDS[:65])],
    }
    torch.save(value, file := io.BytesIO(), pickle_protocol=protocol)
    return zipfile.ZipFile(file).read("archive/data.pkl")


@pytest.mark.parametrize("protocol", [2, 4])
def test_the_twins_agree_on_cut_and_changed_pickles(protocol):
    data, rng = checkpoint_pickle(protocol), random.Random(protocol)
    assert_twins_agree(data)
    for _ in range(80):
        at = rng.randrange(len(data))
        assert_twins_agree(data[:at])
        assert_twins_agree(data[:at] + bytes([rng.choice(data)]) + data[at + 1 :])


def test_the_twins_agree_on_random_programs():
    words = [bytes([opcode]) for opcode in b"(((])}NtQRabesu02\x85\x86\x87\x94"]
    words += [b"K\1", b"M\1\1" * 16, b"G12345678" * 65, b"\x9512345678", b"h\0", b"q\0", b"q\2"]
    words += [b"ctorch\nSize\n", b"\x8a\1\xff", b"\x8c\1\xff"]
    rng = random.Random(0)
    for _ in range(20):
        program = b"N"
        for word in rng.choices(words, k=40):
            assert_twins_agree(program + word + b"N.")
            if len(outcome(program + word + b"N.")) > 2:
                program += word
                assert_twins_agree(program + b".")


def test_the_twins_agree_beyond_the_stack_that_c_holds():
    assert_twins_agree(b"(" * 200 + b"N" * 5000 + b"t" * 200 + b".")


def test_a_file_cannot_make_the_machine_switch_to_c_at_each_opcode():
    with mock.patch.object(machine._native, "run", wraps=machine._native.run) as run:
        outcome(b"N0" * 2000 + b"N.")
    assert run.call_count < 400


def test_the_c_opcodes_keep_no_references():
    data = checkpoint_pickle(2)
    counts = []
    for _ in range(2):
        for _ in range(50):
            outcome(data)
        gc.collect()
        counts.append(sys.getallocatedblocks())
    assert counts[1] - counts[0] < 50


@pytest.mark.parametrize("protocol", [1, 2, 5])
def test_runs_of_numbers_read_back_equal(load, protocol):
    packed = [IDS[:16], IDS, IDS * 8, tuple(IDS * 8), (0.5,) * 9000, [-(2**31), 2**31 - 1] * 9]
    others = [IDS[:15], tuple(IDS[:64]), [*IDS, 2**31], [*IDS, 0.5], [*IDS, True], [True] * 20]
    others += [[1] * 1000 + [1.0] * 1000, (*IDS, None)]
    tree = load(pickle.dumps([packed, others], protocol))
    assert all(isinstance(items.nodes, array) for items in tree[0])
    for items, expected in zip([*tree[0], *tree[1]], packed + others, strict=True):
        assert repr(list(items)) == repr(list(expected))
        assert items.type_name == type(expected).__name__


@pytest.mark.parametrize("protocol", [1, 2])
def test_runs_of_numbers_inside_objects(load, protocol):
    value = [Wide(*range(70)), Ids(IDS), collections.deque(IDS), set(range(70))]
    value += [np.array(IDS, object), torch.Size(range(70))]
    wide, ids, *rest = load(pickle.dumps(value, protocol))
    assert list(wide.values()) == list(range(70))
    assert list(ids if protocol == 2 else ids[0]) == IDS
    assert [list(items) for items in rest] == [list(items) for items in value[2:]]


def test_token_ids_are_cheap_but_count_as_memory(load, monkeypatch):
    data = pickle.dumps([IDS[n : n + 512] for n in range(100)])
    monkeypatch.setenv("TRAINVET_MAX_OPCODES", "6000")
    assert load(data)[99][511] == IDS[610]
    monkeypatch.setenv("TRAINVET_MAX_HELD", "200000")
    with pytest.raises(trainvet.TrainvetError, match="TRAINVET_MAX_HELD"):
        load(data)


RUN = b"K\1" * 5000
COPIES = b"\x80\x02c__builtin__\nlist\nq\0](" + RUN + b"e%s\x85q\1(" + b"h\0h\1R" * 50 + b"l."


@pytest.mark.parametrize(
    ("data", "variable"),
    [
        (COPIES % b"", "HELD"),
        (COPIES % b"Na", "OPCODES"),
        (b"\x80\x02(" + RUN * 30, "HELD"),
        (b"\x80\x02](" + RUN + b"\x9512345678" * 40_000, "OPCODES"),
        (b"\x80\x02" + (b"(" + RUN + b"1") * 30, "OPCODES"),
    ],
    ids=["shared", "shared and mixed", "endless", "frames", "unpacked"],
)
def test_runs_of_numbers_cannot_evade_the_limits(load, data, variable, monkeypatch):
    monkeypatch.setenv(f"TRAINVET_MAX_{variable}", "100000")
    with pytest.raises(trainvet.TrainvetError, match=variable):
        load(data)


def test_the_memo_in_any_order(load):
    data = b"\x80\x04K\1\x94K\2q\2K\3\x94K\4q\1K\5q\0K\6\x94"
    data += b"(" + b"".join(struct.pack("<cI", b"j", n) for n in range(4)) + b"l."
    assert list(load(data)) == pickle.loads(data) == [5, 4, 3, 6]


def test_lines_and_strings_across_windows(load):
    value = [f"{n}" * 1000 for n in range(990, 1030)] + ["x" * 200_000]
    for protocol in (0, 2):
        assert list(load(pickle.dumps(value, protocol))) == value


def test_equal_tuples_beside_a_storage_stay_apart(save):
    storage = torch.ones(2).untyped_storage()
    tree = trainvet.load(save([{"data": storage, "size": (n, 2)} for n in (1, 1)]))
    assert tree[0]["size"] is not tree[1]["size"]
