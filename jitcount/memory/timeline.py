"""The bytes that are live at each op of a run."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from jitcount.display.table import MODULE, Column, Row, Table, Tabular, footnotes
from jitcount.display.text import format_bytes
from jitcount.errors import BadTypeError, BadValueError, check_integer, check_name, module_label
from jitcount.graph import Graph, Storage
from jitcount.memory.chunks import Chunk
from jitcount.memory.lifetimes import LIFETIMES, Block, find_blocks, live_bytes, op_boundaries
from jitcount.memory.savings import apply_chunks

CATEGORIES = ("activations", "saved_for_backward", "gradients", "optimizer_state", "temporaries")
_HELD = {
    "parameter": "parameters",
    "buffer": "buffers",
    "input": "inputs",
    "gradient": "earlier gradients",
    "optimizer": "earlier optimizer state",
}
_PRINTED_ROWS, _PRINTED_TENSORS = 24, 6


class TimelineOp(NamedTuple):
    module: str
    name: str
    phase: str


class LiveTensor(NamedTuple):
    nbytes: int  # of its whole storage, or of one chunk of it
    shape: tuple[int, ...]  # as it was made, before any chunking
    dtype: str
    module: str
    op: str
    category: str


class Timeline(Tabular):
    """`during[i]` and `after[i]` are the bytes that the run has allocated and still holds at `ops[i]`."""

    def __init__(self, graph: Graph, lifetime: str, chunks: Iterable[Chunk], ancestor_mode: str) -> None:
        self.lifetime = check_name("lifetime", lifetime, LIFETIMES)
        self.chunks = [chunks] if isinstance(chunks, Chunk) else list(chunks)
        if not all(isinstance(chunk, Chunk) for chunk in self.chunks):
            raise BadTypeError("chunks must be Chunk objects, or a plan from plan_chunks()")
        self._graph, self._ancestor_mode = graph, ancestor_mode
        self._blocks = apply_chunks(graph, find_blocks(graph, lifetime), self.chunks)
        self._boundaries = op_boundaries(graph)
        count = len(graph.kernels)
        self._by_kernel, after = (
            live_bytes(self._blocks, 0, count),
            live_bytes(self._blocks, 0, count, after=True),
        )
        self.after = [after[stop - 1] if stop else 0 for stop in self._boundaries[1:]]
        spans = zip(self._boundaries, self._boundaries[1:], self.after)
        self.during = [max(self._by_kernel[start:stop], default=idle) for start, stop, idle in spans]
        self.peak_bytes = max(self.during, default=0)
        self.peak_index = self.during.index(self.peak_bytes) if self.during else None
        held = graph.run.existing_bytes
        self.parameter_bytes, self.buffer_bytes, self.input_bytes = (
            held.get(role, 0) for role in list(_HELD)[:3]
        )

    @property
    def total_bytes(self) -> int:
        """The peak, with all that was there before the run."""
        return self.peak_bytes + sum(self._graph.run.existing_bytes.values())

    @cached_property
    def ops(self) -> list[TimelineOp]:
        return [TimelineOp(self._graph.module_of(op).name, op.name, op.phase) for op in self._graph.ops]

    @property
    def peak_op(self) -> TimelineOp | None:
        return None if self.peak_index is None else self.ops[self.peak_index]

    @property
    def peak_tensors(self) -> list[LiveTensor]:
        return [] if self.peak_index is None else self.live(self.peak_index)

    def live(self, index: int) -> list[LiveTensor]:
        """The tensors that make up `during[index]`, largest first."""
        if not -len(self.during) <= check_integer("an op's index", index, minimum=None) < len(self.during):
            raise BadValueError(f"there is no op {index}; the timeline has {len(self.during)}")
        index %= len(self.during)
        start, stop = self._boundaries[index : index + 2]
        if start == stop:  # it ran no kernel, so it lies between two
            blocks = [block for block in self._blocks if block.start < start < block.stop]
        else:
            kernel = self._by_kernel.index(self.during[index], start, stop)
            blocks = [block for block in self._blocks if block.start <= kernel < block.stop]
        return sorted(map(self._describe, blocks), key=lambda tensor: -tensor.nbytes)

    def by_module(self) -> dict[str, int]:
        """The most bytes that are live while each module runs."""
        graph, by_scope = self._graph, dict[int, int]()
        for op, nbytes in zip(graph.kernels, self._by_kernel):
            by_scope[op.scope] = max(by_scope.get(op.scope, 0), nbytes)
        peaks = [0] * len(graph.modules)
        for scope, nbytes in by_scope.items():
            for module in graph.ancestors(scope, self._ancestor_mode):
                peaks[module] = max(peaks[module], nbytes)
        return {module.name: peak for module, peak in zip(graph.modules, peaks)}

    def by_category(self, index: int | None = None) -> dict[str, int]:
        """The bytes at an op, by default the peak's, split by what they are for."""
        tensors = self.peak_tensors if index is None else self.live(index)
        return {key: sum(tensor.nbytes for tensor in tensors if tensor.category == key) for key in CATEGORIES}

    def plot(self, ax: Any = None) -> Any:
        from jitcount.display.plots import plot_timeline

        return plot_timeline(self, ax)

    @cached_property
    def _read_in_backward(self) -> set[Storage]:
        backward = (op for op in self._graph.kernels if op.phase in ("backward", "recompute"))
        return {storage for op in backward for storage in op.reads}

    def _category(self, block: Block) -> str:
        role = block.storage.role
        if role in ("gradient", "optimizer"):
            return "gradients" if role == "gradient" else "optimizer_state"
        if block.maker.phase in ("backward", "optimizer"):
            return "temporaries"
        return "saved_for_backward" if block.storage in self._read_in_backward else "activations"

    def _describe(self, block: Block) -> LiveTensor:
        module, tensor = self._graph.module_of(block.maker).name, block.tensor
        return LiveTensor(
            block.nbytes, tensor.dims, tensor.dtype_name, module, block.maker.name, self._category(block)
        )

    def _series(self) -> dict[str, list[int]]:
        """Each category's share of `during`."""
        peaks = [
            self._by_kernel.index(nbytes, start, stop) if start < stop else None
            for start, stop, nbytes in zip(self._boundaries, self._boundaries[1:], self.during)
        ]
        series = {}
        for category in CATEGORIES:
            blocks = [block for block in self._blocks if self._category(block) == category]
            if blocks:
                during, after = (live_bytes(blocks, 0, len(self._by_kernel), each) for each in (False, True))
                series[category] = [
                    during[peak] if peak is not None else after[start - 1] if start else 0
                    for peak, start in zip(peaks, self._boundaries)
                ]
        return series

    def _highest_of_each_span(self, most: int) -> list[int]:
        """At most this many ops, spread over the run, and the peak among them."""
        ops = range(len(self.during))
        span = max(1, -(-len(ops) // max(most, 1)))
        return [max(ops[start : start + span], key=self.during.__getitem__) for start in ops[::span]]

    def _headline(self) -> str:
        held = self._graph.run.existing_bytes
        beside = ", ".join(
            f"{format_bytes(held[role])} of {name}" for role, name in _HELD.items() if held.get(role)
        )
        where = f" in {module_label(self.peak_op.module)}" if self.peak_op else ""
        mark = "*" * bool(self._graph.run.gaps)
        return f"Peak memory {format_bytes(self.peak_bytes)}{mark}{where}" + f", beside {beside}" * bool(
            beside
        )

    def _table(self, for_export: bool = False) -> Table:
        columns = [Column("index", "op", "integer"), MODULE, Column("op", "name")]
        columns += [Column("phase", "phase")] * self._graph.run.recorded
        columns += [Column("during", "during", "bytes"), Column("after", "after", "bytes")]
        count, notes = len(self.during), footnotes(self._graph.run.gaps)
        shown = self._highest_of_each_span(count if for_export else _PRINTED_ROWS)
        rows = []
        for index in shown:
            module, name, phase = self.ops[index]
            values = {"index": index, "module": module, "op": name, "phase": phase}
            bar = "#" * round(20 * self.during[index] / max(self.peak_bytes, 1))
            rows.append(Row({**values, "during": self.during[index], "after": self.after[index], "bar": bar}))
        if len(shown) < count:
            notes.append(f"Each row is the highest of {-(-count // _PRINTED_ROWS)} ops.")
        tensors = self.peak_tensors
        notes += [f"Live at the peak (op {self.peak_index}), largest first:"] * bool(tensors)
        notes += [
            f"  {format_bytes(each.nbytes):>11}  {each.dtype}{list(each.shape)} "
            f"from {each.op} in {module_label(each.module)}"
            for each in tensors[:_PRINTED_TENSORS]
        ]
        notes += [f"  and {len(tensors) - _PRINTED_TENSORS} more"] * (len(tensors) > _PRINTED_TENSORS)
        heading = [self._headline(), f"Lifetime: {self.lifetime}"]
        heading += [
            f"Chunked: {each.label()}, {each.size} at a time along dimension {each.dim}"
            for each in self.chunks
        ]
        if self._read_in_backward:
            split = self.by_category().items()
            heading.append(
                "At the peak: "
                + ", ".join(f"{format_bytes(n)} {key.replace('_', ' ')}" for key, n in split if n)
            )
        return Table(columns + [Column("bar", "")] * (not for_export), rows, heading, notes)
