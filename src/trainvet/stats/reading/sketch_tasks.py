"""Running a read task so that it also sketches its values. Only `scan` imports this."""

from trainvet.core import boxes
from trainvet.core.dtypes import DTYPES
from trainvet.core.errors import TrainvetError
from trainvet.core.tensor import Absent
from trainvet.core.tensor_data.strided import Strided
from trainvet.stats import rows
from trainvet.stats.dense_layout import DenseLayout
from trainvet.stats.kernel import Accumulator, crc32
from trainvet.stats.reading.read_tasks import (
    ByteRange,
    ReadPlan,
    ReadTask,
    TaskResult,
    run_task,
    thread_buffer,
)
from trainvet.stats.sketches.sketch import (
    Sketch,
    Sketcher,
    SketchPart,
    needs_checksum,
    sample_digest,
    sketch_part,
)
from trainvet.stats.summary import Summary

_NO_VALUES = Summary()


def run_and_sketch(task: ReadTask) -> TaskResult:
    if not (task.plan and task.plan.is_sketched):
        return run_task(task)
    stored = task.part or task.plan
    try:
        if task.byte_range and isinstance(stored.data, Strided):
            return _sketch_bytes(task, task.plan, task.byte_range, stored.data.strides)
        return _sketch_array(task.plan, task.box)
    except TrainvetError as error:
        return TaskResult(failure=Absent.of(error))


def _sketch_bytes(
    task: ReadTask, plan: ReadPlan, byte_range: ByteRange, strides: tuple[int, ...]
) -> TaskResult:
    """Read blocks that are boxes, so that its values have known indices."""
    element, shape, (storage, offset, size) = plan.tensor.element, plan.tensor.shape, byte_range
    buffer, accumulator = thread_buffer(), Accumulator(element)
    parts: list[SketchPart] = []
    is_verified = (task.part or plan).computes_checksum
    summary, crc, is_hashed = _NO_VALUES, 0, False
    is_split = size > len(buffer)
    limit = len(buffer) // element.size
    for box in boxes.split(task.box, limit, strides) if is_split else (task.box,):
        block = buffer[: boxes.size_of(box) * element.size if is_split else size]
        storage.source.read_into(block, offset)
        offset += len(block)
        accumulator.add_bytes(block)
        zeros_before, summary = summary.zeros, accumulator.summary()
        if not parts:
            is_hashed = needs_checksum(summary)
        if is_verified or is_hashed:
            crc = crc32(block, crc)
        parts.append(sketch_part(element, shape, box, block, strides, summary.zeros - zeros_before))
    digest = crc if is_hashed else sample_digest(summary)
    return TaskResult(
        summary, crc if is_verified else None, None, accumulator.firsts(), digest, parts
    )


def _sketch_array(plan: ReadPlan, box: boxes.Box) -> TaskResult:
    raw, accumulator = plan.data.read(box).copy("K"), Accumulator(plan.tensor.element)
    accumulator.add_array(raw)
    summary, block = accumulator.summary(), raw.ravel("K").view("u1").data
    part = sketch_part(
        plan.tensor.element, plan.tensor.shape, box, block, raw.strides, summary.zeros
    )
    # Of complex values, the sample has only the magnitudes.
    is_hashed = needs_checksum(summary) or plan.tensor.element.kind == "complex"
    digest = crc32(block) if is_hashed else sample_digest(summary)
    return TaskResult(summary, None, None, None, digest, [part])


def sketch_rows(
    data: memoryview,
    offsets: list[int],
    layouts: list[DenseLayout],
    packed: bytes,
    samples: list[bytes],
) -> list[Sketch]:
    """Sketch the tensors of a batch, from the block that holds them and the kernel's results."""
    sketches = []
    for k, (dtype, shape, strides, size, *_) in enumerate(layouts):
        summary, block = rows.summary_in(packed, k, samples[k]), data[offsets[k] :][:size]
        digest = crc32(block) if needs_checksum(summary) else sample_digest(summary)
        element = DTYPES[dtype]
        part = sketch_part(element, shape, boxes.full(shape), block, strides, summary.zeros)
        sketcher = Sketcher(element, shape)
        sketcher.add(digest, [part])
        sketches.append(sketcher.finish(summary))
    return sketches
