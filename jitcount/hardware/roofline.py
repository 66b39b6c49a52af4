"""Arithmetic intensity, and the least time that a device could take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jitcount.counting.pricing import add_up
from jitcount.counting.queries import Queries
from jitcount.display.table import MODULE, Column, Row, Table, Tabular, footnotes
from jitcount.display.text import format_count, format_seconds
from jitcount.graph import Op, walk
from jitcount.hardware.devices import Device

_PRINTED_DEPTH = 2


@dataclass(frozen=True)
class ModuleRoofline:
    flops: int
    bytes: int
    min_seconds: float  # a lower bound: each kernel at the slower of peak rate and peak bandwidth
    bound: str  # "compute" or "memory": whichever limits the kernels that take most of that time

    @property
    def intensity(self) -> float:
        """FLOPs a byte."""
        return self.flops / self.bytes if self.bytes else 0.0


def _dtype(op: Op) -> str:
    tensors = (op.call.input_tensors() or op.call.output_tensors())[:3]
    floats = [tensor for tensor in tensors if "float" in tensor.dtype_name]
    # The widest operand would be a bias or a scale; the factors decide which units do the work.
    return min(floats or tensors, key=lambda tensor: tensor.itemsize).dtype_name if tensors else "float32"


class Roofline(Tabular):
    def __init__(self, queries: Queries, device: Device) -> None:
        graph = queries.detailed_graph("the roofline")
        counts = {metric: queries.counts(metric, quiet=True) for metric in ("flops", "memory")}
        # An op that has a custom handle counts as one kernel.
        entries = [(metric, entry) for metric, each in counts.items() for entry in each.entries]
        unit_of = {inner: entry.op for _, entry in entries for inner in walk(entry.op.children or ())}
        work: dict[Op, dict[str, Any]] = {}
        for metric, entry in entries:
            amounts = work.setdefault(unit_of.get(entry.op, entry.op), {"flops": 0, "memory": 0})
            amounts[metric] += sum(entry.counts.values())
        unrated = set()
        for op, amounts in work.items():
            rate = device._rate(_dtype(op))
            if rate is None and amounts["flops"]:
                unrated.add(_dtype(op))
            computing = amounts["flops"] / (rate or max(device.peak_flops.values()))
            moving = amounts["memory"] / device.bandwidth
            amounts["computing" if computing > moving else "moving"] = max(computing, moving)

        mode = queries.settings.ancestor_mode
        self.device = device
        self.modules: dict[str, ModuleRoofline] = {}
        self._depths, self._incomplete = {}, {}
        for index, each in enumerate(
            add_up(graph, ((op.scope, amounts) for op, amounts in work.items()), mode)
        ):
            name, computing, moving = (
                graph.modules[index].name,
                each.get("computing", 0.0),
                each.get("moving", 0.0),
            )
            bound = "compute" if computing > moving else "memory"
            self.modules[name] = ModuleRoofline(
                each.get("flops", 0), each.get("memory", 0), computing + moving, bound
            )
            self._depths[name] = len(graph.owners(index)) - 1
            self._incomplete[name] = ", ".join(
                op for c in counts.values() for op in c.unsupported(mode)[index]
            )
        parents = {
            graph.modules[each.parent].name for each in graph.modules[1:] if self.modules[each.name].flops
        }
        self._leaves = [
            name for name, each in self.modules.items() if name not in parents and each.flops and each.bytes
        ]
        self._gaps = list(
            dict.fromkeys(gap for key, each in counts.items() for gap in queries.gaps(each, key))
        )
        self.warnings = self._gaps + [
            f"The device has no rate for {dtype}; its highest rate is used, so the bound is loose."
            for dtype in sorted(unrated)
        ]
        busiest = max(work, key=lambda op: work[op]["flops"], default=None)
        self._roof = (busiest and device._rate(_dtype(busiest))) or max(device.peak_flops.values())

    @property
    def min_seconds(self) -> float:
        """A lower bound on the whole run's time, and no prediction of it."""
        return self.modules[""].min_seconds

    def plot(self, ax: Any = None) -> Any:
        from jitcount.display.plots import plot_roofline

        return plot_roofline(self, ax)

    def _table(self, for_export: bool = False) -> Table:
        columns = [
            MODULE,
            Column("flops", "FLOPs", "count"),
            Column("bytes", "memory", "bytes"),
            Column("intensity", "FLOPs/byte", "ratio"),
            Column("bound", "bound by"),
            Column("min_seconds", "time, at least", "seconds"),
        ]
        rows = [
            Row(
                {"module": name, **{column.key: getattr(each, column.key) for column in columns[1:]}},
                self._depths[name],
                incomplete={"min_seconds": f"unsupported op {self._incomplete[name]}"}
                if self._incomplete[name]
                else {},
            )
            for name, each in self.modules.items()
            if (not name or each.min_seconds) and (for_export or self._depths[name] <= _PRINTED_DEPTH)
        ]
        heading = [
            f"Roofline on {self.device.name}: {format_count(self._roof, 'FLOP/s')}, "
            f"{format_count(self.device.bandwidth, 'B/s')}",
            f"Lower bound on time: {format_seconds(self.min_seconds)}, summed kernel by kernel. "
            "It is no prediction.",
        ]
        return Table(columns, rows, heading, footnotes(self._gaps) + self.warnings[len(self._gaps) :])
