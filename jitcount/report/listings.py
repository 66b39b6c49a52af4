"""The per-op listing, and the comparison of the two ancestor modes."""

from __future__ import annotations

from jitcount.counting.counts import Counts
from jitcount.counting.pricing import Entry
from jitcount.counting.queries import Queries
from jitcount.counting.settings import ANCESTOR_MODES
from jitcount.display.table import MODULE, Column, Record, Row, Table, Tabular
from jitcount.graph import Graph, Number
from jitcount.handles import metric_named


def describe_entry(graph: Graph, entry: Entry) -> Record:
    """A priced op, as the values of a row."""
    op = entry.op
    return {
        "module": graph.module_of(op).name,
        "phase": op.phase,
        "op": entry.operator,
        "kernel": op.name if op.children is None else None,
        "inputs": ", ".join(map(str, op.call.input_tensors())),
        "outputs": ", ".join(map(str, op.call.output_tensors())),
        "count": entry.amount,
    }


def list_ops(queries: Queries, module: str) -> Table:
    """A row for each entry of the module's count."""
    counts = queries.counts()
    entries = counts.within(module, queries.settings.ancestor_mode)
    columns = [MODULE]
    if counts.graph.run.recorded:
        columns.append(Column("phase", "phase"))
    columns += [Column(key, key) for key in ("op", "kernel", "inputs", "outputs")]
    columns.append(Column("count", metric_named(counts.metric).title, "integer"))
    rows = []
    for entry in entries:
        # An op that was seen has its right count, whatever else the run missed.
        own_gaps = [gap for gap in counts.gaps_of([entry]) if gap.kind != "run"]
        rows.append(Row(describe_entry(counts.graph, entry), gaps={"count": own_gaps}))
    return Table(columns, rows, gaps=counts.gaps_of(entries))


class AncestorComparison(Tabular, dict[str, tuple[Number, Number]]):
    """`{module: (owner, caller)}` for the modules whose counts differ, which prints as a table."""

    def __init__(self, counts: Counts) -> None:
        owner, caller = counts.by_name("owner"), counts.by_name("caller")
        super().__init__({name: (owner[name], caller[name]) for name in owner if owner[name] != caller[name]})
        self.gaps = counts.gaps
        self._metric = counts.metric
        self._cell_gaps = {
            name: {mode: counts.gaps_in(counts.graph.aliases[name], mode) for mode in ANCESTOR_MODES}
            for name in self
        }

    def as_table(self, for_export: bool = False) -> Table:
        """A row for each of those modules."""
        kind = metric_named(self._metric).unit.kind
        columns = [MODULE, Column("owner", "owner", kind), Column("caller", "caller", kind)]
        rows = []
        for name, (owner, caller) in self.items():
            row = Row({"module": name, "owner": owner, "caller": caller})
            row.gaps.update(self._cell_gaps.get(name, {}).items())
            rows.append(row)
        verdict = "where the ancestor modes differ" if rows else "are the same in both ancestor modes"
        return Table(columns, rows, [f"Counts of {self._metric} {verdict}"], gaps=self.gaps)
