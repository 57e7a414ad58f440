"""Graphs that outlive their step. Now and then one is tagged, and more only if that one stays."""

import weakref
from collections.abc import Generator, Iterator
from itertools import repeat

from torch import Tensor

from trainvet.loop.frames import Site, site_here
from trainvet.loop.graph import node_of, nodes_behind
from trainvet.loop.observers.graphs.graph_holders import Graph, find_holder
from trainvet.loop.watching.late.facts import PiledGraphs
from trainvet.loop.watching.late.run import Run

_MIN_PAUSE, _MAX_PAUSE = 20, 500  # updates between two graphs that are tagged
_RIGHTFUL_AGE = 4  # updates, for which a script's own variables may keep a graph
_MIN_KEPT, _MAX_TAGGED = 8, 40
_MAX_WINDOW = 100  # A list that has dropped none of its graphs by then is no window.


class Graphs:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._is_tagging = self._is_carried = False
        self._tagged: weakref.ref[Graph] | None = None  # of this update
        self._site, self._nodes = Site(), 0  # of that graph
        self.unconfirmed: PiledGraphs | None = None  # Its holder may yet drop the oldest.
        self.updates = self._follow()  # It is advanced after each update.

    def before_backward(self, roots: list[Tensor]) -> None:
        if not self._is_tagging:
            return
        graph = (self._tagged and self._tagged()) or Graph(self._run.step, None)
        self._tagged, self._site, self._nodes = weakref.ref(graph), site_here(), 0
        self._is_carried = False
        for node in nodes_behind(map(node_of, roots)):
            if not hasattr(node, "variable"):  # A parameter's node serves every step.
                owner = node.metadata.setdefault(Graph, graph)
                self._nodes += owner is graph
                self._is_carried |= owner.step == graph.step - 1

    def _follow(self) -> Iterator[None]:
        yield from repeat(None, _RIGHTFUL_AGE)
        while not self._run.has(PiledGraphs):
            oldest = yield from self._tag_update()
            yield from repeat(None, _RIGHTFUL_AGE)
            if oldest and oldest():
                yield from self._investigate(oldest)
            # An even pause makes the period odd, which meets each of two optimizers in turn.
            yield from repeat(None, min(max(self._run.step // 20 * 2, _MIN_PAUSE), _MAX_PAUSE))

    def _tag_update(self) -> Generator[None, None, weakref.ref[Graph] | None]:
        self._is_tagging, self._tagged = True, None
        yield
        self._is_tagging = False
        return self._tagged

    def _investigate(self, oldest: weakref.ref[Graph]) -> Iterator[None]:
        """The graph `oldest` has outlived its step. See whether more do, and who holds them.

        No graph's tag may be in a variable here at a `yield`, or it would seem to be alive.
        """
        run, kept = self._run, [oldest]
        for _ in range(_MAX_TAGGED):
            tagged = yield from self._tag_update()
            kept = [ref for ref in (*kept, tagged) if ref and ref()]
            if len(kept) > _MIN_KEPT or not oldest():
                break
        if len(kept) <= _MIN_KEPT or not oldest():
            return
        graphs = [graph for ref in kept[:-1] if (graph := ref())]
        holder, first = find_holder(run.models.parts().models, self._site, graphs), graphs[0].step
        del graphs
        if not (holder and holder.limit):
            origin = run.origin((holder and holder.site) or self._site)
            fact = PiledGraphs(first, origin, holder and holder.name, self._nodes, self._is_carried)
            self.unconfirmed = fact
            for _ in range(0 if fact.is_carried or (holder and holder.is_sum) else _MAX_WINDOW):
                yield
                if not oldest():
                    break
            self.unconfirmed = None
            is_emptied = not any(ref() for ref in kept)  # all at once, and not as a window is
            if oldest() or (holder and is_emptied):
                run.tell(fact)
        yield from repeat(None, run.step)  # The search is slow, so each pause is longer.
