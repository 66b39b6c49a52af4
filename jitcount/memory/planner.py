"""Finds the modules to chunk, and the largest sizes, that bring the peak within a budget."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from jitcount.display.table import MODULE, Column, Row, Table, Tabular
from jitcount.display.text import format_bytes, parse_size
from jitcount.errors import BadValueError, module_label
from jitcount.graph import Graph, ModuleCall
from jitcount.memory.chunks import Chunk, ChunkError
from jitcount.memory.lifetimes import find_blocks, live_bytes
from jitcount.memory.regions import Region
from jitcount.memory.slicing import slicing_of
from jitcount.memory.splits import Split, split_region
from jitcount.memory.timeline import Timeline


@dataclass(frozen=True, repr=False)
class ChunkPlan(Tabular, Sequence[Chunk]):
    """A sequence of chunks, for `peak_memory(chunks=...)` and `jitcount.chunked`."""

    chunks: list[Chunk]
    budget_bytes: int
    peak_bytes: int  # predicted, under this plan
    unchunked_peak_bytes: int
    reason: str  # what keeps the peak above the budget; empty if it fits

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.budget_bytes

    def __getitem__(self, index: Any) -> Any:
        return self.chunks[index]

    def __len__(self) -> int:
        return len(self.chunks)

    def _table(self, for_export: bool = False) -> Table:
        columns = [MODULE, Column("dim", "dim", "integer"), Column("size", "size", "integer")]
        rows = [Row({"module": each.region, "dim": each.dim, "size": each.size}) for each in self.chunks]
        budget, peak, before = map(
            format_bytes, (self.budget_bytes, self.peak_bytes, self.unchunked_peak_bytes)
        )
        if not self.fits:
            verdict = f"Does not fit the budget of {budget}: the lowest peak found is {peak}, from {before}"
        elif rows:
            verdict = f"Fits the budget of {budget}: chunking brings the peak from {before} to {peak}"
        else:
            verdict = f"Fits the budget of {budget} without chunking: the peak is {peak}"
        return Table(columns, rows, [verdict], [self.reason] * bool(self.reason))


class _Option:
    """One module and one dimension. A region changes the timeline only within its own kernels."""

    def __init__(self, planner: _Planner, chunk: Chunk, splits: list[Split]) -> None:
        self._planner, self._splits, self.chunk = planner, splits, chunk
        self.length = max(split.length for split in splits)
        self.spans = [split.region[:2] for split in splits]
        self.floor = self.peak(1)

    def peak(self, size: int) -> int:
        planner, peaks = self._planner, []
        for split in self._splits:
            start, stop = split.region[:2]
            touched = {each for op in planner.kernels[start:stop] for each in (*op.reads, *op.writes)}
            blocks = {each: planner.blocks[each] for each in touched if each in planner.blocks}
            before = live_bytes(blocks.values(), start, stop)
            pieces = split.apply(blocks, planner.kernels, size)
            after = live_bytes([*blocks.values(), *pieces], start, stop)
            peaks += [total - old + new for total, old, new in zip(planner.during[start:stop], before, after)]
        return max(peaks)

    def sized_for(self, budget: int) -> Chunk:
        size = max(1, bisect_right(range(1, self.length), budget, key=self.peak))
        return Chunk(self.chunk.region, self.chunk.dim, size)

    def overlaps(self, other: _Option) -> bool:
        return any(start < end and begin < stop for start, stop in self.spans for begin, end in other.spans)


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self._graph, self.kernels = graph, graph.kernels
        self.blocks = find_blocks(graph, "eager")
        self.during = live_bytes(self.blocks.values(), 0, len(self.kernels))
        self._calls: dict[int, list[ModuleCall]] = {}
        for call in graph.module_calls:
            self._calls.setdefault(graph.scopes[call.scope].module, []).append(call)
        self._options: dict[int, list[_Option]] = {}
        self.refusals: dict[int, str] = {}

    def callers(self, kernel: int) -> Iterator[int]:
        """The modules that are running at a kernel, innermost first."""
        scope = self.kernels[kernel].scope
        while scope >= 0:
            yield self._graph.scopes[scope].module
            scope = self._graph.scopes[scope].caller

    def options(self, module: int) -> list[_Option]:
        if module not in self._options:
            calls = self._calls.get(module, [])
            usable = all(call.outputs and call.start < call.stop for call in calls)
            nested = any(later.start < earlier.stop for earlier, later in pairwise(calls))
            dims = range(len(calls[0].outputs[0].shape)) if calls and usable and not nested else ()
            self._options[module] = [option for dim in dims if (option := self._option(module, calls, dim))]
        return self._options[module]

    def _option(self, module: int, calls: list[ModuleCall], dim: int) -> _Option | None:
        chunk = Chunk(self._graph.modules[module].name, dim, 1)
        if calls[0].outputs[0].shape[dim] <= 1:
            return None
        try:
            splits = [
                split_region(self._graph, Region(c.start, c.stop, c.outputs[0], c), chunk) for c in calls
            ]
            for split in splits:
                slicing_of(split, chunk)
        except ChunkError as refusal:
            self.refusals.setdefault(module, str(refusal))
            return None
        return _Option(self, chunk, splits)

    def lowest(self) -> int:
        """The peak if each kernel had the best of the regions around it."""
        floor = 0
        for kernel in sorted(range(len(self.kernels)), key=lambda index: -self.during[index]):
            if self.during[kernel] <= floor:
                break
            around = [option.floor for module in self.callers(kernel) for option in self.options(module)]
            floor = max(floor, min([self.during[kernel], *around]))
        return floor

    def choose(self, budget: int) -> list[Chunk]:
        """For each kernel over budget, the innermost module that brings it under, in the fewest chunks."""
        chosen: dict[_Option, Chunk] = {}
        covered = [nbytes <= budget for nbytes in self.during]
        for kernel in range(len(self.kernels)):
            for module in () if covered[kernel] else self.callers(kernel):
                sized = {
                    each: each.sized_for(budget) for each in self.options(module) if each.floor <= budget
                }
                if sized:
                    best = min(sized, key=lambda each: -(-each.length // sized[each].size))
                    chosen = {each: chunk for each, chunk in chosen.items() if not each.overlaps(best)}
                    chosen[best] = sized[best]
                    for start, stop in best.spans:
                        covered[start:stop] = [True] * (stop - start)
                    break
        return list(chosen.values())


def plan_chunks(graph: Graph, budget: int | str) -> ChunkPlan:
    budget_bytes = parse_size(budget)
    if any(op.phase != "forward" for op in graph.kernels):
        raise BadValueError("chunking saves nothing in a training step, which keeps activations for backward")
    planner = _Planner(graph)
    unchunked = max(planner.during, default=0)
    chunks = planner.choose(budget_bytes)
    timeline = Timeline(graph, "eager", chunks, "owner")
    if timeline.peak_bytes > budget_bytes:
        chunks = planner.choose(max(budget_bytes, planner.lowest()))
        timeline = Timeline(graph, "eager", chunks, "owner")
    reason = "" if timeline.peak_bytes <= budget_bytes else _obstacle(graph, planner, timeline)
    return ChunkPlan(chunks, budget_bytes, timeline.peak_bytes, unchunked, reason)


def _obstacle(graph: Graph, planner: _Planner, timeline: Timeline) -> str:
    kernel = timeline._by_kernel.index(timeline.peak_bytes)
    op, largest, callers = graph.kernels[kernel], timeline.peak_tensors[0], list(planner.callers(kernel))
    if any(map(planner.options, callers)):
        why = "Chunking leaves whole a module's inputs, its output, and all that was live before it."
    else:
        refusals = (planner.refusals[module] for module in callers if module in planner.refusals)
        why = f"No module around it can be run on slices: {next(refusals, 'none returns a tensor to split')}."
    return (
        f"What stops it is {op.name} in {module_label(graph.module_of(op).name)}, where the largest live "
        f"tensor is {format_bytes(largest.nbytes)} from {module_label(largest.module)}. {why}"
    )
