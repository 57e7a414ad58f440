"""Many small ranges, read together."""

import io
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainvet.core.errors import DamagedFileError, NetworkError, TrainvetError
from trainvet.core.storage import Memory, Window
from trainvet.sources.zips.archive import MemberBytes
from trainvet.stats.reading.joined_reads import Ranges

DATA = bytes(range(251)) * 200


class Counting(Memory):
    """Counts its reads, and raises `error` for those that touch the byte at `bad`."""

    def __init__(self, data, bad=-1, error=None):
        super().__init__(data)
        self.reads, self.bad, self.error = 0, bad, error

    def read_into(self, buffer, offset):
        self.reads += 1
        if offset <= self.bad < offset + len(buffer):
            raise self.error
        super().read_into(buffer, offset)


def together(ranges, room=1 << 16):
    every, results = Ranges.of(*zip(*ranges, strict=True)), {}
    for numbers in every.batches():
        data, offsets, failures = every.take(numbers).read(memoryview(bytearray(room)))
        for k, number in enumerate(numbers):
            value = bytes(data[offsets[k] :][: every.sizes[number]])
            results[number] = failures[k].message if k in failures else value
    return [results[number] for number in range(len(ranges))]


def alone(source, start, size):
    try:
        return source.read(start, size)
    except TrainvetError as error:
        return error.message


@given(
    st.lists(
        st.tuples(st.integers(0, 3), st.integers(0, 52_000), st.integers(1, 9000)), min_size=1
    ),
    st.sampled_from([0, 1 << 16]),
)
def test_each_range_gives_the_bytes_or_the_error_that_it_gives_alone(ranges, room):
    file = Memory(DATA)
    cut = Window(Window(file, 7, 20_000), 100, 60_000)
    sources = [file, Memory(DATA[::-1]), Window(file, 3, 60_000), cut]
    ranges = [(sources[number], start, size) for number, start, size in ranges]
    assert together(ranges, room) == [alone(*each) for each in ranges]


def test_neighbours_share_a_read_in_whatever_order_they_come():
    file = Counting(DATA)
    together([(Window(file, start, 8), 0, 8) for start in (900, 40_000, 0, 40_100, 500)])
    assert file.reads == 2


def test_a_bad_spot_fails_only_its_own_range_unless_the_error_is_fatal():
    file = Counting(DATA, 15, DamagedFileError("bad spot"))
    ranges = [(file, start, 10) for start in (0, 10, 20)]
    assert together(ranges) == [DATA[:10], "bad spot", DATA[20:30]]
    file.error = NetworkError("gone")
    with pytest.raises(NetworkError):
        together(ranges)


def test_zip_headers_are_taken_from_the_joined_read():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name in ("a", "b", "c", "d" * 3000):
            archive.writestr(name, name[0] * 5)
    headers, data = [entry.header_offset for entry in archive.infolist()], stream.getbuffer()
    file = Counting(data)
    members = [(MemberBytes(file, header, 5), 0, 5) for header in headers]
    assert (together(members[:3]), file.reads) == ([b"aaaaa", b"bbbbb", b"ccccc"], 1)
    data[headers[1]] = 0
    corrupt = f"the zip header at byte {headers[1]} is corrupt"
    assert together(members) == [b"aaaaa", corrupt, b"ccccc", b"ddddd"]
    assert together([(members[1][0], 1, 2)]) == [corrupt]
