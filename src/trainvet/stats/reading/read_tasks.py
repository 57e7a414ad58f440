"""Splitting the reading of tensors into tasks, and running one task.

The split depends on the tensors alone, so the results are the same on any number of threads.
"""

from __future__ import annotations

import mmap
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from trainvet.core import boxes
from trainvet.core.boxes import ELEMENTS_PER_ARRAY
from trainvet.core.dtypes import DTYPES
from trainvet.core.errors import TrainvetError
from trainvet.core.storage import Storage
from trainvet.core.tensor import Absent, Data, Tensor
from trainvet.core.tensor_data.chunked import Chunked
from trainvet.core.tensor_data.sparse import Sparse
from trainvet.core.tensor_data.strided import Strided
from trainvet.parallel.tasks import BYTES_PER_JOB, can_read_in_parallel
from trainvet.stats.kernel import Accumulator, crc32, reads_directly
from trainvet.stats.summary import Summary

if TYPE_CHECKING:
    from trainvet.stats.sketches.sketch import SketchPart

BYTES_PER_TASK = BYTES_PER_JOB
_ELEMENTS_PER_DEVICE_COPY = 1 << 21
# A block is read, checksummed and summarised while it is still in the cache. Each of these steps
# releases the interpreter lock, which makes smaller blocks slower.
_BYTES_PER_READ = 2 << 20
MAX_BUFFER_SIZE = 16 << 20

_thread = threading.local()


class ByteRange(NamedTuple):
    storage: Storage
    start: int
    size: int


@dataclass(slots=True, eq=False)
class ReadPlan:
    """How one tensor is read. `box` omits axes of stride 0, which give `repeats` copies."""

    tensor: Tensor
    data: Data
    box: boxes.Box
    repeats: int
    byte_range: ByteRange | None  # set if the kernel can take the stored bytes as they are
    computes_checksum: bool = False
    is_sketched: bool = False
    # For a chunked tensor whose chunks all have a byte range: the corner and the plan of each.
    parts: tuple[tuple[tuple[int, ...], ReadPlan], ...] = ()

    @classmethod
    def of(cls, tensor: Tensor, data: Data) -> ReadPlan:
        box, repeats, order = boxes.full(tensor.shape), 1, data.order
        if order is not None and 0 in order:
            box = tuple(axis if step else axis[:1] for axis, step in zip(box, order, strict=True))
            repeats = tensor.size // boxes.size_of(box)
        byte_range = None
        is_direct = reads_directly(tensor.element)
        if is_direct and isinstance(data, Strided) and data.is_verbatim and data.is_dense(box):
            byte_range = ByteRange(data.storage, data.offset, boxes.size_of(box) * data.dtype.size)
        plan = cls(tensor, data, box, repeats, byte_range)
        if isinstance(data, Chunked):
            parts = tuple(
                (boxes.corner(chunk_box), cls.of(chunk, chunk.data))
                for chunk_box, chunk in data.chunks
                if isinstance(chunk.data, Data)
            )
            if all(part.byte_range and part.repeats == 1 for _, part in parts):
                plan.parts = parts
        return plan

    @property
    def cost(self) -> int:
        if self.byte_range:
            return self.byte_range.size
        if isinstance(self.data, Sparse):
            return sum(t.size * t.element.size for t in (*self.data.indices, self.data.values))
        return boxes.size_of(self.box) * self.tensor.element.size


class ReadTask(NamedTuple):
    """Part of a tensor. If it has no plan, its bytes are read only for their checksum."""

    plan: ReadPlan | None
    box: boxes.Box
    byte_range: ByteRange | None
    cost: int
    part: ReadPlan | None = None  # the chunk that it lies in, if the tensor is chunked

    @property
    def is_thread_safe(self) -> bool:
        plan = self.part or self.plan
        source = plan.data if plan else self.byte_range and self.byte_range.storage
        return not source or can_read_in_parallel(source)


