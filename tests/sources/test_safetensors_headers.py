"""Headers in the library's spelling and in others, and faults in one entry after a valid one."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainvet
from trainvet.sources.formats import safetensors_header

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


USUAL = '{"__metadata__":{"k":"v"},' + FIRST + "," + FIRST.replace('"a"', '"é.1"') + "}  "
TOKENS = re.findall(r'"[^"]*"|.', USUAL)
OTHERS = st.sampled_from([*sorted(set(TOKENS)), "", '"', '""', "\\", "\n", "01", FIRST, "[" * 2000])


def columns(parse, text):
    try:
        header = parse(bytearray(text.encode()))
    except trainvet.TrainvetError as error:
        return error.message
    forms = [header.forms[key] for key in header.form_keys]
    return header[:4], [(form["dtype"], form["shape"]) for form in forms]


@given(st.dictionaries(st.integers(0, len(TOKENS) - 1), OTHERS, max_size=2))
def test_the_usual_spelling_is_read_as_json_reads_it(changes):
    assert safetensors_header._as_the_library_spells_it(USUAL).names == ["a", "é.1"]
    text = "".join(changes.get(index, token) for index, token in enumerate(TOKENS))
    expected = columns(safetensors_header._in_any_spelling, text)
    assert columns(safetensors_header.parse_header, text) == expected
