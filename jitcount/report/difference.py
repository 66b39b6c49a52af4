"""What changed between two analyses."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jitcount.analysis import JitModelAnalysis, load
from jitcount.counting.queries import Queries
from jitcount.display.table import MODULE, Column, Row, Table, Tabular, footnotes
from jitcount.display.text import BYTES, Unit
from jitcount.errors import BadTypeError, check_name
from jitcount.handles import CUSTOM, METRICS, default_metrics, metric_named
from jitcount.memory.timeline import Timeline


def units() -> dict[str, Unit]:
    own = {"parameters": Unit("parameters"), "peak_memory": BYTES}
    return own | {each.name: each.unit for each in (*METRICS.values(), CUSTOM)}


@dataclass(frozen=True)
class MetricDiff:
    """One metric's differences, by module. `changed` holds `(before, after)`."""

    before: int
    after: int
    added: dict[str, int]
    removed: dict[str, int]
    changed: dict[str, tuple[int, int]]
    incomplete: tuple[str, ...]

    @property
    def growth(self) -> float:
        """The relative change of the total; infinite for growth from zero."""
        return _growth(self.before, self.after)


def _growth(before: float, after: float) -> float:
    return (after - before) / before if before else float("inf") if after else 0.0


class Diff(Tabular, dict[str, MetricDiff]):
    """`{metric: MetricDiff}`. It is true when anything differs."""

    _remarks: tuple[str, ...] = ()
    _titles = ("", "")

    def __bool__(self) -> bool:
        return any(each.added or each.removed or each.changed for each in self.values())

    def to_html(self) -> str:
        from jitcount.report.page import diff_page

        return diff_page(self)

    def _gaps(self) -> list[str]:
        return list(dict.fromkeys(gap for each in self.values() for gap in each.incomplete))

    def _table(self, for_export: bool = False) -> Table:
        columns = [MODULE, Column("metric", "metric"), Column("status", "status")]
        columns += [Column(key, key, "count") for key in ("before", "after")] + [
            Column("change", "change", "change")
        ]
        rows = []
        for metric, each in self.items():
            show = units()[metric].short
            pairs: dict[str, tuple[Any, Any]] = {"": (each.before, each.after), **each.changed}
            pairs |= {name: (None, count) for name, count in each.added.items()}
            pairs |= {name: (count, None) for name, count in each.removed.items()}
            for name, (before, after) in pairs.items():
                status = "added" if before is None else "removed" if after is None else "changed"
                row = Row(
                    {"module": name, "metric": metric, "before": before, "after": after}, int(bool(name))
                )
                row.values["status"] = "same" if before == after else status
                row.values["change"] = _growth(before, after) if before and after is not None else None
                mark = "*" * bool(each.incomplete and not name)
                row.shown = {
                    key: show(row.values[key]) + mark for key in ("before", "after") if row.values[key]
                }
                row.incomplete = {"change": " ".join(each.incomplete)} if mark else {}
                rows.append(row)
        heading = ["Differences, from the first analysis to the second" if self else "No differences"]
        return Table(columns, rows, heading, [*footnotes(self._gaps()), *self._remarks])


def _by_module(queries: Queries, metric: str) -> tuple[dict[str, int], list[str]]:
    graph, mode = queries.graph(), queries.settings.ancestor_mode
    if metric == "parameters":
        return {module.name: count for module, count in zip(graph.modules, graph.parameter_counts)}, []
    if metric == "peak_memory":  # one total: a change in one module moves what is live in all later ones
        return {
            "": Timeline(queries.detailed_graph("peak memory"), "eager", (), mode).peak_bytes
        }, graph.run.gaps
    counts = queries.counts(metric, quiet=True)
    return counts.by_name(mode), queries.gaps(counts, metric)


def _queries_of(analysis: Any) -> Queries:
    if isinstance(analysis, (str, os.PathLike)):
        analysis = load(analysis)
    if not isinstance(analysis, JitModelAnalysis):
        raise BadTypeError(f"diff takes analyses or the paths of saved ones, not {type(analysis).__name__}")
    return analysis._queries


def _shared_metrics(sides: list[Queries]) -> list[str]:
    own = [side.settings.metric for side in sides]
    if CUSTOM.name in own:
        return ["parameters", CUSTOM.name]
    runs = [side.graph(metric_named(metric).needs_activity).run for side, metric in zip(sides, own)]
    optional = {
        "synops": all(run.activity for run in runs),
        "peak_memory": not any(run.totals_only for run in runs),
    }
    metrics = dict.fromkeys(["parameters", *default_metrics(), *own, *optional])
    return [metric for metric in metrics if optional.get(metric, True)]


def diff(before: Any, after: Any, *, metrics: Sequence[str] | str | None = None) -> Diff:
    """The modules added, removed and changed, for each metric. Each side is an analysis or a saved file."""
    first = _queries_of(before)
    sides = [first, _queries_of(after).fork(ancestor_mode=first.settings.ancestor_mode)]
    result = Diff()
    for metric in (
        _shared_metrics(sides) if metrics is None else [metrics] if isinstance(metrics, str) else metrics
    ):
        check_name("metric", metric, units())
        (old, old_gaps), (new, new_gaps) = (_by_module(side, metric) for side in sides)
        result[metric] = MetricDiff(
            old[""],
            new[""],
            added={name: count for name, count in new.items() if name not in old},
            removed={name: count for name, count in old.items() if name not in new},
            changed={
                name: (count, new[name]) for name, count in old.items() if new.get(name, count) != count
            },
            incomplete=(*(f"Before: {gap}" for gap in old_gaps), *(f"After: {gap}" for gap in new_gaps)),
        )
    graphs = [side.graph() for side in sides]
    result._titles = (graphs[0].modules[0].type_name, graphs[1].modules[0].type_name)
    if graphs[0].run.inputs != graphs[1].run.inputs:
        result._remarks = (
            f"The inputs differ: ({graphs[0].run.inputs}) before, ({graphs[1].run.inputs}) after.",
        )
    return result
