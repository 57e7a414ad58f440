"""What one file has at one path."""

from typing import NamedTuple

from trainvet.core.tree import Path
from trainvet.stats.sketches import thumbnails
from trainvet.stats.sketches.sketch import Sketch
from trainvet.stats.summary import Summary


class FileLeaf(NamedTuple):
    path: Path
    dtype: str | None  # None if it is not a tensor
    shape: list[int]
    summary: Summary | None
    channels: list[Summary] | None
    sketch: Sketch | None = None

    def thumbnail(self) -> tuple[float, ...]:
        """Return its values at a few evenly spaced indices, if they were taken."""
        stored = self.sketch and self.sketch.thumbnail
        return thumbnails.decode(stored, self.dtype) if stored else ()

    def fingerprint(self) -> int:
        """Return a hash of its values, which holds only within this process.

        The mean depends on every value, and the digest on their order. The thumbnail tells a
        tensor from its transpose, which may be stored as the same bytes.
        """
        summary, sketch = self.summary, self.sketch
        if not (summary and sketch):
            return 0
        # Rounded, since the last digits depend on the processor that took the sum.
        mean = round(summary.offset, 13)
        return hash((sketch.digest, sketch.thumbnail, summary.min, summary.max, mean, *self.shape))