class TaskResult(NamedTuple):
    summary: Summary | None = None
    crc: int | None = None
    failure: Absent | None = None
    firsts: tuple[int, int] | None = None  # as of `Accumulator`, if it took the stored bytes
    digest: int = 0  # of the values, if they are sketched
    sketch_parts: Sequence[SketchPart] = ()


Results = Iterable[tuple[ReadTask, TaskResult]]


def tasks_for(plan: ReadPlan) -> Iterator[ReadTask]:
    data, itemsize = plan.data, plan.tensor.element.size
    if plan.parts:
        for corner, part in plan.parts:
            for task in tasks_for(part):
                box = boxes.moved(task.box, corner)
                yield ReadTask(plan, box, task.byte_range, task.cost, part)
    elif isinstance(data, Sparse):
        yield ReadTask(plan, plan.box, None, plan.cost)
    elif plan.byte_range and plan.byte_range.size <= BYTES_PER_TASK:
        yield ReadTask(plan, plan.box, plan.byte_range, plan.byte_range.size)
    elif plan.byte_range and isinstance(data, Strided):
        for box in boxes.split(plan.box, BYTES_PER_TASK // itemsize, data.order):
            size = boxes.size_of(box) * itemsize
            yield ReadTask(plan, box, ByteRange(data.storage, data.start_of(box), size), size)
    else:
        max_elements = ELEMENTS_PER_ARRAY if data.is_thread_safe else _ELEMENTS_PER_DEVICE_COPY
        for box in boxes.split(plan.box, max_elements, data.order):
            yield ReadTask(plan, box, None, boxes.size_of(box) * itemsize)


def checksum_tasks(byte_ranges: Iterable[ByteRange]) -> Iterator[ReadTask]:
    for storage, start, size in byte_ranges:
        for offset in range(start, start + size, BYTES_PER_TASK):
            part = min(BYTES_PER_TASK, start + size - offset)
            yield ReadTask(None, (), ByteRange(storage, offset, part), part)


def run_task(task: ReadTask) -> TaskResult:
    try:
        if task.byte_range is not None:
            return _read_bytes(task.byte_range, task.part or task.plan)
        return TaskResult(_summarize(task.plan, task.box) if task.plan else None)
    except TrainvetError as error:
        return TaskResult(failure=Absent.of(error))


def thread_buffer(size: int | None = None) -> memoryview:
    """Return the start of this thread's buffer: by default, room for one block."""
    if not hasattr(_thread, "buffer"):
        # A mapping is page-aligned, which speeds up vector loads, and takes memory only as used.
        _thread.buffer = memoryview(mmap.mmap(-1, MAX_BUFFER_SIZE, access=mmap.ACCESS_COPY))
    buffer: memoryview = _thread.buffer
    return buffer[: size or _BYTES_PER_READ]


def _read_bytes(byte_range: ByteRange, plan: ReadPlan | None) -> TaskResult:
    buffer = thread_buffer()
    accumulator = plan and Accumulator(plan.tensor.element)
    crc = 0 if plan is None or plan.computes_checksum else None
    end = byte_range.start + byte_range.size
    for offset in range(byte_range.start, end, _BYTES_PER_READ):
        block = buffer[: min(_BYTES_PER_READ, end - offset)]
        byte_range.storage.source.read_into(block, offset)
        if crc is not None:
            crc = crc32(block, crc)
        if accumulator:
            accumulator.add_bytes(block)
    if not accumulator:
        return TaskResult(crc=crc)
    return TaskResult(accumulator.summary(), crc, firsts=accumulator.firsts())


def _summarize(plan: ReadPlan, box: boxes.Box) -> Summary:
    if not isinstance(plan.data, Sparse):
        accumulator = Accumulator(plan.tensor.element)
        accumulator.add_array(plan.data.read(box))
        return accumulator.summary()
    is_complex = plan.tensor.element.kind == "complex"
    accumulator = Accumulator(DTYPES["complex128" if is_complex else "float64"])
    implicit = plan.tensor.size
    for positions, values in plan.data.entries():
        accumulator.add_array(values)
        implicit -= len(positions)
    return accumulator.summary().merge(Summary.of_zeros(implicit))
