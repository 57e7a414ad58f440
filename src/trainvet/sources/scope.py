"""What opening one source may still spend. Files inside it share that, or each would renew it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from trainvet.core import limits
from trainvet.core.errors import LimitError
from trainvet.sources.file_format import FormatTable
from trainvet.sources.io.local import Spool

_FREE_EXPANSION = 1 << 30  # bytes that any file may unpack to


class Scope:
    def __init__(self, formats: FormatTable, folder: str | None = None) -> None:
        self.formats = formats  # with which a reader opens the files inside its own
        self.opcodes_left = limits.OPCODES.value
        self.nodes_left = limits.NODES.value
        self.held_left = limits.HELD.value
        self._expansion = limits.EXPANSION.value
        self._expansion_left = _FREE_EXPANSION * self._expansion // limits.EXPANSION.default
        self._depth = 0
        # Where an index finds its shards. None inside an archive or a shard, where none may be.
        self.folder = folder

    def spend_opcodes(self, count: int) -> None:
        """For work beyond the opcodes too: one shared list can fill any number of objects."""
        self.opcodes_left -= count
        if self.opcodes_left < 0:
            raise limits.OPCODES.exceeded()

    def spend_nodes(self, count: int = 1) -> None:
        self.nodes_left -= count
        if self.nodes_left < 0:
            raise limits.NODES.exceeded()

    def hold(self, size: int) -> None:
        """For bytes that become values in memory."""
        self.held_left -= size
        if self.held_left < 0:
            raise limits.HELD.exceeded()

    def add_stored(self, size: int) -> None:
        """For each file on disk. Its size alone earns the right to expand."""
        self._expansion_left += size * self._expansion

    def can_expand(self, size: int) -> bool:
        """Spends the expansion if it is allowed."""
        is_allowed = size <= self._expansion_left
        if is_allowed:
            self._expansion_left -= size
        return is_allowed

    def expand(self, size: int) -> None:
        if not self.can_expand(size):
            raise limits.EXPANSION.exceeded()

    @contextmanager
    def inside(self, folder: str | None = None) -> Iterator[None]:
        """For opening a file that lies in another."""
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
