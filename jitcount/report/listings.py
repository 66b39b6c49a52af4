"""The per-op listing, and the comparison of the two ancestor modes."""

from __future__ import annotations

from typing import Any

from jitcount.counting.pricing import Entry
from jitcount.counting.queries import Queries
from jitcount.display.table import MODULE, Column, Row, Table, Tabular, footnotes, metric_column
from jitcount.graph import Graph
from jitcount.handles import metric_named


def op_row(graph: Graph, entry: Entry) -> Row:
    op = entry.op
    values = {
        "module": graph.module_of(op).name,
        "phase": op.phase,
        "op": entry.operator,
        "kernel": op.name if op.children is None else None,
        "inputs": ", ".join(map(str, op.call.input_tensors())),
        "outputs": ", ".join(map(str, op.call.output_tensors())),
        "count": sum(entry.counts.values()),
    }
    return Row(values, incomplete={"count": f"unsupported op {entry.operator}"} if entry.unsupported else {})


def list_ops(queries: Queries, module: str) -> Table:
    counts, metric = queries.counts(quiet=True), queries.settings.metric
    graph = counts.graph
    keys = ["phase"] * graph.run.recorded + ["op", "kernel", "inputs", "outputs"]
    columns = [
        MODULE,
        *(Column(key, key) for key in keys),
        Column("count", metric_named(metric).title, "integer"),
    ]
    rows = [op_row(graph, entry) for entry in counts.within(module, queries.settings.ancestor_mode)]
    return Table(columns, rows, notes=footnotes(queries.gaps(counts, metric)))


class AncestorComparison(Tabular, dict[str, tuple[Any, Any]]):
    """`{module: (owner, caller)}`, which prints as a table."""

    _metric = "flops"
    _gaps: tuple[str, ...] = ()

    def _table(self, for_export: bool = False) -> Table:
        metric = metric_named(self._metric)
        columns = [MODULE, *(metric_column(mode, mode, metric.unit) for mode in ("owner", "caller"))]
        rows = [
            Row({"module": name, "owner": owner, "caller": caller}) for name, (owner, caller) in self.items()
        ]
        verdict = "where the ancestor modes differ" if rows else "are the same in both ancestor modes"
        return Table(columns, rows, [f"Counts of {self._metric} {verdict}"], list(self._gaps))


def compare_modes(queries: Queries) -> AncestorComparison:
    counts = queries.counts()
    owner, caller = counts.by_name("owner"), counts.by_name("caller")
    comparison = AncestorComparison(
        {name: (owner[name], count) for name, count in caller.items() if count != owner[name]}
    )
    comparison._metric = queries.settings.metric
    comparison._gaps = tuple(queries.gaps(counts, queries.settings.metric))
    return comparison
