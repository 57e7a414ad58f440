"""Faults in one entry of a header, after a valid entry that has the same dtype and shape."""

import pytest

import trainvet

FIRST = '"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}'


def load(tmp_path, second):
    header = f"{{{FIRST},{second}}}".encode()
    file = tmp_path / "w.safetensors"
    file.write_bytes(len(header).to_bytes(8, "little") + header + b"\1\2")
    return trainvet.load(file)


@pytest.mark.parametrize(
    ("shape", "offsets"),
    [
        ("[true]", "[1,2]"),
        ("[1.0]", "[1,2]"),
        ('"1"', "[1,2]"),
        ("[1]", "[true,2]"),
        ("[1]", "[1,2.0]"),
        ("[1]", '"12"'),
        ("[1]", "[-1,0]"),
        ("[1]", "[1,2,3]"),
        ("[1]", "null"),
    ],
)
def test_each_entry_is_validated(shape, offsets, tmp_path):
    with pytest.raises(trainvet.TrainvetError, match="no valid dtype, shape and offsets for 'b'"):
        load(tmp_path, f'"b":{{"dtype":"U8","shape":{shape},"data_offsets":{offsets}}}')


@pytest.mark.parametrize(
    "second",
    [
        FIRST,
        FIRST.replace('"a":', r'"\u0061" :'),
        '"b":{"dtype":"U8","dtype":"U8","shape":[1],"data_offsets":[1,2]}',
        '"__metadata__":{"k":"1","k":"2"}',
    ],
)
def test_no_key_may_occur_twice(second, tmp_path):
    with pytest.raises(trainvet.TrainvetError, match="occurs twice"):
        load(tmp_path, second)


def test_names_and_metadata_may_have_colons(tmp_path):
    second = '"__metadata__":{"k":"a:b"},"b:0":{"dtype":"U8","shape":[1],"data_offsets":[1,2]}'
    assert load(tmp_path, second)["b:0"].numpy() == 2
