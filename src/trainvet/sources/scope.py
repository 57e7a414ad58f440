"""The remaining limits for opening one source. Nested files share them, so none can reset them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from trainvet.core import limits
from trainvet.core.errors import LimitError
from trainvet.sources.file_format import FormatTable
from trainvet.sources.io.local import Spool

_FREE_EXPANSION = 1 << 30  # bytes that any file may unpack to


class Scope:
    """The budgets, the table of formats and the temporary file that a source's readers share."""

    def __init__(self, formats: FormatTable, folder: str | None = None) -> None:
        self.formats = formats  # for readers that open nested files
        self.opcodes_left = limits.OPCODES.value
        self.nodes_left = limits.NODES.value
        self.held_left = limits.HELD.value
        self._expansion = limits.EXPANSION.value
        self._expansion_left = _FREE_EXPANSION * self._expansion // limits.EXPANSION.default
        self._depth = 0
        # Where an index finds its shards. None in an archive or a shard, which allow no index.
        self.folder = folder

    def spend_opcodes(self, count: int) -> None:
        """Count opcodes or equivalent work: one shared list can fill any number of objects."""
        self.opcodes_left -= count
        if self.opcodes_left < 0:
            raise limits.OPCODES.exceeded()

    def spend_nodes(self, count: int = 1) -> None:
        self.nodes_left -= count
        if self.nodes_left < 0:
            raise limits.NODES.exceeded()

    def hold(self, size: int) -> None:
        """Count bytes that are kept in memory as values."""
        self.require_room(size)
        self.held_left -= size

    def require_room(self, size: int) -> None:
        """Check that `size` more bytes may be held, without counting them yet."""
        if size > self.held_left:
            raise limits.HELD.exceeded()

    def add_stored(self, size: int) -> None:
        """Allow more decompressed data, in proportion to the size of a file on disk."""
        self._expansion_left += size * self._expansion

    def can_expand(self, size: int) -> bool:
        """Count `size` decompressed bytes and return True, or return False if over the limit."""
        is_allowed = size <= self._expansion_left
        if is_allowed:
            self._expansion_left -= size
        return is_allowed

    def expand(self, size: int) -> None:
        if not self.can_expand(size):
            raise limits.EXPANSION.exceeded()

    @contextmanager
    def inside(self, folder: str | None = None) -> Iterator[None]:
        """Enter a file that is nested in another."""
        if self._depth >= limits.MAX_WRAPPERS:
            message = f"it has archives inside archives, more than {limits.MAX_WRAPPERS} deep"
            raise LimitError(message, "If you trust it, unpack it first.")
        outer, self.folder = self.folder, folder
        self._depth += 1
        try:
            yield
        finally:
            self.folder = outer
            self._depth -= 1

    @cached_property
    def spool(self) -> Spool:
        return Spool()
