"""The default report: the module tree with its counts, the peak, and what is missing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any

from jitcount.counting.pricing import add_up, uncalled
from jitcount.counting.queries import Queries
from jitcount.display.table import INCOMPLETE, MODULE, Column, Row, Table, Tabular, footnotes, metric_column
from jitcount.display.text import format_count
from jitcount.errors import BadValueError, check_integer
from jitcount.graph import Graph, walk
from jitcount.handles import CUSTOM, default_metrics, metric_named
from jitcount.memory.timeline import Timeline

if TYPE_CHECKING:
    from jitcount.hardware.crossbar import CrossbarConfig
    from jitcount.hardware.devices import Device
    from jitcount.memory.chunks import Chunk

_PRINTED_DEPTH = 3
_FEWEST_FOLDED = 3
_PHASES = ("forward", "backward", "recompute", "optimizer")


def mode_of(graph: Graph) -> str:
    called = {scope.module for scope in graph.scopes}
    flags = {graph.modules[index].training for index in called if graph.modules[index].classes}
    return "mixed train and eval" if len(flags) > 1 else "train" if True in flags else "eval" if flags else ""


class Report(Tabular):
    def __init__(
        self,
        queries: Queries,
        depth: int | None,
        metrics: Sequence[str] | str | None,
        module: str,
        top: int | None,
        fold: bool,
        phases: bool,
    ) -> None:
        own = queries.settings.metric
        if metrics is None:
            metrics = [own] if own == CUSTOM.name else dict.fromkeys([*default_metrics(), own])  # type: ignore[assignment]
            lead = own
        else:
            metrics = [metrics] if isinstance(metrics, str) else list(metrics)
            if not metrics:
                raise BadValueError("a report needs at least one metric")
            lead = metrics[0]
        self._queries, self._fold, self._phases, self._lead = queries, fold, phases, lead
        self._metrics = [metric_named(metric).name for metric in dict.fromkeys(metrics or ())]
        self._depth = None if depth is None else check_integer("depth", depth, minimum=0)
        self._top = None if top is None else check_integer("top", top)
        self._graph = queries.graph(any(metric_named(metric).needs_activity for metric in self._metrics))
        self._counts = {metric: queries.counts(metric, quiet=True) for metric in self._metrics}
        self._root = self._graph.module_index(module)
        self._mode = queries.settings.ancestor_mode

    def to_html(
        self,
        *,
        device: Device | str | None = None,
        chunks: Iterable[Chunk] | None = None,
        crossbar: CrossbarConfig | None = None,
    ) -> str:
        """One self-contained page. It shows the roofline on `device`, and the timeline under `chunks`."""
        from jitcount.report.page import report_page

        return report_page(self, device, chunks, crossbar)

    def _totals(self, mode: str) -> dict[str, list[Any]]:
        return {key: list(counts.by_name(mode).values()) for key, counts in self._counts.items()}

    @cached_property
    def _children(self) -> list[list[int]]:
        children: list[list[int]] = [[] for _ in self._graph.modules]
        for index, module in enumerate(self._graph.modules[1:], start=1):
            children[module.parent].append(index)
        return children

    @cached_property
    def _likeness(self) -> list[int]:
        """Equal numbers for modules whose classes, subtrees and counts are all equal."""
        graph, kinds, idle = self._graph, {}, uncalled(self._graph, self._queries.settings)  # type: ignore[var-annotated]
        columns = [graph.parameter_counts]
        for mode in ("owner", "caller"):
            columns += self._totals(mode).values()
            columns += [[len(each) for each in counts.unsupported(mode)] for counts in self._counts.values()]
        likeness = [0] * len(graph.modules)
        for index in reversed(range(len(graph.modules))):
            module = graph.modules[index]
            inside = [
                (graph.modules[child].name[len(module.name) :], likeness[child])
                for child in self._children[index]
            ]
            key = (module.type_name, module.name in idle, *(column[index] for column in columns), *inside)
            likeness[index] = kinds.setdefault(key, len(kinds))
        return likeness

    def _runs(self, parent: int) -> Iterator[list[int]]:
        """The module's children, with each run of repeated blocks as one group."""
        modules = self._graph.modules

        def key(index: int) -> Any:
            stem = modules[index].name.rstrip("0123456789")
            return (stem, self._likeness[index]) if stem != modules[index].name else index

        for _, group in groupby(self._children[parent], key):
            run = list(group)
            yield from [run] if len(run) >= _FEWEST_FOLDED else ([index] for index in run)

    def _tree(self, run: list[int], level: int, depth: float, fold: bool) -> Iterator[tuple[list[int], int]]:
        yield run, level
        if level < depth:
            for child in self._runs(run[0]) if fold else ([index] for index in self._children[run[0]]):
                yield from self._tree(child, level + 1, depth, fold)

    def _selection(self, lead: list[Any], for_export: bool) -> list[tuple[list[int], int]]:
        unlimited = for_export or self._top is not None
        depth = self._depth if self._depth is not None else float("inf") if unlimited else _PRINTED_DEPTH
        tree = list(self._tree([self._root], 0, depth, self._fold and not unlimited))
        if self._top is None:
            return tree
        # A parent always outranks its children, so rank the modules at the ends of the tree.
        ends = [run for run, level in tree[1:] if level == depth or self._is_end(run[0], lead)]
        return [tree[0], *((run, 1) for run in sorted(ends, key=lambda run: -lead[run[0]])[: self._top])]

    def _is_end(self, index: int, lead: list[Any]) -> bool:
        return not any(lead[child] for child in self._children[index])

    def _table(self, for_export: bool = False) -> Table:
        graph, totals = self._graph, self._totals(self._mode)
        lead, idle = totals[self._lead], uncalled(graph, self._queries.settings)
        columns = [MODULE, Column("type", "type"), Column("parameters", "params", "count")]
        for metric in self._metrics:
            columns.append(metric_column(metric, metric_named(metric).title, metric_named(metric).unit))
            columns.append(Column(f"{metric}_share", "%", "share"))
        split = self._split_by_phase() if self._phases else []
        phases = [phase for phase in _PHASES if split and (phase != "recompute" or phase in split[0])]
        split_metric = metric_named(self._lead)
        columns += [metric_column(each, f"{each} {split_metric.title}", split_metric.unit) for each in phases]

        rows, folded = [], False
        for run, level in self._selection(lead, for_export):
            index, module = run[0], graph.modules[run[0]]
            row = Row({"module": module.name, "type": module.type_name}, level)
            row.values["parameters"] = graph.parameter_counts[index]
            row.values.update({phase: split[index].get(phase, 0) for phase in phases})
            for metric, column in totals.items():
                row.values[metric] = column[index]
                row.values[f"{metric}_share"] = column[index] / column[0] if column[0] else 0.0
                missing = self._counts[metric].unsupported(self._mode)[index]
                if missing or graph.run.gaps:
                    row.incomplete[metric] = "; ".join(
                        [*(f"unsupported op {op}" for op in missing), *graph.run.gaps]
                    )
                elif module.name in idle or (not module.watched and not column[index]):
                    row.shown.update({metric: "-", f"{metric}_share": ""})
            if len(run) > 1:
                folded, row.shown["module"] = True, f"{module.name} ×{len(run)}"
            rows.append(row)
        notes = (
            self._notes()
            + ["A row marked ×N stands for N equal blocks, and gives the figures of one."] * folded
        )
        return Table(columns, rows, self._heading(totals), notes)

    def _split_by_phase(self) -> list[dict[str, Any]]:
        entries = self._counts[self._lead].entries
        items = ((entry.op.scope, {entry.op.phase: sum(entry.counts.values())}) for entry in entries)
        return add_up(self._graph, items, self._mode)  # type: ignore[arg-type]

    def _title(self) -> str:
        return self._graph.modules[0].type_name or "Recorded code"

    def _conditions(self) -> str:
        graph, run = self._graph, self._graph.run
        mode = mode_of(graph)
        facts = [
            f"inputs {run.inputs}" * bool(run.inputs),
            f"{mode} mode" * bool(mode),
            "recorded" if run.recorded else "no gradients",
            f"{run.engine} engine",
            "weightless" if run.weightless else "run for real",
            "ancestors by caller" * (self._mode == "caller"),
        ]
        return "; ".join(filter(None, facts))

    @cached_property
    def _timeline(self) -> Timeline | None:
        return None if self._graph.run.totals_only else Timeline(self._graph, "eager", (), self._mode)

    def _heading(self, totals: dict[str, list[Any]]) -> list[str]:
        figures = [f"{format_count(self._graph.parameter_counts[0])} parameters"]
        for metric, column in totals.items():
            mark = INCOMPLETE * bool(self._queries.gaps(self._counts[metric], metric))
            figures.append(
                metric_named(metric).phrase.format(metric_named(metric).unit.long(column[0])) + mark
            )
        peak = [self._timeline._headline()] if self._timeline else []
        return [f"{self._title()}: {self._conditions()}", ", ".join(figures), *peak]

    def _gaps(self) -> list[str]:
        gaps = (gap for metric, counts in self._counts.items() for gap in self._queries.gaps(counts, metric))
        return list(dict.fromkeys(gaps))

    def _remarks(self) -> list[str]:
        graph, settings = self._graph, self._queries.settings
        remarks = [*graph.run.notes, *filter(None, [self._queries.uncalled_note(graph)])]
        left_out = [*sorted(settings.ignored_ops), *sorted(settings.ignored_modules)]
        left_out += sorted(name.rpartition(".")[2] for name in settings.ignored_classes)
        for metric in self._metrics:
            handles = settings.handles.get(metric, {})
            left_out += [f"{name} (from {metric})" for name, handle in handles.items() if handle is None]
        if left_out:
            remarks.append(f"Ignored, as asked: {', '.join(left_out)}.")
        named = {name for metric in self._metrics for name in settings.handles.get(metric, ())}
        if (named | settings.ignored_ops) and not graph.run.totals_only:
            unused = sorted((named | settings.ignored_ops) - {op.name for op in walk(graph.ops)})
            remarks += [f"Given a handle or ignored, but not in this graph: {', '.join(unused)}."] * bool(
                unused
            )
        if any(op.phase == "recompute" for op in graph.ops):
            remarks.append("The backward phase includes the forward work that checkpointing recomputed.")
        if any(metric_named(metric).needs_activity for metric in self._metrics):
            remarks += graph.run.activity_caveats()
        return remarks

    def _notes(self) -> list[str]:
        return footnotes(self._gaps()) + self._remarks()
