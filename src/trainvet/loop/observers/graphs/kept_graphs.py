"""Graphs that outlive their step.

Each step's graph gets one object in the `metadata` of its nodes. A weak reference to that object
tells whether any of them lives.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any

from torch import Tensor, nn

from trainvet.loop.events import Backward, Batch, Forward, Op, Pass
from trainvet.loop.frames import Site
from trainvet.loop.graph import node_of, nodes_behind, terms_of
from trainvet.loop.observer import Observer
from trainvet.loop.observers.graphs.graph_holders import Graph, Holder, find_holder, graphs_in
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import has_plain_values, tensors_in

_MIN_KEPT = 3  # a script may well keep the last loss, and its best or first one
_MAX_GRAPHS = 400


@dataclass(eq=False)
class Series:
    """The graphs that one line backpropagates, or else that one line makes."""

    site: Site
    is_training: bool
    graphs: weakref.WeakSet[Graph] = field(default_factory=weakref.WeakSet)
    # The rest is known once several are alive.
    holder: Holder | None = None
    step: int = 0
    most: int = 0  # alive at once
    size: int = 0  # bytes of tensors, for each
    is_carried: bool = False  # each step's graph leads on to those before
    is_emptied: bool = False  # some were let go in the middle of a pass
    is_window: bool = False  # the oldest is let go as a new one comes
    is_needed: bool = False  # a later backward pass has used them
    kept: list[tuple[weakref.ref[Graph], Pass | None]] = field(default_factory=list)


class KeptGraphs(Observer):
    codes = ("memory-growth",)

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._series: dict[tuple[Site, bool], Series] = {}
        self._graph: Graph | None = None  # that is being built
        self._start: tuple[Site, tuple[Batch, ...]] = Site(), ()  # its first call of a model
        self._count = 0

    @property
    def growing(self) -> list[Series]:
        found = (series for series in self._series.values() if series.most)
        return [series for series in found if not (series.is_needed or series.is_window)]

    def before_forward(self, forward: Forward) -> None:
        if not forward.has_grad or self._count > _MAX_GRAPHS:
            return
        site, batches = self.recorder.site(), self.recorder.batches
        if self._graph:
            is_next_call = not (batches or forward.module.training) and site == self._start[0]
            if batches != self._start[1] or is_next_call:
                self._measure(self._end_graph(self._start[0], is_training=False), spare=1)
        if self._graph is None:
            self._graph = Graph(self.recorder.step, batches[-1].of if batches else None)
            self._start = site, batches

    def after_module(self, module: nn.Module, output: Any) -> None:
        if graph := self._graph:
            for tensor in tensors_in(output, 2):
                if node := node_of(tensor):
                    node.metadata[Graph] = graph
                    if has_plain_values(tensor):
                        graph.outputs.add(tensor.untyped_storage())

    def after_op(self, op: Op, result: Any) -> None:
        if op.name == "grad":
            self._note_use(tensors_in(op.args[:1]))
            self._graph = None

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        if self._count > _MAX_GRAPHS:
            return
        self._note_use(roots)
        pass_ = backward.batches[-1].of if backward.batches else None
        graph = self._graph = self._graph or Graph(backward.step, pass_)
        for node in terms_of(roots):
            if not hasattr(node, "variable"):
                node.metadata.setdefault(Graph, graph)
        series = self._series_at(backward.site, is_training=True)
        if self._measure(series):
            reached = graphs_in(nodes_behind(map(node_of, roots)))
            series.is_carried = len({graph.step for graph in reached}) > _MIN_KEPT
        self._end_graph(backward.site, is_training=True)

    def on_pass_end(self, pass_: Pass) -> None:
        if self._graph and self._graph.pass_ is pass_ and not pass_.is_training:
            self._end_graph(self._start[0], is_training=False)
        for series in self._series.values():
            if any(graph.pass_ is pass_ for graph in series.graphs):
                self._measure(series, spare=1)

    def _series_at(self, site: Site, is_training: bool) -> Series:
        return self._series.setdefault((site, is_training), Series(site, is_training))

    def _end_graph(self, site: Site, is_training: bool) -> Series:
        series = self._series_at(site, is_training)
        if self._graph:
            series.graphs.add(self._graph)
            self._count += 1
        self._graph = None
        return series

    def _note_use(self, roots: Iterable[Tensor]) -> None:
        """Mark the series that these roots reach: their graphs were waiting for this pass."""
        waiting = [s for s in self._series.values() if s.graphs and not s.is_training]
        if waiting := [series for series in waiting if not series.is_needed]:
            reached = graphs_in(nodes_behind(map(node_of, roots)))
            for series in waiting:
                series.is_needed = not reached.isdisjoint(series.graphs)

    def _measure(self, series: Series, spare: int = 0) -> bool:
        """Return whether more graphs are alive than ever. `spare` of them may rightly be."""
        graphs = sorted(series.graphs, key=lambda graph: graph.step)
        # Graphs of one update may wait for it together.
        alive = len({graph.step for graph in graphs}) if series.is_training else len(graphs)
        freed = [pass_ for graph, pass_ in series.kept if graph() is None]
        series.is_emptied |= any(p.is_open if p else series.is_training for p in freed)
        series.is_window |= 0 < len(freed) < len(series.kept) and alive == series.most
        if alive < _MIN_KEPT or series.is_needed:
            return False
        if not series.most:
            series.step = self.recorder.step
            series.holder = find_holder(self.recorder.parts.called.values(), series.site, graphs)
        if series.holder is None and alive < _MIN_KEPT + 1 + spare:
            return False
        series.kept = [(weakref.ref(graph), graph.pass_) for graph in graphs[:-1]]
        if alive <= series.most:
            return False
        series.most = alive
        series.size = median_low(graph.size for graph in graphs) * len(graphs) // alive
        return True
